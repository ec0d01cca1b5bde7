"""snaplaunch's own code, which each release holds so that an upgrade cannot change a queued job.

It is one zip file, because clusters have quotas on the number of files. Python imports from that
directly. Only the two scripts that bash and Slurm start by their paths stand beside it.
"""

import marshal
import os
import zipfile
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from types import CodeType

from snaplaunch.release.manifest import file_hash
from snaplaunch.runs.folder import ARCHIVE, Run

PACKAGE = Path(__file__).resolve().parent.parent
_NOT_FOR_JOBS = ("cli", "infra", "launcher", "manage", "remote", "report")  # so not worth compiling
_NEVER_STALE = (1).to_bytes(4, "little") + bytes(8)  # the header of an unchecked .pyc


def shipped(name: str) -> Path:
    """Return the folder `configs` or `infra`, from the installed package or a checkout."""
    places = (PACKAGE / name, PACKAGE.parent / name, PACKAGE.parent.parent / name)
    return next(place for place in places if opened(place).is_dir())


def freeze_own_code(run: Run) -> dict[str, str]:
    """Write snaplaunch's code into a run or sweep, and return the files' hashes by path."""
    files = {
        name: path for top, folder in _folders().items() for name, path in own_files(folder, top)
    }
    scripts = {path: files[str(path.relative_to(run.code))] for path in (run.runner, run.proxy)}
    for target, source in scripts.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(opened(source).read_bytes())
    with zipfile.ZipFile(run.archive, "w") as archive:
        for name, source in files.items():
            archive.writestr(name, opened(source).read_bytes())
            if name.endswith(".py") and name.split("/")[1] not in _NOT_FOR_JOBS and source.exists():
                shown_as = run.archive.relative_to(run.path) / name
                archive.writestr(f"{name}c", _compiled(source, str(shown_as)))
    for path in (run.archive, *scripts):
        path.chmod(path.stat().st_mode & 0o444)
    return {
        os.path.relpath(path, run.path): str(file_hash(path)) for path in (run.archive, *scripts)
    }


def _folders() -> dict[str, Path]:
    return {"snaplaunch": PACKAGE} | {f"snaplaunch/{n}": shipped(n) for n in ("configs", "infra")}


def own_files(folder: Path, prefix: str) -> Iterator[tuple[str, Path]]:
    """Yield the files below one of our folders, each with a name that starts with `prefix`."""
    for entry in opened(folder).iterdir():
        if entry.is_dir() and entry.name != "__pycache__":
            yield from own_files(folder / entry.name, f"{prefix}/{entry.name}")
        elif entry.is_file() and not entry.name.endswith(".pyc"):
            yield f"{prefix}/{entry.name}", folder / entry.name


def _compiled(source: Path, shown_as: str) -> bytes:
    """Return a source file's .pyc, since Python cannot cache what it compiles from a zip."""

    def renamed(code: CodeType) -> CodeType:  # or tracebacks would quote the live file
        inner = (
            renamed(const) if isinstance(const, CodeType) else const for const in code.co_consts
        )
        return code.replace(co_filename=shown_as, co_consts=tuple(inner))

    code = SourceFileLoader("module", str(source)).get_code("module")
    assert code
    return MAGIC_NUMBER + _NEVER_STALE + marshal.dumps(renamed(code))


def opened(path: Path) -> Path | zipfile.Path:
    """Return a path that can be listed or read, even inside a release's zip of our code."""
    folder, archive, inside = str(path).partition(f"/{ARCHIVE}/")
    return zipfile.Path(f"{folder}/{ARCHIVE}") / inside if archive else path
