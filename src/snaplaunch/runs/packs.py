"""The records of a pack: trials of one sweep that the same Slurm jobs take in turn."""

import json
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from snaplaunch.common.records import decode, names_in, read_if_whole
from snaplaunch.runs import variables
from snaplaunch.runs.attempts import PRUNED
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Action, History, Outcome, Submission
from snaplaunch.runs.spec import SlurmSpec


@dataclass(frozen=True)
class Pack:
    name: str
    trials: list[str]  # in the order in which they start
    slurm: SlurmSpec  # of each job
    chains: int  # of jobs, which run side by side
    slots: int  # in each job
    gpus: int  # of each trial
    per_gpu: int
    cores: int | None  # of each trial; None for an equal share of the job's
    drawing_python: str | None = None  # set if some trials have no point yet


@dataclass(frozen=True)
class PackFolder:
    sweep: Run
    name: str

    @classmethod
    def of(cls, trial: Run, submission: Submission) -> "PackFolder":
        assert submission.pack
        return cls(trial.sweep, submission.pack)

    @property
    def path(self) -> Path:
        return self.sweep.packs / self.name

    @property
    def record(self) -> Path:
        return self.path / "pack.json"

    def chain_file(self, chain: int) -> Path:
        """Return the file of a chain's history, which only its running job writes."""
        return self.path / f"chain_{chain}.json"

    def log(self, chain: int, link: int) -> Path:
        return self.path / f"slurm_{chain}_{link}.log"

    def chains(self) -> list[Submission]:
        files = (self.path / name for name in sorted(names_in(self.path)))
        found = (read_if_whole(file, History) for file in files if file.name.startswith("chain_"))
        return [history.submission for history in found if history]

    def all_jobs(self) -> Submission | None:
        """Return one submission with the jobs of all chains, or None before any is recorded."""
        chains = self.chains()
        ids = [job_id for chain in chains for job_id in chain.job_ids]
        return replace(chains[0], job_ids=ids) if chains else None

    def is_due(self, trial: Run, history: History) -> bool:
        """Whether the pack's jobs still have to bring this trial to its end."""
        submission, last = history.submission, history.last_current_attempt
        has_ended = last is not None and (
            last.outcome == Outcome.FINISHED
            or last.action == Action.GIVE_UP
            or last.reason == PRUNED
        )
        return not (
            submission.pack != self.name
            or trial.is_cancelled(submission.number)
            or trial.identity().refusal
            or has_ended
        )


@dataclass(frozen=True)
class Slot:
    """The place of a trial that is packed beside others, as its runner and agent learn it."""

    index: int
    count: int
    shares_gpus: bool
    gpus: dict[str, str] = field(default_factory=dict)  # the variable that selects them

    @classmethod
    def current(cls) -> "Slot | None":
        text = os.environ.get(variables.SLOT)
        return decode(cls, json.loads(text)) if text else None

    @property
    def variables(self) -> dict[str, str]:
        return {variables.SLOT: json.dumps(asdict(self))}
