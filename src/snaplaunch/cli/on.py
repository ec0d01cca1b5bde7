"""`snaplaunch --on NAME COMMAND ...`."""

import os
import shlex
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.common.wording import ON_VARIABLE, say
from snaplaunch.remote.connection import LOST, Connection, NoAnswer
from snaplaunch.remote.remotes import Checkout

_READ_THE_CHECKOUT = ("launch", "rehearse", "fork", "diff")
_ONLY_READ = ("status", "logs", "compare", "report", "verify", "diff")
_ONLY_HERE = ("remote", "init", "completion")


def run(name: str, words: Sequence[str]) -> int:
    checkout, command = Checkout(), words[0]
    remote = checkout.remote(name)
    connection = Connection(remote, os.path.relpath(os.getcwd(), checkout.top))
    if command in _ONLY_HERE:
        raise Refusal(f"`{command}` works on this machine, so it takes no --on.")
    if command == "fetch":
        from snaplaunch.cli import fetch

        return fetch.from_remote(connection, words[1:])
    variables, sent = {ON_VARIABLE: name}, None
    if command in _READ_THE_CHECKOUT:
        from snaplaunch.remote import mirror
        from snaplaunch.runs.variables import MIRRORED

        with Connection(remote).channel(["remote", "receive"]) as channel:
            sent = mirror.send(checkout.top, channel)
            variables[MIRRORED] = sent.digest
    try:
        status = connection.call(words, variables)
    except NoAnswer:
        if command in _ONLY_READ:
            raise
        status = LOST
    if status == LOST:  # never try again: it may have been submitted
        say(f"The connection to {name} was lost.", to_stderr=True)
        if command not in _ONLY_READ:
            say(
                f"It is unknown whether `{command}` took effect. "
                f"Find out with: snaplaunch --on {name} status",
                to_stderr=True,
            )
    elif status == 2 and sent:
        say(*_only_here(words, checkout.top, sent.files), to_stderr=True)
    elif status == 0 and command == "report":
        say(f"That file is on {name}. For one here, fetch the runs first.", to_stderr=True)
    return status


def _only_here(words: Sequence[str], top: Path, sent: Container[str]) -> Iterator[str]:
    """Yield a line for each file that a refused command names, and that the cluster cannot find."""
    for key, _, value in (word.partition("=") for word in words):
        for path in (os.path.abspath(value), f"{top}/configs/{key.lstrip('+')}/{value}.yaml"):
            name = os.path.relpath(path, top)
            if name.startswith("..") or not os.path.isfile(path):
                continue
            typed = shlex.quote(os.path.relpath(path))
            if name not in sent:
                yield f"{name} was not sent. To send it: git add -f {typed}"
            elif os.path.isabs(value):
                yield f"{value} is a path on this machine. Write {typed}."
