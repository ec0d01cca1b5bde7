"""The adapter for the `Trainer` of transformers.

The trainer's own resume is used only to find the epoch and the step. Its way of skipping batches
draws other random numbers, and it forgets the state of callbacks and of the logged loss.
"""

import copy
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from snaplaunch.adapters.fit import Fit
from snaplaunch.adapters.fit_state import FitState, State
from snaplaunch.adapters.rank import AdaptedRank, adapted_rank, validating
from snaplaunch.ranks.patching import Call, lacking, skip, wrap

_VERSIONS = (4, 46), (6, 0)
_NEEDED = ("_load_from_checkpoint", "callback_handler.on_step_end", "get_batch_samples")
_SAVED_DISTRIBUTIONS = ("NO", "MULTI_CPU", "MULTI_GPU")
_SUMS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")


def adapt(module: Any) -> None:
    wrap(module.Trainer, "train", _train)
    wrap(module.Trainer, "log", _log)
    wrap(module.Trainer, "evaluate", validating)


def _train(
    original: Call, trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **options: Any
) -> Any:
    rank, version = adapted_rank(), sys.modules["transformers"].__version__
    if rank is None or rank.in_loop:
        return original(trainer, resume_from_checkpoint, *args, **options)
    numbers = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if not _VERSIONS[0] <= numbers < _VERSIONS[1] or lacking(trainer, *_NEEDED):
        rank.cannot_save(f"transformers {version} is beyond the adapter")
        return original(trainer, resume_from_checkpoint, *args, **options)
    if numbers < (4, 57) and trainer.args.gradient_accumulation_steps > 1:
        rank.caveat(f"transformers {version} may miscount accumulated batches after a resume.")
    fit = TransformersFit(rank, f"Trainer.train of transformers {version}", trainer)
    with fit.running():
        return original(trainer, fit.attach() or resume_from_checkpoint, *args, **options)


def _log(original: Call, trainer: Any, logs: State, *args: Any, **options: Any) -> Any:
    if rank := adapted_rank():
        rank.step = rank.step if rank.fits else trainer.state.global_step
        rank.log(logs, is_evaluation=True)
    return original(trainer, logs, *args, **options)


class TransformersState(FitState):
    framework = "transformers"
    weights_key, optimizers_key, schedulers_key = "model", "optimizer", "scheduler"
    spared = (*_SUMS, "is_in_train")

    def __init__(self, rank: AdaptedRank, trainer: Any) -> None:
        super().__init__(rank)
        self._trainer = trainer

    def model(self) -> nn.Module:
        module: nn.Module = self._trainer.model
        return module

    def device(self) -> torch.device:
        device: torch.device = self._trainer.args.device
        return device

    def wrapped_model(self) -> nn.Module:
        module: nn.Module = self._trainer.model_wrapped
        return module

    def optimizers(self) -> list[Optimizer]:
        return [self._trainer.optimizer]

    def schedulers_state(self) -> Any:
        return self._trainer.lr_scheduler.state_dict()

    def helpers(self) -> dict[str, object]:
        """Return the trainer, the user's callbacks, and library callbacks that have a `state`."""
        trainer = self._trainer
        callbacks = [
            callback
            for callback in trainer.callback_handler.callbacks
            if hasattr(callback, "state")
            or not type(callback).__module__.startswith("transformers.")
        ]
        return {"trainer": trainer} | {
            f"callback.{number}": callback for number, callback in enumerate(callbacks)
        }

    def shared_state(self) -> State:
        trainer, model, scaler = self._trainer, self.model(), self._trainer.accelerator.scaler
        if hasattr(model, "peft_config"):  # the script loads the frozen rest by itself
            weights = {
                name: parameter.detach()
                for name, parameter in model.named_parameters()
                if parameter.requires_grad
            }
        else:
            weights = model.state_dict()
        return {
            "model": weights,
            "optimizer": trainer.optimizer.state_dict(),
            "scheduler": self.schedulers_state(),
            "scaler": scaler.state_dict() if scaler else None,
            "trainer_state": dict(vars(trainer.state)),
        }

    def own_state(self) -> State:
        """Return the running loss sums. Before version 5 they are out of reach, and start anew."""
        values = vars(self._trainer)
        return {key: values[key] for key in _SUMS if key in values} if _SUMS[0] in values else {}

    def load(self, shared: State, own: State, *, had_ended: bool) -> None:
        trainer = self._trainer
        self.load_weights(shared)
        trainer.optimizer.load_state_dict(shared["optimizer"])
        trainer.lr_scheduler.load_state_dict(shared["scheduler"])
        if shared["scaler"] and trainer.accelerator.scaler:
            trainer.accelerator.scaler.load_state_dict(shared["scaler"])
        if had_ended and own:  # the trainer has added it to the total, and will do so again
            own["_tr_loss"] = torch.zeros_like(own["_tr_loss"])
        vars(trainer).update(own)
        for key in ("epoch", "log_history", "best_metric", "best_global_step", "total_flos"):
            if key in shared["trainer_state"]:  # the start-up may have changed them
                setattr(trainer.state, key, shared["trainer_state"][key])

    def load_weights(self, shared: State) -> None:
        model = self.model()
        model.load_state_dict(shared["model"], strict=not hasattr(model, "peft_config"))


