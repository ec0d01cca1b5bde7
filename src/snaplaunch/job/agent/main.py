"""The agent: starts one node's ranks, reports on them to the runner, and leaves no process."""

import argparse
import os
import select
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from snaplaunch.client import PIPE_VARIABLE, STATUS_VARIABLE, Role, StatusBlock
from snaplaunch.common import descendants
from snaplaunch.common.backoff import Backoff, scaled
from snaplaunch.common.errors import Refusal
from snaplaunch.common.network import route_to
from snaplaunch.common.paths import with_paths_moved
from snaplaunch.common.processes import hostname
from snaplaunch.common.retrying import with_retries
from snaplaunch.common.terminal import write_all
from snaplaunch.environments import clones
from snaplaunch.environments.containers import STATUS_DESCRIPTOR, STATUS_FILE
from snaplaunch.job.agent import staging
from snaplaunch.job.agent.container_link import ContainerLink
from snaplaunch.job.agent.gpus import GpuMeter
from snaplaunch.job.agent.job_file import Relays
from snaplaunch.job.agent.rank import Rank, Stream
from snaplaunch.job.agent.script_metrics import ScriptMetrics
from snaplaunch.job.agent.shells import kept_in_release
from snaplaunch.job.environment import contained, keep_to, moved_paths, own_cores, rank_environment
from snaplaunch.job.exchange import Exchange, report_pace
from snaplaunch.job.script_checkpoints import PLACEHOLDER, ScriptCheckpoints
from snaplaunch.runs import variables
from snaplaunch.runs.attempts import Address, NodeRecord, Stop, record_name
from snaplaunch.runs.failures import Failure, FailureKind
from snaplaunch.runs.folder import Run
from snaplaunch.runs.follow_ups import after_dir
from snaplaunch.runs.history import Outcome
from snaplaunch.runs.lock import Lock
from snaplaunch.runs.metrics import event_files
from snaplaunch.runs.output import Output
from snaplaunch.runs.packs import Slot
from snaplaunch.runs.spec import AFTER_DIR, Layout

_GRACE = 5  # seconds between SIGTERM and SIGKILL for a script whose peer has failed
_STACK_WAIT = 1
_TEARDOWN = 20  # seconds that a session gets to exit once it has recorded its failure
_LIST_SECONDS = 2.5  # between two listings under srun, in case its messages do not come
_DELIVERY = 10  # seconds to wait at the end for the runner to confirm records that have no file
_RECENT = 600  # seconds for which an earlier attempt may still hold GPU memory


class _Interrupted(Exception):
    """The attempt ended before this node's ranks were started."""


def main(argv: list[str], signals: list[int]) -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("run", type=Path)
    parser.add_argument("attempt", type=int)
    parser.add_argument("--srun", action="store_true")
    arguments = parser.parse_args(argv)
    if arguments.srun and (slot := Slot.current()):
        keep_to(slot)
    Agent(Run(arguments.run), arguments.attempt, arguments.srun, signals).serve()
    return 0  # the verdict is in the records, so any other status means that the agent was lost


