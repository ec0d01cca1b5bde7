"""The settings of several runs side by side, with secrets masked."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from snaplaunch.common.errors import Refusal
from snaplaunch.common.wording import show
from snaplaunch.config.masking import Mask, recorded_secrets
from snaplaunch.config.shown import NAMING, shown_config
from snaplaunch.config.tree import Tree, flatten
from snaplaunch.runs.state import Status

_LONG = 30  # characters of script_args
_OPTION = re.compile(r"--?[A-Za-z][\w.-]*")

NOT_OF_THE_RESULT = (
    *("slurm", "executor", "job_sequence_length", "sbatch_args", "srun_args", "use_qos"),
    *("signal_lead_seconds", "logger", "tracker", "config_file", "env.freeze_packages"),
)
"""Keys that say how a run was scheduled and watched, and do not make it another experiment."""


@dataclass(frozen=True)
class Configured:
    status: Status
    config: Tree  # empty if it cannot be read

    @classmethod
    def of(cls, status: Status) -> "Configured":
        try:
            config = shown_config(status)
        except Refusal:
            config = {}
        return cls(status, config)

    @cached_property
    def mask(self) -> Mask:
        return Mask.of(self.config, self.status.masked, recorded_secrets(self.status))

    def shown(self, key: str, value: object) -> object:
        """Return a setting with its secrets masked.

        Collecting a run's secrets is slow, and a number outside `env` is masked by its key alone.
        """
        by_key_alone = isinstance(value, int | float) and not key.startswith("env.")
        return (Mask(self.status.masked) if by_key_alone else self.mask).value(key, value)


def differing_settings(runs: Sequence[Configured]) -> list[Tree]:
    """For each run, its values of the keys that are not the same in all."""
    flat = [flatten(run.config) for run in runs]
    readable = [values for values in flat if values]
    keys = [
        key
        for key in {key: None for values in readable for key in values}
        if key not in NAMING and len({repr(values.get(key)) for values in readable}) > 1
    ]
    return [
        {key: run.shown(key, values[key]) for key in keys if key in values}
        for run, values in zip(runs, flat, strict=True)
    ]


def as_cells(settings: Sequence[Tree]) -> list[dict[str, str]]:
    """Format the runs' settings. Long `script_args` are cut to the words that differ."""
    keys = {key: None for values in settings for key in values}
    cells = [
        {key: show(values[key]) if key in values else "" for key in keys} for values in settings
    ]
    if any(len(row.get("script_args", "")) > _LONG for row in cells):
        options = [_options(values.get("script_args", [])) for values in settings]
        shared = set(options[0]).intersection(*options)
        short = [" ".join(word for word in own if word not in shared) for own in options]
        if len(set(short)) == len({row["script_args"] for row in cells}):  # not only their order
            cells = [row | {"script_args": text} for row, text in zip(cells, short, strict=True)]
    return cells


def _options(arguments: object) -> list[str]:
    """Split arguments into words, with each option joined to the value after it."""
    words = list(map(show, arguments)) if isinstance(arguments, list) else str(arguments).split()
    options: list[str] = []
    for before, word in zip(["", *words], words, strict=False):
        if _OPTION.fullmatch(before) and not _OPTION.match(word):
            options[-1] += f" {word}"
        else:
            options.append(word)
    return options