class TransformersFit(Fit):
    def __init__(self, rank: AdaptedRank, description: str, trainer: Any) -> None:
        super().__init__(rank, description, TransformersState(rank, trainer))
        self._trainer = trainer
        self._epoch: Iterator[Any] | None = None

    def attach(self) -> str | None:
        """Hook the trainer, and return the folder that it should resume from, if any."""
        trainer, arguments = self._trainer, self._trainer.args
        self._wrap(trainer, "get_batch_samples", self._fetch)
        self._wrap(trainer, "prediction_step", self.evaluating)
        self._wrap(trainer.callback_handler, "on_step_end", self._end_step)
        self._wrap(trainer.callback_handler, "on_train_end", self._end)
        if hasattr(trainer, "_save_checkpoint"):
            self._wrap(trainer, "_save_checkpoint", self.saving)
        if obstacle := self._obstacle():
            self.only_watch(obstacle)
            return None
        self.prepare(trainer.train_dataset, [arguments.num_train_epochs, arguments.max_steps])
        if not self.state.saved:
            return None

        self._wrap(trainer, "_load_from_checkpoint", self._load_early)
        self._wrap(trainer.callback_handler, "on_train_begin", self._begin_again)
        for owner, name in (
            (trainer, "get_resumed_dataloader"),
            (sys.modules["transformers.trainer"], "skip_first_batches"),
        ):
            if hasattr(owner, name):
                self._wrap(owner, name, lambda original, loader, *args, **options: loader)
        self._wrap(trainer, "_load_callback_state", skip)
        changed = {key: vars(arguments)[key] for key in ("eval_on_start", "ignore_data_skip")}
        vars(arguments).update(dict.fromkeys(changed, False))
        self.patches.callback(vars(arguments).update, changed)

        state = copy.copy(trainer.state)
        vars(state).update(self.state.saved["trainer_state"])
        if self.had_ended:  # beyond every epoch, so that only what follows the last is done again
            state.global_step = sys.maxsize**2
        folder = self.patches.enter_context(tempfile.TemporaryDirectory())
        state.save_to_json(str(Path(folder, "trainer_state.json")))
        return folder

    def _obstacle(self) -> str | None:
        trainer = self._trainer
        distribution = trainer.accelerator.distributed_type.name
        if distribution not in _SAVED_DISTRIBUTIONS:
            return f"it uses {distribution}"
        if any(hasattr(parameter, "device_mesh") for parameter in self.state.model().parameters()):
            return "its model is sharded"
        if trainer.hp_search_backend is not None:
            return "it searches for hyperparameters"
        return "it uses auto_find_batch_size" if trainer.args.auto_find_batch_size else None

    def _load_early(self, original: Call, *args: Any, **options: Any) -> None:
        assert self.state.saved
        self.state.load_weights(self.state.saved)

    def _begin_again(self, original: Call, arguments: Any, state: Any, control: Any) -> Any:
        assert self.state.saved
        state.global_step = self.state.saved["trainer_state"]["global_step"]
        control = original(arguments, state, control)
        if self.had_ended:
            self.pass_over()
        return control

    def _fetch(
        self, original: Call, batches: Iterator[Any], count: int, *args: Any, **options: Any
    ) -> Any:
        loader = self._trainer.callback_handler.train_dataloader
        if self.saves and batches is not self._epoch:
            self._epoch = batches
            self.state.loaders.begin_epoch([loader])
        self.boundary(batches)
        self.state.loaders.fetching(count, looks_ahead=True)
        return original(batches, count, *args, **options)

    def _end_step(self, original: Call, *args: Any, **options: Any) -> Any:
        self.step_ended()
        return original(*args, **options)

    def _end(self, original: Call, *args: Any, **options: Any) -> Any:
        self.finish()
        return original(*args, **options)

    @property
    def step(self) -> int:
        return int(self._trainer.state.global_step)

    def last_step(self) -> int:
        return int(self._trainer.state.max_steps)
