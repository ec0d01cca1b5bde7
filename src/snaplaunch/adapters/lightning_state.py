"""The state of one call of Lightning's `Trainer.fit`."""

import io
import pickle
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from snaplaunch.adapters.fit_checkpoints import ResumePoint
from snaplaunch.adapters.fit_state import FitState, State, by_class
from snaplaunch.adapters.rank import AdaptedRank
from snaplaunch.checkpoints import pickled
from snaplaunch.ranks.capture.baseline import Views
from snaplaunch.ranks.patching import wrapping

_HYPER_PARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_OF_THE_LOGGER = ("_metric_attributes", "_current_fx_name")  # attributes that it gives the model


class LightningState(FitState):
    framework = "Lightning"
    weights_key, optimizers_key, schedulers_key = "state_dict", "optimizer_states", "lr_schedulers"

    def __init__(self, rank: AdaptedRank, trainer: Any, package: Any) -> None:
        super().__init__(rank)
        self._trainer, self._package = trainer, package
        self._loop, self._connector = trainer.fit_loop, trainer._checkpoint_connector
        self.began_from_a_file = False  # whether the first attempt loaded a `ckpt_path`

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

    def roots(self) -> tuple[dict[str, Any], Views]:
        trainer, strategy = self._trainer, self._trainer.strategy
        validation = self._loop.epoch_loop.val_loop
        roots = by_class(trainer.callbacks) | {
            "datamodule": trainer.datamodule,
            "val_loaders": (trainer.val_dataloaders, validation._data_source.instance),
            "trainer": trainer,
            "strategy": strategy,
            "loggers": tuple(trainer.loggers),
            "wrapped_optimizers": tuple(strategy._lightning_optimizers),
        }
        return roots, [
            (self.model(), lambda name: name not in _OF_THE_LOGGER),
            (trainer, lambda name: name[0] != "_" and name not in ("callbacks", "should_stop")),
            (strategy, lambda name: name in ("_optimizers", "lr_scheduler_configs")),
        ]

    def train_loaders(self) -> Sequence[Any]:
        return list(self._loop._combined_loader.flattened)

    def shared_state(self) -> State:
        strategy, model = self._trainer.strategy, self.model()
        with ExitStack() as patches:
            # Its own way gathers, and may take a step with the optimizer.
            if self._mesh is not None:
                for name, wrapper in (
                    ("lightning_module_state_dict", lambda _: model.state_dict()),
                    ("optimizer_state", lambda _, optimizer: optimizer.state_dict()),
                ):
                    patches.enter_context(wrapping(strategy, name, wrapper))
            state: State = self._connector.dump_checkpoint(False)
        for key in state.keys() & _HYPER_PARAMETERS:
            if pickled.unpicklable(state[key]):
                del state[key]
        return state

    def own_state(self) -> State:
        """Return this epoch's logged values, which callbacks and schedulers will act on."""
        logs, packed = self._trainer._logger_connector, io.BytesIO()
        names = {id(lasting): name for name, lasting in self._lasting().items()}
        pickler = type(
            "Pickler", (pickle.Pickler,), {"persistent_id": lambda _, value: names.get(id(value))}
        )
        pickler(packed).dump(dict(self._loop.epoch_loop._results))
        return {
            "results": packed.getvalue(),
            "logs": (logs._callback_metrics, logs._logged_metrics, logs._first_loop_iter),
            "should_stop": self._trainer.should_stop,
            "fetched": self._loop._data_fetcher.fetched,
            "reloaded": self._loop._last_train_dl_reload_epoch,
            "began_from_a_file": self.began_from_a_file,
        }

    def waiting_gradients(self) -> State:
        """Without automatic optimization, one optimizer may collect while another has stepped."""
        waiting = () if self.model().automatic_optimization else self.model().named_parameters()
        return {name: parameter.grad for name, parameter in waiting}

    def _lasting(self) -> dict[str, object]:
        """Return, by name, the objects that logged results refer to and a resume builds anew."""
        return {"strategy": self._trainer.strategy} | {
            f".{name}": module for name, module in self.model().named_modules()
        }

    def open(self, origin: ResumePoint) -> None:
        """A fork of a training that had ended begins a new epoch."""
        super().open(origin)
        assert self.saved
        if origin.manifest.final and not origin.is_own:
            loop = self.saved["loops"]["fit_loop"]
            batches = loop["epoch_loop.batch_progress"]
            batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
            for count in loop["epoch_progress"].values():
                count.update(ready=count["processed"] + 1, started=count["processed"] + 1)
            self.own["framework"].update(should_stop=False, fetched=0)

    def load_early(self, shared: State, own: State) -> None:
        """Have the saved epoch be the one that is about to begin."""
        connector, model = self._connector, self.model()
        connector._loaded_checkpoint = shared
        model.on_load_checkpoint(shared)  # type: ignore[operator]
        self.load_extra_state(shared)
        connector.restore_datamodule()
        connector.restore_callbacks()
        connector._loaded_checkpoint = {}
        self._load_progress(shared, own)
        for count in (self._loop.epoch_progress.total, self._loop.epoch_progress.current):
            count.ready = count.started = count.processed

    def load(self, shared: State, own: State) -> None:
        connector, loop, strategy = self._connector, self._loop, self._trainer.strategy
        if [wrapped.optimizer for wrapped in strategy._lightning_optimizers] != strategy.optimizers:
            strategy.optimizers = strategy.optimizers  # the script has replaced one
        connector._loaded_checkpoint = shared
        connector.restore_precision_plugin_state()
        connector.restore_optimizers()
        if self.loads_schedulers:
            connector.restore_lr_schedulers()
        connector._loaded_checkpoint = {}
        if self._mesh is not None:  # that strategy loads only files of its own
            for optimizer, state in zip(
                self.optimizers(), shared[self.optimizers_key], strict=True
            ):
                optimizer.load_state_dict(state)
        self._load_progress(shared, own)
        lasting = self._lasting()
        reader = type(
            "Reader", (pickle.Unpickler,), {"persistent_load": lambda _, name: lasting[name]}
        )
        loop.epoch_loop._results.clear()
        dict.update(loop.epoch_loop._results, reader(io.BytesIO(own["results"])).load())
        loop._data_fetcher.fetched = own["fetched"]  # more than we replay, after a `ckpt_path`

    def _load_progress(self, shared: State, own: State) -> None:
        self.load_counters(shared)
        logs, (for_callbacks, logged, is_first) = self._trainer._logger_connector, own["logs"]
        logs._callback_metrics, logs._logged_metrics = dict(for_callbacks), dict(logged)
        logs._first_loop_iter, self._trainer.should_stop = is_first, own["should_stop"]
        self._loop._last_train_dl_reload_epoch = own["reloaded"]

    def load_weights(self, shared: State) -> None:
        model: Any = self.model()
        model.on_load_checkpoint(shared)
        model.load_state_dict(shared[self.weights_key], getattr(model, "strict_loading", True))

    def load_counters(self, saved: State) -> None:
        """Restore the loops' counters. `load_state_dict` would switch on Lightning's own resume."""
        pending = [("", self._loop)]
        for prefix, loop in pending:
            loop._load_from_state_dict(saved["loops"]["fit_loop"], prefix)
            inner = (
                item for item in vars(loop).items() if hasattr(item[1], "_load_from_state_dict")
            )
            pending += [(f"{prefix}{name}.", child) for name, child in inner]
