"""Copy runs' records, metrics and logs from a cluster: `fetch` runs here, and `serve` there."""

import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import IO

from snaplaunch.checkpoints.manifest import is_checkpoint
from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import publishing, read_if_whole, write_record
from snaplaunch.common.wording import say_warning
from snaplaunch.job.init_copy import find_checkpoint
from snaplaunch.launcher import trash
from snaplaunch.launcher.sources import gitignore
from snaplaunch.release.manifest import read_release
from snaplaunch.release.workdir import link_to_sweep
from snaplaunch.remote.channel import Channel
from snaplaunch.report.lookup import Lookup
from snaplaunch.runs import catalog
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Fetched, Identity
from snaplaunch.runs.output import Output
from snaplaunch.runs.state import status_of

_WEIGHTS = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")


@dataclass(frozen=True)
class _File:
    name: str  # in its run's folder
    size: int
    time: int
    mode: int

    @classmethod
    def of(cls, name: str, info: os.stat_result) -> "_File":
        return cls(name, info.st_size, info.st_mtime_ns, info.st_mode & 0o666)

    def is_like(self, other: "_File | None") -> bool:
        return other is not None and (self.size, self.time) == (other.size, other.time)


@dataclass(frozen=True)
class _Offer:
    entry: str  # the name of the run or sweep
    trial: str | None
    identity: Identity
    files: list[_File]


@dataclass(frozen=True)
class _Offers:
    runs: list[_Offer]


@dataclass(frozen=True)
class _Want:
    run: int
    name: str
    held: _File | None = None  # the copy so far
    digest: str = ""  # of that, since a log or a file of metrics may only have added to it


@dataclass(frozen=True)
class _Wants:
    files: list[_Want]


@dataclass(frozen=True)
class _Start:
    file: _File | None  # None if it has gone, or is as it is held
    offset: int = 0


def serve(lookup: Lookup, with_weights: bool, channel: Channel) -> None:
    runs: dict[Run, _Offer] = {}
    for entry in lookup.named("fetch"):
        root = entry.release_root()
        for run in dict.fromkeys([root, *catalog.runs_in(entry)]):
            identity, fetched = read_if_whole(run.identity_file, Identity), Fetched("", time.time())
            if identity is None:
                say_warning(f"{run.path} is damaged, and left out.")
                continue
            if not identity.is_sweep:
                status = status_of(run, lookup.observer, identity)
                fetched = replace(fetched, state=status.state, false_start=status.false_start)
            trial, files = None if run == root else run.path.name, _files(run, with_weights)
            runs[run] = _Offer(root.path.name, trial, replace(identity, fetched=fetched), files)
    channel.send(_Offers(list(runs.values())))
    folders = [run.path for run in runs]
    for want in channel.receive(_Wants).files:
        _send(folders[want.run], want, channel)
    channel.outgoing.flush()


def _send(folder: Path, want: _Want, channel: Channel) -> None:
    try:
        with (folder / want.name).open("rb") as source:
            file = _File.of(want.name, os.fstat(source.fileno()))
            size = want.held.size if want.held else 0
            if file.is_like(want.held):
                return channel.send(_Start(None))
            has_start = want.digest and _digest(source, size) == want.digest
            channel.send(_Start(file, source.seek(size if has_start else 0)))
            return channel.send_file(source)
    except FileNotFoundError:  # a live run rotates its checkpoints
        return channel.send(_Start(None))


def _files(run: Run, with_weights: bool) -> list[_File]:
    output = Output(run.output)
    records = (path for path in run.meta.glob("*.json*") if not path.is_symlink())
    paths = [*records, run.notes_file, run.config, run.app_config, *run.logs()]
    paths += [output.own_metrics, output.public_metrics, *(_weights(run) if with_weights else [])]
    found = []
    for path in paths:
        if path != run.identity_file and path.is_relative_to(run.path) and path.is_file():
            with suppress(FileNotFoundError):  # a live run rotates its checkpoints
                found.append(_File.of(str(path.relative_to(run.path)), path.stat()))
    return found


def _weights(run: Run) -> list[Path]:
    """Return our files of weights. Without any, the newest checkpoint and the script's models."""
    output = Output(run.output)
    if not run.history_file.exists() or not run.history().attempts:
        return []
    if ours := output.weight_files():
        return [*ours, output.own / "weights.txt"]
    newest = find_checkpoint(run)
    found = [newest, *newest.rglob("*"), *output.models.rglob("*")] if newest else []
    if not newest or is_checkpoint(newest):  # or the script's other files are older checkpoints
        found += _written_by_script(run, output)
    if not found:
        say_warning(f"{run.path.name} has no file that ends in {', '.join(_WEIGHTS)}.")
    return found


def _written_by_script(run: Run, output: Output) -> list[Path]:
    released = {run.path / name for name in read_release(run).hashes}
    ours = [run.meta, output.own, *map(output.checkpoint, output.checkpoint_steps())]
    paths = {*run.path.rglob("*"), *output.path.rglob("*")} - released
    return sorted(p for p in paths if p.suffix in _WEIGHTS and not any(map(p.is_relative_to, ours)))


