"""From settings to what the runner is told."""

import os
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.common.wording import show
from snaplaunch.config.schema import Settings
from snaplaunch.launcher.scripts import signal_name
from snaplaunch.runs.spec import JobSpec, SlurmSpec
from snaplaunch.slurm import options
from snaplaunch.slurm.commands import SlurmError, installed
from snaplaunch.slurm.site import Site

_CPUS_PER_GPU = 4


class Specs:
    """Makes the specs of one launch, whose jobs all carry the name of `root`."""

    def __init__(self, root: Path, print_only: bool) -> None:
        self._root, self._print_only = root, print_only

    @cached_property
    def _site(self) -> Site | None:
        """None where `print_only` has no cluster to ask."""
        site = Site()
        try:
            site.partitions(None)
        except SlurmError as error:
            if self._print_only:
                return None
            problem = (
                f"Slurm does not answer: {error}" if installed() else "sbatch is not on the PATH."
            )
            raise Refusal(
                f"slurm=true, but {problem}",
                "Launch from a login node, or see the commands with print_only=true.",
            ) from error
        return site

    def job(
        self, settings: Settings, python: str, arguments: list[str], secrets: Iterable[str]
    ) -> JobSpec:
        built_in, given = settings.script is None, settings.env.variables
        return JobSpec(
            python=python,
            arguments=arguments,
            built_in=built_in,
            nodes=settings.num_nodes,
            ranks_per_node=settings.procs_per_node,
            gpus_per_node=settings.num_gpus,
            device=settings.device,
            max_steps=settings.training.max_steps if built_in else None,
            batch_size=settings.training.batch_size,
            micro_batch_size=settings.training.micro_batch_size,
            variables={name: show(value) for name, value in given.items() if value is not None},
            torch_extensions_dir=settings.env.torch_extensions_dir,
            dataset_path=settings.dataset.path,
            dataset_source=settings.dataset.path_for_slurm_job,
            script_signal=signal_name(settings.script_signal),
            allow_changed_release=settings.allow_changed_release,
            recovery=settings.recovery,
            secrets=sorted(set(secrets)),
            folder=settings.project_release_dir,
            slurm=self._slurm(settings) if settings.slurm else None,
        )

    def _slurm(self, settings: Settings) -> SlurmSpec:
        requeues = settings.executor == "submitit"
        if found := re.search(r"\\|\n|%[jtaA]" if requeues else r"\\|\n", str(self._root)):
            raise Refusal(f"A job cannot log to {self._root}, because of the {found[0]!r} in it.")
        length = settings.job_sequence_length
        if requeues and length != 1:
            raise Refusal(
                "executor=submitit requeues one job, so it takes no job_sequence_length.",
                "Set max_num_timeout instead.",
            )

        sbatch = self._sbatch_options(settings)
        limit = options.seconds(sbatch.get("time", "0"))
        if self._site:
            limit = self._site.time_limit(sbatch, os.environ.get("SBATCH_PARTITION"))
        lead = options.warning_lead(settings.signal_lead_seconds, limit)
        sbatch["signal"] = f"B:{'USR2' if requeues else 'USR1'}@{lead}"
        if self._site:
            self._site.check_request(sbatch)

        most = settings.max_sequence_length if length == "auto" else length
        links = min(2, most) if length == "auto" else length
        srun = options.chosen("srun_args", settings.srun_args, {})
        return SlurmSpec(sbatch, srun, links, most, settings.executor, settings.max_num_timeout)

    def _sbatch_options(self, settings: Settings) -> dict[str, str]:
        given = dict(settings.sbatch_args)
        if settings.use_qos:
            if not (account := os.environ.get("PRIORITY_BOOST_ACC")):
                raise Refusal(
                    "use_qos=true takes its account from PRIORITY_BOOST_ACC, which is unset."
                )
            given["account"] = account
        cpus = settings.procs_per_node * (settings.training.num_workers + 1)
        return options.sbatch_options(
            given,
            name=self._root.name,
            nodes=settings.num_nodes,
            gpus=settings.num_gpus,
            cpus=max(cpus, _CPUS_PER_GPU * settings.num_gpus),
        )
