"""Keep what is logged after training apart from the curves of the training.

A test score often has the name of the validation, with whose best value it must not compete.
"""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress

from snaplaunch.common.records import publishing
from snaplaunch.runs.output import Output

AFTER = "after_training/"


class TrainingNames:
    """The metrics that a run has logged inside its training loop, in any attempt.

    They are stored, since an attempt that resumes at the loop's end logs none of them.
    """

    def __init__(self, output: Output) -> None:
        self._file = output.own / "logged_in_training.json"
        self._names: set[str] = set()
        self._is_stored = True
        with suppress(OSError, ValueError):
            self._names = set(json.loads(self._file.read_text()))

    def note(self, names: Collection[str]) -> None:
        if self._is_stored and self._names.issuperset(names):
            return
        self._names.update(names)
        self._is_stored = False
        with suppress(OSError):  # the next call tries again
            self._file.parent.mkdir(exist_ok=True)
            with publishing(self._file) as draft:
                draft.write_text(json.dumps(sorted(self._names - {"step"})))
            self._is_stored = True

    def set_apart(
        self, values: Mapping[str, float], taken: Collection[str] = ()
    ) -> dict[str, float]:
        """Return the values, with a prefix on each name that is one of ours or is `taken`."""
        clashes = self._names.union(taken) - {"step"}
        return {AFTER + name if name in clashes else name: value for name, value in values.items()}
