"""A trial's runner follows its metric, and judges it at each rung. No other process takes part."""

from collections.abc import Callable

from snaplaunch.common.records import write_record
from snaplaunch.runs import pruning
from snaplaunch.runs.folder import Run
from snaplaunch.runs.metrics.rows import follow_rows
from snaplaunch.runs.output import Output
from snaplaunch.runs.pruning import Rung, Rungs
from snaplaunch.runs.spec import Pruning


class Pruner:
    def __init__(self, trial: Run, rule: Pruning, say: Callable[[str], None]) -> None:
        self._trial, self._rule, self._say = trial, rule, say
        self._rungs = pruning.rungs_of(trial)
        self._offset = 0  # in the file of metrics
        self._names: set[str] = set()
        self._last_step = 0  # of the metric

    @property
    def has_stopped(self) -> bool:
        return not all(rung.goes_on for rung in self._rungs)

    def poll(self) -> None:
        """Judge each rung by the first value that was logged at its step or later."""
        if not self._pending():
            return
        rows, offset = follow_rows(Output(self._trial.output).metrics, self._offset)
        self._names.update(*rows)
        for row in (row for row in rows if self._rule.metric in row):
            self._last_step = row["step"]
            if passed := [due for due in self._pending() if due <= row["step"]]:
                self._record(self._judge(passed[-1], row[self._rule.metric]))  # once for each value
        self._offset = offset  # after an error, the next poll reads these rows again

    def _pending(self) -> list[int]:
        last = max((rung.step for rung in self._rungs), default=0)
        return [] if self.has_stopped else [step for step in self._rule.steps if step > last]

    def _judge(self, step: int, value: float | None) -> Rung:
        siblings = self._trial.release_root().trial_runs()
        others = [
            rung.value
            for trial in siblings
            if trial.path.name != self._trial.path.name
            for rung in pruning.rungs_of(trial)
            if (rung.step, rung.metric) == (step, self._rule.metric) and rung.value is not None
        ]
        return pruning.judge(self._rule, step, value, others)

    def _record(self, rung: Rung) -> None:
        write_record(self._trial.rungs_file, Rungs([*self._rungs, rung]))
        self._rungs.append(rung)
        if not rung.goes_on:
            self._say(f"sweep.prune={self._rule.name}: {rung}.")

    def trouble(self) -> str:
        """Return why a finished trial was never judged, or an empty string if it was."""
        if self._rungs:
            return ""
        metric, logged = self._rule.metric, ", ".join(sorted(self._names - {"step"})) or "nothing"
        if metric in self._names:
            return (
                f"sweep.prune did nothing: {metric} was last logged as step {self._last_step}, "
                f"and sweep.prune_steps starts at {self._rule.steps[0]}."
            )
        return f"sweep.prune did nothing: training.monitor is {metric}, but it logged {logged}."
