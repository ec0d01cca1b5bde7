"""What a rank tells its agent (its step, its metrics, how it ended) and hears from it (stop).

The two share a few bytes of memory, the status block, so a step costs no system call. Rank 0 also
has a pipe for messages. Programs import this in their own interpreter, so it needs only the
standard library and must stay valid for Python 3.8.
"""

from __future__ import annotations

import enum
import functools
import json
import mmap
import os
import signal
import struct
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, SupportsFloat

STATUS_VARIABLE = "_SNAPLAUNCH_BOARD"  # holds the descriptor of the shared memory
PIPE_VARIABLE = "_SNAPLAUNCH_PIPE"  # holds a path, so that the children of a script can write too
# Rank 0 prints this on both its streams. What it has printed until then, it had printed before.
BACK_IN_LOOP = b"snaplaunch: script_metrics applies from here on."
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)

_MAGIC = b"snaplaunch-board"
_HEARTBEAT = struct.Struct("Bqqqq??q?")
_STOP_AT = len(_MAGIC) + _HEARTBEAT.size
_WILL_STOP_AT = _STOP_AT + 1
_RECEIPTS_AT = _WILL_STOP_AT + 1
_CLOCK = struct.Struct("dddBd")  # the seconds of each activity, the present one, and since when
_CLOCK_AT = _RECEIPTS_AT + 1
_SIZE = _CLOCK_AT + _CLOCK.size  # a rank's final record follows

OUTSIDE, TRAINING, VALIDATION, SAVING = _ACTIVITIES = ("", "training", "validation", "saving")


class Role(str, enum.Enum):
    """What a rank says that it is doing, and so what runner and agent may expect of it."""

    PLAIN = "plain"  # a script that has said nothing. Only its output shows that it lives
    FRAMEWORK = "framework"  # importing a framework, or outside its loop: it may be silent for long
    WATCHED_LOOP = "watched loop"  # in a framework's loop, which the adapter cannot save
    SAVED_LOOP = "saved loop"  # in a framework's loop, which the adapter saves at a stop
    SESSION = "session"  # it writes its own metrics, and a record of how it ends

    @property
    def sends_heartbeats(self) -> bool:
        """Whether only heartbeats count as its signs of life. Otherwise its output counts too."""
        return self not in (Role.PLAIN, Role.FRAMEWORK)

    @property
    def stops_by_itself(self) -> bool:
        """Whether it ends when it is asked to. Any other is stopped by a signal."""
        return self in (Role.SAVED_LOOP, Role.SESSION)


_ROLES = tuple(Role)


@dataclass(frozen=True)
class Heartbeat:
    role: Role = Role.PLAIN
    ticks: int = 0  # grows with every heartbeat
    start_step: int = 0
    step: int = 0
    max_steps: int = 0
    training: bool = False  # past start-up
    busy: bool = False  # in work that may take long, so silence is no hang
    fits: int = 0  # the calls of a framework's training loop that an adapter has seen
    saving: bool = False  # whether it resumes from the run's checkpoints


@dataclass(frozen=True)
class Spent:
    """The seconds that a rank has spent in each activity. The rest was outside its loop."""

    training: float = 0
    validation: float = 0
    saving: float = 0
    activity: str = OUTSIDE  # the latest

    def plus(self, seconds: float) -> Spent:
        """Return this with `seconds`, which may be negative, added to the latest activity."""
        training, validation, saving = (
            max(0, getattr(self, name) + seconds * (name == self.activity))
            for name in _ACTIVITIES[1:]
        )
        return Spent(training, validation, saving, self.activity)


class StatusBlock:
    """The shared memory. The agent creates it, and the rank inherits it."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._memory = mmap.mmap(descriptor, _SIZE)
        self._ticks = self.read().ticks  # a shell script may run one program after another

    @classmethod
    def create(cls, path: os.PathLike[str] | None = None) -> StatusBlock:
        memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # a disk may be full
        with (
            open(path, "x+b", 0) if path else tempfile.TemporaryFile(buffering=0, dir=memory)
        ) as file:
            file.write(_MAGIC.ljust(_SIZE, b"\0"))
            return cls(os.dup(file.fileno()))

    @classmethod
    def inherited(cls) -> StatusBlock:
        """Return the block that this rank's agent passed down, or else one that nobody reads."""
        try:
            descriptor = int(os.environ[STATUS_VARIABLE])
            if os.pread(descriptor, len(_MAGIC), 0) == _MAGIC:
                return cls(descriptor)
        except (KeyError, OSError):
            pass
        return cls(-1)

    def beat(self, role: Role, *fields: int) -> None:
        """Write a heartbeat. `fields` are those of `Heartbeat` after `ticks`."""
        self._ticks += 1
        # `pack_into` would zero the fields first, and the agent might see that.
        packed = _HEARTBEAT.pack(_ROLES.index(role), self._ticks, *fields)
        self._memory[len(_MAGIC) : _STOP_AT] = packed

    def read(self) -> Heartbeat:
        role, *fields = _HEARTBEAT.unpack_from(self._memory, len(_MAGIC))
        return Heartbeat(_ROLES[role], *fields)

    def tick(self, role: Role | None = None) -> None:
        """Write a heartbeat that changes nothing else, or only the role."""
        before, self._ticks, *fields = _HEARTBEAT.unpack_from(self._memory, len(_MAGIC))
        self.beat(role or _ROLES[before], *fields)

    def spent(self, now: float) -> Spent:
        training, validation, saving, index, since = _CLOCK.unpack_from(self._memory, _CLOCK_AT)
        return Spent(training, validation, saving, _ACTIVITIES[index]).plus(max(0, now - since))

    def turn_to(self, activity: str) -> str:
        """Count the time from now on as this activity's, and return the one that ends."""
        spent = self.spent(now := time.time())
        self._memory[_CLOCK_AT:_SIZE] = _CLOCK.pack(
            spent.training, spent.validation, spent.saving, _ACTIVITIES.index(activity), now
        )
        return spent.activity

    @contextmanager
    def doing(self, activity: str) -> Iterator[None]:
        before = self.turn_to(activity)
        try:
            yield
        finally:
            self.turn_to(before)

    def request_stop(self, number: int) -> None:
        self._memory[_STOP_AT] = self.stop_signal() or number

    def stop_signal(self) -> int:
        """The signal behind the request to stop, or 0 if there is none."""
        return self._memory[_STOP_AT]

    def promise_to_stop(self) -> None:
        """Mark this rank as past start-up, and as exiting by itself when it is asked to stop."""
        self._memory[_WILL_STOP_AT] = 1

    def will_stop(self) -> bool:
        return bool(self._memory[_WILL_STOP_AT])

    def give_receipt(self) -> None:
        """Acknowledge that the messages so far have been handled."""
        self._memory[_RECEIPTS_AT] = (self.receipts() + 1) % 256

    def receipts(self) -> int:
        return self._memory[_RECEIPTS_AT]

    def leave(self, final_record: str) -> bool:
        """Hand the agent this rank's record, in case its file could not be written."""
        with suppress(OSError):
            os.pwrite(self.descriptor, final_record.encode(), _SIZE)
            return True
        return False

    def final_record(self) -> bytes:
        return os.pread(self.descriptor, os.fstat(self.descriptor).st_size, _SIZE)


