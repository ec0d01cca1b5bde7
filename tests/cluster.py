"""A real three-node Slurm on loopback, in one folder. `make cluster` runs it until Ctrl-C.

Each node has its own host name and its own view of `local_disk`. Sizes are only declared, and the
GPUs are placeholders that Slurm schedules but nothing can compute on. A job in the partition
`urgent` preempts the others.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from snaplaunch.job.descendants import signal_at_parents_death

NODES = ("node1", "node2", "node3")
MAX_ARRAY_SIZE = 8
_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])
_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "unshare")

_CONFIG = """\
ClusterName=snaplaunch
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdLogFile={folder}/%n.log
MailProg={folder}/mail
MpiDefault=none
TaskPlugin=task/none
# With pgid, as with cgroups, a step's processes die when it ends. linuxproc would hide that.
ProctrackType=proctrack/pgid
KillWait=20
MessageTimeout=30
ReturnToService=0
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=1000
GresTypes=gpu
MaxArraySize={max_array_size}
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0,bf_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=DEFAULT Nodes=ALL State=UP PriorityTier=1
PartitionName=main Default=YES MaxTime=2-0
PartitionName=graceful MaxTime=2-0 GraceTime=60
PartitionName=urgent MaxTime=60 PriorityTier=2 PreemptMode=OFF
"""
_NODE = (
    "NodeName={} NodeAddr=127.0.0.1 Port={} CPUs=32 RealMemory=256000 Gres=gpu:v100:4 Features=ib\n"
)
_ENTER_NODE = (
    'hostname "$1" && mount --bind "$2/hosts" /etc/hosts && mount --bind "$2/disk-$1" "$2/disk" '
    '&& exec slurmd -D -N "$1"'
)


def obstacle():
    """Why there can be no cluster here, or None."""
    if missing := [name for name in _PROGRAMS if not shutil.which(name, path=_PATH)]:
        return f"the test cluster needs {', '.join(missing)}: run `make cluster-deps`"
    if os.getuid() != 0:
        return "the test cluster needs root, as in a container: run `make test` there"
    if subprocess.run(["unshare", "--uts", "--mount", "true"], check=False).returncode:
        return "the test cluster needs namespaces: start the container with --cap-add SYS_ADMIN"
    return None


def wait_until(condition, what, timeout=400):
    """Poll `condition` until it gives something true, and return that."""
    deadline = time.monotonic() + timeout
    while True:
        start = time.monotonic()
        if result := condition():
            return result
        if start > deadline:
            raise TimeoutError(f"waited {timeout} s in vain until {what}")
        # A costly look, such as one that calls Slurm, must not take the cores from what it awaits.
        time.sleep(min(0.05 + 10 * (time.monotonic() - start), 0.5))


def _free_ports(count):
    """From below the range that the kernel hands out by itself."""
    ports = []
    for port in range(20000 + os.getpid() % 1000 * 10, 32000):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            ports.append(port)
        if len(ports) == count:
            return ports
    raise OSError("no free ports")


class Cluster:
    def __init__(self, max_array_size=MAX_ARRAY_SIZE):
        self._max_array_size = max_array_size

    def __enter__(self):
        with ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
            self.config, self.local_disk = self.folder / "slurm.conf", self.folder / "disk"
            self._environment = {"PATH": _PATH, "SLURM_CONF": str(self.config)}
            self._write_files()
            self._start_daemons(stack)
            stack.callback(self.clear)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def _write_files(self):
        folder, (port, *node_ports) = self.folder, _free_ports(1 + len(NODES))
        host = socket.gethostname().partition(".")[0]
        text = _CONFIG.format(
            host=host, port=port, folder=folder, max_array_size=self._max_array_size
        )
        self.config.write_text(text + "".join(map(_NODE.format, NODES, node_ports)))
        for name in (
            "state",
            "disk",
            *(f"{kind}-{n}" for kind in ("spool", "disk") for n in NODES),
        ):
            (folder / name).mkdir()
        for index in range(4):
            (folder / f"gpu{index}").symlink_to("/dev/null")
        (folder / "gres.conf").write_text(f"Name=gpu Type=v100 File={folder}/gpu[0-3]\n")
        (folder / "hosts").write_text(
            f"127.0.0.1 {' '.join(NODES)}\n" + Path("/etc/hosts").read_text()
        )
        (folder / "mail").write_text(f'#!/bin/sh\necho "$*" >>{folder}/mailbox\n')
        (folder / "mail").chmod(0o755)
        (folder / "mailbox").touch()
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))

    def _start_daemons(self, stack):
        folder = self.folder
        log = stack.enter_context((folder / "daemons.log").open("w"))

        def start(*command):
            daemon = subprocess.Popen(
                command,
                env=self._environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=lambda: signal_at_parents_death(signal.SIGKILL),  # noqa: PLW1509
            )
            stack.callback(daemon.wait)
            stack.callback(daemon.kill)

        files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed"))
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, "munged listens", 30)
        start("slurmctld", "-D")
        for node in NODES:
            start("unshare", "--uts", "--mount", "sh", "-c", _ENTER_NODE, "sh", node, folder)
        try:
            wait_until(self._is_idle, "the nodes are up", 60)
        except TimeoutError as error:
            raise TimeoutError((folder / "daemons.log").read_text()[-3000:]) from error

    def _is_idle(self):
        states = self.call("sinfo", "-h", "-N", "-p", "main", "-o", "%T", check=False)
        return states.split() == ["idle"] * len(NODES)

    def call(self, *command, check=True):
        done = subprocess.run(
            command, env=self._environment, capture_output=True, text=True, check=False
        )
        assert not (check and done.returncode), f"{command}: {done.stderr}"
        return done.stdout.strip()

    def queue(self):
        """The states of the jobs that have not ended, by id."""
        return dict(map(str.split, self.call("squeue", "-h", "-r", "-o", "%i %T").splitlines()))

    def job(self, job_id):
        words = self.call("scontrol", "-o", "show", "job", job_id).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def mails(self):
        return (self.folder / "mailbox").read_text().splitlines()

    def bring_the_limit_near(self, job):
        """Leave between one and two minutes, which is within the lead, whatever start-up took."""
        _, minutes, _ = self.job(job)["RunTime"].split(":")
        self.call("scontrol", "update", f"JobId={job}", f"TimeLimit={int(minutes) + 2}")

    def preempt(self, job_id):
        """Take one of the job's nodes for an urgent job, and let the job come back soon after."""
        node = self.job(job_id)["BatchHost"]
        options = ["--partition=urgent", "--exclusive", f"--nodelist={node}", "--output=/dev/null"]
        urgent = self.call("sbatch", "--parsable", *options, "--wrap=true")
        wait_until(lambda: urgent not in self.queue(), "the urgent job has run")
        self.hasten()

    def hasten(self):
        """Spare requeued jobs the two minutes that Slurm makes them wait."""
        for line in self.call(
            "squeue", "-h", "-r", "-t", "PENDING", "-O", "JobArrayID,RestartCnt"
        ).splitlines():
            job_id, restarts = line.split()
            if restarts != "0":
                self.call("scontrol", "update", f"JobId={job_id}", "StartTime=now", check=False)

    def set_node(self, node, state):
        self.call(
            "scontrol", "update", f"NodeName={node}", f"State={state}", "Reason=test", check=False
        )

    def clear(self):
        def is_clear():
            self.call("scancel", "--user=root")
            return not self.queue()

        for node in NODES:
            self.set_node(node, "resume")
        wait_until(is_clear, "the queue is empty")
        (self.folder / "mailbox").write_text("")


if __name__ == "__main__":
    if problem := obstacle():
        sys.exit(problem)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Cluster() as cluster, suppress(KeyboardInterrupt):
        print(f"Slurm is up until Ctrl-C. In another shell:\n  export SLURM_CONF={cluster.config}")
        signal.pause()
