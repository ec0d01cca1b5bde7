"""The one-writer claim, built on `rename` alone because `flock` often fails on clusters.

Claims are numbered folders, and the highest number holds. Taking over means creating the next
number, which exactly one contender can do. A writer that finds a higher number has lost.
"""

import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from snaplaunch.runs.owner import Alive, Liveness, Owner
from snaplaunch.runs.refusal import Refusal
from snaplaunch.runs.storage import hidden_twin, names_in, read_if_whole, write_record


class Claimed(Refusal):
    def __init__(self, holder: Owner | None, alive: Alive) -> None:
        who = holder or "an unknown process"
        if alive:
            super().__init__(f"It is in use by {who}.")
        else:
            super().__init__(
                f"It is claimed by {who}, and there is no proof that this has ended.",
                "If you know that it has, free the run with `snaplaunch cancel --force`.",
            )


class ClaimLost(RuntimeError):
    pass


@dataclass(frozen=True)
class Claim:
    path: Path

    def held(self) -> bool:
        return _newest(self.path.parent) == int(self.path.name)

    def check(self) -> None:
        if not self.held():
            raise ClaimLost("This attempt no longer holds the run, so it writes nothing more.")

    def release(self) -> None:
        if self.path.exists():
            (self.path / "released").touch()

    def __enter__(self) -> "Claim":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


def take(folder: Path, me: Owner, alive: Liveness, patience: float = 0) -> Claim:
    """Claim `folder`, waiting up to `patience` seconds for its holder to let go or to end."""
    deadline = time.monotonic() + patience
    pause = 0.05
    while True:
        newest = _newest(folder)
        if newest >= 0 and "released" not in names_in(folder / str(newest)):
            holder = read_if_whole(folder / str(newest) / "owner.json", Owner)
            verdict = alive(holder) if holder else None
            if verdict is not False:
                if time.monotonic() >= deadline:
                    raise Claimed(holder, verdict)
                time.sleep(pause)
                pause = min(2 * pause, 5)
                continue
        if claim := _create(folder / str(newest + 1), me):
            return claim


def seize(folder: Path, me: Owner) -> Claim:
    """Claim `folder` with no proof, on the user's word."""
    while not (claim := _create(folder / str(_newest(folder) + 1), me)):
        pass
    return claim


def _newest(folder: Path) -> int:
    return max((int(name) for name in names_in(folder) if name.isdigit()), default=-1)


def _create(path: Path, me: Owner) -> Claim | None:
    path.parent.mkdir(exist_ok=True)
    partial = hidden_twin(path)
    partial.mkdir()
    try:
        write_record(partial / "owner.json", me, durable=False)
        partial.rename(path)  # fails if `path` exists, since a claim is never empty
    except OSError:
        shutil.rmtree(partial)
        if path.exists():
            return None
        raise
    return Claim(path)
