"""What a session starts from: nothing, the run's own checkpoint, or `init_from`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from snaplaunch.checkpoints import single_file, weights
from snaplaunch.checkpoints.manifest import MANIFEST_FILE, SHARDED, Manifest, is_checkpoint
from snaplaunch.checkpoints.team import Team
from snaplaunch.common.records import read_record
from snaplaunch.runs.failures import SetupError
from snaplaunch.training.gradients import Saved
from snaplaunch.training.parallel import buffers


@dataclass(frozen=True)
class Origin:
    shared: dict[str, Any] = field(default_factory=dict)
    per_rank: list[dict[str, Any]] = field(default_factory=list)
    manifest: Manifest | None = None  # None if only weights carry over
    is_own: bool = False
    gradients: Saved | None = None
    beside: dict[str, Any] | None = None  # what `Beside` has saved

    @classmethod
    def checkpoint(
        cls, path: Path, team: Team, *, is_own: bool, weights_only: bool = False
    ) -> "Origin":
        manifest = read_record(path / MANIFEST_FILE, Manifest)
        if manifest.fit:
            raise SetupError(
                f"A session cannot go on from a checkpoint of {manifest.fit.framework}."
            )
        if manifest.format == SHARDED:
            from snaplaunch.checkpoints import sharded

            state = sharded.read(path)
        else:
            state = single_file.read(path)
        if weights_only:
            return cls(state["shared"])
        buffers.take_own(state["shared"], state.get("buffers", []), team)
        rest = state.get("gradients"), state.get("beside")
        return cls(state["shared"], state["per_rank"], manifest, is_own, *rest)

    @classmethod
    def initial(cls, folder: Path, team: Team, weights_only: bool) -> "Origin":
        if is_checkpoint(folder):
            return cls.checkpoint(folder, team, is_own=False, weights_only=weights_only)
        return cls({"model": weights.read(next(folder.glob("weights*")))})
