"""Every call of Slurm's commands."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from snaplaunch.common.errors import Refusal
from snaplaunch.common.processes import callers_own
from snaplaunch.runs.folder import META

_ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
# An outer job's variables break an inner one, and a user's SQUEUE_* or SCANCEL_* hide jobs.
_HARMFUL = re.compile(
    r"(SLURM|SLURMD|SRUN|SQUEUE|SCANCEL|SINFO|SUBMITIT|TORCHELASTIC|PMIX?)_\w+"
    r"|SBATCH_(ARRAY_INX|WAIT|ERROR|GPUS\w*|GRES)"
    r"|(LOCAL_|GROUP_|NODE_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)"
)
_SEPARATOR = "\x1f"  # between squeue's columns, since paths may hold any printable one
_NEEDED = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS"}


class SlurmError(Refusal):
    pass


@dataclass(frozen=True)
class Job:
    id: str
    state: str
    restart_count: int
    time_left: str
    reason: str
    dependency: str
    folder: str
    command: str
    cluster: str | None

    @property
    def ended(self) -> bool:
        return self.state in _ENDED

    @property
    def pending(self) -> bool:
        return self.state in ("PENDING", "REQUEUED", "REQUEUE_HOLD", "SPECIAL_EXIT")

    @property
    def held(self) -> bool:
        return self.pending and self.reason == "JobHeldUser"

    @property
    def is_ours(self) -> bool:
        """Whether it would start the run or sweep in its folder, unlike a user's own job there."""
        return self.command.startswith(f"{self.folder}/{META}/")


def installed() -> bool:
    return shutil.which("sbatch") is not None


def clean_environment(environment: Mapping[str, str]) -> dict[str, str]:
    own = callers_own(environment)
    if "SLURM_JOB_ID" in own:
        own.pop("CUDA_VISIBLE_DEVICES", None)
    return {
        name: value
        for name, value in own.items()
        if name in _NEEDED or not _HARMFUL.fullmatch(name)
    }


def flags(options: Mapping[str, str]) -> list[str]:
    return [f"--{name}={value}" if value else f"--{name}" for name, value in options.items()]


@dataclass(frozen=True)
class Slurm:
    cluster: str | None = None

    def call(self, command: Sequence[str], timeout: float = 60) -> str:
        program, *arguments = command
        chosen = [f"--clusters={self.cluster}"] if self.cluster and program != "sbatch" else []
        try:
            done = subprocess.run(
                [program, *chosen, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                env=clean_environment(os.environ),
                timeout=timeout,
                check=False,
            )
        except OSError as error:
            raise SlurmError(f"Cannot run {program}: {error.strerror}.") from error
        except subprocess.TimeoutExpired as error:
            raise SlurmError(f"{program} gave no answer in {timeout:g} s.") from error
        if done.returncode:
            raise SlurmError(done.stderr.strip() or f"{program} exited with {done.returncode}.")
        return done.stdout

    def try_call(self, command: Sequence[str]) -> str | None:
        """For calls that are worth making but that nothing depends on."""
        try:
            return self.call(command, timeout=20)
        except SlurmError:
            return None

    def submit(self, command: Sequence[str]) -> tuple[str, str | None]:
        """Run sbatch once, and give the job's id and cluster."""
        output = self.call(command, timeout=300)
        if match := re.search(r"^(\d+)(?:;(\S+))?\s*$", output, re.MULTILINE):
            return match[1], match[2]
        raise SlurmError(f"sbatch printed no job id: {output.strip()!r}")

    def queue(self, uid: int) -> dict[str, Job] | None:
        """A user's jobs, those that ended lately too. None if Slurm does not answer."""
        names = ("JobArrayID", "State", "RestartCnt", "TimeLeft", "Reason", "Dependency", "WorkDir")
        columns = "".join(f"{name}:{_SEPARATOR}," for name in names) + "Command:"
        options = ["--noheader", "--all", "--array", "--states=all", f"--user={uid}"]
        output = self.try_call(["squeue", *options, f"--Format={columns}"])
        if output is None:
            return None
        rows = (line.split(_SEPARATOR) for line in output.split("\n"))
        jobs = {}
        for row in (row for row in rows if len(row) == 8 and row[2].isdigit()):
            job_id, state, restarts, time_left, reason, dependency, folder, command = row
            jobs[job_id] = Job(
                job_id,
                state,
                int(restarts),
                time_left,
                reason,
                dependency,
                folder,
                command,
                self.cluster,
            )
        return jobs

    def cancel(self, job_ids: Sequence[str]) -> None:
        if job_ids:  # last first, so that no link is set free by the end of its predecessor
            self.call(["scancel", *reversed(job_ids)])

    def release(self, job_ids: Sequence[str]) -> None:
        self.call(["scontrol", "release", ",".join(job_ids)])

    def update(self, job_id: str, **fields: str) -> None:
        settings = (f"{name}={value}" for name, value in fields.items())
        self.try_call(["scontrol", "update", f"JobId={job_id}", *settings])

    def partitions(self) -> dict[str, dict[str, str]]:
        output = self.call(["scontrol", "--oneliner", "--all", "show", "partition"])
        rows = (dict(re.findall(r"(\w+)=(\S*)", line)) for line in output.splitlines())
        return {row["PartitionName"]: row for row in rows if "PartitionName" in row}

    def max_array_size(self) -> int:
        config = self.try_call(["scontrol", "show", "config"]) or ""
        limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", config)
        return min(map(int, limits), default=1000)

    def hosts(self, node_list: str) -> list[str]:
        if "[" not in node_list:
            return [name for name in node_list.split(",") if name]
        return (self.try_call(["scontrol", "show", "hostnames", node_list]) or node_list).split()

    def node_states(self, partition: str | None = None) -> dict[str, str]:
        chosen = [f"--partition={partition}"] if partition else []
        output = self.try_call(["sinfo", "--noheader", "--Node", "--format=%N %T", *chosen]) or ""
        return dict(re.findall(r"^(\S+) (\S+)$", output, re.MULTILINE))
