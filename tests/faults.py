"""Run a command in a fork of this process, and list or break the points at which it acts.

A point is a change to a file under the runs' folder, a print, or a call of Slurm. The runner of a
local run takes over the launcher's process, so its points count too, also once it has detached.
"""

import errno
import os
import pty
import re
import signal
import subprocess
import sys
import threading
import traceback
from collections import Counter
from dataclasses import dataclass

from snaplaunch.cli.main import main as command_line
from snaplaunch.common.detaching import Detachment
from snaplaunch.common.terminal import Terminal
from snaplaunch.job.__main__ import main as job

FAULTS = {
    "create": ("SIGKILL", "SIGKILL before the content", "ENOSPC", "EIO"),
    "change": ("SIGKILL", "ENOSPC", "EIO"),
    "print": ("SIGKILL", "closed stdout", "ENOSPC", "EIO"),
    "slurm": ("SIGKILL", "SIGKILL before the answer", "Slurm away", "answer lost"),
}
"""A full disk stays full and Slurm stays away until the command ends. The others happen once."""

_NEED_SPACE = {"open", "os.mkdir", "os.symlink", "os.link"}
_CHANGES = {*_NEED_SPACE, "os.rename", "os.remove", "os.rmdir", "os.chmod"}
_SLURM = {"sbatch", "scancel", "scontrol", "sinfo", "squeue"}
_FAIL = "echo 'error: Socket timed out on send/recv operation' >&2; exit 1"


@dataclass(frozen=True)
class Point:
    kind: str
    what: str
    turn: int  # among the points that look alike


def alike(text):
    """Text without what differs from one try to the next."""
    text = re.sub(r"\.partial-[\w.-]+", ".partial", text)
    return re.sub(r"\b[0-9a-f]*\d[0-9a-f]*\b|\b[a-f]{4,}\b", "N", text)


class Injector:
    """Reports each point that it passes, and does `fault` at `target`."""

    def __init__(self, folder, report, target, fault):
        self._folder, self._report, self._target, self._fault = str(folder), report, target, fault
        self._turns = Counter()
        self._has_fired = self._is_busy = False
        self._pid, self._lock = os.getpid(), threading.Lock()

    def install(self):
        sys.addaudithook(self._on_event)
        fsync, run, write = os.fsync, subprocess.run, Terminal.write
        os.fsync = lambda descriptor: self._on_fsync(descriptor) or fsync(descriptor)
        subprocess.run = lambda command, **options: self._on_run(run, command, options)
        Terminal.write = lambda *arguments: self._on_print(arguments[-1]) or write(*arguments)
        os.execvpe = _become_runner
        detach = Detachment.__init__
        Detachment.__init__ = lambda own: detach(own) or setattr(self, "_pid", os.getpid())

    def _is_due(self, kind, what):
        what = alike(what)
        with self._lock:
            self._turns[kind, what] += 1
            point = Point(kind, what, self._turns[kind, what])
        if self._target in (None, point):
            os.write(self._report, f"{point!r}\n".encode())
        if point != self._target:
            return False
        self._has_fired = True
        if self._fault == "SIGKILL":
            _die()
        return True

    def _on_event(self, event, arguments):
        if event not in _CHANGES or self._is_busy or os.getpid() != self._pid:
            return
        path = arguments[1] if event in ("os.symlink", "os.link", "os.rename") else arguments[0]
        if not isinstance(path, str | os.PathLike):
            return
        path = os.fspath(path)
        is_inside = path.startswith(self._folder) or (event != "open" and arguments[-1] != -1)
        if event == "open" and not arguments[2] & os.O_CREAT:
            return
        if not is_inside or (event in _NEED_SPACE and os.path.lexists(path)):
            return
        is_full = self._has_fired and self._fault == "ENOSPC" and self._target.kind != "print"
        if is_full and event in _NEED_SPACE:
            raise _error("ENOSPC", path)
        kind = "create" if event == "open" else "change"
        if self._is_due(kind, f"{event} {path.removeprefix(self._folder)}"):
            if event == "open" and self._fault != "ENOSPC":
                self._is_busy = True
                os.close(os.open(path, os.O_CREAT, 0o644))
                self._is_busy = False
            if self._fault.startswith("SIGKILL"):
                _die()
            raise _error(self._fault, path)

    def _on_fsync(self, descriptor):
        what = os.readlink(f"/proc/self/fd/{descriptor}").removeprefix(self._folder)
        if threading.current_thread() is not threading.main_thread():
            if what.count("/") > 1:  # a tree is synced side by side, which is one point
                return
            what = "a tree"
        if self._is_due("change", f"fsync {what}"):
            raise _error(self._fault, None)

    def _on_print(self, data):
        if data.strip() and self._is_due("print", " ".join(data.decode().split()[:1])):
            if self._fault == "ENOSPC":
                broken = os.open("/dev/full", os.O_WRONLY)
            else:  # a terminal that has closed gives EIO
                other_end, broken = pty.openpty() if self._fault == "EIO" else os.pipe()
                os.close(other_end)
            os.dup2(broken, 1)

    def _on_run(self, run, command, options):
        if command[0] in _SLURM:
            is_due = self._is_due("slurm", " ".join(command[:2]))
            if self._has_fired and self._fault == "Slurm away":
                command = ["sh", "-c", _FAIL]
            elif is_due and self._fault == "answer lost":
                command = ["sh", "-c", f'"$@" >/dev/null; {_FAIL}', "sh", *command]
            elif is_due:
                run(command, **options)
                _die()
        return run(command, **options)


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def _error(name, path):
    number = getattr(errno, name)
    return OSError(number, os.strerror(number), path)


def _become_runner(program, command, environment):
    """As training_cmd.sh does, but without the exec that would remove the injector."""
    _, script, *options = command
    sys.argv = [script, "runner", os.path.dirname(script), *options]
    os._exit(job())


@dataclass(frozen=True)
class Outcome:
    code: int
    out: str
    err: str
    points: list  # all that were passed or, with a target, that one if it was reached


def call(project, *arguments, watch=False, target=None, fault=None):
    """Run a command of the project. With `watch` its points are listed, or one is broken."""
    files = [os.memfd_create(name) for name in ("out", "err", "points")]
    ended, living = os.pipe()  # a detached command outlives the process that is waited for
    if not (pid := os.fork()):
        try:
            os.setsid()
            os.chdir(project.path)
            os.environ.clear()
            os.environ.update(project.env)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(files[0], 1)
            os.dup2(files[1], 2)
            if watch:
                Injector(project.path / "experiments", files[2], target, fault).install()
            os._exit(command_line(arguments))
        except SystemExit as leaving:
            os._exit(leaving.code)
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(99)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    os.close(living)
    with open(ended) as pipe:
        pipe.read()
    texts = []
    for descriptor in files:
        with open(descriptor) as file:
            file.seek(0)
            texts.append(file.read())
    return Outcome(code, *texts[:2], [eval(line) for line in texts[2].splitlines()])
