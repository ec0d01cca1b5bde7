"""What each attempt checks before it starts the ranks."""

import os
from collections.abc import Iterator

from snaplaunch.release import packages
from snaplaunch.release.manifest import changed_files, read_release
from snaplaunch.runs import wording
from snaplaunch.runs.folder import Run
from snaplaunch.runs.output import Output
from snaplaunch.runs.records import History
from snaplaunch.runs.refusal import Refusal
from snaplaunch.runs.spec import JobSpec
from snaplaunch.runs.storage import read_if_whole, write_record


def check(run: Run, spec: JobSpec, history: History) -> Iterator[str]:
    """Yield warnings, and refuse an attempt that could not keep the promise."""
    check_checkpoints(run, history)
    try:
        check_release(run)
    except Refusal as refusal:
        if not spec.allow_changed_release:
            raise
        yield str(refusal).partition("\n")[0]

    root = run.release_root()
    now = packages.installed(spec.python, {**os.environ, **spec.variables})
    before = read_if_whole(root.packages_file, packages.Packages)
    if before is None:  # the launcher could not know what before_train_commands would activate
        write_record(root.packages_file, now)
        if live := now.unfrozen(read_release(run).imports.frozen):
            yield packages.editable_warning(live)
    elif differences := packages.differences(before, now):
        yield f"Installed packages have changed since the launch: {wording.some(differences, 10)}."


def check_release(run: Run) -> None:
    if changed := changed_files(run.release_root().path, read_release(run).hashes):
        raise Refusal(
            f"The release is not as it was launched: {wording.some(changed)}.",
            "Restore the files, or resume with allow_changed_release=true.",
        )


def check_checkpoints(run: Run, history: History) -> None:
    if not run.output.is_dir():
        raise Refusal(f"The output folder {run.output.resolve()} is missing.")
    output = Output(run.output)
    saved = max((attempt.saved_step for attempt in history.attempts), default=0)
    if saved and not output.checkpoint_steps():
        raise Refusal(
            f"This run had saved step {saved}, but {output.checkpoints} holds no checkpoint now.",
            "Restore it, or start again with overwrite=true or another exp_suffix.",
        )
