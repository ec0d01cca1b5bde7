"""One W&B run for all of a run's attempts."""

import hashlib
import os

import wandb

from snaplaunch.config.files import read_frozen
from snaplaunch.config.masking import Mask
from snaplaunch.config.schema import typed
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Outcome
from snaplaunch.runs.output import Output, Row


class WeightsAndBiases:
    def __init__(self, run: Run, first_step: int) -> None:
        self.first_step = first_step
        identity, config = run.identity(), read_frozen(run.config)
        self._settings = typed(config).tracker
        self._best = Output(run.output).weights("best")
        self._run = wandb.init(
            id=hashlib.sha256(f"{identity.name}/{identity.created}".encode()).hexdigest()[:16],
            resume="allow",
            name=identity.name,
            group=run.release_root().path.name if identity.swept else None,
            project=self._settings.project or os.environ.get("WANDB_PROJECT", "snaplaunch"),
            dir=run.output,
            settings=wandb.Settings(console="off", disable_git=True, silent=True),
        )
        mask = Mask.of(config, identity.masked, run.spec().secrets)
        self._run.config.update(mask.tree(config), allow_val_change=True)
        # W&B's own step may never go back, so ours is an axis of its own.
        self._run.define_metric("step")
        self._run.define_metric("*", step_metric="step")

    def log(self, row: Row) -> None:
        self._run.log(row)

    def flush(self) -> None:
        """W&B's own process sends the rows."""

    def finish(self, outcome: Outcome) -> None:
        if outcome == Outcome.FINISHED and self._settings.upload_best and self._best.exists():
            self._run.log_artifact(self._best, name=f"best-{self._run.id}", type="model")
        self._run.finish(exit_code=1 if outcome == Outcome.FAILED else 0)
