"""Have torchrun and `accelerate launch` start the run's ranks, in place of processes of their own.

Each reads its own flags and config file, and is replaced by the relay where it would start them.
This file must stay valid for Python 3.8.
"""

from __future__ import annotations

import functools
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from snaplaunch.adapters.same_start import seed_variables
from snaplaunch.client import StatusBlock
from snaplaunch.job.relay.place import Place
from snaplaunch.runs import variables

_ANY_NUMBER = 0


def adapt_torchrun(module: Any) -> None:
    original = module.launch_agent

    @functools.wraps(original)
    def launch_agent(config: Any, entrypoint: Any, args: Any, *more: Any, **options: Any) -> Any:
        if getattr(entrypoint, "__name__", "") == "run_script_path":  # --run-path
            command = [sys.executable, *args]
        elif isinstance(entrypoint, str):
            command = [entrypoint, *args]
        else:
            return original(config, entrypoint, args, *more, **options)
        nodes = min(max(len(Place.here().hosts), config.min_nodes), config.max_nodes)
        is_open = any(f"per_node={word}" in _typed() for word in ("auto", "gpu", "cpu"))
        name = "accelerate launch" if "accelerate.commands" in sys.modules else "torchrun"
        total = _ANY_NUMBER if is_open else nodes * config.nproc_per_node
        return _start_ranks(name, total, command, os.environ)

    if variables.RELAY in os.environ:
        module.launch_agent = launch_agent


def adapt_accelerate(module: Any) -> None:
    """With several GPUs it calls torchrun. This is its way for one, and for the CPU."""
    original = module.prepare_simple_launcher_cmd_env

    @functools.wraps(original)
    def prepare(args: Any) -> Any:
        args.mpirun_hostfile = None
        command, environment = original(args)
        default = sys.modules["accelerate.commands.config"].default_config_file
        is_set = "__num_proc" in _typed() or args.config_file or os.path.isfile(default)
        total = args.num_processes if is_set else _ANY_NUMBER
        return _start_ranks("accelerate launch", total, command, environment)

    if variables.RELAY in os.environ:
        module.prepare_simple_launcher_cmd_env = prepare


def adapt_console_command() -> None:
    """Let the programs that a command such as `trl` starts be this rank, as under a shell."""
    original = subprocess.Popen.__init__

    @functools.wraps(original)
    def init(self: Any, *args: Any, **options: Any) -> None:
        block = StatusBlock.inherited()
        if block.descriptor >= 0 and not block.read().training and len(args) == 1:
            options["env"] = {**(options.get("env") or os.environ), **seed_variables()}
            if options.get("close_fds", True):
                options["pass_fds"] = (*options.get("pass_fds", ()), block.descriptor)
        original(self, *args, **options)

    subprocess.Popen.__init__ = init  # type: ignore[method-assign]


def _typed() -> str:
    """Return the launcher's command line, in one spelling."""
    return "=".join(sys.argv).replace("-", "_")


def _start_ranks(
    name: str, total: int, command: Sequence[object], environment: Mapping[str, str]
) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    place = Place.here()
    words = [str(word) for word in command]
    if any("${local_rank}" in word for word in words):  # as torch.distributed.launch passes it
        words = ["bash", "-c", 'exec "${@//\\$\\{local_rank\\}/${LOCAL_RANK-0}}"', name, *words]
    relay = ["bash", place.file("bin/relay"), "ranks", name, str(total)]
    os.execvpe("bash", [*relay, *words], {**environment, **seed_variables()})
