"""Identify a process, prove that it has ended, and read the environment that it inherited."""

import functools
import os
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

ADDED_VARIABLES = "_SNAPLAUNCH_ADDED"  # holds the names of all that an agent has set

Alive = bool | None
"""None means that there is no proof either way."""


@dataclass(frozen=True)
class Owner:
    host: str
    pid: int
    start_time: str
    boot_id: str
    pid_namespace: str
    uid: int
    job_id: str | None = None  # set for a link, which lives as long as its job
    restart_count: int = 0
    cluster: str | None = None  # set if Slurm's commands need it, as after `sbatch --clusters`
    enclosing_job: str | None = None  # set for any process in a job, which cannot outlive it
    cluster_name: str | None = None  # of either job
    folder: str | None = None  # of a link's run when it was submitted
    shares_job: bool = False  # a packed trial's runner can end while its job goes on

    def __str__(self) -> str:
        return f"job {self.job_id}" if self.job_id else f"process {self.pid} on {self.host}"

    def as_job(self, job_id: str) -> "Owner":
        """Return an owner that is alive for as long as this job runs, however often it restarts."""
        return replace(self, job_id=job_id, restart_count=1 << 30, shares_job=False)


AliveCheck = Callable[[Owner], Alive]


@dataclass(frozen=True)
class ProcessInfo:
    state: str
    parent: int
    start_time: str


def process_info(pid: int) -> ProcessInfo | None:
    """What the kernel says of a process, or None if it has ended (a zombie has)."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return _probe_with_signal(pid)
    return None if fields[0] in "ZX" else ProcessInfo(fields[0], int(fields[1]), fields[19])


def _probe_with_signal(pid: int) -> ProcessInfo | None:
    """Check that a process exists where /proc is missing, or hides other users' processes."""
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, OverflowError):
        return None
    except PermissionError:
        pass
    return ProcessInfo("?", 0, "")


@functools.cache
def _kernel() -> tuple[str, str]:
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return boot_id, str(Path("/proc/self/ns/pid").readlink())
    except OSError:
        return "", ""


def hostname() -> str:
    return os.uname().nodename


def owner_of(pid: int) -> Owner:
    """Identify a process on this host in a way that a reused PID cannot match."""
    info = process_info(pid)
    return Owner(hostname(), pid, info.start_time if info else "ended", *_kernel(), os.getuid())


def this_process() -> Owner:
    me, job = owner_of(os.getpid()), current_job()
    if job is None:
        return me
    return replace(me, enclosing_job=job[0], cluster_name=os.environ.get("SLURM_CLUSTER_NAME"))


def current_job() -> tuple[str, int] | None:
    """The id and restart count of the Slurm job that this process is in."""
    job_id = os.environ.get("SLURM_JOB_ID")
    if job_id and "SLURM_ARRAY_TASK_ID" in os.environ:
        job_id = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return (job_id, int(os.environ.get("SLURM_RESTART_COUNT", "0"))) if job_id else None


def process_alive(owner: Owner) -> Alive:
    boot_id, pid_namespace = _kernel()
    if owner.host != hostname():
        return None
    if owner.boot_id != boot_id:
        return False
    if owner.pid_namespace != pid_namespace:
        return None
    info = process_info(owner.pid)
    if info and owner.start_time and not info.start_time:  # /proc hides other users' processes
        return None
    return info is not None and info.start_time == owner.start_time


def process_tag() -> str:
    """Return an id for this process that fits in a file name."""
    return ".".join(map(str, (*_machine_tags(), os.getpid())))


def tag_alive(tag: str) -> Alive:
    """Whether the process with this tag is alive. A reused PID errs on the side of True."""
    host, boot, namespace = _machine_tags()
    match tag.split("."):
        case [its_host, its_boot, _, _] if its_host == host and its_boot != boot:
            return False
        case [*machine, pid] if machine == [host, boot, namespace] and pid.isdecimal():
            return process_info(int(pid)) is not None
    return None


def _machine_tags() -> list[str]:
    return [f"{zlib.crc32(os.fsencode(part)):x}" for part in (hostname(), *_kernel())]


def callers_own(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment without what an agent added, for a launch from inside a run."""
    added = {ADDED_VARIABLES, *environment.get(ADDED_VARIABLES, "").split()}
    kept = {name: value for name, value in environment.items() if name not in added}
    if "PYTHONPATH" in added:
        entries = environment.get("PYTHONPATH", "").split(os.pathsep)
        if own := [entry for entry in entries if "/.snaplaunch/code" not in entry]:
            kept["PYTHONPATH"] = os.pathsep.join(own)
    return kept


def environment_in(listing: bytes) -> dict[str, str]:
    """Parse an environment in the format of `env -0` and /proc/PID/environ."""
    entries = (os.fsdecode(entry).partition("=") for entry in listing.split(b"\0"))
    return {name: value for name, equals, value in entries if equals}
