"""The adapter for Lightning's `Trainer`.

Its callbacks come too early or too late to save between two steps, and its own resume is inexact.
So this file wraps private parts of it, all of which `_NEEDED` lists.
"""

import inspect
import io
import math
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from snaplaunch import client
from snaplaunch.adapters.fit import Fit
from snaplaunch.adapters.fit_state import FitState, State
from snaplaunch.adapters.rank import AdaptedRank, adapted_rank, validating
from snaplaunch.adapters.scalars import ignoring_errors_at_a_stop
from snaplaunch.checkpoints import pickled
from snaplaunch.ranks.patching import Call, lacking, skip, wrap

_NEEDED = (
    "_checkpoint_connector._loaded_checkpoint",
    "_checkpoint_connector.dump_checkpoint",
    "_checkpoint_connector.restore_callbacks",
    "_checkpoint_connector.restore_datamodule",
    "_checkpoint_connector.restore_model",
    "_checkpoint_connector.restore_optimizers_and_schedulers",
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
    "fit_loop.epoch_loop.val_loop.run",
)
_SAVED_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy")
_TUNERS = ("LearningRateFinder", "BatchSizeFinder")
_HYPER_PARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")


def adapt(module: Any) -> None:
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


class LightningState(FitState):
    framework = "Lightning"
    weights_key, optimizers_key, schedulers_key = "state_dict", "optimizer_states", "lr_schedulers"
    spared = ("_metric_attributes", "_current_fx_name")

    def __init__(self, rank: AdaptedRank, trainer: Any, package: Any) -> None:
        super().__init__(rank)
        self._trainer, self._package = trainer, package
        self._loop, self._connector = trainer.fit_loop, trainer._checkpoint_connector

    def is_theirs(self, kind: type) -> bool:
        return kind.__module__.startswith(f"{self._package.__name__}.")

    def model(self) -> nn.Module:
        module: nn.Module = self._trainer.lightning_module
        return module

    def device(self) -> torch.device:
        device: torch.device = self._trainer.strategy.root_device
        return device

    def wrapped_model(self) -> nn.Module:
        module: nn.Module = self._trainer.strategy.model
        return module

    def optimizers(self) -> list[Optimizer]:
        return list(self._trainer.optimizers)

    def schedulers_state(self) -> list[State]:
        return [config.scheduler.state_dict() for config in self._trainer.lr_scheduler_configs]

    def helpers(self) -> dict[str, object]:
        """Leave out Lightning's own callbacks, which have a state_dict and hold clocks."""
        return {
            f"callback.{number}": callback
            for number, callback in enumerate(self._trainer.callbacks)
            if not any(self.is_theirs(kind) for kind in type(callback).__mro__[:-2])
        }

    def shared_state(self) -> State:
        state: State = self._connector.dump_checkpoint(False)
        for key in state.keys() & _HYPER_PARAMETERS:
            if pickled.unpicklable(state[key]):
                del state[key]
        return state

    def own_state(self) -> State:
        """Return this epoch's logged values, which callbacks and schedulers will act on."""
        logs, model, packed = self._trainer._logger_connector, self.model(), io.BytesIO()
        names = {id(lasting): name for name, lasting in self._lasting().items()}
        pickler = type(
            "Pickler", (pickle.Pickler,), {"persistent_id": lambda _, value: names.get(id(value))}
        )
        pickler(packed).dump(dict(self._loop.epoch_loop._results))
        # Without automatic optimization, one optimizer may be collecting while another has stepped.
        waiting = () if model.automatic_optimization else model.named_parameters()
        return {
            "results": packed.getvalue(),
            "logs": (logs._callback_metrics, logs._logged_metrics, logs._first_loop_iter),
            "should_stop": self._trainer.should_stop,
            "fetched": self._loop._data_fetcher.fetched,
            "reloaded": self._loop._last_train_dl_reload_epoch,
            "gradients": {name: parameter.grad for name, parameter in waiting},
        }

    def _lasting(self) -> dict[str, object]:
        """Return, by name, the objects that logged results refer to and a resume builds anew."""
        return {"strategy": self._trainer.strategy} | {
            f".{name}": module for name, module in self.model().named_modules()
        }

    def load(self, shared: State, own: State, *, had_ended: bool) -> None:
        connector, logs, loop = self._connector, self._trainer._logger_connector, self._loop
        connector._loaded_checkpoint = shared
        if not had_ended:  # no hook has run since the first time
            connector.restore_model()
            connector.restore_datamodule()
            connector.restore_callbacks()
        connector.restore_precision_plugin_state()
        connector.restore_optimizers_and_schedulers()
        connector._loaded_checkpoint = {}
        self.load_counters(shared)
        lasting = self._lasting()
        reader = type(
            "Reader", (pickle.Unpickler,), {"persistent_load": lambda _, name: lasting[name]}
        )
        loop.epoch_loop._results.clear()
        dict.update(loop.epoch_loop._results, reader(io.BytesIO(own["results"])).load())
        logs._callback_metrics, logs._logged_metrics, logs._first_loop_iter = own["logs"]
        self._trainer.should_stop, loop._last_train_dl_reload_epoch = (
            own["should_stop"],
            own["reloaded"],
        )
        if not had_ended:  # more than we have replayed, if the run began at a `ckpt_path`
            loop._data_fetcher.fetched = own["fetched"]
        for name, gradient in own["gradients"].items():
            self.model().get_parameter(name).grad = gradient

    def load_weights(self, shared: State) -> None:
        self._connector._loaded_checkpoint = shared
        self._connector.restore_model()
        self._connector._loaded_checkpoint = {}

    def load_counters(self, saved: State) -> None:
        """Restore the loops' counters. `load_state_dict` would switch on Lightning's own resume."""
        pending = [("", self._loop)]
        for prefix, loop in pending:
            loop._load_from_state_dict(saved["loops"]["fit_loop"], prefix)
            inner = (
                item for item in vars(loop).items() if hasattr(item[1], "_load_from_state_dict")
            )
            pending += [(f"{prefix}{name}.", child) for name, child in inner]


