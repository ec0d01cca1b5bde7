"""What the ranks start, as the launcher knows it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

from snaplaunch.config.compose import Config
from snaplaunch.config.tree import Tree
from snaplaunch.environments.packages import Interpreter
from snaplaunch.launcher.source import Source, Warn
from snaplaunch.runs.spec import ScriptSpec


@dataclass(frozen=True)
class Start:
    """How the ranks are started."""

    arguments: list[str]  # of the interpreter, or of the shell
    folder: str = "."
    shell: list[str] = field(default_factory=list)
    app_config: Tree | None = None  # what a Hydra application makes of the arguments


@dataclass(frozen=True)
class EntryPoint(ABC):
    """What the ranks start from a source: the built-in loop, or a script. Each check may refuse."""

    config: Config

    @abstractmethod
    def check(self) -> None: ...

    @abstractmethod
    def check_interpreter(self, interpreter: Interpreter) -> None: ...

    @abstractmethod
    def check_origin(self, origin: Path, warn: Warn) -> None:
        """`origin` is the checkpoint or the file of `init_from`."""

    @abstractmethod
    def start(self, source: Source, interpreter: Interpreter, warn: Warn) -> Start: ...

    def script_spec(self, start: Start) -> ScriptSpec:
        return ScriptSpec()
