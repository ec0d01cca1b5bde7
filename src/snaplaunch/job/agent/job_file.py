"""Prepare a shell script's ranks for the relay: its commands, and what a job's script expects."""

import json
import os
import shlex
import sys
from dataclasses import asdict

from snaplaunch.common.records import publishing
from snaplaunch.job.environment import RANK_VARIABLES
from snaplaunch.job.relay.place import Place
from snaplaunch.runs import variables
from snaplaunch.runs.folder import Run
from snaplaunch.runs.spec import JobSpec, Layout
from snaplaunch.slurm.srun import task_variables

RELAY_MODULE = "snaplaunch.job.relay.main"
_START = f"import sys; sys.path.insert(0, sys.argv.pop(1)); from {RELAY_MODULE} import main; main()"
_LOCAL_SCONTROL = 'case "$*" in "show hostname"*) echo localhost ;; *) exit 1 ;; esac'


class Relays:
    def __init__(self, run: Run, spec: JobSpec, attempt: int, layout: Layout, cores: int) -> None:
        """`cores` are those of this node."""
        self._run, self._spec, self._layout, self._cores = run, spec, layout, cores
        self._folder = run.attempt(attempt).path / "steps"
        self._commands = self._folder / "bin"
        is_for_slurm = spec.script.tasks or spec.script.has_header
        self._imitates_slurm = is_for_slurm and "SLURM_JOB_ID" not in os.environ
        self._write_commands()

    def _write_commands(self) -> None:
        """The relay's interpreter must start whatever modules the script has loaded or purged."""
        container, relay = self._spec.container, shlex.quote(str(self._commands / "relay"))
        python = [self._spec.python if container else sys.executable, "-I", "-S", "-c", _START]
        libraries = f'{variables.RELAY_LIBRARIES}="${{LD_LIBRARY_PATH-}}"'
        if not container:
            libraries += f" LD_LIBRARY_PATH={shlex.quote(os.getenv('LD_LIBRARY_PATH', ''))}"
        own_code = str(self._run.release_root().own_code)
        texts = {
            "relay": f'{libraries} exec {shlex.join([*python, own_code])} "$@"',
            "srun": f'exec bash {relay} srun "$@"',
            **({"scontrol": _LOCAL_SCONTROL} if self._imitates_slurm else {}),
        }
        self._commands.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            with publishing(self._commands / name) as partial:
                partial.write_bytes(os.fsencode(f"#!/usr/bin/env bash\n{text}\n"))
                partial.chmod(0o755)

    def for_rank(
        self, local_rank: int, command: list[str], given: dict[str, str]
    ) -> tuple[list[str], dict[str, str]]:
        """Return the command and the environment of a rank, which were a plain script's."""
        layout, script, relay = self._layout, self._spec.script, str(self._commands / "relay")
        given = (self._as_in_a_job() if self._imitates_slurm else {}) | given
        if script.has_header:
            given["SLURM_SUBMIT_DIR"] = given["PWD"]
        as_rank, as_node = {}, {}
        if "SLURM_JOB_ID" in given:
            share = max(1, self._cores // layout.ranks_per_node)
            as_rank = task_variables(layout, local_rank, share)
            as_node = task_variables(Layout(layout.nodes, layout.node, 1), 0, self._cores)
            given |= as_node if script.tasks == "node" else as_rank
        as_rank |= {name: given[name] for name in RANK_VARIABLES if name in given}
        if script.tasks and layout.ranks > 1:  # the script's other programs are no ranks
            given = {name: value for name, value in given.items() if name not in RANK_VARIABLES}
            given.pop("SLURM_STEP_NUM_TASKS", None)
        hosts = given[variables.HOSTS].split()[: layout.nodes]
        place = Place(
            str(self._folder),
            layout.rank(local_rank),
            layout.ranks,
            hosts,
            script.tasks,
            as_rank,
            as_node,
        )
        given |= {
            variables.RELAY: json.dumps(asdict(place)),
            "BASH_FUNC_srun%%": f'() {{ bash {shlex.quote(relay)} srun "$@"; }}',
            "SLURM_OVERLAP": "1",  # or a real srun would wait for ever for the agents' step to end
        }
        if not self._spec.container:  # whose image has a PATH of its own
            given["PATH"] = os.pathsep.join([str(self._commands), given.get("PATH", os.defpath)])
        return ["bash", relay, "serve", *command] if script.tasks else command, given

    def _as_in_a_job(self) -> dict[str, str]:
        """Return the variables that a job file may read. No real job has the id 0."""
        gpus = str(self._spec.gpus_per_node)
        return {
            **dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), "0"),
            **dict.fromkeys(
                ("SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURMD_NODENAME"), "localhost"
            ),
            **dict.fromkeys(("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"), gpus),
            "SLURM_JOB_NUM_NODES": "1",
            "SLURM_JOB_NAME": self._run.path.name,
            "SLURM_CPUS_ON_NODE": str(self._cores),
            "SLURM_SUBMIT_DIR": str(self._run.path),
        }
