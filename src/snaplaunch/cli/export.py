"""`snaplaunch export`."""

import os
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from snaplaunch.cli.chosen import ChosenRuns
from snaplaunch.common.errors import Refusal
from snaplaunch.job.init_copy import find_checkpoint


def add_arguments(parser: ArgumentParser) -> None:
    ChosenRuns.add_arguments(parser)
    text = "a file that ends in .safetensors, or a folder for from_pretrained"
    parser.add_argument("-o", "--output", required=True, metavar="PATH", help=text)
    parser.add_argument("--model", default="", metavar="NAME", help="which, if it has several")


def run(arguments: Namespace) -> int:
    (status,) = ChosenRuns(arguments).single_runs("export", most=1)
    target = Path(arguments.output).expanduser().absolute()
    if os.path.lexists(target):
        raise Refusal(f"{target} exists. Move it away, or choose another path.")
    if target.suffix in (".pt", ".pth", ".bin", ".ckpt"):
        raise Refusal(f"Weights are exported as safetensors. Use -o {target.stem}.safetensors")
    if (origin := find_checkpoint(status.run)) is None:
        raise Refusal(f"{status.identity.name} has no whole checkpoint that snaplaunch knows of.")
    target.parent.mkdir(parents=True, exist_ok=True)
    paths = map(str, (origin, status.run.output, target))
    command = [sys.executable, "-m", "snaplaunch.checkpoints.export", *paths, arguments.model]
    return subprocess.call(command, cwd="/")
