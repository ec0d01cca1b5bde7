"""The adapter for Lightning's `Trainer`.

Its callbacks come too early or too late to save between two steps, and its own resume is inexact.
So this file and `lightning_state` use private parts of it, which `_NEEDED` lists.
"""

import inspect
import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from snaplaunch import client
from snaplaunch.adapters.fit_state import State
from snaplaunch.adapters.lightning_state import LightningState
from snaplaunch.adapters.rank import AdaptedRank, adapted_rank, follow_loaders, validating
from snaplaunch.adapters.scalars import ignoring_errors_at_a_stop
from snaplaunch.adapters.trainer_fit import TrainerFit
from snaplaunch.ranks import tracer
from snaplaunch.ranks.patching import Call, ignoring_errors, lacking, skip, wrap, wrapping

_NEEDED = (
    "_checkpoint_connector._loaded_checkpoint",
    "_checkpoint_connector.dump_checkpoint",
    "_checkpoint_connector.restore_callbacks",
    "_checkpoint_connector.restore_datamodule",
    "_checkpoint_connector.restore_lr_schedulers",
    "_checkpoint_connector.restore_optimizers",
    "_checkpoint_connector.restore_precision_plugin_state",
    "_checkpoint_connector.restore_training_state",
    "_checkpoint_connector.resume_start",
    "_logger_connector._callback_metrics",
    "_logger_connector._first_loop_iter",
    "_logger_connector._logged_metrics",
    "_logger_connector.log_metrics",
    "_signal_connector.register_signal_handlers",
    "fit_loop._combined_loader",
    "fit_loop._data_fetcher",
    "fit_loop._data_source.instance",
    "fit_loop._last_train_dl_reload_epoch",
    "fit_loop._load_from_state_dict",
    "fit_loop.epoch_loop._results",
    "fit_loop.epoch_loop._should_accumulate",
    "fit_loop.epoch_loop.advance",
    "fit_loop.epoch_loop.on_run_start",
    "fit_loop.epoch_loop.val_loop._data_source.instance",
    "fit_loop.epoch_loop.val_loop.run",
    "fit_loop.on_advance_start",
    "fit_loop.on_run_end",
    "fit_loop.on_run_start",
    "fit_loop.setup_data",
    "strategy._lightning_optimizers",
)
_SAVED_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy")
_TUNERS = ("LearningRateFinder", "BatchSizeFinder")


def adapt(module: Any) -> None:
    follow_loaders()
    wrap(module.Trainer, "fit", _fit)
    for name in ("validate", "test"):
        wrap(module.Trainer, name, _evaluate)


def _fit(original: Call, trainer: Any, *args: Any, **options: Any) -> Any:
    rank = adapted_rank()
    if (
        rank is None
        or rank.in_loop
        or any(getattr(callback, "_early_exit", 0) for callback in trainer.callbacks)
    ):
        return original(trainer, *args, **options)  # the last is a trial run of a `Tuner`
    package = sys.modules[original.__module__.removesuffix(".trainer.trainer")]
    name = f"Lightning {package.__version__}"
    if not package.__version__.startswith("2.") or lacking(trainer, *_NEEDED):
        rank.cannot_save(f"{name} is beyond the adapter")
    elif hasattr(trainer.strategy.launcher, "_start_method"):
        rank.cannot_save("it starts processes of its own, as strategy='ddp' would not")
    else:
        fit = LightningFit(rank, f"Trainer.fit of {name}", trainer, package)
        with fit.running():
            fit.attach()
            return original(trainer, *args, **options)
    client.keeper = None  # so the metrics are copied from its loggers
    return original(trainer, *args, **options)


def _evaluate(original: Call, trainer: Any, *args: Any, **options: Any) -> Any:
    results = validating(original, trainer, *args, **options)
    if rank := adapted_rank():
        for values in results or ():
            rank.log(values, is_evaluation=True)
    return results