def _digest(file: IO[bytes], size: int) -> str:
    digest = hashlib.sha256()
    while size and (block := file.read(min(size, 1 << 20))):
        digest.update(block)
        size -= len(block)
    return digest.hexdigest()


def fetch(remote: str, home: Path, channel: Channel) -> tuple[list[Run], int]:
    """Bring the copies up to date. Return them, and the bytes of files that this took."""
    offers = channel.receive(_Offers).runs
    roots = {o.entry: _root_for(o, remote, home) for o in offers if o.trial is None}
    copies = [
        Run(_below(roots[o.entry].path, f"trials/{o.trial}")) if o.trial else roots[o.entry]
        for o in offers
    ]
    inside = (Path(folder) for root in roots.values() for folder, _, _ in os.walk(root.path))
    trash.remove_abandoned([home, *inside])  # a killed fetch may have left most of a large file
    for copy, offer in zip(copies, offers, strict=True):
        _set_aside_if_replaced(copy, offer, home)
        if not copy.path.exists():
            _begin(copy, offer, remote)
    wants, total = list(_wants(copies, offers)), 0
    channel.send(_Wants(wants))
    for want in wants:
        total += _receive(_below(copies[want.run].path, want.name), channel)
    for copy, offer in zip(copies, offers, strict=True):
        _mark(copy, offer, remote)
    return list(roots.values()), total


def _below(folder: Path, name: str) -> Path:
    """Return a path that the other machine has named. Refuse one that leads out of the folder."""
    path, parts = folder / name, PurePosixPath(name).parts
    if ".." in parts or folder.resolve() not in path.resolve().parents:
        raise Refusal(f"The cluster has named {name}, which is not below {folder}.")
    return path


def _root_for(offer: _Offer, remote: str, home: Path) -> Run:
    """Return the folder of a run's copy. It never takes that of a run that was launched here."""
    for name in (offer.entry, f"{offer.entry}@{remote}"):
        copy = Run(_below(home, name))
        old = read_if_whole(copy.identity_file, Identity)
        if old and old.fetched and old.fetched.remote == remote:
            return copy
        if not os.path.lexists(copy.path):
            return copy
    raise Refusal(f"{copy.path} is in the way. Move it, and fetch again.")


def _set_aside_if_replaced(copy: Run, offer: _Offer, home: Path) -> None:
    old = read_if_whole(copy.identity_file, Identity)
    if old and old.has_config and old.created != offer.identity.created:
        (home / ".trash").mkdir(exist_ok=True)
        place = copy.path.rename(trash.place_in(home / ".trash", copy))
        say_warning(f"{offer.identity.name} was replaced there. Its earlier copy is now {place}.")


def _begin(copy: Run, offer: _Offer, remote: str) -> None:
    """Make a copy's folder appear with its identity, so that a part of a copy is known as one."""
    copy.path.parent.mkdir(parents=True, exist_ok=True)
    if not offer.trial:
        gitignore.add(copy)
    with publishing(copy.path, durable=False) as partial:
        (draft := Run(partial)).meta.mkdir(parents=True)
        if offer.trial:
            link_to_sweep(draft)
        _mark(draft, offer, remote)


def _mark(copy: Run, offer: _Offer, remote: str) -> None:
    assert offer.identity.fetched
    fetched = replace(offer.identity.fetched, remote=remote)
    identity = replace(offer.identity, fetched=fetched)  # its swept values may be secrets
    write_record(copy.identity_file, identity, durable=False, private=True)


def _wants(copies: Sequence[Run], offers: Sequence[_Offer]) -> Iterator[_Want]:
    """Ask for what has changed, and after the weights that are here, which must not grow stale."""
    for run, (copy, offer) in enumerate(zip(copies, offers, strict=True)):
        for file in offer.files:
            path = _below(copy.path, file.name)
            if not path.is_file():
                yield _Want(run, file.name)
            elif not file.is_like(held := _File.of(file.name, path.stat())):
                with path.open("rb") as old:
                    yield _Want(run, file.name, held, _digest(old, held.size))
        offered = {file.name for file in offer.files}
        for path in () if offer.identity.is_sweep else copy.path.rglob("*"):
            name = str(path.relative_to(copy.path))
            if path.suffix in _WEIGHTS and path.is_file() and name not in offered:
                yield _Want(run, name, _File.of(name, path.stat()))


def _receive(path: Path, channel: Channel) -> int:
    start = channel.receive(_Start)
    if (file := start.file) is None:
        return 0
    path.parent.mkdir(parents=True, exist_ok=True)
    if start.offset:
        with path.open("ab") as target:
            target.writelines(channel.receive_file())
    else:
        with publishing(path, durable=False) as partial:
            partial.touch(file.mode & 0o666 | 0o600)
            with partial.open("wb") as target:
                target.writelines(channel.receive_file())
    os.utime(path, ns=(file.time, file.time))
    return path.stat().st_size - start.offset
