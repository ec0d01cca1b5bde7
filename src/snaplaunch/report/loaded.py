"""Runs with their settings and metrics, as `load_runs`, `compare` and `report` have them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from snaplaunch.report.evaluations import FollowUp, follow_ups_of
from snaplaunch.report.objectives import Objective, objectives_of
from snaplaunch.report.settings import Configured, differing_settings
from snaplaunch.runs.folder import Run
from snaplaunch.runs.output import Output, Row
from snaplaunch.runs.state import Status


@dataclass(frozen=True)
class LoadedRun:
    """`name`, `path`, `state`, `config`, `settings`, `metrics` and `summary` are public."""

    name: str
    path: Path = field(repr=False)
    state: str
    config: dict[str, Any] = field(repr=False)  # nested, as in experiment_config.yaml
    settings: dict[str, Any]  # the dotted keys that differ among the runs that were loaded with it
    configured: Configured = field(repr=False, compare=False)
    follow_ups: list[FollowUp] = field(repr=False, compare=False)

    def metrics(self, *, whole_history: bool = False) -> list[dict[str, Any]]:
        """Read its metric rows afresh. `whole_history` adds those from before `init_from`."""
        return list(self.rows(whole_history=whole_history))

    def summary(self) -> dict[str, Any]:
        """One flat row: its name, state, step and settings, and the last value of each metric."""
        last = _latest(self.rows()) | {
            name: objective.value for name, objective in self.objectives.items()
        }
        for follow_up in self.follow_ups:
            last |= _latest(follow_up.rows())
        step = self.configured.status.step
        fields = {"name": self.name, "state": self.state, "step": step, **self.settings}
        return fields | {
            f"metrics.{name}" if name in fields else name: math.nan if value is None else value
            for name, value in last.items()
        }

    @cached_property
    def objectives(self) -> dict[str, Objective]:
        """The values that it returned to a search. A name that it also logged gets a prefix."""
        found = objectives_of(Run(self.path))
        logged = _latest(self.rows()) if found else {}
        return {
            f"returned:{name}" if name in logged else name: objective
            for name, objective in found.items()
        }

    def rows(self, *, whole_history: bool = False) -> Iterator[Row]:
        run = Run(self.path)
        return run.whole_history() if whole_history else Output(run.output).rows()


def load(statuses: Sequence[Status]) -> list[LoadedRun]:
    runs = [Configured.of(status) for status in statuses]
    follow_ups = follow_ups_of(runs)
    return [
        LoadedRun(
            name=run.status.identity.name,
            path=run.status.run.path,
            state=str(run.status.state),
            config=run.config,
            settings=settings,
            configured=run,
            follow_ups=follow_ups.get(Run(run.status.run.path.resolve()), []) if follow_ups else [],
        )
        for run, settings in zip(runs, differing_settings(runs), strict=True)
    ]


def _latest(rows: Iterable[Row]) -> Row:
    return {name: value for row in rows for name, value in row.items() if name != "step"}
