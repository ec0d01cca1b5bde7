"""Every call of Slurm's commands, and the pure functions that parse their answers."""

import functools
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from snaplaunch.common.errors import Refusal
from snaplaunch.common.processes import Owner, callers_own
from snaplaunch.runs.folder import META
from snaplaunch.runs.history import Submission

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
_WAITING = {
    "EXPEDITING",
    "PENDING",
    "REQUEUED",
    "REQUEUE_FED",
    "REQUEUE_HOLD",
    "RESV_DEL_HOLD",
    "SPECIAL_EXIT",
}
OUTAGE = re.compile(r"Unable to contact slurm controller|Socket timed out|Zero Bytes|no answer in")
"""The errors of Slurm's commands while the controller is unreachable."""
NO_SUCH_NODES = re.compile(r"Requested node configuration is not|Required node not available")
# An outer job's variables break an inner one, and a user's SQUEUE_* or SCANCEL_* hide jobs.
_HARMFUL = re.compile(
    r"(SLURM|SLURMD|SRUN|SQUEUE|SCANCEL|SINFO|SUBMITIT|TORCHELASTIC|PMIX?)_\w+"
    r"|_SNAPLAUNCH_(ON|MIRRORED)"
    r"|SBATCH_(ARRAY_INX|WAIT|ERROR|GPUS\w*|GRES)"
    r"|(LOCAL_|GROUP_|NODE_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)"
)
_SEPARATOR = "\x1f"  # between squeue's columns, since paths may hold any printable one
_COLUMNS = {  # squeue's name for each field of a `Job`
    "id": "JobArrayID",
    "state": "State",
    "restart_count": "RestartCnt",
    "time_left": "TimeLeft",
    "reason": "Reason",
    "dependency": "Dependency",
    "folder": "WorkDir",
    "command": "Command",
    "name": "Name",
    "host": "BatchHost",
    "was_preempted": "PreemptTime",
    "time_limit": "TimeLimit",
}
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
    name: str = ""
    host: str = ""  # on which its script runs or ran
    was_preempted: bool = False
    time_limit: str = ""

    @property
    def ended(self) -> bool:
        return self.state in _ENDED

    @property
    def pending(self) -> bool:
        return self.state in _WAITING

    @property
    def has_left(self) -> bool:
        """Whether another cluster of a federation has taken it, so that this one cannot tell."""
        return self.state == "REVOKED"

    @property
    def held(self) -> bool:
        return self.pending and self.reason == "JobHeldUser"

    @property
    def is_ours(self) -> bool:
        """Whether it would start the run or sweep in its folder, unlike a user's own job there."""
        return self.command.startswith(f"{self.folder}/{META}/")


def parse_queue(output: str, cluster: str | None) -> dict[str, Job]:
    """Parse squeue's `_COLUMNS`. Other lines, such as a cluster's heading, are skipped."""
    jobs = {}
    for row in (line.split(_SEPARATOR) for line in output.split("\n")):
        fields: dict[str, Any] = dict(zip(_COLUMNS, row, strict=False))
        if len(row) > len(_COLUMNS) and fields["restart_count"].isdigit():
            fields["restart_count"] = int(fields["restart_count"])
            fields["was_preempted"] = fields["was_preempted"][:1].isdigit()
            jobs[fields["id"]] = Job(**fields, cluster=cluster)
    return jobs


def parse_accounting(output: str, cluster: str | None) -> dict[str, Job]:
    """Parse sacct's JobID, State, NodeList and WorkDir."""
    rows = re.findall(r"(?m)^(.*?)\|(\w+).*?\|(.*?)\|(.*)$", output)
    return {
        task_id: Job(task_id, state, 0, "", "", "", folder, "", cluster, host=hosts)
        for task_id, state, hosts, folder in rows
    }


def parse_submitted(output: str) -> tuple[str, str | None]:
    """Return the job's id and cluster from the output of `sbatch --parsable`."""
    if match := re.search(r"(?m)^(\d+)(?:;(\S+))?\s*$", output):
        return match[1], match[2]
    raise SlurmError(f"sbatch printed no job id: {output.strip()!r}")


def parse_partitions(output: str) -> dict[str, dict[str, str]]:
    rows = (dict(re.findall(r"(\w+)=(\S*)", line)) for line in output.splitlines())
    return {row["PartitionName"]: row for row in rows if "PartitionName" in row}


def parse_settings(output: str) -> dict[str, str]:
    return dict(re.findall(r"(?m)^(\w+) += (.*)$", output))


