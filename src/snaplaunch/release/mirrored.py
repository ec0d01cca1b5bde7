"""What `--on` has sent to this checkout, and the check that a release is exactly that."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import encode_record, read_if_whole
from snaplaunch.common.wording import some
from snaplaunch.release.repository import Repository, checkout_root
from snaplaunch.runs import variables

LINK = "link "


@dataclass(frozen=True)
class Mirrored:
    commit: str
    files: dict[str, str]  # by name: `file ` or `program ` and its SHA-256, or LINK and a target
    uncommitted: list[str]
    key_files: list[str]  # which were not sent

    @property
    def digest(self) -> str:
        return hashlib.sha256(encode_record(self).encode()).hexdigest()

    @staticmethod
    def file_in(top: Path) -> Path:
        return Repository(top).own_folder() / "mirrored.json"

    @classmethod
    def for_launch(cls, root: Path) -> "Mirrored | None":
        """Return what was sent of the project at `root`, if this is a command of `--on`."""
        digest, top = os.environ.get(variables.MIRRORED), checkout_root(Path.cwd())
        if not (digest and top and root.is_relative_to(top)):
            return None
        sent = read_if_whole(cls.file_in(top), cls)
        if sent is None or sent.digest != digest:
            raise _raced("Another command has sent other files to the mirror.")
        start = "" if root == top else f"{root.relative_to(top)}/"
        return cls(
            sent.commit,
            {
                n.removeprefix(start): entry
                for n, entry in sent.files.items()
                if n.startswith(start)
            },
            [name.removeprefix(start) for name in sent.uncommitted if name.startswith(start)],
            sent.key_files,
        )

    def check(self, root: Path, commit: str | None, hashes: Mapping[str, str]) -> None:
        """Refuse a release with these hashes, unless its files and commit are those sent."""

        def is_as_sent(name: str, entry: str) -> bool:
            if name not in hashes or entry.startswith(LINK):
                return os.path.lexists(root / name)
            return entry.endswith(hashes[name])

        changed = [name for name, entry in self.files.items() if not is_as_sent(name, entry)]
        if changed or commit != self.commit:
            raise _raced(
                f"The mirror changed during the launch: {some(changed or ['its commit'])}."
            )
        self.for_launch(root)


def _raced(problem: str) -> Refusal:
    return Refusal(problem, "Nothing was launched. Launch again.")
