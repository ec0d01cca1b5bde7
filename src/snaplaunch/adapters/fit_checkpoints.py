"""An adapter's checkpoints: which of them a call of the training loop goes on from."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import nn
from torch.utils.data import Subset

from snaplaunch.checkpoints import removal
from snaplaunch.checkpoints.manifest import MANIFEST_FILE, FitMark, Manifest, damage
from snaplaunch.checkpoints.store import newest_whole
from snaplaunch.common.records import read_if_whole
from snaplaunch.ranks.digests import tensor_digest
from snaplaunch.runs.folder import Run
from snaplaunch.runs.output import Output


@dataclass(frozen=True)
class Origin:
    path: Path
    manifest: Manifest
    is_own: bool = True  # or else it is that of `init_from`

    @property
    def mark(self) -> FitMark:
        assert self.manifest.fit
        return self.manifest.fit


def mark_of(framework: str, number: int, model: nn.Module, data: object, end: object) -> FitMark:
    shape = [(name, tuple(each.shape)) for name, each in _parameters(model)]
    fold = list(map(int, data.indices[:100])) if isinstance(data, Subset) else []
    start = [weights_digest(model), fold]
    return FitMark(framework, number, _digest(shape), _digest(start), repr(end))


def weights_digest(model: nn.Module) -> str:
    """From the first numbers of each parameter, which is enough to tell two trainings apart."""
    return _digest([tensor_digest(x.detach().reshape(-1)[:256]) for _, x in _parameters(model)])


def _parameters(model: nn.Module) -> list[tuple[str, nn.Parameter]]:
    return [each for each in model.named_parameters() if not nn.parameter.is_lazy(each[1])]


def _digest(value: object) -> str:
    return f"{zlib.crc32(repr(value).encode()):08x}"


def choose(run: Run, mark: FitMark, step: int, warn: Callable[[str], None]) -> Origin | None:
    """For a call that begins when the script has come to `step`."""
    output = Output(run.output)
    while newest := newest_whole(output, warn):
        later = (_origin(output.checkpoint(x)) for x in output.checkpoint_steps() if x > step)
        own = _of_this_call(list(filter(None, later)), mark)
        if own is None:
            _set_aside(output, step + 1, warn)
            break
        is_extended = own.manifest.final and own.mark.end != mark.end
        if not is_extended and (own.path == newest or not damage(own.path)):
            return own
        _set_aside(output, own.manifest.step, warn)  # and look for an earlier one
    given = _origin(run.init) if mark.number == 1 else None
    if given and given.mark.framework == mark.framework:
        return Origin(given.path, given.manifest, is_own=False)
    return None


def _set_aside(output: Output, first_step: int, warn: Callable[[str], None]) -> None:
    for path in (output.checkpoint(x) for x in output.checkpoint_steps() if x >= first_step):
        warn(f"{path.name} does not fit what the script trains now, and is set aside.")
        removal.set_aside(path, "superseded")


def _origin(path: Path) -> Origin | None:
    manifest = read_if_whole(path / MANIFEST_FILE, Manifest)
    return Origin(path, manifest) if manifest and manifest.fit else None


def _of_this_call(later: list[Origin], mark: FitMark) -> Origin | None:
    """A script may leave out calls that it has finished, so their order does not identify them.

    What each began with does. Only a script's one and only call may begin differently each time.
    """
    alike = [each for each in later if each.mark.shape == mark.shape]
    if any(each.mark.number > 1 for each in later) or mark.number > 1:
        alike = [each for each in alike if each.mark.start == mark.start]
    return next((each for each in alike if each.manifest.final or each == later[-1]), None)
