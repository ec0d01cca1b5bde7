"""Changes to files that can be taken back, also on a disk that has filled up meanwhile."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from snaplaunch.common.records import discard, hidden_twin, sync


@dataclass(frozen=True)
class Content:
    text: str
    mode: int = 0o666  # the most that its file may allow

    def create(self, path: Path) -> None:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, self.mode)) as file:
            file.write(self.text.encode(errors="surrogateescape"))


@dataclass
class Undo:
    """What would take a launch back, for as long as that is possible."""

    steps: ExitStack
    clean_up: ExitStack  # what is done at the end either way
    is_possible: bool = True

    def give_up(self) -> None:
        self.steps.pop_all()
        self.is_possible = False

    def replace_files(self, contents: Mapping[Path, Content]) -> None:
        """Replace files durably, in this order. The old and the new are all written first."""
        staged = []
        for path, new in contents.items():
            old = Content("", new.mode)
            if path.exists():
                text = path.read_bytes().decode(errors="surrogateescape")
                old = Content(text, path.stat().st_mode & 0o777)
            if new.text != old.text:
                new_mode = new.mode & (old.mode | 0o700)  # a file that is closed stays so
                twins = (self._stage(path, each) for each in (old, Content(new.text, new_mode)))
                staged.append((path, *twins))
        for path, old_twin, new_twin in staged:
            self.steps.callback(old_twin.replace, path)
            new_twin.replace(path)
        for folder in {path.parent for path, *_ in staged}:
            sync(folder)

    def _stage(self, path: Path, content: Content) -> Path:
        twin = hidden_twin(path)
        self.clean_up.callback(discard, twin)
        content.create(twin)
        sync(twin)
        return twin
