"""What the state providers of all adapters share: their checkpoint, and each rank's part of it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from snaplaunch.adapters import fit_files, new_options
from snaplaunch.adapters.fit_checkpoints import ResumePoint
from snaplaunch.adapters.fit_files import State
from snaplaunch.adapters.rank import AdaptedRank
from snaplaunch.checkpoints.manifest import FitMark, Manifest
from snaplaunch.checkpoints.restoring import restored
from snaplaunch.checkpoints.snapshot import Snapshotter
from snaplaunch.checkpoints.team import Team
from snaplaunch.common.wording import some
from snaplaunch.ranks.checkpointer import Snapshot
from snaplaunch.ranks.resuming import Resuming
from snaplaunch.ranks.seeding import Generators
from snaplaunch.ranks.tracer import Tracer
from snaplaunch.runs.checks import Finding, Result

OURS = "snaplaunch"  # the key in the checkpoint beside a framework's own


class AdaptedState(ABC):
    mark: FitMark  # which training this is. `Fit` sets these three once the ranks have joined
    team: Team
    resuming: Resuming
    _first_options: new_options.Options  # as set-up has left them

    def __init__(self, rank: AdaptedRank) -> None:
        self._rank = rank
        self.origin: ResumePoint | None = None
        self.saved: State | None = None  # its content, from `open` until it is restored
        self.own: State = {}  # this rank's part of that
        self.hooks = ExitStack()  # for the first step
        self._snapshotter = Snapshotter()

    @abstractmethod
    def watch_first_step(self) -> None: ...

    @abstractmethod
    def reserve(self) -> list[torch.Tensor]: ...

    @abstractmethod
    def snapshot(self, manifest: Manifest) -> Snapshot | None: ...

    @abstractmethod
    def trace(self, tracer: Tracer, step: int) -> None: ...

    @abstractmethod
    def models(self) -> dict[str, nn.Module]:
        """Return the models whose weights a checkpoint holds, by the start of their names there."""

    def tokenizer(self) -> Any:
        return None

    @property
    def starts_a_fork(self) -> bool:
        """Whether the checkpoint that is open is that of the run which this one continues."""
        return bool(self.origin and not self.origin.is_own and self._rank.forked)

    @abstractmethod
    def optimizers(self) -> list[Optimizer]:
        """Return them in an order that every run of the script has."""

    def _options(self) -> list[new_options.Options]:
        return [self._first_options, new_options.options_of(self.optimizers())]

    def _adjust_fork(self, findings: Iterable[Finding]) -> None:
        """Call this after a fork's first restore, in place of the check."""
        assert self.saved
        saved = self.saved[OURS].get("options", [[], []])
        new_options.take(
            self.optimizers(), self._first_options, saved, self.resuming.capture.baseline
        )
        if texts := [finding.text for finding in findings if finding.result == Result.DIFFERS]:
            self._rank.warn(f"some state of init_from starts afresh: {some(texts, 3)}.")

    @property
    def mesh(self) -> Any:
        """The device mesh of the model if it is sharded, or else None."""
        return None

    def open(self, origin: ResumePoint) -> None:
        """Read the checkpoint that will be restored after set-up."""
        self.origin, team = origin, self.team
        self.saved = fit_files.read(origin.path, origin.manifest)
        parts = self.saved[OURS]["ranks"]
        if len(parts) != team.size:
            self._rank.caveat(f"it went from {len(parts)} ranks to {team.size}.")
        self.own = self._own_from(parts[team.rank % len(parts)])
        if team.rank >= len(parts):  # a new rank keeps the random numbers that it has
            self.own["generators"] = Generators.now(with_gpu=True).as_dict()

    def _own_from(self, part: State) -> State:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        own: State = restored(part, None, None, {}, None, device)
        return own

    @property
    def saved_step(self) -> int:
        assert self.saved
        return int(self.saved[OURS]["step"])

    def _reserve(self, state: State) -> list[torch.Tensor]:
        parts = fit_files.taken_apart(state)
        with fit_files.naming_what_fails_to_pickle(state):
            parts.rebuilt(parts.tensors)
        return list(self._snapshotter.reserve(parts.tensors, (), self._rank.is_first))

    def _warn_of(self, lost: Iterable[Finding]) -> None:
        for finding in lost:
            self._rank.caveat(finding.text + self.resuming.checker.consequence_of(finding))

    def _after_metrics(self, copy: Snapshot) -> Snapshot:
        """Have the write wait for the metrics so far, since a resume will not log them again."""

        def write(team: Team, folder: Path, manifest: Manifest) -> Manifest:
            self._rank.wait_for_metrics()
            return copy.contents(team, folder, manifest)

        return replace(copy, contents=write) if self._rank.is_first else copy
