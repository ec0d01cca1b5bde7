"""Keep a shell script in the release, though it names the checkout as most sbatch scripts do."""

import os
import re
from pathlib import Path

from snaplaunch.release.manifest import read_release
from snaplaunch.runs.folder import Run
from snaplaunch.runs.spec import JobSpec

_LIVE, _TREE, _TEXT = "_SNAPLAUNCH_LIVE", "_SNAPLAUNCH_TREE", "_SNAPLAUNCH_TEXT"
# After the shell's own command, go on to the frozen twin of a folder of the checkout.
_BODY = (
    '() {{ {own} {name} "$@" || return; set -- "$(pwd -P)/" "${{OLDPWD-}}"; '
    f'case $1 in "${_TREE}"/*) ;; "${_LIVE}"/*) set -- "${_TREE}${{{{1#"${_LIVE}"}}}}" "$2"; '
    'if [ -d "$1" ]; then {own} cd "$1"; OLDPWD=$2; fi ;; esac; }}'
)


def kept_in_release(run: Run, spec: JobSpec) -> tuple[list[str], dict[str, str]]:
    """The command of a rank, and the variables that it needs."""
    shell = spec.script.shell
    if not shell:
        return spec.command, {}
    release, tree = read_release(run), run.tree_root().path.resolve()
    variables = {_LIVE: release.project, _TREE: str(tree)}
    for name in ("cd", "pushd"):  # every bash below the rank inherits these
        variables[f"BASH_FUNC_{name}%%"] = _BODY.format(own="builtin", name=name)
    text = os.fsdecode((tree / spec.script.folder / spec.arguments[0]).read_bytes())
    moved = _with_frozen_files(text, Path(release.project), tree, {*release.hashes})
    names = {os.path.basename(word) for word in shell}
    if moved == text and ("bash" in names or "cd " not in text):
        return spec.command, variables
    function = "cd" + _BODY.format(
        own="builtin" if names & {"bash", "zsh"} else "command", name="cd"
    )
    variables[_TEXT] = f"{function}; " + re.sub(r"\$\{?BASH_SOURCE(\[0\])?\}?", "${0}", moved)
    return [*shell, "-c", f'eval "${_TEXT}"', *spec.arguments], variables


def _with_frozen_files(text: str, project: Path, tree: Path, released: set[str]) -> str:
    """Replace each whole path of a released file."""
    starts = [str(project)]
    if project.is_relative_to(home := Path(os.path.expanduser("~")).resolve()):
        starts += [f"{each}/{project.relative_to(home)}" for each in ("~", "$HOME", "${HOME}")]
    start = str(tree) if re.fullmatch(r"[\w./+-]+", str(tree)) else f"${{{_TREE}}}"
    return re.sub(
        rf"(?<![\w./-])(?:{'|'.join(map(re.escape, starts))})/([\w./+-]+)",
        lambda match: f"{start}/{match[1]}" if match[1] in released else match[0],
        text,
    )
