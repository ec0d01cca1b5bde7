"""The installed packages that a run relies on but does not freeze."""

import json
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.release import probe


@dataclass(frozen=True)
class Packages:
    python: str
    versions: dict[str, str]
    editable: dict[str, str]  # source folders, by name

    def unfrozen(self, frozen_folders: Collection[str]) -> list[str]:
        """The editable packages that lie outside these folders. snaplaunch is always frozen."""
        return sorted(
            name
            for name, folder in self.editable.items()
            if name != "snaplaunch" and not any(map(Path(folder).is_relative_to, frozen_folders))
        )


def installed(python: str, environment: Mapping[str, str] | None = None) -> Packages:
    if python == sys.executable and not sys.flags.no_site:
        return Packages(python, **probe.scan())
    try:
        command = [python, "-B", "-c", Path(probe.__file__).read_text()]
        done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    except OSError as error:
        raise Refusal(f"Cannot run the interpreter {python}: {error.strerror}.") from error
    try:
        return Packages(python, **json.loads(done.stdout.splitlines()[-1]))
    except (ValueError, IndexError, TypeError) as error:
        raise Refusal(
            f"{python} is not a working Python 3.8 or later.", done.stderr[-500:]
        ) from error


def differences(before: Packages, after: Packages) -> list[str]:
    old, new = before.versions, after.versions
    return [
        f"{name} {old.get(name, '(absent)')} -> {new.get(name, '(absent)')}"
        for name in sorted({*old, *new})
        if old.get(name) != new.get(name)
    ]


def editable_warning(names: Sequence[str]) -> str:
    return (
        f"These editable packages are not frozen, so later edits would reach the run: "
        f"{', '.join(names)}. "
        f"To freeze them too, add 'env.packages_to_copy=[{','.join(names)}]'."
    )
