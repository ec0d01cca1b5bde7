"""Run one task of a launcher line on this rank, and end the rank if its training fails."""

from __future__ import annotations

import os
import signal
import stat
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NoReturn

from snaplaunch.job.relay.place import SERVER, Place
from snaplaunch.runs import variables

_COPIED = "_SNAPLAUNCH_COPIED"  # the pipes that an outer relay reads
_TAIL_BYTES = 65536
_DRAIN_SECONDS = 2  # for the last output, since a child of the task may keep its pipe open


class Task:
    def __init__(
        self,
        place: Place,
        step: str,
        command: Sequence[str],
        environment: dict[str, str],
        folder: str,
    ) -> None:
        self._place, self._command, self._folder = place, command, folder
        self._mark = place.file(f"python_{step}_{place.rank}")
        self._environment = {**environment, variables.STEP_MARK: self._mark, "PWD": folder}
        self._process: subprocess.Popen[bytes] | None = None
        self._tail = b""

    @property
    def runs_python(self) -> bool:
        """Whether it may train. The failure of any other command is the script's own affair."""
        return os.path.exists(self._mark)

    def run(self) -> int:
        status = self._wait()
        if status and self.runs_python:
            tell(self._tail)
            fail(self._place, status)
        return status

    def stop(self) -> None:
        """Pass on a request to end. The agent tells a Python program by itself."""
        if self._process and not self.runs_python:
            self._process.terminate()

    def _wait(self) -> int:
        pipes = {number: os.pipe() for number in (1, 2) if _is_redirected(number)}
        inodes = (str(os.fstat(end).st_ino) for end, _ in pipes.values())
        self._environment[_COPIED] = " ".join([os.environ.get(_COPIED, ""), *inodes])
        copiers = [
            threading.Thread(target=self._copy, args=(end, number), daemon=True)
            for number, (end, _) in pipes.items()
        ]
        stdout, stderr = (pipes[number][1] if number in pipes else None for number in (1, 2))
        try:
            self._process = subprocess.Popen(
                self._command,
                cwd=self._folder,
                env=self._environment,
                stdout=stdout,
                stderr=stderr,
                close_fds=False,  # the status block is among them
            )
        except OSError as error:
            print(f"snaplaunch: cannot run {error.filename}: {error.strerror}", file=sys.stderr)
            return 127
        finally:
            for _, end in pipes.values():
                os.close(end)
        for copier in copiers:
            copier.start()
        status = self._process.wait()
        for copier in copiers:
            copier.join(_DRAIN_SECONDS)
        return status

    def _copy(self, pipe: int, number: int) -> None:
        """Feed a file and the log, or a pipe to `tee`, whose end must not break a save."""
        is_file = not stat.S_ISFIFO(os.fstat(number).st_mode)
        with _own_stream(number) as own, open(number, "wb", closefd=False) as target:
            while data := os.read(pipe, _TAIL_BYTES):
                for stream in (target, own) if is_file else (target,):
                    with suppress(OSError):
                        stream.write(data)
                        stream.flush()
                if number == 2 and not is_file:
                    self._tail = (self._tail + data)[-_TAIL_BYTES:]
            with suppress(OSError):
                target.close()


def _own_stream(number: int) -> IO[bytes]:
    """Open the output of this rank that its agent reads."""
    try:
        return open(f"/proc/{os.environ[SERVER]}/fd/{number}", "wb")
    except OSError:
        return open(os.devnull, "wb")


def _is_redirected(number: int) -> bool:
    with _own_stream(number) as own:
        known = [str(os.fstat(own.fileno()).st_ino), *os.environ.get(_COPIED, "").split()]
    return str(os.fstat(number).st_ino) not in known


def tell(text: bytes) -> None:
    """Write to the rank's own stderr, in which the verdict looks for the cause."""
    with _own_stream(2) as own:
        own.write(text)


def fail(place: Place, status: int) -> None:
    """Have this rank end with this status, before the script goes on to its next line."""
    with suppress(OSError), open(place.file(f"failed_{place.rank}"), "x") as file:
        file.write(str(status))
    above, server = [os.getpid()], int(os.environ[SERVER])
    with suppress(OSError):
        while above[-1] != server:
            fields = Path(f"/proc/{above[-1]}/stat").read_bytes().rpartition(b")")[2].split()
            above.append(int(fields[1]))
        for pid in reversed(above[1:-1]):
            os.kill(pid, signal.SIGHUP)


def failure_of(place: Place) -> int:
    """Return the status that `fail` was given, or 0."""
    with suppress(OSError, ValueError):
        return int(Path(place.file(f"failed_{place.rank}")).read_text())
    return 0


def exit_like(status: int) -> NoReturn:
    """End as a child has, by its exit status or by its signal."""
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status % 256)
