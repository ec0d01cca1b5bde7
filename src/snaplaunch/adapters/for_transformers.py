"""The adapter for the `Trainer` of transformers.

The trainer's own resume is used only to find the epoch and the step. Its way of skipping batches
draws other random numbers, and it forgets the state of callbacks and of the logged loss.
"""

import copy
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from snaplaunch.adapters.fit_checkpoints import ResumePoint
from snaplaunch.adapters.fit_files import with_tensors
from snaplaunch.adapters.fit_state import FitState, State, by_class, is_no_state
from snaplaunch.adapters.rank import AdaptedRank, adapted_rank, follow_loaders, validating
from snaplaunch.adapters.trainer_fit import TrainerFit
from snaplaunch.ranks import tracer
from snaplaunch.ranks.capture.baseline import Views
from snaplaunch.ranks.loading import loaders
from snaplaunch.ranks.patching import Call, ignoring_errors, lacking, skip, wrap

_VERSIONS = (4, 46), (6, 0)
_NEEDED = ("_load_from_checkpoint", "callback_handler.on_step_end", "get_batch_samples")
_SAVED_DISTRIBUTIONS = ("NO", "MULTI_CPU", "MULTI_GPU", "FSDP2")
_SUMS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")
_OF_THE_ARGUMENTS = ("train_batch_size", "logging_steps", "eval_steps", "save_steps")
_NOT_CAPTURED = (*_SUMS, "is_in_train", "state", "_eval_dataloaders")  # of the trainer's attributes


_PROGRESS = {  # fields of the trainer's state, as they are at the start
    "global_step": 0,
    "epoch": 0,
    "log_history": [],
    "best_metric": None,
    "best_global_step": None,
    "total_flos": 0,
}


def adapt(module: Any) -> None:
    follow_loaders()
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

    def __init__(self, rank: AdaptedRank, trainer: Any) -> None:
        super().__init__(rank)
        self._trainer = trainer
        # The trainer takes these from the step, which is wrong once an epoch has ended early.
        self.epoch = self.steps_in_epoch = 0
        self.is_recounted = False
        self._last_weights: State = {}

    def keep_last_weights(self, original: Call) -> None:
        """Wrap the loading of the best weights at the end. A fork goes on from the last ones."""
        if self.mesh is None:
            self._last_weights = with_tensors(self._model_state(), lambda w: w.to("cpu", copy=True))
        original()

    def open(self, origin: ResumePoint) -> None:
        super().open(origin)
        assert self.saved
        state, rank = self.saved["trainer_state"], self._rank
        if self.starts_a_fork and (best := state.get("best_model_checkpoint")):
            best = Path(str(rank.forked), rank.spec.script.folder, best)
            state["best_model_checkpoint"] = str(best) if best.exists() else None

    def recount(self, steps_per_epoch: int) -> None:
        """Put a fork with another batch size at the same share of its epochs and its schedule."""
        assert self.saved
        state, (epoch, steps) = self.saved["trainer_state"], self.saved["place"]
        step = round((state["epoch"] or 0) * steps_per_epoch)
        if step != epoch * steps_per_epoch + steps:
            if self._trainer.args.max_steps <= 0:
                state["global_step"] = step
            self.saved["place"] = divmod(state["global_step"], steps_per_epoch)
            self.own["resuming"]["loaders"], self.is_recounted = None, True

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

    def roots(self) -> tuple[dict[str, Any], Views]:
        trainer = self._trainer
        roots = by_class(trainer.callback_handler.callbacks) | {"trainer": trainer}
        inner = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        bars = (callback for callback in roots.values() if hasattr(callback, "training_bar"))
        return roots | {"trainer_state": trainer.state}, [
            (trainer, lambda name: name not in _NOT_CAPTURED),
            (inner, is_no_state),
            *((handle, None) for handle in (trainer.state, trainer.callback_handler, *bars)),
        ]

    def train_loaders(self) -> Sequence[Any]:
        return [self._trainer.callback_handler.train_dataloader]

    def other_data(self) -> Sequence[Any]:
        held_out = self._trainer.eval_dataset
        return list(held_out.values()) if isinstance(held_out, dict) else [held_out]

    def _model_state(self) -> State:
        model = self.model()
        if not hasattr(model, "peft_config"):
            return model.state_dict()
        # The script loads the frozen rest by itself.
        return {name: w.detach() for name, w in model.named_parameters() if w.requires_grad}

    def shared_state(self) -> State:
        trainer, scaler = self._trainer, self._trainer.accelerator.scaler
        return {
            "model": self._model_state(),
            "last_weights": self._last_weights,
            "optimizer": trainer.optimizer.state_dict(),
            "scheduler": self.schedulers_state(),
            "scaler": scaler.state_dict() if scaler else None,
            "trainer_state": dict(vars(trainer.state)),
            "place": (self.epoch, self.steps_in_epoch),
        }

    def own_state(self) -> State:
        """Return the running loss sums. Before version 5 they are out of reach, and start anew."""
        values = vars(self._trainer)
        return {key: values[key] for key in _SUMS if key in values} if _SUMS[0] in values else {}

    def load_early(self, shared: State, own: State) -> None:
        self.load_extra_state(shared)
        self._load_progress(shared)
        if self.origin and not self.origin.is_own:
            self._trainer.control.should_training_stop = False

    def load(self, shared: State, own: State) -> None:
        assert self.origin
        trainer, had_ended = self._trainer, self.origin.manifest.final
        trainer.optimizer.load_state_dict(shared["optimizer"])
        if self.loads_schedulers:
            trainer.lr_scheduler.load_state_dict(shared["scheduler"])
        if shared["scaler"] and trainer.accelerator.scaler:
            trainer.accelerator.scaler.load_state_dict(shared["scaler"])
        if had_ended and own:  # the trainer has added it to the total, and will do so again
            own["_tr_loss"] = torch.zeros_like(own["_tr_loss"])
        vars(trainer).update(own)
        self._load_progress(shared)
        if self.is_recounted:
            schedule = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
            schedule.last_epoch = trainer._globalstep_last_logged = trainer.state.global_step
            trainer._tr_loss = getattr(trainer, "_tr_loss", torch.zeros(())) * 0
        if self.starts_a_fork:
            trainer.state.best_model_checkpoint = shared["trainer_state"].get(
                "best_model_checkpoint"
            )
            if shared.get("last_weights"):
                self.load_weights({"model": shared["last_weights"]})
        if had_ended and not self.origin.is_own:
            trainer.control.should_training_stop = trainer.control.should_epoch_stop = False

    def _place_without_loaders(self) -> State:
        return {"batches": self.steps_in_epoch * self._trainer.args.gradient_accumulation_steps}

    def tokenizer(self) -> Any:
        return getattr(self._trainer, "processing_class", None)

    def _load_progress(self, shared: State) -> None:
        for key in _PROGRESS.keys() & shared["trainer_state"].keys():
            setattr(self._trainer.state, key, copy.copy(shared["trainer_state"][key]))

    def load_weights(self, shared: State) -> None:
        model = self.model()
        model.load_state_dict(shared["model"], strict=not hasattr(model, "peft_config"))