class LightningFit(TrainerFit):
    state: LightningState

    def __init__(self, rank: AdaptedRank, description: str, trainer: Any, package: Any) -> None:
        super().__init__(rank, description, LightningState(rank, trainer, package))
        self._trainer, self._package = trainer, package
        self._loop, self._connector = trainer.fit_loop, trainer._checkpoint_connector
        self._is_prepared = self._is_set_up = False
        self._places: Sequence[State] = ()

    def attach(self) -> None:
        self._wrap(self._connector, "resume_start", self._read_checkpoint)
        self._wrap(self._loop, "on_run_start", self._begin_training)
        self._wrap(self._loop, "on_run_end", self._end_training)
        self._wrap(self._loop.epoch_loop, "advance", self._advance)
        self._wrap(self._trainer._logger_connector, "log_metrics", self._log_metrics)
        self._wrap(self._trainer.strategy, "validation_step", self.evaluating)
        self._wrap(self._loop.epoch_loop.val_loop, "run", validating)
        self._wrap(self._trainer, "save_checkpoint", self.saving)
        if self.rank.forked:
            self._wrap(self._trainer.strategy, "remove_checkpoint", self._remove_if_own)
        if self.rank.spec.is_rehearsal and self._trainer.limit_val_batches:
            self._trainer.limit_val_batches = 2

    def _remove_if_own(self, original: Call, filepath: Any) -> None:
        """A fork's callbacks remember the old run's files, which may be in a folder of both."""
        is_local = os.path.exists(filepath)
        if not is_local or os.path.getmtime(filepath) > self.rank.run.identity().created:
            original(filepath)

    def _read_checkpoint(self, original: Call, *args: Any, **options: Any) -> None:
        """Load our checkpoint in preference to `ckpt_path`. The ranks and model exist by now."""
        trainer = self._trainer
        if self._is_prepared:  # a callback loads a checkpoint of its own
            original(*args, **options)
            return
        self._is_prepared = True
        if obstacle := self._obstacle():
            self.only_watch(obstacle)
        else:
            dataset = getattr(self._loop._data_source.instance, "dataset", None)
            self.prepare(dataset, [trainer.max_epochs, trainer.max_steps])
        if self.saves:
            self._wrap(trainer._signal_connector, "register_signal_handlers", skip)
            self._wrap(self._package.utilities.CombinedLoader, "__iter__", self._start_epoch)
            self._wrap(self._loop, "setup_data", self._make_loaders)
            self.take_first_weights()
        if not self.state.saved:
            original(*args, **options)
            self.state.began_from_a_file = bool(self._connector._loaded_checkpoint)
            return
        # Set-up gets what it got the first time, which is not the script's own newest checkpoint.
        path = next(iter([*args, *options.values()]), None)
        self.state.began_from_a_file = self.state.own["framework"].get("began_from_a_file", False)
        if self.state.began_from_a_file and path and os.path.exists(path):
            original(*args, **options)
        self._connector._ckpt_path = None
        self._wrap(self._connector, "restore_training_state", skip)
        self._wrap(self._loop, "on_advance_start", self._begin_epoch_again)
        self._wrap(self._loop.epoch_loop, "on_run_start", self._without_iterator)
        if self.origin and (self.origin.manifest.ranks == 1) != (trainer.world_size == 1):
            self._wrap(self._loop.epoch_loop._results, "log", self._log_in_new_layout)

    def _log_in_new_layout(
        self, original: Call, hook: str, name: str, *args: Any, **options: Any
    ) -> None:
        """Lightning drops `sync_dist` on one rank, and would refuse a value that had another."""
        if (result := self._loop.epoch_loop._results.get(f"{hook}.{name}")) is not None:
            result.meta.sync.should = options["sync_dist"]
        original(hook, name, *args, **options)

    def _obstacle(self) -> str | None:
        trainer = self._trainer
        strategy = next(
            kind for kind in type(trainer.strategy).__mro__ if self.state.is_theirs(kind)
        )
        if strategy.__name__ not in _SAVED_STRATEGIES:
            return f"it uses {type(trainer.strategy).__name__}"
        kinds = {kind.__name__ for callback in trainer.callbacks for kind in type(callback).__mro__}
        if tuners := kinds.intersection(_TUNERS):
            return f"it uses {min(tuners)}"
        if "dataloader_iter" in inspect.signature(self.state.model().training_step).parameters:  # type: ignore[arg-type]
            return "its training_step takes dataloader_iter"
        return None

    def _keep_checkpoint_folders(self) -> None:
        """Keep the callbacks' folders. In each attempt's new logger folder they forget the best."""
        assert self.state.saved
        for callback in self._trainer.checkpoint_callbacks:
            folder = self.state.saved["callbacks"].get(callback.state_key, {}).get("dirpath")
            if folder and Path(folder).is_relative_to(self.rank.run.path):
                callback.dirpath = folder

    def _begin_training(self, original: Call) -> None:
        original()
        self._shorten_epochs()
        self.end_set_up(self._rebuild)
        self._is_set_up = True

    def _shorten_epochs(self) -> None:
        """In a rehearsal, end each epoch after a few steps, and validate then."""
        trainer, loop = self._trainer, self._loop
        if not self.rank.spec.is_rehearsal:
            return
        batches = tracer.EPOCH * trainer.accumulate_grad_batches
        if loop.max_batches > batches and loop.max_epochs not in (None, -1):
            loop.max_epochs = max(loop.max_epochs, tracer.EPOCHS)
        loop.max_batches = min(loop.max_batches, batches)
        trainer.val_check_batch = min(trainer.val_check_batch or math.inf, loop.max_batches)
        trainer.check_val_every_n_epoch, trainer._val_check_time_interval = 1, None

    def _make_loaders(self, original: Call) -> None:
        if self._is_set_up and self._loop._should_reload_train_dl:
            with self.state.reloading():
                original()
            self._shorten_epochs()
        else:
            original()

    def _rebuild(self) -> None:
        assert self.state.saved
        self._keep_checkpoint_folders()
        if self.state.own.get("reload"):
            self.state.load_counters(self.state.saved)
            self._loop.epoch_progress.current.processed = self.state.own["framework"]["reloaded"]
            self._loop._combined_loader = None
            with self.state.reloading():
                self._loop.setup_data()
            self._shorten_epochs()

    def _begin_epoch_again(self, original: Call) -> None:
        """Run the hooks that begin an epoch for what they open. Their effects are saved already."""
        if self.had_ended:
            raise StopIteration  # which ends Lightning's loop
        owners = [*self._trainer.callbacks, self.state.model()] if self.state.saved else []
        with ignoring_errors(owners, "on_train_epoch_start"):
            original()

    def _without_iterator(self, original: Call, fetcher: Any) -> None:
        """Start no workers for an iterator that `open_epoch` will replace."""
        with ExitStack() as patches:
            if self.state.saved:
                patches.enter_context(wrapping(type(fetcher), "__iter__", lambda _, same: same))
            original(fetcher)

    def open_epoch(self, places: Sequence[State]) -> Iterator[Any]:
        self._places = places
        iterator: Iterator[Any] = iter(self._loop._data_fetcher)
        return iterator

    def _start_epoch(self, original: Call, combined: Any) -> Any:
        if combined is not self._loop._combined_loader:
            return original(combined)
        theirs, places, self._places = combined._flattened, self._places, ()
        combined._flattened = self.begin_epoch(theirs, places)
        try:
            return original(combined)
        finally:
            combined._flattened = theirs

    def _end_training(self, original: Call) -> None:
        self.finish()
        original()

    def _advance(self, original: Call, batches: Iterator[Any]) -> None:
        loop = self._loop.epoch_loop
        is_first = loop.batch_progress.current.ready == 0
        if is_first or not loop._should_accumulate() or not self.rank.in_loop:
            self.boundary()
        else:
            self.working()
        self.fetching(1)
        original(batches)
        self.step_ended()

    def _log_metrics(self, original: Call, metrics: State, *args: Any, **options: Any) -> None:
        if metrics and not self._trainer.sanity_checking:
            self.log(metrics)
        ignoring_errors_at_a_stop(original, metrics, *args, **options)

    @property
    def step(self) -> int:
        return int(self._loop.epoch_loop.global_step)

    def last_step(self) -> int:
        trainer = self._trainer
        if (
            trainer.max_epochs == -1
            or not self.state.model().automatic_optimization
            or self.had_ended
        ):
            return self.step if self.had_ended else max(0, trainer.max_steps)
        steps = trainer.estimated_stepping_batches
        return max(0, int(steps)) if math.isfinite(steps) else 0
