"""`snaplaunch verify`: is a run still what was launched?"""

from dataclasses import dataclass

from snaplaunch.release import packages
from snaplaunch.release.manifest import changed_files, read_release
from snaplaunch.runs import catalog
from snaplaunch.runs.folder import Run
from snaplaunch.runs.output import Output, damage
from snaplaunch.runs.refusal import Refusal
from snaplaunch.runs.storage import read_if_whole
from snaplaunch.runs.wording import count


@dataclass(frozen=True)
class Findings:
    intact: bool
    lines: list[str]


def verify(entry: Run) -> Findings:
    root, hashes = entry.release_root(), read_release(entry).hashes
    changed = changed_files(root.path, hashes)
    lines = [f"The release is intact: {count(len(hashes), 'file')} match their hashes."]
    if changed:
        lines = ["The release is not as it was launched:", *(f"  {each}" for each in changed)]
    outputs = [Output(run.output) for run in catalog.runs_in(entry)]
    checkpoints = [
        output.checkpoint(step) for output in outputs for step in output.checkpoint_steps()
    ]
    damaged = [
        f"{path.relative_to(entry.path)} is damaged: {problem}."
        for path in checkpoints
        if (problem := damage(path)) and path.exists()  # a live run may have pruned it
    ]
    return Findings(not changed and not damaged, [*lines, *damaged, *_packages(root)])


def _packages(root: Run) -> list[str]:
    before = read_if_whole(root.packages_file, packages.Packages)
    if before is None:
        return ["Its packages are not on record yet; the first attempt records them."]
    try:
        differences = packages.differences(before, packages.installed(before.python))
    except Refusal as refusal:
        return [f"warning: {refusal}"]
    if not differences:
        return ["The installed packages are as they were at the launch."]
    return [
        "warning: installed packages have changed since the launch:",
        *(f"  {d}" for d in differences),
    ]
