"""The interpreter that starts the ranks, and what is installed in it."""

import functools
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.config.resolve import absolute
from snaplaunch.config.schema import Settings, as_list
from snaplaunch.release import packages

_BUILT_IN_NEEDS = {
    "torch": "torch",
    "numpy": "numpy",
    "hydra": "hydra-core",
    "safetensors": "safetensors",
}
_installed = functools.cache(packages.installed)


@functools.cache
def _has_module(python: str, module: str) -> bool:
    test = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"
    return subprocess.run([python, "-B", "-c", test, module], cwd="/", check=False).returncode == 0


@dataclass(frozen=True)
class Interpreter:
    command: str
    packages: packages.Packages | None  # None if only env.before_train_commands can tell

    @classmethod
    def of(cls, settings: Settings, cwd: Path) -> "Interpreter":
        chosen, has_setup = settings.env.python_bin, bool(settings.env.before_train_commands)
        if has_setup and os.sep not in (chosen or ""):
            return cls(chosen or "python", None)
        if chosen is None:
            return cls(sys.executable, _installed(sys.executable))
        # A virtual environment's python is a symlink, and must not be followed.
        found = shutil.which(absolute(chosen, cwd) if os.sep in chosen else chosen)
        if found is None:
            raise Refusal(f"env.python_bin={chosen} is not a program that can be run.")
        command = os.path.abspath(found)
        return cls(command, None if has_setup else _installed(command))

    def or_launchers(self) -> "Interpreter":
        """This one or, if nothing can be known of it yet, the launcher's own as a guess."""
        return self if self.packages else Interpreter(sys.executable, _installed(sys.executable))

    def lacks(self, module: str, distribution: str | None = None) -> bool:
        """Whether a top-level module is surely missing."""
        if self.packages is None or (distribution or module) in self.packages.versions:
            return False
        return not _has_module(self.command, module)

    def check_needs(self, settings: Settings) -> None:
        for module, name in _BUILT_IN_NEEDS.items() if settings.script is None else ():
            if self.lacks(module, name):
                raise Refusal(f"The built-in loop needs {name}, which {self.command} lacks.")
        for logger in as_list(settings.logger):
            if self.lacks(logger):
                raise Refusal(
                    f"logger={logger} needs a package that {self.command} lacks.",
                    f"Install it: {self.command} -m pip install {logger}",
                )