class Client:
    """A rank's end of the status block. Outside a run it works the same, and nobody reads it."""

    def __init__(self, status_block: StatusBlock | None = None) -> None:
        self.status_block = status_block or StatusBlock.inherited()
        self.start_step = self.step = self.max_steps = 0
        self.training = self._busy = False
        self.fits, self.saving = 0, True

    @property
    def role(self) -> Role:
        return Role.SESSION

    def beat(self, busy: bool) -> None:
        """Send a heartbeat with the current steps."""
        self._busy = busy
        steps = self.start_step, self.step, self.max_steps
        self.status_block.beat(self.role, *steps, self.training, busy, self.fits, self.saving)

    def keep_alive(self) -> None:
        """Send a heartbeat, and mark the rank as exiting by itself when it is asked to stop."""
        self.status_block.promise_to_stop()
        self.beat(self._busy)

    @contextmanager
    def busy(self, activity: str = OUTSIDE) -> Iterator[None]:
        """Mark long work, so that silence is not taken for a hang."""
        self.status_block.promise_to_stop()
        was_busy = self._busy
        self.beat(busy=True)
        try:
            with self.status_block.doing(activity):
                yield
        finally:
            self.beat(busy=was_busy)

    def poll_stop(self) -> int:
        """Return the signal behind a request to stop, or 0.

        Also marks the rank as exiting by itself, so the caller must act on a request.
        """
        self.status_block.promise_to_stop()
        return self.status_block.stop_signal()

    def catch_stop_signals(self) -> None:
        """From now on, a signal to stop only sets the request. Call this in the main thread."""
        self._handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        for number in STOP_SIGNALS:
            signal.signal(number, lambda number, frame: self.status_block.request_stop(number))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def release_signals(self, *numbers: signal.Signals) -> None:
        """Restore the handlers that these signals had before `catch_stop_signals`."""
        for number in numbers:
            signal.signal(number, self._handlers[number] or signal.SIG_DFL)


class Stopped(SystemExit):
    """Leaves the loop and the program once the state is saved. `except Exception` lets it pass."""

    def __init__(self, signal_number: int) -> None:
        self.status = 128 + signal_number
        super().__init__(self.status)


keeper: Callable[[Mapping[str, float]], None] | None = None
"""The function that `log` calls once a session or an adapter counts the steps."""

metric_step: Callable[[int | None], int | None] | None = None
"""Under `script_adapter=loop`, it gives the step for `log`'s, or None for values to be dropped."""

_sending = threading.Lock()


def send(**message: Any) -> None:
    """Send a message to the agent. Does nothing except in rank 0 of a run."""
    path = os.environ.get(PIPE_VARIABLE)
    if path and os.environ.get("RANK", "0") == "0":
        with _sending, suppress(OSError), open(path, "a") as pipe:
            print(json.dumps(message), file=pipe)


def log(values: Mapping[str, SupportsFloat], step: int | None = None) -> None:
    """Add rank 0's numbers to the run's metrics. Outside a run this does nothing."""
    if keeper or PIPE_VARIABLE in os.environ:
        numbers = {str(name): number(name, value) for name, value in values.items()}
        if keeper:
            keeper(numbers)
        elif metric_step is None or (step := metric_step(step)) is not None:
            send(values=numbers, step=None if step is None else int(step))


def number(name: str, value: Any) -> float:
    try:
        return float(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"Cannot log {name}, which is not a single number.") from error


def stop_requested() -> bool:
    """Whether this rank should save and exit. After the first call, SIGTERM only sets this."""
    return _polled_status_block().stop_signal() != 0


@functools.lru_cache(maxsize=None)
def _polled_status_block() -> StatusBlock:
    status_block = StatusBlock.inherited()
    status_block.promise_to_stop()
    can_catch = (
        status_block.descriptor >= 0 and threading.current_thread() is threading.main_thread()
    )
    if can_catch and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, lambda number, frame: status_block.request_stop(number))
    return status_block
