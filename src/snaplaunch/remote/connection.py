"""Run the cluster's own snaplaunch through ssh.

The user's login shell may be any, so it gets one line that all of them read alike, with a bash
script in base64. That script prints a marker before snaplaunch starts, and what came earlier, such
as a banner, is dropped.
"""

import base64
import functools
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import cast

from snaplaunch.common.errors import Refusal
from snaplaunch.common.terminal import is_interactive
from snaplaunch.remote.channel import Channel
from snaplaunch.remote.remotes import Remote

LOST = 255  # ssh's own exit status
_NO_FOLDER, _NOT_ACTIVATED, _NOT_INSTALLED = 251, 252, 253
_MARKER = "snaplaunch starts as process"
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT)
_LONGEST_SOCKET = 104 - 17  # macOS's limit, less the ending that ssh adds for a moment
_SCRIPT = """\
{prepare}
cd -- {folder} || exit {no_folder}
snaplaunch_top=$PWD
eval {activate} >&2 </dev/null || exit {not_activated}
type -P snaplaunch >/dev/null || exit {not_installed}
cd -- "$snaplaunch_top"/{inside} 2>/dev/null || cd -- "$snaplaunch_top"
echo "{marker} $$@$HOSTNAME"
exec env {command}
"""


class Connection:
    def __init__(self, remote: Remote, inside: str = ".") -> None:
        """Commands start in the mirror's subfolder `inside`."""
        self.remote, self._inside = remote, inside
        self._ssh = ["ssh", "-o", "RemoteCommand=none", *_sharing(remote.host), *_prompting()]

    def call(self, words: Sequence[str], variables: Mapping[str, str]) -> int:
        """Run a command with this one's input, output and signals. Return its status, or `LOST`."""
        has_terminal = is_interactive()
        options = ["-t", "-o", "LogLevel=QUIET"] if has_terminal else ["-T"]
        with self._started(self._line(words, variables), options, None) as (ssh, process):
            for number in _PASSED_ON:  # under a terminal, Ctrl-C is a key that ssh sends
                signal.signal(number, lambda got, frame: self._signal(process, got))
            while block := cast(BufferedReader, ssh.stdout).read1():
                sys.stdout.buffer.write(block)
                sys.stdout.buffer.flush()
            return ssh.wait()

    @contextmanager
    def channel(self, words: Sequence[str], *, makes_folder: bool = False) -> Iterator[Channel]:
        """Talk to a command that may safely be cut off."""
        line = self._line(words, {}, makes_folder)
        with self._started(line, ["-T"], subprocess.PIPE) as (ssh, _):
            assert ssh.stdin
            assert ssh.stdout
            with suppress(EOFError, BrokenPipeError):  # its exit status tells why
                yield Channel(ssh.stdout, ssh.stdin)
            with suppress(BrokenPipeError):
                ssh.stdin.close()
            if (status := ssh.wait()) == LOST:
                raise Refusal(f"The connection to {self.remote.name} was lost. Try again.")
            if status:
                sys.exit(status)  # the command there has said why

    def _line(
        self, words: Sequence[str], variables: Mapping[str, str], makes_folder: bool = False
    ) -> str:
        folder = shlex.quote(os.path.join(".", self.remote.folder))
        script = _SCRIPT.format(
            prepare=f"cd && mkdir -p -- {folder}" if makes_folder else "cd",
            folder=folder,
            inside=shlex.quote(self._inside),
            activate=shlex.quote(self.remote.activate),
            marker=_MARKER,
            command=shlex.join([*map("=".join, variables.items()), "snaplaunch", *words]),
            no_folder=_NO_FOLDER,
            not_activated=_NOT_ACTIVATED,
            not_installed=_NOT_INSTALLED,
        )
        packed = base64.b64encode(os.fsencode(script)).decode()
        return f"""exec bash -l -c 'eval "$(echo {packed} | base64 -d)"'"""

    @contextmanager
    def _started(
        self, line: str, options: list[str], stdin: int | None
    ) -> Iterator[tuple["subprocess.Popen[bytes]", str]]:
        """Yield ssh with its output just past the marker, and the process there as PID@HOST."""
        ssh = subprocess.Popen(
            [*self._ssh, *options, "--", self.remote.host, line],
            stdin=stdin,
            stdout=subprocess.PIPE,
            # Ctrl-C is for the command there. It would end ssh, and so cut that command off.
            preexec_fn=lambda: signal.pthread_sigmask(  # noqa: PLW1509 (it takes no lock)
                signal.SIG_BLOCK, [signal.SIGINT, signal.SIGQUIT]
            ),
        )
        try:
            assert ssh.stdout
            before = b""
            for text in ssh.stdout:
                if found := re.search(rf"{_MARKER} (\d+@[\w.-]*)\s*$".encode(), text):
                    yield ssh, found[1].decode()
                    return
                before = (before + text)[-2000:]
            raise self._not_started(ssh.wait(), before.decode(errors="replace").replace("\r", ""))
        finally:
            ssh.terminate()
            ssh.wait()

    def _not_started(self, status: int, said: str) -> Exception:
        remote = self.remote
        again = f"snaplaunch remote add {remote.name} {shlex.quote(str(remote))}"
        if status == LOST:
            return NoAnswer(f"ssh got no answer from {remote.name}. Try: ssh {remote.host}")
        if status == _NO_FOLDER:
            return Refusal(said, f"There is no folder {remote}. Make it again with: {again}")
        if status not in (_NOT_ACTIVATED, _NOT_INSTALLED):
            return Refusal(said, f"`bash -l` on {remote.host} exited with {status}.")
        return Refusal(
            said,
            f"snaplaunch is not on the PATH of `bash -l` in {remote}."
            if status == _NOT_INSTALLED
            else f"`{remote.activate}` has failed in {remote}.",
            "If it is not installed, do that in this folder there, from a clone of snaplaunch:",
            "  python3 -m venv .venv && .venv/bin/pip install /path/to/snaplaunch",
            f"Then: {again} --activate '. .venv/bin/activate'",
        )

    def _signal(self, process: str, number: int) -> None:
        """Signal a process, unless the host's name has led to another login node this time."""
        (pid, host), name = process.split("@"), signal.Signals(number).name
        kill = f"""bash -c 'test "$HOSTNAME" = "{host}" && kill -s {name} {pid}'"""
        command = [*self._ssh, "-T", "--", self.remote.host, kill]
        subprocess.call(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)


class NoAnswer(Refusal):
    """The connection failed before the marker came. The command may have started even so."""


@functools.cache
def _sharing(host: str) -> list[str]:
    """Return the options for one login for many commands, unless the user's config has them."""
    try:
        config = subprocess.run(["ssh", "-G", "--", host], capture_output=True, check=False)
    except FileNotFoundError:
        raise Refusal("--on needs ssh, which is not on the PATH.") from None
    folder = Path.home() / ".ssh"
    if b"\ncontrolpath " in config.stdout or len(os.fsencode(folder)) + 44 >= _LONGEST_SOCKET:
        return []
    folder.mkdir(mode=0o700, exist_ok=True)
    path = f'ControlPath="{str(folder).replace("%", "%%")}/sl-%C"'
    return ["-o", "ControlMaster=auto", "-o", path, "-o", "ControlPersist=1h"]


def _prompting() -> list[str]:
    """Return the option with which ssh fails at once, if nobody could type a password."""
    with suppress(OSError), open("/dev/tty"):
        return []
    return ["-o", "BatchMode=yes"]
