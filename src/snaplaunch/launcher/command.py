"""The text of training_cmd.sh, in which every way of starting a run ends."""

import shlex
import sys
import textwrap

from snaplaunch.config.schema import as_list
from snaplaunch.launcher.plan import PlannedRun
from snaplaunch.runs.folder import META

_HEAD = """\
#!/usr/bin/env bash
# Continues this run from its last checkpoint, wherever the folder is now. Each rank executes:
{rank_command}

snaplaunch_run=$(CDPATH='' cd -- "$(dirname -- "${{BASH_SOURCE[0]}}")" && pwd -P)
snaplaunch_python={python}
[[ -x $snaplaunch_python ]] || snaplaunch_python=python3 # the runner needs no package

snaplaunch_runner() {{
  exec "$snaplaunch_python" -I -S "$snaplaunch_run/{meta}/code/snaplaunch/job/__main__.py" \\
    runner "$snaplaunch_run" "$@"
}}
"""

_SETUP = """
# env.before_train_commands run in this shell. However they end, the runner starts, to record it.
snaplaunch_log=$(mktemp)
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

cd -- "$snaplaunch_run" || exit
for snaplaunch_command in \\
{commands}; do
  eval "$snaplaunch_command" || exit
done
snaplaunch_start
"""


def training_command(planned: PlannedRun) -> str:
    rank_command = shlex.join([planned.spec.python, *planned.spec.arguments])
    head = _HEAD.format(
        rank_command=textwrap.indent(rank_command, "#   ", lambda line: True),
        python=shlex.quote(sys.executable),
        meta=META,
    )
    if commands := as_list(planned.config.settings.env.before_train_commands):
        return head + _SETUP.format(commands=" \\\n".join(f"  {shlex.quote(c)}" for c in commands))
    return head + '\nsnaplaunch_runner "$@"\n'
