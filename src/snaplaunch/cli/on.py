"""`snaplaunch --on NAME COMMAND ...`."""

import os
from collections.abc import Sequence

from snaplaunch.common.errors import Refusal
from snaplaunch.common.wording import ON_VARIABLE, say
from snaplaunch.remote.connection import LOST, Connection, Ended, NoAnswer
from snaplaunch.remote.remotes import Checkout

_READ_THE_CHECKOUT = ("launch", "rehearse", "fork", "diff")
_ONLY_READ = ("status", "logs", "compare", "report", "verify", "diff")
_ONLY_HERE = ("remote", "init", "completion")


def run(name: str, words: Sequence[str]) -> int:
    try:
        return _run(name, words)
    except Ended as ending:
        return ending.status


def _run(name: str, words: Sequence[str]) -> int:
    checkout, command = Checkout(), words[0]
    remote = checkout.remote(name)
    connection = Connection(remote, os.path.relpath(os.getcwd(), checkout.top))
    if command in _ONLY_HERE:
        raise Refusal(f"`{command}` works on this machine, so it takes no --on.")
    if command == "fetch":
        from snaplaunch.cli import fetch

        return fetch.from_remote(connection, words[1:])
    variables = {ON_VARIABLE: name}
    if command in _READ_THE_CHECKOUT:
        from snaplaunch.remote import mirror
        from snaplaunch.runs.variables import MIRRORED

        with Connection(remote).channel(["remote", "receive"]) as channel:
            variables[MIRRORED] = mirror.send(checkout.top, channel)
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
    return status
