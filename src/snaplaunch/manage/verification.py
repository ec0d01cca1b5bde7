"""`snaplaunch verify`: is a run still what was launched?"""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from snaplaunch.checkpoints.manifest import damage
from snaplaunch.checkpoints.weight_files import weights_damage
from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import Damaged, read_if_whole, read_record
from snaplaunch.common.wording import count
from snaplaunch.config.compose import Recipe
from snaplaunch.config.files import read_frozen
from snaplaunch.environments import clones, packages
from snaplaunch.launcher.command import read_command
from snaplaunch.launcher.plan import SweepRecipe
from snaplaunch.launcher.sources.interpreters import today_of
from snaplaunch.release.manifest import changed_files, read_release
from snaplaunch.release.seal.libraries import digest_of, read_imports
from snaplaunch.runs import advice, catalog
from snaplaunch.runs.folder import Run
from snaplaunch.runs.output import Output
from snaplaunch.runs.spec import JobSpec


@dataclass(frozen=True)
class Findings:
    intact: bool
    lines: list[str]


def verify(entry: Run) -> Findings:
    root, runs = advice.check_is_here(entry).release_root(), catalog.configured_in(entry)
    lost = [line for run in dict.fromkeys([root, *runs]) for line in _damaged_records(run, root)]
    if _problems([lambda: read_release(root)]):
        return Findings(False, lost)
    release = read_release(root)
    changed, own = changed_files(root.path, release.hashes), release.users_hashes
    for trial in (run for run in runs if run.tree_built.exists()):
        changed += [f"trials/{trial.path.name}/{name}" for name in changed_files(trial.path, own)]
    lines = [f"The release is intact: {count(len(own), 'file')} and snaplaunch's own code match."]
    if changed:
        lines = ["The release is not as it was launched:", *(f"  {name}" for name in changed)]
    outputs = [Output(run.output) for run in runs]
    checkpoints = [
        output.checkpoint(step) for output in outputs for step in output.checkpoint_steps()
    ]
    damaged = [
        f"{path.relative_to(entry.path)} is damaged: {problem}."
        for path in checkpoints
        if (problem := damage(path)) and path.exists()  # a live run may have pruned it
    ]
    folders = (folder for output in outputs for folder in (output.path, output.own))
    for path in (file for folder in folders for file in sorted(folder.glob("*.safetensors"))):
        if path.is_file() and (problem := weights_damage(path)):
            damaged.append(f"{path.relative_to(entry.path)} is damaged: {problem}.")
    installed = _packages(root, runs)
    libraries = sorted({line for run in runs for line in _changed_libraries(run)})
    is_intact = installed.intact and not (changed or damaged or lost or libraries)
    return Findings(is_intact, [*lines, *lost, *damaged, *installed.lines, *libraries])


def _changed_libraries(run: Run) -> Iterator[str]:
    for path, (_, digest) in read_imports(str(run.libraries_file)).items():
        if not os.path.isfile(path) or digest_of(path) != digest:
            yield f"{path} is not frozen, and has changed since the run imported it."


def _damaged_records(run: Run, root: Run) -> Iterator[str]:
    """Yield a line for each record that cannot be read, and then advice."""
    is_sweep = run.trials.is_dir()
    needed: list[Callable[[], object]] = [
        run.identity,
        lambda: read_record(run.launch_file, SweepRecipe if is_sweep else Recipe),
    ]
    if run == root:
        needed.append(lambda: read_release(run))
    if not is_sweep:
        needed += [run.history, lambda: read_frozen(run.config, whole=True)]
    rebuilt: list[Callable[[], object]] = [] if is_sweep else [run.spec, lambda: read_command(run)]
    if run.packages_file.exists():
        rebuilt.append(lambda: read_record(run.packages_file, packages.Packages))

    if problems := _problems(needed):
        yield from (*problems, *_problems(rebuilt), advice.after_damage(run))
    elif problems := _problems(rebuilt):
        yield from (
            *problems,
            f"Only training needs that, and a resume writes it anew: {advice.resume(run)}",
        )


def _problems(readers: Iterable[Callable[[], object]]) -> list[str]:
    problems = []
    for read in readers:
        try:
            read()
        except Damaged as damage:
            problems.append(str(damage))
    return problems


def _packages(root: Run, runs: list[Run]) -> Findings:
    specs = filter(None, (read_if_whole(run.spec_file, JobSpec) for run in runs))
    used = {spec.clone for spec in map(clones.usable, specs) if spec.clone}
    if not used:
        return Findings(True, _live_packages(root))
    if lines := [str(damage) for damage in map(clones.damage, used) if damage]:
        way_on = "The next resume or `snaplaunch exec` freezes them again, or says how to go on."
        return Findings(False, [*lines, way_on])
    return Findings(True, ["The frozen packages are intact, by each file's size and time."])


def _live_packages(root: Run) -> list[str]:
    before = read_if_whole(root.packages_file, packages.Packages)
    if before is None:
        return ["Its packages are not on record yet; the first attempt records them."]
    try:
        differences = packages.differences(before, today_of(before))
    except Refusal as refusal:
        return [f"warning: {refusal}"]
    if not differences:
        return ["The installed packages are as they were at the launch."]
    return [
        "warning: installed packages have changed since the launch:",
        *(f"  {difference}" for difference in differences),
    ]
