"""Refuse settings that cannot work, before anything is written."""

import functools
import os
import re
from pathlib import Path

from snaplaunch.common import machine
from snaplaunch.common.errors import Refusal
from snaplaunch.common.wording import count
from snaplaunch.config.compose import Config
from snaplaunch.config.schema import Settings
from snaplaunch.runs.spec import divisors

_visible_gpus = functools.cache(machine.visible_gpus)


def check(config: Config, *, resuming: bool) -> None:
    settings = config.settings
    _check_devices(settings)
    if not settings.slurm:
        _check_local(settings, resuming)
    if settings.script is None:
        _check_built_in(config)
        _check_batch(settings)
    _check_data(settings)
    for name in settings.env.variables:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise Refusal(f"env.variables.{name} is not a name that a variable can have.")


def check_folder(folder: Path, experiment_name: str) -> None:
    if re.search(r"^\.|^$|/|[\x00-\x1f]", experiment_name) or len(os.fsencode(folder.name)) > 200:
        raise Refusal(
            f"Cannot name a folder after {experiment_name!r}.",
            "Choose a short experiment_name or exp_suffix with no slash and no leading dot.",
        )
    existing = next(each for each in folder.parents if os.path.lexists(each))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise Refusal(f"Cannot create {folder}: {existing} is not a folder that you may write to.")
    if os.pathsep in str(folder):
        raise Refusal(f"Python cannot import from {folder}, because of the {os.pathsep} in it.")


def _check_devices(settings: Settings) -> None:
    if settings.device == "cuda" and settings.procs_per_node > settings.num_gpus:
        raise Refusal(
            f"device=cuda needs a GPU for each rank, but procs_per_node={settings.procs_per_node} "
            f"and num_gpus={settings.num_gpus}.",
            "Raise num_gpus, or compute with device=cpu.",
        )


def _check_local(settings: Settings, resuming: bool) -> None:
    if settings.job_sequence_length != 1:
        raise Refusal(
            f"job_sequence_length={settings.job_sequence_length} asks for a chain of Slurm jobs.",
            "Add slurm=true, or set it to 1.",
        )
    allotted = int(os.environ.get("SLURM_JOB_NUM_NODES", "1"))
    # A run that moves here from Slurm may keep its ranks, and so its rounding, on this one machine.
    if settings.num_nodes > allotted and not (resuming and settings.device == "cpu"):
        raise Refusal(
            f"num_nodes={settings.num_nodes} needs slurm=true.",
            "For several ranks on this machine, use num_nodes=1 with num_gpus or procs_per_node.",
        )
    if settings.num_gpus and settings.num_gpus > (present := len(_visible_gpus(settings.device))):
        raise Refusal(
            f"num_gpus={settings.num_gpus}, but this machine shows {count(present, 'GPU')}.",
            "Lower it, or add slurm=true. For ranks on the CPU, use num_gpus=0 procs_per_node=N.",
        )


def _check_built_in(config: Config) -> None:
    for section in ("model", "dataset"):
        if "_target_" not in config.tree[section]:
            raise Refusal(f"{section}._target_ is not set, and there is no script to run instead.")
    if config.settings.script_args or config.settings.script_signal:
        raise Refusal("script_args and script_signal are for a script. Name one: script=train.py")
    training = config.settings.training
    if training.optimizer.get("lr", training.lr) != training.lr:
        raise Refusal("training.optimizer.lr would hide training.lr. Set the rate in training.lr.")
    scores = ["val/loss", *(f"val/{name}" for name, node in training.metrics.items() if node)]
    if training.loss and training.monitor not in scores:
        raise Refusal(
            f"training.monitor={training.monitor}, but validation gives {', '.join(scores)}.",
            "Choose one of those, or add the metric under training.metrics.",
        )


def _check_batch(settings: Settings) -> None:
    batch, micro = settings.training.batch_size, settings.training.micro_batch_size
    ranks = settings.ranks
    if batch % ranks:
        per_node = count(settings.procs_per_node, "GPU" if settings.device == "cuda" else "rank")
        lower = batch - batch % ranks
        sizes = f"sizes that work are {lower} and" if lower else "size that works is"
        raise Refusal(
            f"Cannot split training.batch_size={batch} across {ranks} ranks "
            f"({count(settings.num_nodes, 'node')} x {per_node}).",
            f"The nearest {sizes} {lower + ranks}.",
        )
    share = batch // ranks
    if micro and share % micro:
        raise Refusal(
            f"training.micro_batch_size={micro} does not divide a rank's {share} samples "
            f"(training.batch_size={batch} across {count(ranks, 'rank')}).",
            f"The sizes that work are {', '.join(map(str, divisors(share)))}.",
        )


def _check_data(settings: Settings) -> None:
    path, source = settings.dataset.path, settings.dataset.path_for_slurm_job
    if source and not path:
        raise Refusal("dataset.path_for_slurm_job needs a dataset.path to be staged to.")
    key, needed = ("dataset.path_for_slurm_job", source) if source else ("dataset.path", path)
    if needed and not os.path.exists(needed):
        raise Refusal(f"{key} is {needed}, which does not exist.")
    if source and path and source != path:
        inner, outer = sorted((Path(path), Path(source)), key=lambda each: -len(each.parts))
        if inner.is_relative_to(outer):
            raise Refusal(f"Cannot stage {source} to {path}: one is inside the other.")