def parse_node_states(output: str) -> dict[str, str]:
    return dict(re.findall(r"(?m)^(\S+) (\S+)$", output))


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

    @classmethod
    def of(cls, record: Owner | Submission) -> "Slurm":
        """Return the cluster that has a record's jobs. Several may share one file system."""
        if record.cluster or not record.cluster_name:
            return cls(record.cluster)
        is_here = cls().settings().get("ClusterName") == record.cluster_name
        return cls(None if is_here else record.cluster_name)

    def call(self, command: Sequence[str], timeout: float = 60) -> str:
        return self._run(command, timeout).stdout

    def _run(
        self, command: Sequence[str], timeout: float, tries: int = 3
    ) -> subprocess.CompletedProcess[str]:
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
        if done.returncode == -signal.SIGTERM and program != "sbatch" and tries > 1:
            return self._run(command, timeout, tries - 1)  # Slurm signals all of a job that it ends
        if done.returncode:
            raise SlurmError(done.stderr.strip() or f"{program} exited with {done.returncode}.")
        return done

    def try_call(self, command: Sequence[str]) -> str | None:
        """Return the command's output, or None if it fails. For calls that nothing depends on."""
        try:
            return self.call(command, timeout=20)
        except SlurmError:
            return None

    def submit(self, command: Sequence[str]) -> tuple[str, str | None]:
        """Run sbatch once, and return the job's id and cluster."""
        return parse_submitted(self.call(command, timeout=300))

    def try_out(self, options: Mapping[str, str]) -> str | None:
        """Test a request with `sbatch --test-only`, and return the partition that Slurm chose."""
        said = self._run(["sbatch", "--test-only", *flags(options), "--wrap=true"], 60).stderr
        chosen = re.search(r" in partition (\S+)", said)
        return chosen[1] if chosen else None

    def queue(self, uid: int) -> dict[str, Job] | None:
        """Return a user's jobs, with those that ended lately. None if Slurm does not answer."""
        columns = ",".join(f"{name}:{_SEPARATOR}" for name in _COLUMNS.values())
        options = ["--noheader", "--all", "--array", "--states=all", f"--user={uid}"]
        output = self.try_call(["squeue", *options, f"--Format={columns}"])
        return None if output is None else parse_queue(output, self.cluster)

    def accounted(self, job_id: str) -> dict[str, Job]:
        """Return sacct's record of a job, or of an array's tasks. Not every site keeps any."""
        options = ["--noheader", "--parsable2", "--allocations", f"--jobs={job_id}"]
        output = self.try_call(["sacct", *options, "--format=JobID,State,NodeList,WorkDir"])
        return parse_accounting(output or "", self.cluster)

    def is_away(self, job_id: str) -> bool:
        """Whether the controller fails to answer a question about this job."""
        try:
            self.call(["scontrol", "show", "job", job_id])
        except SlurmError as error:
            return bool(OUTAGE.search(str(error)))
        return False

    def cancel(self, job_ids: Sequence[str], *, only_waiting: bool = False) -> None:
        chosen = ["--state=PENDING"] if only_waiting else []
        if job_ids:  # last first, so that no link is set free by the end of its predecessor
            self.call(["scancel", *chosen, *reversed(job_ids)])

    def release(self, job_ids: Sequence[str]) -> None:
        self.call(["scontrol", "release", ",".join(job_ids)])

    def update(self, job_id: str, **fields: str) -> None:
        settings = (f"{name}={value}" for name, value in fields.items())
        self.try_call(["scontrol", "update", f"JobId={job_id}", *settings])

    def requeue(self, job_id: str) -> None:
        """Send a running job back to the queue, also where jobs are not requeued by default."""
        self.update(job_id, Requeue="1")
        self.try_call(["scontrol", "requeue", job_id])

    def partitions(self) -> dict[str, dict[str, str]]:
        """Return the settings of each partition that the site shows to this user."""
        output = self.try_call(["scontrol", "--oneliner", "--all", "show", "partition"]) or ""
        return parse_partitions(output)

    def check_answers(self) -> None:
        _settings(self, os.environ.get("SLURM_CONF"))

    def settings(self) -> dict[str, str]:
        """The cluster's configuration, or nothing if Slurm does not answer."""
        try:
            return _settings(self, os.environ.get("SLURM_CONF"))
        except SlurmError:
            return {}

    def qos_flags(self) -> dict[str, str] | None:
        """The flags of each QOS, or None if the site does not tell."""
        if self.settings().get("AccountingStorageType") in ("accounting_storage/none", "(null)"):
            return {}
        command = ["sacctmgr", "--noheader", "--parsable2", "show", "qos", "format=name,flags"]
        return dict(re.findall(r"(?m)^(.*)\|(.*)$", Slurm().try_call(command) or "")) or None

    def max_array_size(self) -> int:
        settings = self.settings()
        limits = re.findall(r"max_array_tasks=(\d+)", settings.get("SchedulerParameters", ""))
        return min(map(int, [*limits, settings.get("MaxArraySize", "1000")]))

    def hosts(self, node_list: str) -> list[str]:
        if "[" not in node_list:
            return [name for name in node_list.split(",") if name]
        return (self.try_call(["scontrol", "show", "hostnames", node_list]) or node_list).split()

    def node_states(self) -> dict[str, str]:
        output = self.try_call(["sinfo", "--noheader", "--Node", "--format=%N %T"]) or ""
        return parse_node_states(output)


@functools.cache
def _settings(slurm: Slurm, config_file: str | None) -> dict[str, str]:
    return parse_settings(slurm.call(["scontrol", "show", "config"], 20))
