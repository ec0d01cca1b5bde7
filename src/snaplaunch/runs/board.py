"""A few bytes of memory shared by a rank and its agent.

The rank posts its step there and reads the request to stop, at no cost of a system call.
"""

import mmap
import os
import struct
import tempfile
from contextlib import suppress
from dataclasses import dataclass

from snaplaunch.runs import variables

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
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._memory = mmap.mmap(descriptor, _SIZE)
        self._ticks = 0

    @classmethod
    def create(cls) -> "Board":
        memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # a disk may be full
        with tempfile.TemporaryFile(buffering=0, dir=memory) as file:
            file.write(_MAGIC.ljust(_SIZE, b"\0"))
            return cls(os.dup(file.fileno()))

    @classmethod
    def inherited(cls) -> "Board":
        """The board from this rank's agent or, without one, a board that nobody reads."""
        try:
            descriptor = int(os.environ[variables.BOARD])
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

    def request_stop(self, signal: int) -> None:
        self._memory[_STOP_AT] = self.stop_signal() or signal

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
