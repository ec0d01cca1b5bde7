"""The text of training_cmd.sh, in which every way of starting a run ends."""

import functools
import os
import re
import shlex
import subprocess
import sys
import textwrap

from snaplaunch.common.records import Damaged
from snaplaunch.config.schema import as_list
from snaplaunch.launcher.plan import PlannedRun
from snaplaunch.runs.folder import META, Run

_HEAD = """\
#!/usr/bin/env bash
# Continues this run from its last checkpoint, wherever the folder is now. Each rank executes:
{rank_command}

snaplaunch_run=$(CDPATH='' cd -- "$(dirname -- "${{BASH_SOURCE[0]}}")" && pwd -P)
snaplaunch_python={python}
[[ -x $snaplaunch_python ]] || snaplaunch_python=python3 # the runner needs no package
snaplaunch_main=$snaplaunch_run/{meta}/code/snaplaunch/job/__main__.py

snaplaunch_runner() {{
  exec "$snaplaunch_python" -I -S "$snaplaunch_main" runner "$snaplaunch_run" "$@"
}}
"""

_SETUP = """
# env.before_train_commands run in this shell. However they end, the runner starts, to record it.
snaplaunch_log=$(mktemp 2>/dev/null || mktemp -p /dev/shm) # a node may lack the caller's TMPDIR
snaplaunch_options=("$@" --setup-log "$snaplaunch_log")
set -- # or a sourced script would take our arguments for its own
exec 8>&1 9>&2 >"$snaplaunch_log" 2>&1
snaplaunch_start() {{
  exec >&8 2>&9 8>&- 9>&-
  snaplaunch_runner "${{snaplaunch_options[@]}}" "$@"
}}
trap 'snaplaunch_options+=(--signal SIGINT)' INT
trap 'snaplaunch_options+=(--signal SIGTERM)' TERM
trap 'snaplaunch_options+=(--signal SIGUSR1)' USR1
trap 'snaplaunch_start --setup-failed "$?" "$snaplaunch_command"' EXIT

# A command that fails in a block of lines ends it, as under `set -e`. Functions and sourced files
# keep their own rules.
snaplaunch_in_block='snaplaunch_status=$? snaplaunch_failed=$BASH_COMMAND
((${{#BASH_SOURCE[@]}} > 1)) ||
  {{ snaplaunch_command=$snaplaunch_failed; exit $snaplaunch_status; }}'

cd -- "$snaplaunch_run" || exit
unset GIT_DIR GIT_WORK_TREE GIT_COMMON_DIR GIT_INDEX_FILE
export GIT_CEILING_DIRECTORIES=${{snaplaunch_run%/*}} # git must not find the checkout around us
{prepare}for snaplaunch_command in \\
{commands}; do
  if [[ $snaplaunch_command == *$'\\n'* ]]; then
    trap "$snaplaunch_in_block" ERR
    eval "$snaplaunch_command"
    trap - ERR
  else
    eval "$snaplaunch_command" || exit
  fi
done
snaplaunch_start
"""

_PREPARE = '"$snaplaunch_python" -I -S "$snaplaunch_main" prepare "$snaplaunch_run"\n'
_PLAIN_END = '\nsnaplaunch_runner "$@"\n'


def training_command(planned: PlannedRun) -> str:
    rank_command = shlex.join([planned.spec.python, *planned.spec.arguments])
    head = _HEAD.format(
        rank_command=textwrap.indent(rank_command, "#   ", lambda line: True),
        python=shlex.quote(sys.executable),
        meta=META,
    )
    blocks = as_list(planned.config.settings.env.before_train_commands)
    commands = [f"  {shlex.quote(each)}" for block in blocks for each in _commands_in(block)]
    if not commands:
        return head + _PLAIN_END
    prepare = _PREPARE if planned.prepares else ""
    return head + _SETUP.format(prepare=prepare, commands=" \\\n".join(commands))


def read_command(run: Run) -> bytes:
    """A run's training_cmd.sh, unless it lacks its last line: bash would then just exit."""
    script = run.command.read_bytes() if run.command.exists() else b""
    if not re.search(rb'(?m)^(snaplaunch_runner "\$@"|snaplaunch_start)$', script):
        raise Damaged(f"{run.command} is damaged: it is empty, or was cut short.")
    return script


@functools.cache
def _commands_in(block: str) -> list[str]:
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
