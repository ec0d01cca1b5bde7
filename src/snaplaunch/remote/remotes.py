"""The named clusters of a checkout. They are kept in its git folder, and so are never committed."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from snaplaunch.common.errors import Refusal, did_you_mean
from snaplaunch.common.records import read_record, write_record
from snaplaunch.release.repository import Repository, checkout_root


@dataclass(frozen=True)
class Remote:
    name: str
    host: str
    folder: str  # absolute, or relative to the home folder there
    activate: str = ""

    @classmethod
    def parse(cls, name: str, place: str, activate: str) -> "Remote":
        if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
            raise Refusal(f"{name} cannot name a remote. Use letters, digits, dots and dashes.")
        found = re.fullmatch(r"(ssh://[^/]+?(?::\d+)?|[^-:\s][^:\s]*):(?!//)(?:~/)?(.*)", place)
        if not found or found[2].strip("/.") in ("", "~"):
            raise Refusal(
                f"{place} is not a host with a folder for this project alone.",
                "Write it as for scp, as in: login.example.org:projects/vit",
            )
        return cls(name, found[1], found[2], activate)

    def __str__(self) -> str:
        return f"{self.host}:{self.folder}"


@dataclass(frozen=True)
class _Remotes:
    remotes: dict[str, Remote] = field(default_factory=dict)


class Checkout:
    """The git checkout around the current folder."""

    def __init__(self) -> None:
        if (top := checkout_root(Path.cwd())) is None:
            raise Refusal("A remote mirrors a git checkout, and this folder is in none.")
        self.top = top
        self._file = Repository(top).own_folder(shared=True) / "remotes.json"

    @property
    def remotes(self) -> dict[str, Remote]:
        return read_record(self._file, _Remotes).remotes if self._file.exists() else {}

    def store(self, remotes: dict[str, Remote]) -> None:
        write_record(self._file, _Remotes(remotes))

    def remote(self, name: str) -> Remote:
        if name not in (known := self.remotes):
            raise Refusal(
                f"This checkout has no remote {name}.",
                did_you_mean(name, known) or f"Add it with: snaplaunch remote add {name} HOST:DIR",
            )
        return known[name]