class TransformersFit(TrainerFit):
    state: TransformersState

    def __init__(self, rank: AdaptedRank, description: str, trainer: Any) -> None:
        super().__init__(rank, description, TransformersState(rank, trainer))
        self._trainer = trainer
        self._steps_per_epoch = 0
        self._folder: str | None = None  # from which the trainer resumes
        self._source: loaders.Source | None = None
        self._batches: Iterator[Any] | None = None  # in place of the trainer's iterator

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
        else:
            self.prepare(trainer.train_dataset, [arguments.num_train_epochs, arguments.max_steps])
        if not self.saves:
            return None
        self._wrap(trainer.callback_handler, "on_train_begin", self._begin_training)
        self._wrap(trainer.callback_handler, "on_epoch_begin", self._begin_epoch)
        if hasattr(trainer, "_load_best_model"):
            self._wrap(trainer, "_load_best_model", self.state.keep_last_weights)
        if hasattr(trainer, "set_initial_training_values"):
            self._wrap(trainer, "set_initial_training_values", self._count_epochs)
        if self.state.saved:
            self._lead_resume()
        return self._folder

    def _obstacle(self) -> str | None:
        trainer = self._trainer
        distribution = trainer.accelerator.distributed_type.name
        if distribution == "FSDP":
            distribution += str(getattr(trainer.accelerator.state.fsdp_plugin, "fsdp_version", ""))
        if distribution not in _SAVED_DISTRIBUTIONS:
            return f"it uses {distribution}"
        if trainer.hp_search_backend is not None:
            return "it searches for hyperparameters"
        return "it uses auto_find_batch_size" if trainer.args.auto_find_batch_size else None

    def _lead_resume(self) -> None:
        """Have the trainer's own resume find the epoch and the step, and do nothing else."""
        assert self.state.saved
        trainer, arguments = self._trainer, self._trainer.args
        for owner, name in (
            (trainer, "get_resumed_dataloader"),
            (sys.modules["transformers.trainer"], "skip_first_batches"),
        ):
            if hasattr(owner, name):
                self._wrap(owner, name, lambda original, loader, *args, **options: loader)
        for name in (
            "_load_from_checkpoint",
            "_load_callback_state",
            "_load_optimizer_and_scheduler",
        ):
            self._wrap(trainer, name, skip)
        changed = {key: vars(arguments)[key] for key in ("eval_on_start", "ignore_data_skip")}
        vars(arguments).update(dict.fromkeys(changed, False))
        self.patches.callback(vars(arguments).update, changed)
        self._folder = self.patches.enter_context(tempfile.TemporaryDirectory())
        self._resume_at(self.state.saved["trainer_state"]["global_step"])

    def _resume_at(self, step: int) -> None:
        assert self.state.saved
        assert self._folder
        state = copy.copy(self._trainer.state)
        vars(state).update(self.state.saved["trainer_state"] | _PROGRESS)
        for key in _OF_THE_ARGUMENTS if self.state.starts_a_fork else ():
            if (value := getattr(self._trainer.args, key) or 0) >= 1:  # and no share of all steps
                setattr(state, key, value)
        # Beyond every epoch, only what follows the last is done again.
        state.global_step = sys.maxsize**2 if self.had_ended else step
        state.save_to_json(str(Path(self._folder, "trainer_state.json")))

    def _count_epochs(self, original: Call, *args: Any, **options: Any) -> tuple[Any, ...]:
        epochs, self._steps_per_epoch, *rest = original(*args, **options)
        if self.state.saved and "place" in self.state.saved:
            if self.state.starts_a_fork:
                self.state.recount(self._steps_per_epoch)
            epoch, steps = self.state.saved["place"]
            self._resume_at(epoch * self._steps_per_epoch + steps)
        if self.rank.spec.is_rehearsal and self._steps_per_epoch > tracer.EPOCH:
            epochs = max(epochs, tracer.EPOCHS)
        return epochs, self._steps_per_epoch, *rest

    def _begin_training(self, original: Call, arguments: Any, state: Any, control: Any) -> Any:
        place = divmod(state.global_step, self._steps_per_epoch or sys.maxsize)
        self.state.epoch, self.state.steps_in_epoch = place
        if self.state.saved:
            state.global_step = 0
        if self.state.saved or not state.global_step:  # or the script has resumed by itself
            self.take_first_weights()
        control = self._trainer.control = original(arguments, state, control)
        self.end_set_up()
        return self._trainer.control

    def _begin_epoch(self, original: Call, *args: Any, **options: Any) -> Any:
        """In a resume, the hooks run only for what they open. Their effects are saved already."""
        trainer, state = self._trainer, self.state
        with ignoring_errors(
            trainer.callback_handler.callbacks if state.saved else (), "on_epoch_begin"
        ):
            control = original(*args, **options)
        if self._source is not None:
            state.epoch, state.steps_in_epoch = state.epoch + 1, 0
        (self._source,), self._batches = self.begin_epoch(state.train_loaders()), None
        if not (state.saved or trainer.args.ignore_data_skip):  # after the script's own resume
            self.fetching(state.steps_in_epoch * trainer.args.gradient_accumulation_steps)
        return control

    def open_epoch(self, places: Sequence[State]) -> Iterator[Any]:
        (self._source,) = self.begin_epoch(self.state.train_loaders(), places)
        self._batches = iter(self._source)
        return self._batches

    def _fetch(
        self, original: Call, batches: Iterator[Any], count: int, *args: Any, **options: Any
    ) -> Any:
        if self._source is not None and self._batches is None and not self.state.saved:
            self._batches = self._source.following(batches)
        self.boundary()
        self.fetching(count)
        return original(
            batches if self._batches is None else self._batches, count, *args, **options
        )

    def _end_step(self, original: Call, *args: Any, **options: Any) -> Any:
        self.step_ended()
        self.state.steps_in_epoch += 1
        control = original(*args, **options)
        if self.rank.spec.is_rehearsal and self.state.steps_in_epoch == tracer.EPOCH:
            control.should_epoch_stop = True
            control.should_evaluate |= self._trainer.args.eval_strategy == "steps"
        return control

    def _end(self, original: Call, *args: Any, **options: Any) -> Any:
        self.finish()
        return original(*args, **options)

    @property
    def step(self) -> int:
        return int(self._trainer.state.global_step)

    def last_step(self) -> int:
        return int(self._trainer.state.max_steps)
