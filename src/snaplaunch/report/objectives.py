"""What a Hydra application returned to a search such as Optuna's, and which way that searched."""

import math
from dataclasses import dataclass

from snaplaunch.common.errors import Refusal
from snaplaunch.config.files import read_frozen
from snaplaunch.config.tree import lookup
from snaplaunch.runs.folder import Run
from snaplaunch.runs.metrics.metric_names import Mode

_MODES: dict[str, Mode] = {"minimize": "min", "maximize": "max"}


@dataclass(frozen=True)
class Objective:
    value: float | None  # None if it is not finite
    mode: Mode | None


def objectives_of(run: Run) -> dict[str, Objective]:
    returned = run.objectives()
    modes = dict(enumerate(_modes(run))) if returned else {}
    return {
        name: Objective(value if math.isfinite(value) else None, modes.get(at))
        for at, (name, value) in enumerate(returned.items())
    }


def _modes(run: Run) -> list[Mode | None]:
    """Read the sweeper's directions from the record that Hydra writes for each job."""
    try:
        told = lookup(read_frozen(run.output / ".hydra" / "hydra.yaml"), "hydra.sweeper.direction")
    except Refusal:
        return []
    return [
        _MODES.get(str(direction)) for direction in (told if isinstance(told, list) else [told])
    ]
