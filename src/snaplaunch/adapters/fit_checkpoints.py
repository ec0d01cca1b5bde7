"""Choose the adapter checkpoint from which a call of the training loop resumes."""

import zlib
from dataclasses import dataclass
from pathlib import Path

from torch import nn
from torch.utils.data import Subset

from snaplaunch.checkpoints import removal
from snaplaunch.checkpoints.manifest import HAND_WRITTEN, MANIFEST_FILE, FitMark, Manifest, damage
from snaplaunch.checkpoints.shards import local
from snaplaunch.checkpoints.store import newest_intact
from snaplaunch.common.errors import Warn
from snaplaunch.common.records import read_if_whole
from snaplaunch.ranks.digests import tensor_digest
from snaplaunch.runs.folder import Run
from snaplaunch.runs.output import Output


@dataclass(frozen=True)
class ResumePoint:
    path: Path
    manifest: Manifest
    is_own: bool = True  # False for the checkpoint of `init_from`

    @property
    def mark(self) -> FitMark:
        assert self.manifest.fit
        return self.manifest.fit

    @property
    def had_ended(self) -> bool:
        """Whether the training is over. A fork goes on from where another run's had ended."""
        return self.manifest.final and self.is_own


def mark_of(framework: str, number: int, model: nn.Module, data: object, end: object) -> FitMark:
    shape = [(name, tuple(parameter.shape)) for name, parameter in _parameters(model)]
    fold = list(map(int, data.indices[:100])) if isinstance(data, Subset) else []
    start = [weights_digest(model), fold]
    return FitMark(framework, number, digest(shape), digest(start), repr(end))


def weights_digest(model: nn.Module) -> str:
    """Hash the first values of each parameter, which is enough to tell two trainings apart."""
    return digest(
        [
            tensor_digest(local(weight).detach().reshape(-1)[:256])
            for _, weight in _parameters(model)
        ]
    )


def _parameters(model: nn.Module) -> list[tuple[str, nn.Parameter]]:
    return [named for named in model.named_parameters() if not nn.parameter.is_lazy(named[1])]


def digest(value: object) -> str:
    return f"{zlib.crc32(repr(value).encode()):08x}"


def choose(run: Run, mark: FitMark, step: int, warn: Warn) -> ResumePoint | None:
    """Return the run's own checkpoint for a call that begins at the script's `step`, or None.

    Later checkpoints that are damaged or do not fit the call are set aside.
    """
    output = Output(run.output)
    while newest := newest_intact(output, warn):
        own = _of_this_call(after(output, step), mark)
        if own is None:
            _set_aside(output, step + 1, warn)
            break
        is_extended = own.manifest.final and own.mark.end != mark.end
        if not is_extended and (own.path == newest or not damage(own.path)):
            return own
        _set_aside(output, own.manifest.step, warn)  # and look for an earlier one
    return None


def after(output: Output, step: int) -> list[ResumePoint]:
    """Return the adapters' checkpoints of later steps, the oldest first."""
    steps = (saved for saved in output.checkpoint_steps() if saved > step)
    return list(filter(None, (_origin(output.checkpoint(saved)) for saved in steps)))


def given(run: Run, mark: FitMark) -> ResumePoint | None:
    """Return the checkpoint of `init_from`, if it is for this call."""
    found = _origin(run.init)
    number = found.mark.number if found and run.identity().forked else 1
    if found and (found.mark.framework, number) == (mark.framework, mark.number):
        return ResumePoint(found.path, found.manifest, is_own=False)
    return None


def _set_aside(output: Output, first_step: int, warn: Warn) -> None:
    for path in (
        output.checkpoint(step) for step in output.checkpoint_steps() if step >= first_step
    ):
        warn(f"{path.name} does not fit what the script trains now, and is set aside.")
        removal.set_aside(path, "superseded")


def _origin(path: Path) -> ResumePoint | None:
    manifest = read_if_whole(path / MANIFEST_FILE, Manifest)
    return ResumePoint(path, manifest) if manifest and manifest.fit else None


def _of_this_call(later: list[ResumePoint], mark: FitMark) -> ResumePoint | None:
    """Return the checkpoint among `later` that belongs to this call, or None.

    A script may skip calls that it has finished, so a call is identified by the weights and data
    that it began with, not by its number. Only a sole call may begin differently each time.
    """
    alike = [point for point in later if point.mark.shape == mark.shape]
    if mark.framework == HAND_WRITTEN:
        alike = [point for point in alike if point.mark.offset == mark.offset]
    elif any(point.mark.number > 1 for point in later) or mark.number > 1:
        alike = [point for point in alike if point.mark.start == mark.start]
    return next((point for point in alike if point.manifest.final or point == later[-1]), None)
