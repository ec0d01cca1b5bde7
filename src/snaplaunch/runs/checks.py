"""The result of the check that a resume makes of itself."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from snaplaunch.common.records import Word
from snaplaunch.common.wording import some


class Result(Word):
    """How a resume compares with the run that it left, from the best to the worst."""

    MATCHED = "matched"
    CLOSE = "close"  # it differs in a way that nobody could have saved, such as rounding
    DIFFERS = "differs"


def worst(results: Iterable[Result]) -> Result:
    return max(results, key=list(Result).index, default=Result.MATCHED)


@dataclass(frozen=True)
class Finding:
    result: Result
    text: str


@dataclass(frozen=True)
class Check:
    """What one attempt has compared, and what it has found."""

    step: int  # of the checkpoint
    compared: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    went_on: bool = True  # false if the attempt stopped for what it found

    @property
    def result(self) -> Result:
        return worst(finding.result for finding in self.findings)

    @property
    def reasons(self) -> str:
        """The findings that decide the result."""
        texts = [finding.text for finding in self.findings if finding.result == self.result]
        return "; ".join(texts[:3]) + ("; and more" if texts[3:] else "")

    @property
    def complaint(self) -> str:
        return f"the resume at step {self.step} differs: {self.reasons}"

    def __str__(self) -> str:
        reasons = f" ({self.reasons})" if self.reasons else ""
        return f"{self.result} at step {self.step}{reasons}. Compared: {some(self.compared)}."
