"""The one-writer lock, built on `rename` alone because `flock` often fails on clusters.

Locks are numbered folders, and the highest number holds. Taking over means creating the next
number, which exactly one contender can do. A writer that finds a higher number has lost.

A lock holds a file with a random name, its token. If the run is moved or deleted and another
takes its path, the number may come again, but the token will not.
"""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.common.processes import Alive, AliveCheck, Owner
from snaplaunch.common.records import (
    discard,
    encode_record,
    hidden_twin,
    names_in,
    read_if_whole,
)


class Locked(Refusal):
    def __init__(self, holder: Owner | None, alive: Alive) -> None:
        who = holder or "an unknown process"
        if alive:
            super().__init__(f"It is in use by {who}.")
        else:
            super().__init__(
                f"It is locked by {who}, and there is no proof that this has ended.",
                "If you know that it has, free the run with `snaplaunch cancel --force`.",
            )


class LockLost(RuntimeError):
    pass


@dataclass(frozen=True)
class Lock:
    token: Path

    def in_place(self) -> bool:
        """Whether the folder at this path is still the one that was locked."""
        with suppress(OSError):  # a failing file system proves nothing
            try:
                self.token.stat()
            except (FileNotFoundError, NotADirectoryError):
                return self.token.name in names_in(self.token.parent)
        return True

    def held(self) -> bool:
        numbered = self.token.parent
        return self.in_place() and _newest(numbered.parent) == int(numbered.name)

    def check(self) -> None:
        if not self.in_place():
            raise LockLost("The run's folder was moved or deleted, so this attempt has ended.")
        if not self.held():
            raise LockLost("This attempt no longer holds the run, so it writes nothing more.")

    def release(self) -> None:
        with suppress(OSError):  # our exit frees the lock too, for those who can see that
            self.hand_over()

    def hand_over(self) -> None:
        """Release the lock for a job on another host, or raise. It could not see our exit."""
        self.token.rename(self.token.with_name("released"))  # this works on a full disk

    def __enter__(self) -> "Lock":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


def take(folder: Path, me: Owner, alive: AliveCheck, timeout: float = 0) -> Lock:
    """Lock `folder`, waiting up to `timeout` seconds for its holder to release it or to end."""
    deadline = time.monotonic() + timeout
    pause = 0.05
    while True:
        newest = _newest(folder)
        if newest >= 0 and "released" not in names_in(folder / str(newest)):
            record = folder / str(newest) / "owner.json"
            holder = read_if_whole(record, Owner)
            verdict = alive(holder) if holder else _alive_without_record(record)
            if verdict is not False:
                if time.monotonic() >= deadline:
                    raise Locked(holder, verdict)
                time.sleep(pause)
                pause = min(2 * pause, 5)
                continue
        if lock := _create(folder / str(newest + 1), me):
            return lock


def seize(folder: Path, me: Owner) -> Lock:
    """Lock `folder` without proof that its holder has ended, as `cancel --force` does."""
    while not (lock := _create(folder / str(_newest(folder) + 1), me)):
        pass
    return lock


def holders(folder: Path) -> list[Owner]:
    """Return every process that has ever locked `folder`."""
    found = (read_if_whole(record, Owner) for record in folder.glob("*/owner.json"))
    return [owner for owner in found if owner]


def _alive_without_record(record: Path) -> Alive:
    """Return False for an empty record, else None.

    A lock appears atomically, so an empty record proves that its owner's machine went down.
    """
    with suppress(OSError):
        if not record.read_bytes().strip(b"\0"):
            return False
    return None


def _newest(folder: Path) -> int:
    return max((int(name) for name in names_in(folder) if name.isdigit()), default=-1)


def _create(path: Path, me: Owner) -> Lock | None:
    path.parent.mkdir(exist_ok=True)
    partial, token = hidden_twin(path), os.urandom(8).hex()
    partial.mkdir()
    try:
        (partial / "owner.json").write_text(encode_record(me))
        (partial / token).touch()
        partial.rename(path)  # fails if `path` exists, since a lock is never empty
    except OSError:
        discard(partial)
        if path.exists():
            return None
        raise
    return Lock(path / token)
