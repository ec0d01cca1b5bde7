"""One rank's process, as its agent handles it."""

import json
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import IO

from snaplaunch.client import Client, Role, StatusBlock
from snaplaunch.common.descendants import oom_kills, signal_at_parents_death
from snaplaunch.common.processes import process_info
from snaplaunch.common.records import decode
from snaplaunch.common.terminal import write_all
from snaplaunch.job.agent import shells
from snaplaunch.job.agent.container_link import process_inside
from snaplaunch.runs.attempts import RankRecord, RankView, Stop
from snaplaunch.runs.spec import JobSpec

_TAIL_BYTES = 65536  # enough for the C++ stacks that follow a cause
_SCRIPT_GRACE = 60  # seconds from a script's own signal to SIGTERM, when it must stop
_PROMPT = re.compile(rb"(?i)(\(pdb\+*\)|pdb>|>>>|\]:) $")


class Stream:
    """Passes a rank's output on in whole lines, so that ranks do not cut into each other."""

    def __init__(self, pipe: IO[bytes], prefix: bytes, shows_prompts: bool) -> None:
        self._pipe, self._prefix, self._shows_prompts = pipe, prefix, shows_prompts
        self._unfinished = b""
        self.reader: Callable[[bytes], None] = lambda line: None
        self.total = 0
        self.tail = b""
        self.closed = False
        os.set_blocking(pipe.fileno(), False)

    def fileno(self) -> int:
        return self._pipe.fileno()

    def pump(self) -> None:
        try:
            data = os.read(self.fileno(), 1 << 20)
        except BlockingIOError:
            return
        self.closed = not data
        self.total += len(data)
        self.tail = (self.tail + data)[-_TAIL_BYTES:]
        *lines, self._unfinished = re.split(rb"(?<=\n)|(?<=\r)(?!\n)", self._unfinished + data)
        if self._unfinished and (self.closed or len(self._unfinished) > _TAIL_BYTES):
            lines.append(self._unfinished + b"\n")
            self._unfinished = b""
        # A progress bar starts with a carriage return, which is no line of its own.
        marked = (line if line == b"\r" else self._prefix + line for line in lines)
        write_all(1, data if self._shows_prompts else b"".join(marked))
        for line in lines:
            self.reader(line)

    def since(self, total: int) -> str:
        count = self.total - total
        return self.tail[-count:].decode(errors="replace") if count else ""


