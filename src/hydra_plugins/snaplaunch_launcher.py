"""`hydra/launcher=snaplaunch`. Every Hydra application imports this, so it imports little."""

import sys
from collections.abc import Sequence
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from omegaconf import DictConfig, OmegaConf


class SnapLauncher(Launcher):
    def __init__(self, **keys: Any) -> None:
        """Ignore the keys. They are read later from the whole config, which they may refer to."""

    def setup(self, *, config: DictConfig, task_function: Any, **others: Any) -> None:
        from snaplaunch.launcher.programs.from_hydra import HandOver

        self._hand_over = HandOver(config, task_function)

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> list[JobReturn]:
        return self._hand_over.launch(job_overrides, initial_job_idx)


_node = OmegaConf.create({"_target_": f"{__name__}.SnapLauncher", "_recursive_": False})
OmegaConf.set_struct(_node, False)  # so that no key needs a +
ConfigStore.instance().store("snaplaunch", _node, "hydra/launcher", provider="snaplaunch")

if "hydra/launcher=snaplaunch" in sys.argv and not any(
    word in ("-m", "--multirun", "--cfg", "-c") or word.startswith("hydra.mode=")
    for word in sys.argv
):
    print("snaplaunch: warning: Hydra uses its launcher only with -m.", file=sys.stderr)