class Agent:
    def __init__(self, run: Run, attempt: int, under_srun: bool, signals: list[int]) -> None:
        self.run, self.signals = run, signals
        self.spec = clones.usable(with_retries(run.spec, seconds=30))
        self.attempt = attempt
        self.lock = Lock(Path(os.environ[variables.LOCK]))
        self.folder = Exchange(run.attempt(attempt).path, self.lock, partial(write_all, 2))
        self.container_link = ContainerLink() if self.spec.container else None
        pipe = self.container_link.pipe() if self.container_link else None
        self.metrics = ScriptMetrics(run, self.spec, self._keeps_metrics, self._give_receipt, pipe)
        self.from_runner = [0]  # empty once that has closed
        self.under_srun = under_srun
        nodes = self.spec.nodes if under_srun else 1
        node = int(os.environ["SLURM_PROCID"]) if under_srun else 0
        self.layout = Layout(nodes, node, self.spec.ranks // nodes)
        self.interval = 0.25 if under_srun else 0.1  # between two polls of the ranks
        self.listings = Backoff(_LIST_SECONDS, _LIST_SECONDS) if under_srun else Backoff(0.1, 1)
        self.reports = report_pace(self.spec, under_srun)
        self.reported: object = None  # the ranks' condition in the last report
        given = os.environ | self.spec.variables
        visible, order = given.get("CUDA_VISIBLE_DEVICES"), given.get("CUDA_DEVICE_ORDER")
        self.meter = GpuMeter(self.spec.gpus_per_node, visible, order)
        self.interface: str | None = None
        self.parent = os.getppid()
        self.ranks: list[Rank] = []
        self.threads: int | None = None
        self.ticks = 0
        self.port_holder = socket.socket()

    def serve(self) -> None:
        descendants.adopt_orphans()
        failure = None
        try:
            os.chdir(self.run.path)
            self._report()
            self._wait_for_gpus()
            self._start_ranks(self._data_path(), self._rendezvous())
            with self._keeping_checkpoints():
                self._supervise()
            self._close_metrics()
        except _Interrupted:
            pass
        except (OSError, Refusal) as error:
            failure = Failure(FailureKind.SETUP, str(error), host=hostname(), time=time.time())
            self.folder.flag("abort")
        finally:
            descendants.kill_all()
            if self.container_link:
                self.container_link.close()
        self._take_last_output()
        self._report(failure, ended=True)
        self._deliver_records()

    def _deliver_records(self) -> None:
        deadline = time.monotonic() + _DELIVERY
        while not self.folder.is_delivered and self.from_runner and time.monotonic() < deadline:
            select.select(self.from_runner, [], [], self.interval)
            self._listen()

    @contextmanager
    def _keeping_checkpoints(self) -> Iterator[None]:
        """Watch the script's own checkpoints, in a thread since a copy can take minutes."""
        is_over = threading.Event()
        if self.spec.script.checkpoint and self.layout.node == 0:
            checkpoints = ScriptCheckpoints(self.run, self.spec.script)
            pause = 2 if self.under_srun else 0.1
            threading.Thread(
                target=checkpoints.watch, args=(pause, self.lock, is_over), daemon=True
            ).start()
        try:
            yield
        finally:
            is_over.set()

    def _take_last_output(self) -> None:
        for stream in (stream for rank in self.ranks for stream in rank.streams):
            stream.pump()
            stream.pump()  # the end of it

    def _keeps_metrics(self) -> bool:
        return self.ranks[0].role != Role.SESSION and self.lock.in_place()

    def _give_receipt(self) -> None:
        self.ranks[0].status_block.give_receipt()

    def _close_metrics(self) -> None:
        if all(rank.ended for rank in self.ranks):
            self._take_last_output()
            has_failed = any(rank.poll() for rank in self.ranks)
            outcome = Outcome.FAILED if has_failed else Outcome.FINISHED
            was_stopped = any(rank.told_at for rank in self.ranks)
            self.metrics.close(Outcome.INTERRUPTED if was_stopped else outcome, self._may_wait)
            if self.layout.node == 0:  # the script may have written events after our last
                with suppress(OSError):
                    event_files.gather(Output(self.run.output))

    def _may_wait(self) -> bool:
        """Send a heartbeat after the ranks have ended, and return whether to keep waiting."""
        self.ticks += 1
        self._report_if_due()
        with suppress(_Interrupted):
            self._check_wanted()
            return True
        return False

    def _wait_for_gpus(self) -> None:
        """Wait for GPU memory that the previous attempt may have left in use on this node."""
        slot = Slot.current()  # on a shared GPU, the memory may be a neighbour's
        if not (self.attempt and self.spec.gpus_per_node) or (slot and slot.shares_gpus):
            return
        name = record_name("node", self.layout.node)
        before = self.run.attempt(self.attempt - 1).read(name, NodeRecord)
        if not before or before.host != hostname() or before.time < time.time() - _RECENT:
            return
        if text := self.meter.wait_until_freed(before.gpus, self._pause):
            write_all(1, os.fsencode(f"snaplaunch: {hostname()}: {text}\n"))

    def _data_path(self) -> str | None:
        path, source = self.spec.dataset_path, self.spec.dataset_source
        if path is None or source is None:
            return path
        if not self.under_srun:  # nothing is staged on a workstation
            return path if os.path.exists(path) else source
        target = staging.expand(path, {**os.environ, **self.spec.variables})
        copied: Future[bool] = Future()

        def stage() -> None:
            try:
                copied.set_result(staging.stage(Path(source), target))
            except Exception as error:
                copied.set_exception(error)

        thread = threading.Thread(target=stage, daemon=True)  # so a stop need not wait for it
        thread.start()
        while thread.is_alive():
            self._check_wanted()
            thread.join(self.interval)
        verb = "staged" if copied.result() else "already has"
        write_all(1, os.fsencode(f"snaplaunch: {hostname()} {verb} {source} at {target}\n"))
        return str(target)

    def _rendezvous(self) -> Address:
        """Wait until every node is ready, and return where rank 0 will listen."""
        # The socket stays bound but never listens. The kernel then gives the port to nobody else,
        # yet lets rank 0 bind it too.
        self.port_holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.port_holder.bind(("", 0))
        port = self.port_holder.getsockname()[1]
        if not os.path.exists("/proc/self"):  # only Linux shares a port like that
            self.port_holder.close()
        if self.layout.nodes == 1:
            return Address("127.0.0.1", port)
        peers = [
            *os.environ[variables.HOSTS].split()[:2],
            os.getenv("SLURM_LAUNCH_NODE_IPADDR", ""),
        ]
        route = route_to(filter(None, peers[1:] if self.layout.node == 0 else peers))
        self.interface = route.interface
        self.folder.write_file(record_name("ready", self.layout.node), Address(route.host, port))
        everyone = [record_name("ready", node) for node in range(self.layout.nodes)]
        while not (
            self.folder.names() >= set(everyone)
            and (first := self.folder.read(everyone[0], Address))
        ):
            self._pause()
        return first

    def _listen(self) -> bool:
        """Read the runner's messages, and list the folder when due. True after either."""
        self.folder.repeat_if_due()
        if has_listed := self.listings.is_due():
            with suppress(OSError):  # keep the last listing
                self.folder.refresh()
        if not select.select(self.from_runner, [], [], 0)[0]:
            return has_listed
        if data := os.read(0, 1 << 16):
            self.folder.receive(data)
        else:
            self.from_runner.clear()
        return True

    def _pause(self) -> None:
        select.select(self.from_runner, [], [], self.interval)
        self._check_wanted()

    def _check_wanted(self) -> None:
        self._listen()
        is_over = self.folder.names() & {"abort", "hang", "kill"} or os.getppid() != self.parent
        if is_over or self._stops():
            raise _Interrupted

    def _start_ranks(self, data_path: str | None, address: Address) -> None:
        spec = self.spec
        extra = dict.fromkeys((variables.ATTEMPT, variables.SUPERVISED), str(self.attempt))
        (program, *words), for_shell = kept_in_release(self.run, spec)
        extra |= for_shell
        relays = None
        if spec.script.shell:
            relays = Relays(self.run, spec, self.attempt, self.layout, own_cores(os.environ))
            extra[variables.PROGRAMS] = str(self.run.attempt(self.attempt).path / "programs")
        if checkpoint := os.environ.pop(variables.RESUME_FROM, ""):
            words += [
                word.replace(PLACEHOLDER, checkpoint) for word in spec.script.resume_arguments
            ]
        elif not spec.built_in:  # a script that resumes by itself would repeat its random batches
            extra[variables.SEED] = str(self.run.identity().seed)
        if parent := after_dir(self.run):
            words = [word.replace(AFTER_DIR, str(parent)) for word in words]
        moves = moved_paths(self.run, spec, data_path)
        command = [program, *(with_paths_moved(word, moves) for word in words)]
        self.meter.poll(is_training=False)
        keyboard = int(os.environ.pop(variables.KEYBOARD, "0")) or None
        for local_rank in range(self.layout.ranks_per_node):
            number = self.layout.rank(local_rank)
            own = extra | ({} if number else {PIPE_VARIABLE: self.metrics.pipe})
            environment = rank_environment(
                self.run, spec, self.layout, local_rank, address, self.interface, data_path, own
            )
            threads = environment["OMP_NUM_THREADS"]
            self.threads = int(threads) if threads.isdecimal() else None
            start = (
                relays.for_rank(local_rank, command, environment)
                if relays
                else (command, environment)
            )
            self.ranks.append(self._start_rank(number, *start, keyboard))
        if self.layout.node == 0:
            self.metrics.follow_files()
            for stream in self.ranks[0].streams:
                stream.reader = self.metrics.scanner()

    def _start_rank(
        self, number: int, command: list[str], given: dict[str, str], keyboard: int | None
    ) -> Rank:
        if self.container_link is None:
            status_block = StatusBlock.create()
            given[STATUS_VARIABLE] = str(status_block.descriptor)
        else:
            status_block = StatusBlock.create(file := self.container_link.status_block_file(number))
            given |= {STATUS_VARIABLE: str(STATUS_DESCRIPTOR), STATUS_FILE: str(file)}
            command, given = contained(
                self.run, self.spec, command, given, os.environ, self.container_link.path
            )
            given["PATH"] = self.container_link.path_with_mount_wrapper(
                given.get("PATH", os.defpath)
            )
        return Rank(number, self.spec, command, given, status_block, keyboard)

    def _supervise(self) -> None:
        next_poll = 0.0
        abort_at: float | None = None
        while any(rank.is_at_work for rank in self.ranks):
            self._pump()
            if os.getppid() != self.parent:  # the runner was killed, so the run is free to be taken
                return
            now = time.monotonic()
            is_due = self._listen() or now >= next_poll
            if is_due and "kill" in self.folder.names():
                return
            # Slurm signals the ranks too, so one that has just ended may have done so for that.
            running = [rank for rank in self.ranks if rank.ended is None]
            for rank in running:
                rank.poll()
            if self.signals or is_due:
                for stop in self._stops():
                    for rank in (rank for rank in running if self.signals or not rank.ended):
                        rank.tell(stop)
            # A rank that was told to stop may exit as it likes; its peers may still be saving.
            failed = [
                rank for rank in self.ranks if rank.ended and rank.poll() and not rank.told_at
            ]
            is_stuck = is_due and any(
                rank.seconds_since_failure() > scaled(_TEARDOWN) for rank in running
            )
            if (failed or is_stuck) and not abort_at:
                self.folder.flag("abort")
                abort_at = now
            if is_due:
                next_poll = now + self.interval
                abort_at = abort_at or self._abort_time(now)
                self.metrics.poll()
                self._report_if_due()
            if abort_at and now >= abort_at:
                for rank in self.ranks:
                    rank.abort(force=now > abort_at + _GRACE)
        self._stops()  # a rank may have got a signal, saved and ended since the last poll

    def _pump(self) -> None:
        """Wait a moment for output and metrics, and pass them on."""
        open_streams = [
            stream for rank in self.ranks for stream in rank.streams if not stream.closed
        ]
        sources: list[Stream | ScriptMetrics] = [*open_streams, self.metrics]
        for source in select.select(sources, [], [], 0.05 if open_streams else 0.005)[0]:
            source.pump()

    def _abort_time(self, now: float) -> float | None:
        flags = self.folder.names()
        if "hang" in flags:
            for rank in self.ranks:
                rank.dump_stack()
            return now + _STACK_WAIT
        return now if "abort" in flags else None

    def _stops(self) -> list[Stop]:
        """Return the requests to stop, after sharing any that came to this node as a signal."""
        stops = []
        with suppress(OSError):
            stops = self.folder.stops()
        from_ranks = [] if stops else [rank.status_block.stop_signal() for rank in self.ranks]
        for number in filter(None, [*self.signals[:1], *from_ranks]):
            self.folder.request_stop(Stop.by_signal(number))
            return [*stops, Stop.by_signal(number)]
        return stops

    def _report_if_due(self) -> None:
        views = [rank.view() for rank in self.ranks]
        self.meter.poll(is_training=any(view.post.training for view in views))
        condition = [view.condition for view in views], bool(self.metrics.steps)
        if is_news := condition != self.reported:
            self.reported = condition
            self.reports.reset()
        if self.reports.is_due() or is_news:
            self._report()
        if is_news:
            self.folder.notify_runner()

    def _report(self, failure: Failure | None = None, *, ended: bool = False) -> None:
        if ended:
            with suppress(OSError):
                self.folder.refresh()
        for rank in self.ranks if ended else ():
            name = record_name("rank", rank.number)
            if (record := rank.record()) and name not in self.folder.names():
                self.folder.write_file(name, record)
        report = NodeRecord(
            node=self.layout.node,
            host=hostname(),
            pid=os.getpid(),
            ranks=[rank.view() for rank in self.ranks],
            failure=failure,
            ended=ended,
            threads=self.threads,
            ticks=self.ticks,
            logged_steps=self.metrics.steps,
            opening=self.metrics.opening.counts,
            caveats=self.metrics.caveats,
            check=self.metrics.check,
            unwritten_from=self.metrics.unwritten_from,
            time=time.time(),
            gpus=self.meter.gpus,
            storage_fault=self.folder.recent_fault,
        )
        self.folder.write_file(record_name("node", report.node), report)
