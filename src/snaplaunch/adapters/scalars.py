"""Copy the scalars that a script logs to TensorBoard or W&B into the run's metrics.

A session or a framework's adapter counts the steps itself, and has the same numbers first hand.
This file must stay valid for Python 3.8.
"""

from __future__ import annotations

import functools
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from snaplaunch import client
from snaplaunch.adapters.same_start import earlier_starts
from snaplaunch.runs import variables

_STEP_NAMES = ("step", "global_step", "iter", "iteration")
_SIGNAL_SECONDS = 2  # that may lie between the signals to two processes of a job
# What a loop calls on a W&B run, beside `log`. The hooks of `watch` call `_log`.
_WANDB_CALLS = ("_log", "alert", "define_metric", "log_artifact", "save")
_wandb_runs = itertools.count()


def ignoring_errors_at_a_stop(logger: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Call a logger, and ignore its errors during a stop, so that the checkpoint is still saved.

    Slurm's SIGTERM goes to every process of a job, so it also ends a logger's helper.
    """
    try:
        return logger(*args, **options)
    except Exception as error:
        status_block, deadline = client.StatusBlock.inherited(), time.monotonic() + _SIGNAL_SECONDS
        while (
            status_block.descriptor >= 0
            and not status_block.stop_signal()
            and time.monotonic() < deadline
        ):
            time.sleep(0.02)
        if not status_block.stop_signal():
            raise
        _warn_once(f"the script's logger failed during the stop ({type(error).__name__}).")
        return None


@functools.lru_cache(maxsize=None)
def _warn_once(text: str) -> None:
    print(f"snaplaunch: warning: {text}", file=sys.stderr, flush=True)


def numbers_in(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yield the scalars in nested mappings by dotted name, and skip images, tables and text."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from numbers_in(value, f"{prefix}{name}.")
        elif hasattr(value, "__float__"):
            with suppress(TypeError):
                yield f"{prefix}{name}", client.number(name, value)


def _copy(values: Mapping[Any, Any], step: Any) -> None:
    if client.keeper is None:
        numbers = dict(numbers_in(values))
        if step is None:
            step = next((numbers.pop(name) for name in _STEP_NAMES if name in numbers), None)
        with suppress(TypeError, ValueError, OverflowError):  # a step that is no number
            client.log(numbers, step)


def adapt_summary_writer(module: Any) -> None:
    writer = module.SummaryWriter
    add_one, add_several = writer.add_scalar, writer.add_scalars

    @functools.wraps(add_one)
    def add_scalar(
        self: Any, tag: str, scalar_value: Any, global_step: Any = None, *args: Any, **options: Any
    ) -> None:
        add_one(self, tag, scalar_value, global_step, *args, **options)
        _copy({tag: scalar_value}, global_step)

    @functools.wraps(add_several)
    def add_scalars(
        self: Any,
        main_tag: str,
        tag_scalar_dict: Any,
        global_step: Any = None,
        *args: Any,
        **options: Any,
    ) -> None:
        add_several(self, main_tag, tag_scalar_dict, global_step, *args, **options)
        _copy({f"{main_tag}/{tag}": value for tag, value in tag_scalar_dict.items()}, global_step)

    writer.add_scalar, writer.add_scalars = add_scalar, add_scalars


def _same_run_each_attempt(wandb: Any, options: Mapping[str, Any]) -> dict[str, str]:
    """Return the options that continue the W&B run of the attempt before, unless it has an id.

    A script that opens one run after another keeps them apart.
    """
    ours = os.environ.get(variables.WANDB_ID)
    if not ours or ours != os.environ.get("WANDB_RUN_ID") or options.get("id"):
        return {}
    if isinstance(options.get("resume"), str) and options["resume"] not in ("allow", "never"):
        return {}
    if wandb.run is not None and not options.get("reinit"):  # it gets that one again
        return {}
    number = earlier_starts("wandb") if variables.PROGRAMS in os.environ else next(_wandb_runs)
    resume = {"resume": "allow"} if os.environ.get(variables.ATTEMPT) != "0" else {}
    return {"id": f"{ours}-{number}" if number else ours, **resume}


def adapt_wandb(wandb: Any) -> None:
    """Wrap `init`, which makes a new `log` for each run, and a special one if W&B is disabled."""
    start = wandb.init

    @functools.wraps(start)
    def init(*args: Any, **options: Any) -> Any:
        run = start(*args, **{**options, **_same_run_each_attempt(wandb, options)})
        theirs = run.log
        if not hasattr(theirs, "is_copied"):  # `init` may return the same run again

            def log(data: Any, step: Any = None, *args: Any, **options: Any) -> None:
                ignoring_errors_at_a_stop(theirs, data, step, *args, **options)
                _copy(data, step)

            log.is_copied = True  # type: ignore[attr-defined]
            run.log = log
            for name in _WANDB_CALLS:
                if call := getattr(run, name, None):
                    setattr(run, name, functools.partial(ignoring_errors_at_a_stop, call))
        if wandb.run is run:
            for name in ("log", *_WANDB_CALLS):
                if hasattr(wandb, name):
                    setattr(wandb, name, getattr(run, name))
        return run

    wandb.init = init
