"""What a rank tells its agent (its step, that it is busy, how it ended) and hears from it (stop).

The two share a few bytes of memory, so neither costs a system call. Programs import this in their
own interpreter, so it needs only the standard library and must stay valid for Python 3.8.
"""

from __future__ import annotations

import mmap
import os
import signal
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

BOARD_VARIABLE = "_SNAPLAUNCH_BOARD"  # holds the descriptor of the shared memory
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)

_MAGIC = b"snaplaunch-board"
_POST = struct.Struct("qqqq??")
_STOP_AT = len(_MAGIC) + _POST.size
_HEEDS_AT = _STOP_AT + 1
_SIZE = _HEEDS_AT + 1  # a rank's last word follows


@dataclass(frozen=True)
class Post:
    ticks: int = 0  # grows with every sign of life; 0 until the rank opens a session
    start_step: int = 0
    step: int = 0
    max_steps: int = 0
    training: bool = False  # past start-up
    busy: bool = False  # in work that may take long, so silence is no hang


class Board:
    """The shared memory. The agent creates it, and the rank inherits it."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._memory = mmap.mmap(descriptor, _SIZE)
        self._ticks = 0

    @classmethod
    def create(cls) -> Board:
        memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # a disk may be full
        with tempfile.TemporaryFile(buffering=0, dir=memory) as file:
            file.write(_MAGIC.ljust(_SIZE, b"\0"))
            return cls(os.dup(file.fileno()))

    @classmethod
    def inherited(cls) -> Board:
        """The board from this rank's agent or, without one, a board that nobody reads."""
        try:
            descriptor = int(os.environ[BOARD_VARIABLE])
            if os.pread(descriptor, len(_MAGIC), 0) == _MAGIC:
                return cls(descriptor)
        except (KeyError, OSError):
            pass
        return cls(-1)

    def post(self, start_step: int, step: int, max_steps: int, training: bool, busy: bool) -> None:
        self._ticks += 1
        # `pack_into` would zero the fields first, and the agent might see that.
        packed = _POST.pack(self._ticks, start_step, step, max_steps, training, busy)
        self._memory[len(_MAGIC) : _STOP_AT] = packed

    def read(self) -> Post:
        return Post(*_POST.unpack_from(self._memory, len(_MAGIC)))

    def request_stop(self, number: int) -> None:
        self._memory[_STOP_AT] = self.stop_signal() or number

    def stop_signal(self) -> int:
        """The signal behind the request to stop, or 0 if there is none."""
        return self._memory[_STOP_AT]

    def promise_to_stop(self) -> None:
        """Say that this rank is past start-up, and will end by itself when it is asked to stop."""
        self._memory[_HEEDS_AT] = 1

    def will_stop(self) -> bool:
        return bool(self._memory[_HEEDS_AT])

    def leave(self, last_word: str) -> bool:
        """Hand the agent this rank's record, in case its file could not be written."""
        with suppress(OSError):
            os.pwrite(self.descriptor, last_word.encode(), _SIZE)
            return True
        return False

    def last_word(self) -> bytes:
        return os.pread(self.descriptor, os.fstat(self.descriptor).st_size, _SIZE)


class Client:
    """A rank's end of the board. Outside a run it works the same, and nobody listens."""

    def __init__(self) -> None:
        self.board = Board.inherited()
        self.start_step = self.step = self.max_steps = 0
        self.training = self._busy = False
        self.post(busy=True)

    def post(self, busy: bool) -> None:
        """Give a sign of life, with the steps as they stand."""
        self._busy = busy
        self.board.post(self.start_step, self.step, self.max_steps, self.training, busy)

    def show_life(self) -> None:
        """Give a sign of life from a loop that will end by itself when it is asked to stop."""
        self.board.promise_to_stop()
        self.post(self._busy)

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Mark long work, so that silence is not taken for a hang."""
        self.board.promise_to_stop()
        was_busy = self._busy
        self.post(busy=True)
        yield
        self.post(busy=was_busy)

    def heed_stop(self) -> int:
        """The signal behind a request to stop, or 0. Whoever asks promises to act on it."""
        self.board.promise_to_stop()
        return self.board.stop_signal()

    def catch_stop_signals(self) -> None:
        """From now on, a signal to stop only sets the request. Call this in the main thread."""
        self._on_interrupt = signal.getsignal(signal.SIGINT)
        for number in STOP_SIGNALS:
            signal.signal(number, lambda number, frame: self.board.request_stop(number))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def release_interrupt(self) -> None:
        """Let Ctrl-C act as before. The other signals may come again, and must not kill."""
        signal.signal(signal.SIGINT, self._on_interrupt)
