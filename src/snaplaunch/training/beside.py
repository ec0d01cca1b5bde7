"""What a session's checkpoint holds beside the registered state, and the check of its resume."""

import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from snaplaunch.checkpoints.manifest import Manifest
from snaplaunch.checkpoints.team import Team
from snaplaunch.common.errors import Warn
from snaplaunch.common.wording import some
from snaplaunch.ranks.capture.changes import Capture
from snaplaunch.ranks.capture.entries import Changes, Entry
from snaplaunch.ranks.capture.packing import as_bytes, as_tensor
from snaplaunch.ranks.check.checker import Checker
from snaplaunch.ranks.resuming import Resuming
from snaplaunch.runs.checks import Finding, Result
from snaplaunch.training.unregistered import Unregistered


class Beside:
    """A script's own loop registers its state, so whatever else changes there is only named.

    The built-in loop's user cannot register anything, so there it is captured.
    """

    def __init__(self, team: Team, checker: Checker, warn: Warn, note: Warn) -> None:
        self._team, self._warn, self._note = team, warn, note
        self.resuming = Resuming(checker)
        self.data: dict[str, Any] = {}  # the data sets of `Session.batches`, by name
        self.compiled_at: dict[int, int] = {}  # the steps that compiled, with their data's position
        self._unregistered: Unregistered | None = None
        self._before_repeatable: Changes | None = None
        self._named: set[str] = set()
        self.is_set_up = False

    def watch_script(self, registered: Mapping[str, Any], *, may_hold_batches: bool) -> None:
        self._unregistered = Unregistered(registered, self.data, only_objects=not may_hold_batches)
        self._note_set_up(self._unregistered.capture)
        if self.resuming.loaders.has_fetched_early():
            self._warn(
                "a DataLoader's iterator gave a batch before steps(). A resume is not exact if a "
                "step trains on that batch. Draw each step's batch inside the step to be sure."
            )

    def capture(self, model: nn.Module, roots: Mapping[str, Any]) -> None:
        """Save all that changes under the roots, and of the model all that its state_dict lacks."""
        saved = [(tensor, None) for tensor in model.state_dict(keep_vars=True).values()]
        self._note_set_up(Capture({"model": model, **roots}, saved))

    def _note_set_up(self, capture: Capture) -> None:
        self.resuming.note_set_up(capture, list(self.data.values()), is_whole=False)
        self.is_set_up = True

    def unsaved(self) -> dict[str, tuple[bool, list[Entry]]]:
        """Find what has changed and is not registered, and name what is new of that."""
        if self._unregistered is None:
            return {}
        found = self._unregistered.changes(self.resuming.loaders.saved_objects())
        new = {name: is_sure for name, (is_sure, _) in found.items() if name not in self._named}
        self._named.update(new)
        stops = " and stop" if self.resuming.checker.stops else ""
        if sure := [name for name in new if new[name]]:
            self._warn(f"register {some(sure)}, or a resume will find it different{stops}.")
        if others := [name for name in new if not new[name]]:
            self._note(
                f"a resume does not restore this, as it is not registered: {some(others, 8)}."
            )
        return found

    def changes(self) -> Changes | None:
        if self._unregistered or self._before_repeatable:
            return self._before_repeatable
        changes = self.resuming.capture.save().on_cpu()
        checker = self.resuming.checker
        for lost in changes.lost:
            self._warn(lost.text + checker.consequence_of(lost))
        return changes

    def captured(self) -> list[Entry]:
        """Describe what `changes` would save."""
        return [] if self._unregistered else list(self.resuming.capture.entries().values())

    @contextmanager
    def repeatable(self) -> Iterator[None]:
        """Wrap work that a resume does again from its start, if a stop cuts it short."""
        self._before_repeatable = self.changes()
        try:
            yield
        finally:
            self._before_repeatable = None

    def save(self) -> dict[str, Any]:
        """Return all ranks' parts of a checkpoint, as plain data."""
        changes, unsaved = self.changes(), self.unsaved().items()
        plain = {name: (is_sure, list(map(tuple, entries))) for name, (is_sure, entries) in unsaved}
        part = self.resuming.save() | {"unsaved": as_tensor(pickle.dumps(plain))}
        part["compiled_at"] = dict(self.compiled_at)
        parts = changes.gathered(self._team) if changes else []
        return {"ranks": self._team.gather(part), "changes": parts}

    def restore(self, saved: dict[str, Any]) -> tuple[list[Finding], int]:
        """Restore the loaders and the capture. Return the differences, and the values restored."""
        part = self._part(saved)
        self.resuming.restore_loaders(part)
        if self._unregistered:
            return self._unregistered_findings(part), 0
        if not saved["changes"]:
            return [], 0
        capture, changes = self.resuming.capture, Changes.of_rank(saved["changes"], self._team.rank)
        return capture.restore(changes) + capture.unfaithful(), len(changes.entries)

    def _unregistered_findings(self, part: dict[str, Any]) -> list[Finding]:
        assert self._unregistered
        findings = []
        for name, (is_sure, entries) in pickle.loads(as_bytes(part["unsaved"])).items():
            if self._unregistered.differs([Entry(*entry) for entry in entries]):
                result = Result.DIFFERS if is_sure else Result.MATCHED
                findings.append(Finding(result, f"{name} is not registered, and starts afresh"))
        return findings

    def check(
        self,
        saved: dict[str, Any],
        then: Manifest,
        now: Manifest,
        findings: list[Finding],
        count: int,
    ) -> None:
        self.resuming.check(then, now, self._part(saved), findings, count)

    def _part(self, saved: dict[str, Any]) -> dict[str, Any]:
        part: dict[str, Any] = saved["ranks"][self._team.rank % len(saved["ranks"])]
        return part

    def close(self) -> None:
        """Let go of the script's variables."""
        self._unregistered = None
        vars(self.resuming).pop("capture", None)
        vars(self.resuming).pop("set_up", None)
        self.resuming.loaders.forget()
