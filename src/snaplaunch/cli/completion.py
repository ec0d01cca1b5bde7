"""`snaplaunch completion`: Tab completes commands and the names of runs."""

import re
from argparse import SUPPRESS, ArgumentParser, Namespace
from contextlib import suppress

from snaplaunch.cli import COMMANDS
from snaplaunch.common.errors import Refusal
from snaplaunch.report.lookup import Lookup
from snaplaunch.runs import catalog

_SCRIPT = r"""_snaplaunch() {
  local name
  COMPREPLY=()
  while IFS= read -r name; do
    [[ $COMP_WORDBREAKS == *=* ]] && name=${name#*=}
    COMPREPLY+=("$(printf %q "$name")")
  done < <(snaplaunch completion --line="${COMP_LINE:0:$COMP_POINT}" 2>/dev/null)
}
complete -o default -F _snaplaunch snaplaunch"""
_KEY_OF_A_RUN = re.compile(r"(resume|code_from|after_run|init_from|wait_for)=")


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = 'Put this in ~/.bashrc: eval "$(snaplaunch completion)"'
    parser.add_argument("--line", help=SUPPRESS)


def run(arguments: Namespace) -> int:
    if arguments.line is None:
        print(_SCRIPT)
        return 0
    with suppress(Refusal):
        *before, word = re.split(r"\s+", arguments.line.lstrip())
        for candidate in _candidates(before[1:], word):
            if candidate.startswith(word):
                print(candidate)
    return 0


def _candidates(before: list[str], word: str) -> list[str]:
    if not before:
        return list(COMMANDS)
    key = match[0] if (match := _KEY_OF_A_RUN.match(word)) else ""
    takes_runs = before[0] not in ("launch", "rehearse", "init", "completion")
    if "--" in before or not (key or takes_runs):
        return []
    typed = re.findall(r"--experiments-dir[= ](\S+)", " ".join(before))
    places = [
        typed_word for typed_word in before if typed_word.startswith(("env=", "experiments_dir="))
    ]
    entries = catalog.entries(Lookup(places, typed[-1] if typed else None).experiments_dir)
    if "/" not in word:
        return [key + entry.path.name for entry in entries]
    head = word.removeprefix(key).partition("/")[0]  # may be only the start of a name
    sweeps = (entry for entry in entries if entry.path.name.startswith(head))
    return [f"{key}{head}/{trial.path.name}" for sweep in sweeps for trial in sweep.trial_runs()]
