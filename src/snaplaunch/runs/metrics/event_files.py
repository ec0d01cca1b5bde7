"""Where our TensorBoard events lie.

TensorBoard takes the files of one folder for one run, in which a later file purges an earlier one.
So ours never share a folder with a script's.
"""

from pathlib import Path

from snaplaunch.common.records import names_in
from snaplaunch.runs.output import Output

SUFFIX = ".snaplaunch"


def _folders(output: Output) -> list[Path]:
    usual = output.path / "tensorboard"
    return [usual, usual / "snaplaunch", output.own / "tensorboard"]


def _event_files(folder: Path, *, ours: bool) -> list[str]:
    names = (name for name in names_in(folder) if "tfevents" in name)
    return [name for name in names if name.endswith(SUFFIX) == ours]


def free_folder(output: Output) -> Path:
    """Return the first of our places that is no file, and holds no events of the script."""
    *shared, own = _folders(output)
    for folder in shared:
        is_blocked = any(path.is_file() for path in (folder, folder.parent))
        if not is_blocked and not _event_files(folder, ours=False):
            return folder
    return own


def gather(output: Output) -> Path:
    """Move our event files to the free folder, and return it. None may be open for writing."""
    target = free_folder(output)
    for folder in _folders(output):
        for name in _event_files(folder, ours=True) if folder != target else ():
            target.mkdir(parents=True, exist_ok=True)
            (folder / name).rename(target / name)
    return target
