"""A rank that is a shell script.

It must stay in the release, though it names the checkout as most sbatch scripts do. And signals
must reach the programs that it runs, to which it passes none on.
"""

import os
import re
import signal
from contextlib import suppress
from pathlib import Path

from snaplaunch.common.descendants import children_by_parent
from snaplaunch.job.agent.job_file import RELAY_MODULE
from snaplaunch.release.manifest import read_release
from snaplaunch.runs.folder import Run
from snaplaunch.runs.spec import AS_COMMAND, SHELLS, JobSpec
from snaplaunch.runs.variables import IMPORT_GUARD_PATH

_LIVE, _TREE, _TEXT = "_SNAPLAUNCH_LIVE", "_SNAPLAUNCH_TREE", "_SNAPLAUNCH_TEXT"
# After the shell's own `cd`, move on from a folder of the checkout to its frozen copy. The folders
# that only the checkout has, such as data/, are linked there, since the script expects them.
_BODY = (
    '() { OWN NAME "$@" || return; set -- "$(pwd -P)/" "${OLDPWD-}"; '
    'case $1 in "$_SNAPLAUNCH_TREE"/*) ;; "$_SNAPLAUNCH_LIVE"/*) '
    'set -- "$_SNAPLAUNCH_TREE${1#"$_SNAPLAUNCH_LIVE"}" "$2"; '
    'if [ -d "$1" ] && ! [ "$1" -ef . ]; then '
    'find "$PWD/" -mindepth 1 -maxdepth 1 -xtype d ! -name .git ! -name __pycache__ '
    '-exec ln -s -t "$1" {} + 2>/dev/null || :; OWN cd "$1"; OLDPWD=$2; fi ;; esac; }'
)
_SETS_PYTHONPATH = re.compile(
    r"(?m)((?:^|[;&|(])\s*(?:(?:export|env|\w+=\S*) +)*PYTHONPATH=)(?!\S*\$\{?PYTHONPATH)"
)


def _function(name: str, own: str) -> str:
    return _BODY.replace("OWN", own).replace("NAME", name)


def kept_in_release(run: Run, spec: JobSpec) -> tuple[list[str], dict[str, str]]:
    """Return a rank's command and variables, rewritten to keep a shell script in the release."""
    shell = spec.script.shell
    if not shell or shell == AS_COMMAND:
        return spec.command, {}
    release, tree = read_release(run), run.tree_root().path.resolve()
    variables = {_LIVE: release.project, _TREE: str(tree)}
    for name in ("cd", "pushd"):  # every bash below the rank inherits these
        variables[f"BASH_FUNC_{name}%%"] = _function(name, "builtin")
    text = os.fsdecode((tree / spec.script.folder / spec.arguments[0]).read_bytes())
    moved = _with_frozen_files(text, Path(release.project), tree, {*release.hashes})
    moved = _SETS_PYTHONPATH.sub(rf"\1${{{IMPORT_GUARD_PATH}}}:", moved)
    moved = re.sub(r"(?<![\w./}$-])/[\w./-]*/srun(?=\s)", "srun", moved)
    names = {os.path.basename(word) for word in shell}
    if moved == text and ("bash" in names or "cd " not in text):
        return spec.command, variables
    function = "cd" + _function("cd", "builtin" if names & {"bash", "zsh"} else "command")
    variables[_TEXT] = f"{function}; " + re.sub(r"\$\{?BASH_SOURCE(\[0\])?\}?", "${0}", moved)
    return [*shell, "-c", f'eval "${_TEXT}"', *spec.arguments], variables


def _with_frozen_files(text: str, project: Path, tree: Path, released: set[str]) -> str:
    """Replace each whole path of a released file, unless the script writes to that file."""
    starts = [str(project)]
    if project.is_relative_to(home := Path(os.path.expanduser("~")).resolve()):
        starts += [f"{prefix}/{project.relative_to(home)}" for prefix in ("~", "$HOME", "${HOME}")]
    start = str(tree) if re.fullmatch(r"[\w./+-]+", str(tree)) else f"${{{_TREE}}}"
    path = rf"(?<![\w./-])(?:{'|'.join(map(re.escape, starts))})/([\w./+-]+)"
    frozen = released - {*re.findall(rf"""(?:>|\btee(?: +-\S+)*) *["']?{path}""", text)}
    return re.sub(
        path, lambda match: f"{start}/{match[1]}" if match[1] in frozen else match[0], text
    )


def pass_through(rank: int, number: int) -> None:
    """Signal the programs. The shells get a signal only if it is to end them, or they trap it."""
    shells, programs = _family(rank)
    ends = number in (signal.SIGTERM, signal.SIGKILL)
    _send([*(pid for pid in shells if ends or _traps(pid, number)), *programs], number)


def end(rank: int) -> None:
    """End the shells, and leave their programs running."""
    _send(_family(rank)[0], signal.SIGTERM)


def _family(rank: int) -> tuple[list[int], list[int]]:
    """Return the PIDs of the shells and relays from the rank down, and of their other children."""
    children = children_by_parent()
    shells, programs, pending = [], [], [rank]
    for pid in pending:
        with suppress(OSError):
            is_relay = RELAY_MODULE.encode() in Path(f"/proc/{pid}/cmdline").read_bytes()
            if is_relay or Path(f"/proc/{pid}/exe").readlink().name in SHELLS:
                shells.append(pid)
                pending += children[pid]
            else:
                programs.append(pid)
    return shells, programs


def _traps(pid: int, number: int) -> bool:
    with suppress(OSError):
        caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())
        return bool(caught and int(caught[1], 16) >> (number - 1) & 1)
    return False


def _send(pids: list[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
