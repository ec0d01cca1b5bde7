"""Copy a data set to a node's own disk, once, and never over something that is not ours."""

import filecmp
import hashlib
import math
import os
import re
import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.common.processes import Owner, this_process
from snaplaunch.common.records import read_if_whole, write_record
from snaplaunch.runs.lock import take
from snaplaunch.slurm.observer import alive_now

Listing = dict[str, tuple[int, int]]  # size and modification time, by relative path


@dataclass(frozen=True)
class Staged:
    fingerprint: str  # of the source
    inode: int  # of the copy
    time: float


def expand(path: str, environment: Mapping[str, str]) -> Path:
    def value(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if not environment.get(name):
            raise Refusal(f"dataset.path={path} uses ${name}, which is not set on this node.")
        return environment[name]

    return Path(re.sub(r"\$(?:([A-Za-z_]\w*)|\{(\w+)\})", value, path)).absolute()


def stage(source: Path, target: Path) -> bool:
    """Make `target` a copy of `source`, in use until this process ends. True if it had to copy."""
    control = target.with_name(f".{target.name}.staging")
    (control / "users").mkdir(parents=True, exist_ok=True)
    me = this_process()
    with take(control / "claims", me, alive_now, timeout=math.inf):
        wanted = _listing(source)
        record = read_if_whole(control / "staged.json", Staged)
        present = _listing(target) if target.exists() else {}
        if record and not (present and record.inode == target.stat().st_ino):
            record = None
        needed = not _is_current(source, target, wanted, present, record)
        if needed:
            if present:
                _check_replaceable(source, target, present, record, control)
            _copy(source, target, _fingerprint(wanted), control)
        write_record(control / "users" / f"{me.host}-{me.pid}.json", me, durable=False)
    return needed


def _listing(top: Path) -> Listing:
    files = [top]
    if top.is_dir():
        files = [
            Path(folder, name)
            for folder, _, names in os.walk(top, followlinks=True)
            for name in names
        ]
    stats = {os.path.relpath(file, top): file.stat() for file in files}
    return {name: (info.st_size, info.st_mtime_ns) for name, info in stats.items()}


def _fingerprint(listing: Listing) -> str:
    return hashlib.sha256(ascii(sorted(listing.items())).encode()).hexdigest()


def _is_current(
    source: Path, target: Path, wanted: Listing, present: Listing, record: Staged | None
) -> bool:
    if not target.exists() or not wanted.keys() <= present.keys():
        return False
    if record:  # file systems round times differently, so the copy's are compared loosely
        return record.fingerprint == _fingerprint(wanted) and all(
            present[name][0] == size and abs(present[name][1] - changed) < 2e9
            for name, (size, changed) in wanted.items()
        )
    same_files = wanted.keys() == present.keys()
    return same_files and all(filecmp.cmp(source / name, target / name) for name in wanted)


def _check_replaceable(
    source: Path, target: Path, present: Listing, record: Staged | None, control: Path
) -> None:
    problem = f"Cannot stage {source} to {target}"
    if record is None or any(changed > record.time * 1e9 for _, changed in present.values()):
        raise Refusal(f"{problem}: it holds other data, which snaplaunch did not put there.")
    for file in (control / "users").glob("*.json"):
        user = read_if_whole(file, Owner)
        if user and alive_now(user) is not False:
            raise Refusal(f"{problem}: {user} is still using another version of it.")
        file.unlink()


def _copy(source: Path, target: Path, fingerprint: str, control: Path) -> None:
    work = control / "work"
    shutil.rmtree(work, ignore_errors=True)  # what a killed attempt left
    work.mkdir()
    try:
        (shutil.copytree if source.is_dir() else shutil.copy2)(source, work / "new")
        if source.is_dir():  # a read-only folder could be neither moved nor removed
            for folder, _, _ in os.walk(work / "new"):
                os.chmod(folder, os.stat(folder).st_mode | 0o700)
        staged = Staged(fingerprint, (work / "new").stat().st_ino, time.time())
        if os.path.lexists(target):
            target.rename(work / "old")
        write_record(control / "staged.json", staged)
        (work / "new").rename(target)
    finally:
        shutil.rmtree(work, ignore_errors=True)