class Rank:
    def __init__(
        self,
        number: int,
        spec: JobSpec,
        command: Sequence[str],
        environment: Mapping[str, str],
        status_block: StatusBlock,
        keyboard: int | None,
    ) -> None:
        """`keyboard` is the descriptor of the user's terminal, for a debugger."""
        self.number, self._spec, self.status_block = number, spec, status_block
        self._inner_pid: int | None = None
        self._oom_kills_before = oom_kills()
        if spec.built_in:  # it does nothing outside its session, which is busy with its start-up
            Client(status_block).beat(busy=True)
        self._process = subprocess.Popen(
            command,
            cwd=spec.script.folder,
            env=environment,
            stdin=subprocess.DEVNULL if keyboard is None else keyboard,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[] if spec.container else [status_block.descriptor],
            preexec_fn=self._before_exec,  # noqa: PLW1509 (no other thread runs by now)
        )
        assert self._process.stdout
        assert self._process.stderr
        prefix = f"[rank {number}] ".encode() if number else b""
        self._has_keyboard = keyboard is not None
        self._stdout = Stream(self._process.stdout, prefix, self._has_keyboard)
        self._stderr = Stream(self._process.stderr, prefix, self._has_keyboard)
        self.streams = (self._stdout, self._stderr)
        self.told_at: float | None = None
        self.ended: float | None = None
        self._sent: set[int] = set()
        self._killed = self._oom_killed = False
        self._stack_from: int | None = None
        self._failed_at: float | None = None

    @property
    def role(self) -> Role:
        return self.status_block.read().role

    @property
    def _pid(self) -> int:
        """The program's own PID. Apptainer would not pass every signal on to it."""
        if self._spec.container and not self._inner_pid and self._process.returncode is None:
            self._inner_pid = process_inside(self._process.pid, self.status_block)
        return self._inner_pid or self._process.pid

    def _before_exec(self) -> None:
        signal_at_parents_death(signal.SIGKILL)
        if self._spec.built_in:  # a signal during `import torch` waits for the client's handler
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])

    def poll(self) -> int | None:
        code = self._process.poll()
        if code is not None and self.ended is None:
            self.ended = time.time()
            self._oom_killed = code != 0 and oom_kills() > self._oom_kills_before
        return code

    @property
    def is_at_work(self) -> bool:
        """Whether the rank, or a program that its shell started, is still running.

        A shell dies of a request to stop at once, while the program that it ran still saves.
        """
        if self.ended is None:
            return True
        if not self._spec.script.shell or self.told_at is None or self._killed:
            return False
        is_in_time = time.monotonic() < self.told_at + self._spec.recovery.busy_seconds
        return is_in_time and not all(stream.closed for stream in self.streams)

    def tell(self, stop: Stop) -> None:
        """Pass on a request to stop. It is safe to repeat."""
        self.status_block.request_stop(stop.signal)
        named = self._spec.script_signal
        listens = self.role.stops_by_itself or (self.status_block.will_stop() and not named)
        if not listens and not named and stop.is_warning:
            return
        is_new, self.told_at = self.told_at is None, self.told_at or time.monotonic()
        if listens:
            if is_new and self._spec.script.shell and self.poll() is None:
                shells.end(self._pid)  # or it would go on to its next command
            return
        if named:
            self._send_once(signal.Signals[named])
        if not stop.is_warning and (not named or time.monotonic() > self.told_at + _SCRIPT_GRACE):
            self._send_once(signal.SIGTERM)

    def _send_once(self, number: int) -> None:
        if number not in self._sent:
            self._sent.add(number)
            if self.poll() is not None:
                return
            if self._spec.script.shell:
                shells.pass_through(self._pid, number)
            else:
                with suppress(ProcessLookupError):
                    os.kill(self._pid, number)

    def dump_stack(self) -> None:
        if self.poll() is not None:
            return
        self._stack_from = self._stderr.total
        self._killed = True  # it may take even these signals for a reason to exit
        self._send_once(signal.SIGURG)
        self._send_once(signal.SIGCONT)

    def abort(self, *, force: bool) -> None:
        """End this rank for another's failure. A script may tidy up first."""
        if self.poll() is None:
            self._killed = True
            gentle = not force and not self.role.stops_by_itself
            self._send_once(signal.SIGTERM if gentle else signal.SIGKILL)

    def record(self) -> RankRecord | None:
        """Return the record that its session left as it ended, if any."""
        with suppress(ValueError):
            return decode(RankRecord, json.loads(self.status_block.final_record()))
        return None

    def seconds_since_failure(self) -> float:
        """Return how long it has outlived its session's failure, or 0 while it saves or debugs."""
        record = self.record()
        if (
            not (record and record.failure)
            or self.status_block.read().busy
            or self._is_in_debugger()
        ):
            self._failed_at = None
            return 0
        self._failed_at = self._failed_at or time.monotonic()
        return time.monotonic() - self._failed_at

    def _is_in_debugger(self) -> bool:
        return self._has_keyboard and bool(_PROMPT.search(self._stdout.tail[-16:]))

    def _may_have_seen_stop(self) -> bool:
        """Whether it polls for a request to stop by itself, and there is one."""
        return self.status_block.will_stop() and bool(self.status_block.stop_signal())

    def view(self) -> RankView:
        info = None if self.ended else process_info(self._pid)
        return RankView(
            rank=self.number,
            pid=self._pid,
            post=self.status_block.read(),
            output_bytes=sum(stream.total for stream in self.streams),
            suspended=bool(info and info.state == "T"),
            in_debugger=self._is_in_debugger(),
            will_stop=self.status_block.will_stop(),
            told_to_stop=self.told_at is not None or self._may_have_seen_stop(),
            killed_by_agent=self._killed,
            oom_killed=self._oom_killed,
            exit_code=self._process.returncode,
            ended=self.ended,
            stderr=self._stderr.since(0) if self._process.returncode else "",
            stack="" if self._stack_from is None else self._stderr.since(self._stack_from),
            spent=self.status_block.spent(self.ended or time.time()),
        )
