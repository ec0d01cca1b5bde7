"""The text of training_cmd.sh, in which every way of starting a run ends."""

import functools
import os
import re
import shlex
import subprocess
import sys
from typing import TYPE_CHECKING

from snaplaunch.common.records import Damaged
from snaplaunch.config.schema import as_list
from snaplaunch.launcher.plan import PlannedRun
from snaplaunch.launcher.programs import app_values
from snaplaunch.runs import variables
from snaplaunch.runs.folder import META, Run

if TYPE_CHECKING:
    import jinja2


def training_command(planned: PlannedRun) -> str:
    blocks = as_list(planned.config.settings.env.before_train_commands)
    return _template().render(
        rank_command=shlex.join(planned.spec.command),
        python=sys.executable,
        meta=META,
        app_variables=planned.config.settings.hydra_app and app_values.VARIABLES,
        other=variables.OTHER,
        commands=[each for block in blocks for each in commands_in(block)],
        prepares=planned.has_new_runner,
    )


@functools.cache
def _template() -> "jinja2.Template":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("snaplaunch.launcher"),
        trim_blocks=True,
        comment_start_string="{##",  # bash has `${#`
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["quote"] = shlex.quote
    return environment.get_template("training_cmd.sh.j2")


def read_command(run: Run) -> bytes:
    """A run's training_cmd.sh, unless it lacks its last line: bash would then just exit."""
    script = run.command.read_bytes() if run.command.exists() else b""
    if not re.search(rb'(?m)^(snaplaunch_runner "\$@"|snaplaunch_start)$', script):
        raise Damaged(f"{run.command} is damaged: it is empty, or was cut short.")
    return script


@functools.cache
def commands_in(block: str) -> list[str]:
    """Split lines of shell into whole commands, so that each can fail as an item of a list does."""
    if "\n" not in block:
        return [block]
    commands, lines = [], []
    for line in block.split("\n"):
        lines.append(line)
        command = "\n".join(lines)
        if not line.endswith("\\") and _is_complete(command):
            # `[ -f x ] && source x` is a condition, and no failure if it does not hold.
            is_condition = re.match(r"\s*(\[\[?|test) .*&&", command)
            commands.append(f"{command}\n:" if is_condition else command)
            lines = []
    return [each for each in (*commands, "\n".join(lines)) if each.strip()]


def _is_complete(command: str) -> bool:
    parsed = subprocess.run(
        ["bash", "-n"],
        input=os.fsencode(command),
        capture_output=True,
        env={"PATH": os.environ.get("PATH", os.defpath)},  # a bad locale would get a warning too
        check=False,
    )
    return not parsed.returncode and not parsed.stderr  # an open here-document only warns
