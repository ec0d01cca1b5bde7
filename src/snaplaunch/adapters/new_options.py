"""Give a fork's optimizers the options that its script sets now, over the state that they had."""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from snaplaunch.ranks.capture.baseline import Baseline

Options = list[list[dict[str, Any]]]  # by optimizer and by group

_COMPUTED = {  # schedulers that can say what they would give at their step, and by which method
    lr_scheduler.CosineAnnealingLR: "_get_closed_form_lr",
    lr_scheduler.LambdaLR: "get_lr",
}


def options_of(optimizers: Iterable[Optimizer]) -> Options:
    plain = (int, float, tuple)
    return [
        [{k: v for k, v in group.items() if isinstance(v, plain)} for group in one.param_groups]
        for one in optimizers
    ]


def take(
    optimizers: Sequence[Optimizer], first: Options, saved: Sequence[Options], baseline: Baseline
) -> None:
    """`first` are the options after set-up, and `saved` the old run's then and at its checkpoint.

    A learning rate keeps its place in the schedule. `baseline` is searched for schedulers.
    """
    for optimizer, *of_groups in zip(optimizers, first, *saved, strict=False):
        for group, new, old, last in zip(optimizer.param_groups, *of_groups, strict=False):
            group.update({key: value for key, value in new.items() if old.get(key) != value})
            rates = [options.get("initial_lr", options.get("lr")) for options in (new, old)]
            if "lr" in last:
                group["lr"] = last["lr"] * (rates[0] / rates[1]) if all(rates) else last["lr"]
    found = baseline.instances_of(lr_scheduler.LRScheduler)
    for scheduler in (scheduler for scheduler in found if type(scheduler) in _COMPUTED):
        if sum(other.optimizer is scheduler.optimizer for other in found) == 1:
            _follow(scheduler)


def _follow(scheduler: Any) -> None:
    """A schedule that now ends later must not go on from the rate at which it had ended."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        rates = getattr(scheduler, _COMPUTED[type(scheduler)])()
    for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=False):
        if not math.isclose(group["lr"], rate, rel_tol=1e-6, abs_tol=1e-12):
            group["lr"] = rate
    scheduler._last_lr = [group["lr"] for group in scheduler.optimizer.param_groups]  # for logs
