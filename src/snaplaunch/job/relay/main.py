"""The relay's commands: `serve` for a rank, `srun`, and `ranks` for torchrun and accelerate."""

from __future__ import annotations

import os
import re
import signal
import sys
from collections.abc import Sequence

from snaplaunch.job.relay.place import SERVER, Place
from snaplaunch.job.relay.steps import Relay
from snaplaunch.job.relay.tasks import exit_like, fail, tell
from snaplaunch.runs import variables
from snaplaunch.slurm.command_lines import OF_THE_STEP, options_in

_FOR_A_CONTAINER = re.compile(r"\b(apptainer|singularity|shifter|podman(-hpc)?|ch-run|enroot)\b")


class _Unfit(Exception):
    """A launcher line that the run cannot follow."""


def main() -> None:
    verb, *words = sys.argv[1:]
    if libraries := os.environ.pop(variables.RELAY_LIBRARIES, ""):
        os.environ["LD_LIBRARY_PATH"] = libraries
    else:
        os.environ.pop("LD_LIBRARY_PATH", None)
    place = Place.here()
    if verb == "serve":
        relay = Relay(place)
        exit_like(relay.follow() if place.rank else relay.lead(words))
    try:
        command, spans = (_for_srun if verb == "srun" else _for_launcher)(place, words)
    except (_Unfit, ValueError, OSError) as error:
        if SERVER not in os.environ:
            sys.exit(f"snaplaunch: {error}")
        tell(os.fsencode(f"snaplaunch: {error}\n"))
        fail(place, 1)
        exit_like(1)
    if SERVER not in os.environ:  # each rank runs the script
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execvpe(command[0], command, place.for_task(os.environ, place.span))
    exit_like(Relay(place).step(command, spans))


def _for_launcher(place: Place, words: Sequence[str]) -> tuple[list[str], list[range]]:
    """The words are the launcher's name, its number of ranks or 0, and a rank's command."""
    name, total, *command = words
    if int(total) not in (0, place.ranks):
        raise _Unfit(_disagreement(f"{name} starts {total} ranks", int(total), place))
    if len(place.span) > 1 and _mounts(os.environ[SERVER]) != _mounts("self"):
        raise _Unfit(f"{name} is in a container that the script starts, where no rank can follow")
    return command, _split(place.span, 1)


def _for_srun(place: Place, words: Sequence[str]) -> tuple[list[str], list[range]]:
    pairs, command = options_in(words, "srun")
    options = dict(pairs)
    for name in filter(re.compile(f"{OF_THE_STEP}|environment").fullmatch, options):
        raise _Unfit(f"srun's option --{name} must be in srun_args, since the run has one step")
    if not command:
        raise _Unfit("srun has no command")
    for name, has_value, value in (
        item.partition("=") for item in options.get("export", "").split(",")
    ):
        os.environ.update({name: value} if has_value else {})
    os.chdir(options.get("chdir", "."))
    span = place.span
    if len(span) < place.ranks:  # it is a task already
        return command, [span]
    if options.get("nodelist") in place.hosts:
        span = _split(span, place.per_node)[place.hosts.index(options["nodelist"])]
    elif options.get("nodes") == "1":
        if (node := int(options.get("relative", 0))) not in range(len(place.hosts)):
            raise _Unfit(f"srun has --relative={node}, but the last node is {len(place.hosts) - 1}")
        span = _split(span, place.per_node)[node]
    nodes = len(span) // place.per_node
    tasks = int(options.get("ntasks", 0)) or nodes * int(options.get("ntasks-per-node", 0))
    if tasks not in (0, 1, nodes, len(span)):
        raise _Unfit(_disagreement(f"srun starts {tasks} tasks", tasks, place))
    text = " ".join(command)
    if _FOR_A_CONTAINER.search(text) and re.search("torchrun|distributed|accelerate", text):
        tasks = len(span)  # each rank needs a container of its own
    tasks = tasks or (nodes if place.tasks == "node" else len(span))
    return command, _split(span, len(span) // tasks)


def _split(span: range, size: int) -> list[range]:
    return [span[first : first + size] for first in range(0, len(span), size)]


def _disagreement(fact: str, total: int, place: Place) -> str:
    nodes = len(place.hosts)
    key = f" For that many, it needs procs_per_node={total // nodes}" if not total % nodes else ""
    return f"{fact}, but the run has {place.ranks} ({nodes} x {place.per_node}).{key}"


def _mounts(process: str) -> str:
    path = f"/proc/{process}/ns/mnt"
    return os.readlink(path) if os.path.exists(path) else ""
