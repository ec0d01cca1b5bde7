"""Judge what a resume has found, report it, and stop the run if it is not the one that we left."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from typing import Any

from snaplaunch import client
from snaplaunch.checkpoints.team import Team
from snaplaunch.common.wording import count
from snaplaunch.ranks.check.steps import Record, StepLog
from snaplaunch.runs.checks import Check, Finding, Result
from snaplaunch.runs.failures import MismatchError
from snaplaunch.runs.folder import Run


class Checker:
    """Every rank has one, and calls its methods at the same steps."""

    def __init__(
        self, team: Team, run: Run | None, on_mismatch: str, say: Callable[[str], None]
    ) -> None:
        self._team, self.stops, self._say = team, on_mismatch == "stop", say
        self._log = StepLog(run.step_records(team.rank)) if run else None
        self.is_first = team.rank == 0
        self._said = ""
        self._check: Check | None = None  # while it is under way
        self._earlier: dict[int, Record] = {}
        self._repeated = 0
        self.setting = ""  # what else decides the steps' results, and may change on a resume
        self.late: list[Finding] = []  # what the first step of a resume has found

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self._log.opened() if self._log else nullcontext():
            yield

    def consequence_of(self, lost: Finding) -> str:
        """Return the end of a warning about state that cannot be saved."""
        return ", so a resume will stop." if self.stops and lost.result == Result.DIFFERS else "."

    def mark(self) -> dict[str, Any]:
        """Return what a checkpoint must hold, so that the steps after it can be compared."""
        number = int.from_bytes(os.urandom(7), "big")
        if self._log and self._check is None:  # repeated steps stay with the checkpoint before
            self._log.follow(number)
        return {"number": number, "setting": self.setting}

    def resumed(
        self,
        step: int,
        mark: dict[str, Any],
        findings: Sequence[Finding],
        compared: dict[str, int],
        layout_change: str | None,
    ) -> None:
        """Judge the set-up and the restored state. `compared` counts the things of each kind."""
        if mark["setting"] != self.setting:
            layout_change = layout_change or f"{mark['setting']} to {self.setting}"
        if layout_change:
            findings = [*findings, Finding(Result.CLOSE, f"it went from {layout_change}")]
        counts = [count(number, kind) for kind, number in compared.items() if number]
        if self._log and not layout_change:
            self._earlier = self._log.read(mark["number"])
            self._log.follow(mark["number"])
        self._check = Check(step, counts)
        self._add(findings)
        self._report()

    def end_step(self, step: int) -> None:
        record = self._log.end_step(step, wait=self._check is not None) if self._log else None
        if self._check is None:
            return
        earlier = self._earlier.pop(step, None)
        findings, self.late[:] = list(self.late), []
        if record and earlier:
            findings += filter(None, [record.against(earlier)])
        has_more = any(later > step for later in self._earlier)
        were_repeated, have_more = zip(*self._team.gather((bool(earlier), has_more)), strict=True)
        self._repeated += any(were_repeated)
        if (has_found := self._add(findings)) and self._log:
            self._log.pause()
        if has_found or not all(have_more):
            self._conclude()

    def _conclude(self) -> None:
        assert self._check
        if self._repeated:
            compared = [*self._check.compared, count(self._repeated, "repeated step")]
            self._check = replace(self._check, compared=compared)
        self._report()
        self._check = None

    def _add(self, findings: Sequence[Finding]) -> bool:
        """Add the findings of all ranks, and return whether there were any."""
        assert self._check
        found: dict[Finding, Finding] = {}
        for rank, of_rank in enumerate(self._team.gather(list(findings))):
            for finding in of_rank:
                where = f" on rank {rank}" if rank else ""
                found.setdefault(finding, replace(finding, text=finding.text + where))
        self._check = replace(self._check, findings=[*self._check.findings, *found.values()])
        return bool(found)

    def _report(self) -> None:
        assert self._check
        stops = self.stops and self._check.result == Result.DIFFERS
        ordered = sorted(self._check.findings, key=lambda found: found.result != Result.DIFFERS)
        check = replace(self._check, findings=ordered[:20], went_on=not stops)
        client.send(check=asdict(check))
        if stops:
            self._team.gather(None)  # so that no rank ends before the report is sent
            raise MismatchError(check.complaint)
        if check.result != Result.MATCHED and check.reasons != self._said:
            self._said = check.reasons
            self._say(f"resume check: {check}")


def softened(findings: Sequence[Finding]) -> list[Finding]:
    """Return findings that a change by the user explains, so that they stop nothing."""
    return [replace(finding, result=Result.CLOSE) for finding in findings]
