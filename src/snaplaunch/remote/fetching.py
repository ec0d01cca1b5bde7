"""Copy runs' records, metrics and logs from a cluster: `fetch` runs here, and `serve` there."""

import hashlib
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import IO

from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import abandoned_in, discard, publishing, read_if_whole, write_record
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
    file: int
    size: int = 0  # of the copy so far, which a log or a file of metrics may only have added to
    digest: str = ""


@dataclass(frozen=True)
class _Wants:
    files: list[_Want]


@dataclass(frozen=True)
class _Start:
    offset: int | None  # None for a file that has gone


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
    offers = list(runs.items())
    for want in channel.receive(_Wants).files:
        run, offer = offers[want.run]
        try:
            with (run.path / offer.files[want.file].name).open("rb") as file:
                has_start = want.size and _digest(file, want.size) == want.digest
                channel.send(_Start(file.seek(want.size if has_start else 0)))
                channel.send_file(file)
        except FileNotFoundError:  # a live run rotates its checkpoints
            channel.send(_Start(None))
    channel.outgoing.flush()


def _files(run: Run, with_weights: bool) -> list[_File]:
    output = Output(run.output)
    records = (path for path in run.meta.glob("*.json*") if not path.is_symlink())
    paths = [*records, run.notes_file, run.config, run.app_config, *run.logs()]
    paths += [output.own_metrics, output.public_metrics, *(_weights(run) if with_weights else [])]
    found = []
    for path in paths:
        if path != run.identity_file and path.is_relative_to(run.path) and path.is_file():
            with suppress(FileNotFoundError):  # a live run rotates its checkpoints
                name, info = str(path.relative_to(run.path)), path.stat()
                found.append(_File(name, info.st_size, info.st_mtime_ns, info.st_mode & 0o666))
    return found


def _weights(run: Run) -> list[Path]:
    """Return our files of weights, or the newest checkpoint, or all that the run may have saved."""
    output = Output(run.output)
    if not run.history_file.exists() or not run.history().attempts:
        return []
    if ours := output.weight_files():
        return [*ours, output.own / "weights.txt"]
    if newest := find_checkpoint(run):
        return [newest, *newest.rglob("*"), *output.models.rglob("*")]
    released = {run.path / name for name in read_release(run).hashes}
    paths = {*run.path.rglob("*"), *output.path.rglob("*")} - released
    found = [p for p in paths if p.suffix in _WEIGHTS and not p.is_relative_to(run.meta)]
    if not found:
        say_warning(f"{run.path.name} has no file that ends in {', '.join(_WEIGHTS)}.")
    return sorted(found)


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
    _remove_leftovers(home, roots.values())
    for copy, offer in zip(copies, offers, strict=True):
        if not copy.path.exists():
            _begin(copy, offer, remote)
    wants, total = list(_wants(copies, offers)), 0
    channel.send(_Wants(wants))
    for want in wants:
        file = offers[want.run].files[want.file]
        total += _receive(_below(copies[want.run].path, file.name), file, channel)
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
            if old.created != offer.identity.created:  # it was replaced there
                (home / ".trash").mkdir(exist_ok=True)
                copy.path.rename(trash.place_in(home / ".trash", copy))
            return copy
        if not os.path.lexists(copy.path):
            return copy
    raise Refusal(f"{copy.path} is in the way. Move it, and fetch again.")


def _remove_leftovers(home: Path, roots: Iterable[Run]) -> None:
    """Remove the hidden files of a fetch that was killed. One may be most of a model's weights."""
    inside = (Path(folder) for root in roots for folder, _, _ in os.walk(root.path))
    for leftover in [path for folder in (home, *inside) for path in abandoned_in(folder)]:
        discard(leftover)


def _begin(copy: Run, offer: _Offer, remote: str) -> None:
    """Make a copy's folder appear with its identity, so that a part of a copy is known as one."""
    copy.path.parent.mkdir(parents=True, exist_ok=True)
    if not offer.trial and (text := gitignore.text_with(copy)):
        with publishing(copy.path.with_name(".gitignore"), durable=False) as partial:
            partial.write_bytes(os.fsencode(text))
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
    for run, (copy, offer) in enumerate(zip(copies, offers, strict=True)):
        for number, file in enumerate(offer.files):
            path = _below(copy.path, file.name)
            if not path.is_file():
                yield _Want(run, number)
            elif ((info := path.stat()).st_size, info.st_mtime_ns) != (file.size, file.time):
                with path.open("rb") as old:
                    yield _Want(run, number, info.st_size, _digest(old, info.st_size))


def _receive(path: Path, file: _File, channel: Channel) -> int:
    if (offset := channel.receive(_Start).offset) is None:
        return 0
    path.parent.mkdir(parents=True, exist_ok=True)
    if offset:
        with path.open("ab") as target:
            target.writelines(channel.receive_file())
    else:
        with publishing(path, durable=False) as partial:
            partial.touch(file.mode & 0o666 | 0o600)
            with partial.open("wb") as target:
                target.writelines(channel.receive_file())
    os.utime(path, ns=(file.time, file.time))
    return path.stat().st_size - offset
