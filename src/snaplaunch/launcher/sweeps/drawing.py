"""The process that gives a TPE sweep's trials their points and configs, as slots take them.

It reads `[TRIAL, SUBMISSION]` from each line of its input. It answers with an empty string, or
with the reason why no point can be drawn at all.
"""

import json
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.common.processes import this_process
from snaplaunch.common.records import read_record, write_record
from snaplaunch.common.retrying import with_retries
from snaplaunch.common.wording import os_error
from snaplaunch.config.masking import callers_secrets
from snaplaunch.config.sweeps import Point, as_key, wheels_of
from snaplaunch.launcher.plan import PlannedRun, SweepRecipe
from snaplaunch.launcher.slurm_requests import SlurmRequests
from snaplaunch.launcher.sweeps import search, tpe
from snaplaunch.launcher.sweeps.pruning import direction, with_pruning
from snaplaunch.launcher.sweeps.trials import TrialPlanner, axes_of
from snaplaunch.launcher.writing import sweeps_a_secret, write_drawn
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Identity
from snaplaunch.slurm.observer import lock_run

_LOCK_TIMEOUT = 60


class Drawer:
    def __init__(self, root: Run, sweep: SweepRecipe) -> None:
        self._root, self.sweep = root, sweep
        requests = SlurmRequests(root.path, False, _ignore, asks_site=False)
        self._trials = TrialPlanner.of(root, sweep, requests, _ignore)  # the launch has warned
        axes = axes_of(root, sweep)
        self._samples = list(search.samples(sweep, axes).items())
        example = self._example()
        self._space = tpe.Space(wheels_of(axes, sweep.sweep.zip))
        metric, mode = example.config.settings.training.monitor, direction(example, "sweep.sampler")
        self._search = tpe.Search(self._space, metric, mode, sweep.sweep.seed)

    def _example(self) -> PlannedRun:
        """Plan any point. If all are refused, the fault is this machine's and not a point's."""
        return search.first_accepted(self._samples, lambda name, at: self._trials.plan(name, 0, at))

    def serve(self, trial: Run, submission: int) -> None:
        with lock_run(trial, this_process(), _LOCK_TIMEOUT):
            identity, history = trial.identity(), trial.history()
            if not identity.awaits_draw or history.submission.number != submission:
                return
            number = int(trial.path.name.rpartition("_")[2])
            point = self._recorded_point(trial, identity, number)
            identity = replace(identity, swept=point.values, awaits_draw=False)
            try:
                planned = self._trials.plan(trial.path.name, number, point)
                planned = with_pruning(planned, self.sweep.sweep)
            except Refusal as refusal:
                self._example()
                text = callers_secrets().text(" ".join(str(refusal).split("\n")))
                _record(trial, replace(identity, refusal=text))
                return
            assert planned.new
            new = replace(
                planned.new, identity=replace(planned.new.identity, created=identity.created)
            )
            history = history.with_submission(max_steps=planned.spec.max_steps)
            write_drawn(replace(planned, new=new, history=history), self._root)

    def _recorded_point(self, trial: Run, identity: Identity, number: int) -> Point:
        """Draw and record a point, and draw again if another job has just recorded the same."""
        others = [run for run in self._root.trial_runs() if run != trial]
        params = self._space.params(identity.swept) if identity.swept else None
        point = self._space.point(params) if params else None  # of a slot that was killed
        for _ in range(3):
            results = list(self._search.results(others))
            if point and as_key(point.values) not in {as_key(other.swept) for other in results}:
                break
            point = self._search.draw(number, results)
            _record(trial, replace(identity, swept=point.values))
        assert point
        return point


def _record(trial: Run, identity: Identity) -> None:
    write_record(trial.identity_file, identity, private=sweeps_a_secret(identity))


def _ignore(warning: str) -> None:
    pass


def main(root: Run) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # the project's hooks may print
    drawer = None

    def serve(name: str, submission: int) -> None:
        nonlocal drawer
        sweep = read_record(root.launch_file, SweepRecipe)  # a resume may have changed it
        if drawer is None or drawer.sweep != sweep:
            drawer = Drawer(root, sweep)
        drawer.serve(Run(root.trials / name), submission)

    for line in sys.stdin:
        try:
            with_retries(partial(serve, *json.loads(line)))
            problem = ""
        except Refusal as refusal:
            problem = callers_secrets().text(str(refusal))
        except OSError as error:
            problem = f"{os_error(error, root.path)}."
        print(json.dumps(problem), file=replies)


if __name__ == "__main__":
    main(Run(Path(sys.argv[1])))
