"""`snaplaunch remote`."""

from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.common.version import __version__
from snaplaunch.common.wording import say
from snaplaunch.remote import mirror
from snaplaunch.remote.channel import Channel
from snaplaunch.remote.connection import Connection
from snaplaunch.remote.remotes import Checkout, Remote

_ARGUMENTS = {"add": 2, "list": 0, "remove": 1, "receive": 0}  # the last is the mirror's end


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "snaplaunch remote add NAME HOST:DIR [--activate LINES] | list | remove NAME"
    parser.add_argument("action", metavar="ACTION", help="add, list or remove")
    parser.add_argument("names", nargs="*", metavar="ARGUMENT", help="HOST is as for ssh")
    text = "lines of bash that put snaplaunch on the PATH there, run in DIR"
    parser.add_argument("--activate", default="", metavar="LINES", help=text)


def run(arguments: Namespace) -> int:
    action, names = arguments.action, arguments.names
    if _ARGUMENTS.get(action) != len(names):
        raise Refusal("Write one of: remote add NAME HOST:DIR, remote list, remote remove NAME")
    if action == "receive":
        with suppress(EOFError):  # the other end has said why
            mirror.receive(Path.cwd(), Channel.to_caller())
            return 0
        return 1
    checkout = Checkout()
    if action == "add":
        _add(checkout, Remote.parse(names[0], names[1], arguments.activate))
    elif action == "remove":
        remote = checkout.remote(names[0])
        checkout.store({name: kept for name, kept in checkout.remotes.items() if kept != remote})
        say(f"Removed {remote.name}. Its files and runs stay in {remote}.")
    else:
        for remote in checkout.remotes.values():
            say(f"{remote.name}  {remote}  {remote.activate}".rstrip())
    return 0


def _add(checkout: Checkout, remote: Remote) -> None:
    connection, version = Connection(remote), ""
    with connection.channel(["--version"], makes_folder=True) as channel:
        version = channel.incoming.read().decode(errors="replace").strip()
    if version.split(".")[:2] != __version__.split(".")[:2]:
        raise Refusal(
            f"{remote.host} has snaplaunch {version}, and this is {__version__}.",
            "Install the same version on both.",
        )
    with connection.channel(["remote", "receive"]) as channel:
        mirror.send(checkout.top, channel)
    checkout.store(checkout.remotes | {remote.name: remote})
    say(
        f"{remote} has snaplaunch {version}, and now mirrors this checkout.",
        f"Try it with: snaplaunch --on {remote.name} launch print_only=true",
    )
