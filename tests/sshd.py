"""A real sshd on loopback, as a cluster's login node behind a jump host.

Its accounts exist only in its own mount namespace. Each is root under another name, with a shell
and a home of its own, and greets every command with text on standard output.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.cluster import AT_SITE, wait_until

SHELLS = ("bash", "zsh", "tcsh")
ACTIVATE = f"echo activated; export PATH={Path(sys.executable).parent}:$PATH"
_SERVER = """\
ListenAddress 127.0.0.1:{port}
HostKey {folder}/host_key
AuthorizedKeysFile {folder}/key.pub
PidFile none
Banner {folder}/banner
PermitRootLogin prohibit-password
PasswordAuthentication no
StrictModes no
UsePAM no
"""
_CLIENT = """\
Host jump
  User on_bash
Host {shells}
  ProxyJump jump
{users}Host *
  HostName 127.0.0.1
  Port {port}
  IdentityFile {folder}/key
  IdentitiesOnly yes
  IdentityAgent none
  UserKnownHostsFile {folder}/known_hosts
"""


def obstacle():
    programs = ("/usr/sbin/sshd", "ssh", *SHELLS)
    if missing := [name for name in programs if not shutil.which(name)]:
        return f"these tests need {', '.join(missing)}"
    return "these tests need root" if os.getuid() or AT_SITE else None


class LoginNode:
    """The hosts `bash`, `zsh` and `tcsh` are its accounts. `env` is for the laptop's commands."""

    def __init__(self, variables):
        self._variables = variables

    def __enter__(self):
        with ExitStack() as stack:
            self.folder = folder = Path(tempfile.mkdtemp(prefix="ssh-", dir="/tmp"))  # a short path
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            self._write_files()
            os.makedirs("/run/sshd", exist_ok=True)
            script = f"mount --bind {folder}/passwd /etc/passwd; "
            script += f"exec /usr/sbin/sshd -D -f {folder}/sshd_config -E {folder}/log"
            command = ["setpriv", "--pdeathsig=KILL", "unshare", "--mount", "sh", "-ec", script]
            self._daemon = subprocess.Popen(command, start_new_session=True)
            stack.callback(self._daemon.wait)
            stack.callback(self._daemon.kill)
            stack.callback(self.cut)
            wait_until(lambda: "Server listening" in self.log, "sshd listens", 30)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def _write_files(self):
        folder = self.folder
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        for name in ("key", "host_key"):
            keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name]
            subprocess.run(keygen, check=True)
        values = {"port": port, "folder": folder, "shells": " ".join(SHELLS)}
        values["users"] = "".join(f"Host {shell}\n  User on_{shell}\n" for shell in SHELLS)
        accounts = (f"on_{x}:*:0:0::{self.home(x)}:{shutil.which(x)}\n" for x in SHELLS)
        profile = "".join(f"export {name}='{value}'\n" for name, value in self._variables.items())
        ssh = shutil.which("ssh")
        files = {
            "sshd_config": _SERVER.format(**values),
            "ssh_config": _CLIENT.format(**values),
            "known_hosts": f"[127.0.0.1]:{port} {(folder / 'host_key.pub').read_text()}",
            "passwd": Path("/etc/passwd").read_text() + "".join(accounts),
            "banner": "Authorised use only.\n",
            "log": "",
            "laptop/bin/ssh": f'#!/bin/sh\nexec {ssh} -F {folder}/ssh_config "$@"\n',
        }
        for shell in SHELLS:
            start_up = {"bash": ".bashrc", "zsh": ".zshenv", "tcsh": ".tcshrc"}[shell]
            files[f"{shell}/{start_up}"] = "echo Welcome to the cluster\n"
            files[f"{shell}/.bash_profile"] = f"{profile}PATH=~/bin:$PATH\nprintf 'Quota: 80%%'\n"
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        (folder / "laptop/bin/ssh").chmod(0o755)
        self.env = {"HOME": f"{folder}/laptop", "PATH": f"{folder}/laptop/bin:{os.environ['PATH']}"}

    def home(self, shell="bash"):
        return self.folder / shell

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def cut(self):
        """End every connection, as a network that fails would."""
        for process in psutil.Process(self._daemon.pid).children(recursive=True):
            with suppress(psutil.Error):
                if process.name().startswith("sshd"):
                    process.kill()
