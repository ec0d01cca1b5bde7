"""Render training_cmd.sh, the script through which every backend starts a run."""

import functools
import os
import re
import shlex
import subprocess
import sys
from typing import TYPE_CHECKING

from snaplaunch.common.records import Damaged
from snaplaunch.config.schema import Settings, as_list
from snaplaunch.launcher.plan import PlannedRun
from snaplaunch.launcher.programs import app_values
from snaplaunch.runs import variables
from snaplaunch.runs.folder import META, Run

if TYPE_CHECKING:
    import jinja2


def training_command(planned: PlannedRun) -> str:
    return _template("training_cmd.sh.j2").render(
        rank_command=shlex.join(planned.spec.command),
        python=sys.executable,
        meta=META,
        app_variables=planned.config.settings.hydra_app and app_values.VARIABLES,
        other=variables.OTHER,
        commands=_commands(planned.config.settings),
        prepares=planned.code.prepares,
    )


def set_up_script(settings: Settings) -> str:
    """Return the part of training_cmd.sh that runs env.before_train_commands."""
    return _template("set_up.sh.j2").render(commands=_commands(settings), prepares=False)


def _commands(settings: Settings) -> list[str]:
    blocks = as_list(settings.env.before_train_commands)
    return [command for block in blocks for command in commands_in(block)]


@functools.cache
def _template(name: str) -> "jinja2.Template":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("snaplaunch.launcher"),
        trim_blocks=True,
        comment_start_string="{##",  # bash has `${#`
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["quote"] = shlex.quote
    return environment.get_template(name)


def read_command(run: Run) -> bytes:
    """Read a run's training_cmd.sh. Raise Damaged if it was cut short: bash would just exit."""
    script = run.command.read_bytes() if run.command.exists() else b""
    if not re.search(rb'(?m)^(snaplaunch_runner "\$@"|snaplaunch_start)$', script):
        raise Damaged(f"{run.command} is damaged: it is empty, or was cut short.")
    return script


@functools.cache
def commands_in(block: str) -> list[str]:
    """Split lines of shell into whole commands, so that each can be checked for failure."""
    if "\n" not in block:
        return [block]
    commands, lines = [], []
    for line in block.split("\n"):
        lines.append(line)
        command = "\n".join(lines)
        if not line.endswith("\\") and _is_complete(command):
            # `[ -f x ] && source x` is a condition: a false test must not count as a failure.
            is_condition = re.match(r"\s*(\[\[?|test) .*&&", command)
            commands.append(f"{command}\n:" if is_condition else command)
            lines = []
    return [command for command in (*commands, "\n".join(lines)) if command.strip()]


def _is_complete(command: str) -> bool:
    parsed = subprocess.run(
        ["bash", "-n"],
        input=os.fsencode(command),
        capture_output=True,
        env={"PATH": os.environ.get("PATH", os.defpath)},  # a bad locale would print a warning
        check=False,
    )
    return not parsed.returncode and not parsed.stderr  # an open here-document only warns