class LightningFit(Fit):
    state: LightningState

    def __init__(self, rank: AdaptedRank, description: str, trainer: Any, package: Any) -> None:
        super().__init__(rank, description, LightningState(rank, trainer, package))
        self._trainer, self._package = trainer, package
        self._loop, self._connector = trainer.fit_loop, trainer._checkpoint_connector
        self._is_prepared = False

    def attach(self) -> None:
        self._wrap(self._connector, "resume_start", self._read_checkpoint)
        self._wrap(self._loop, "run", self._run)
        self._wrap(self._loop.epoch_loop, "advance", self._advance)
        self._wrap(self._trainer._logger_connector, "log_metrics", self._log_metrics)
        self._wrap(self._trainer.strategy, "validation_step", self.evaluating)
        self._wrap(self._loop.epoch_loop.val_loop, "run", validating)
        self._wrap(self._trainer, "save_checkpoint", self.saving)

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
            if trainer.reload_dataloaders_every_n_epochs:
                self.rank.caveat("it reloads its loaders, which a resume does in the middle too.")
        if self.state.saved:
            self._connector._loaded_checkpoint, self._connector._ckpt_path = self.state.saved, None
            self._wrap(self._connector, "restore_training_state", self._set_counters)
            self._keep_checkpoint_folders()
        else:
            original(*args, **options)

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

    def _set_counters(self, original: Call) -> None:
        """Restore the counters, so that start-up hooks see the saved epoch as about to begin."""
        assert self.state.saved
        self.state.load_counters(self.state.saved)
        progress = self._loop.epoch_progress
        for count in (progress.total, progress.current) if not self.had_ended else ():
            count.ready = count.started = count.processed

    def _start_epoch(self, original: Call, loader: Any) -> Any:
        if loader is self._loop._combined_loader:
            self.state.loaders.begin_epoch(loader.flattened)
        return original(loader)

    def _run(self, original: Call) -> None:
        if self.had_ended:
            self.pass_over()
        else:
            original()
            self.finish()

    def _advance(self, original: Call, batches: Iterator[Any]) -> None:
        loop = self._loop.epoch_loop
        is_first = loop.batch_progress.current.ready == 0
        if is_first or not loop._should_accumulate() or not self.rank.in_loop:
            self.boundary(batches)
        else:
            self.working()
        self.state.loaders.fetching(1, looks_ahead=self._loop._data_fetcher.length is None)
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
