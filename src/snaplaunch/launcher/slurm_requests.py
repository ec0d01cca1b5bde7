"""Turn a run's settings into options for sbatch and srun."""

import math
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from snaplaunch.common.errors import Refusal, Warn
from snaplaunch.config.schema import Settings
from snaplaunch.runs.spec import SlurmSpec
from snaplaunch.slurm import options
from snaplaunch.slurm.commands import Slurm, SlurmError, installed
from snaplaunch.slurm.site import Site

_CPUS_PER_GPU = 4


@dataclass
class SlurmRequests:
    """Builds the Slurm specs of one launch, whose jobs are all named after its run or sweep."""

    root: Path
    print_only: bool
    warn: Warn
    asks_site: bool = True  # whether it would accept the request

    @cached_property
    def _site(self) -> Site | None:
        """The cluster's configuration, or None with `print_only` if Slurm does not answer."""
        if not self.asks_site:
            return None
        try:
            Slurm().check_answers()
        except SlurmError as error:
            if self.print_only:
                return None
            problem = (
                f"Slurm does not answer: {error}" if installed() else "sbatch is not on the PATH."
            )
            raise Refusal(
                f"slurm=true, but {problem}",
                "Launch from a login node, or see the commands with print_only=true.",
            ) from error
        return Site(self.warn)

    def spec(self, settings: Settings, slots: int = 1, per_gpu: int = 1) -> SlurmSpec:
        """Return the request of a job that runs `slots` such runs at a time."""
        requeues = settings.executor == "submitit"
        if found := re.search(r"\\|\n|%[jtaA]" if requeues else r"\\|\n", str(self.root)):
            raise Refusal(f"A job cannot log to {self.root}, because of the {found[0]!r} in it.")
        length = settings.job_sequence_length
        if requeues and length != 1:
            raise Refusal(
                "executor=submitit requeues one job, so it takes no job_sequence_length.",
                "Set max_num_timeout instead.",
            )

        sbatch = self._sbatch_options(settings)
        if requeues and "no-requeue" in sbatch:
            raise Refusal(
                "executor=submitit requeues its job, so it takes no sbatch_args.no_requeue."
            )
        if requeues:  # some sites requeue only the jobs that ask for it
            sbatch["requeue"] = ""
        cores = sbatch.get("cpus-per-task", "")
        if cores.isdecimal() and int(cores) < settings.procs_per_node:
            self.warn(
                f"sbatch_args.cpus_per_task={cores} counts a whole node, "
                f"on which {settings.procs_per_node} ranks will share that."
            )
        if slots > 1:
            gpus = math.ceil(slots / per_gpu) * settings.num_gpus
            sbatch = options.for_slots(sbatch, slots, gpus, per_gpu)
        limit = options.seconds(sbatch.get("time", "0"))
        if self._site:
            limit = self._site.time_limit(sbatch)
        lead = options.warning_lead(settings.signal_lead_seconds, limit)
        sbatch["signal"] = f"B:{'USR2' if requeues else 'USR1'}@{lead}"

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
            name=self.root.name,
            nodes=settings.num_nodes,
            gpus=settings.num_gpus,
            cpus=max(cpus, _CPUS_PER_GPU * settings.num_gpus),
        )
