"""Build the runner's JobSpec from a run's settings, and refuse settings that cannot work."""

import functools
import os
import re
import signal
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from snaplaunch.common import machine
from snaplaunch.common.errors import Refusal
from snaplaunch.common.wording import count
from snaplaunch.config.compose import Config
from snaplaunch.config.job_files import SHELL_ENDINGS
from snaplaunch.config.schema import Settings, as_list
from snaplaunch.environments import containers
from snaplaunch.environments.packages import Interpreter
from snaplaunch.launcher.programs.built_in import BuiltIn
from snaplaunch.launcher.programs.entry_point import EntryPoint, Start
from snaplaunch.launcher.programs.hydra_app import HydraApp
from snaplaunch.launcher.programs.script import Script
from snaplaunch.launcher.slurm_requests import SlurmRequests
from snaplaunch.runs.spec import Container, JobSpec

_visible_gpus = functools.cache(machine.visible_gpus)
_state_of_image = functools.cache(containers.state_of)


@dataclass(frozen=True)
class JobPlanner:
    config: Config

    @property
    def entry_point(self) -> EntryPoint:
        settings = self.config.settings
        if settings.hydra_app:
            return HydraApp(self.config)
        return (BuiltIn if settings.script is None else Script)(self.config)

    def check(self, *, resuming: bool) -> None:
        settings = self.config.settings
        _check_devices(settings)
        if not settings.slurm:
            _check_local(settings, resuming)
        self.entry_point.check()
        _check_data(settings)
        for name in settings.env.variables:
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                raise Refusal(f"env.variables.{name} is not a name that a variable can have.")
        if settings.env.container_args and not settings.env.container:
            raise Refusal("env.container_args needs an image. Name one with env.container=IMAGE.")
        if settings.init_weights_only and settings.init_from is None:
            raise Refusal("init_weights_only=true needs init_from.")

    def check_interpreter(self, interpreter: Interpreter) -> None:
        self.entry_point.check_interpreter(interpreter)
        if interpreter.container:
            _check_container(interpreter.container, self.config.settings)
        for logger in as_list(self.config.settings.logger):
            if interpreter.lacks(logger):
                raise Refusal(
                    f"logger={logger} needs a package that {interpreter.command} lacks.",
                    f"Install it: {interpreter.command} -m pip install {logger}",
                )

    def spec(
        self,
        interpreter: Interpreter,
        start: Start,
        secrets: Iterable[str],
        requests: SlurmRequests,
    ) -> JobSpec:
        settings = self.config.settings
        built_in = settings.program is None
        return JobSpec(
            python=interpreter.for_ranks,
            arguments=start.arguments,
            built_in=built_in,
            nodes=settings.num_nodes,
            ranks_per_node=settings.procs_per_node,
            gpus_per_node=settings.num_gpus,
            device=settings.device,
            max_steps=settings.training.max_steps if built_in else None,
            batch_size=settings.training.batch_size,
            micro_batch_size=settings.training.micro_batch_size,
            variables=settings.env.variables_as_text,
            torch_extensions_dir=settings.env.torch_extensions_dir,
            dataset_path=settings.dataset.path,
            dataset_source=settings.dataset.path_for_slurm_job,
            script_signal=_signal_name(settings.script_signal),
            allow_changed_release=settings.allow_changed_release,
            recovery=settings.recovery,
            secrets=sorted(set(secrets)),
            folder=settings.project_release_dir,
            slurm=requests.spec(settings) if settings.slurm else None,
            script=self.entry_point.script_spec(start),
            is_sharded=settings.training.strategy != "ddp",
            init_weights_only=settings.init_weights_only,
            clone=interpreter.clone,
            container=interpreter.container,
            on_mismatch=settings.training.on_mismatch,
            notify_command=settings.env.notify_command,
        )


def _check_devices(settings: Settings) -> None:
    may_share = str(settings.script).endswith(SHELL_ENDINGS) and settings.num_gpus  # as tasks may
    if settings.device == "cuda" and not may_share and settings.procs_per_node > settings.num_gpus:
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
    if settings.num_gpus and settings.num_gpus > (present := len(_visible_gpus())):
        raise Refusal(
            f"num_gpus={settings.num_gpus}, but this machine shows {count(present, 'GPU')}.",
            "Lower it, or add slurm=true. For ranks on the CPU, use num_gpus=0 procs_per_node=N.",
        )


def _check_container(container: Container, settings: Settings) -> None:
    _state_of_image(container.image)
    may_be_installed_later = settings.slurm or settings.env.before_train_commands
    if not may_be_installed_later:
        containers.check_installed(os.environ)


def _check_data(settings: Settings) -> None:
    path, source = settings.dataset.path, settings.dataset.path_for_slurm_job
    if source and not path:
        raise Refusal("dataset.path_for_slurm_job needs a dataset.path to be staged to.")
    key, needed = ("dataset.path_for_slurm_job", source) if source else ("dataset.path", path)
    if needed and not os.path.exists(needed):
        raise Refusal(f"{key} is {needed}, which does not exist.")
    if source and path and source != path:
        inner, outer = sorted((Path(path), Path(source)), key=lambda folder: -len(folder.parts))
        if inner.is_relative_to(outer):
            raise Refusal(f"Cannot stage {source} to {path}: one is inside the other.")


def _signal_name(typed: str | None) -> str | None:
    name = typed and "SIG" + typed.upper().removeprefix("SIG")
    if name and (name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP")):
        raise Refusal(f"script_signal={typed} is not a signal that a script can catch, as USR1 is.")
    return name
