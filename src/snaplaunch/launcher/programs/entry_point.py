"""The launcher's interface to the program that the ranks start."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

from snaplaunch.common.errors import Warn
from snaplaunch.config.compose import Config
from snaplaunch.config.tree import Tree
from snaplaunch.environments.packages import Interpreter
from snaplaunch.launcher.sources.code import CodeSource
from snaplaunch.runs.spec import ScriptSpec


@dataclass(frozen=True)
class Start:
    """How the ranks are started."""

    arguments: list[str]  # of the interpreter, or of the shell
    folder: str = "."
    shell: list[str] = field(default_factory=list)
    app_config: Tree | None = None  # a Hydra application's composed config
    tasks: str = ""  # these two are as in `ScriptSpec`
    has_header: bool = False
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class EntryPoint(ABC):
    """The built-in loop, a script or a Hydra application. Each check may raise Refusal."""

    config: Config

    @abstractmethod
    def check(self) -> None: ...

    @abstractmethod
    def check_interpreter(self, interpreter: Interpreter) -> None: ...

    @abstractmethod
    def check_origin(self, origin: Path, warn: Warn) -> None:
        """Check `origin`, the checkpoint or the file that `init_from` names."""

    @abstractmethod
    def start(self, source: CodeSource, interpreter: Interpreter, warn: Warn) -> Start: ...

    def script_spec(self, start: Start) -> ScriptSpec:
        return ScriptSpec()
