"""What every backend provides."""

from abc import ABC, abstractmethod

from snaplaunch.common.terminal import Terminal
from snaplaunch.launcher.plan import Plan
from snaplaunch.launcher.writing import Undo


class Backend(ABC):
    """Starts a plan's runs: in this process, side by side on this machine, or through Slurm."""

    commands: list[list[str]]
    """The commands to run. JOB1, JOB2 and so on are placeholders for Slurm's job ids."""

    may_be_refused = False
    """Whether starting can fail in a way that should roll the whole launch back."""

    @abstractmethod
    def start(self, plan: Plan, undo: Undo, terminal: Terminal) -> int:
        """Run the commands, and return the launch's exit status."""
