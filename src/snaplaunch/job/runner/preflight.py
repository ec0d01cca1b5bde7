"""What each attempt checks before it starts the ranks, and its wait for a failed file system."""

import errno
import os
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from snaplaunch.common import retrying, wording
from snaplaunch.common.backoff import scaled
from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import discard, hidden_twin, publishing
from snaplaunch.environments import clones
from snaplaunch.release.manifest import changed_files, read_release
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import History
from snaplaunch.runs.output import Output
from snaplaunch.runs.spec import JobSpec
from snaplaunch.slurm.srun import srun_command

_JUST_LAUNCHED = 10  # seconds in which the launcher's check of the frozen packages still stands
_SECONDS_FOR_NODES = 60


def check(run: Run, spec: JobSpec, history: History) -> Iterator[str]:
    """Yield warnings, and refuse an attempt whose code, packages or output are not the run's."""
    check_checkpoints(run, history)
    check_own_output(run, [submission.folder for submission in history.submissions])
    if run.output.is_symlink() and history.submissions[0].folder != str(run.path):
        with publishing(run.writer_file) as partial:  # for copies that were made after a move
            partial.write_bytes(os.fsencode(run.path))
    if spec.clone:
        clones.note_user(spec.clone, run.release_root().path)  # the run may have been moved
    yield from _check_frozen(run, spec, is_first=len(history.attempts) == 1)


def _check_frozen(run: Run, spec: JobSpec, is_first: bool) -> Iterator[str]:
    """Refuse code or frozen packages that are not as they were launched, or warn if they may be."""
    try:
        check_release(run)
    except Refusal as refusal:
        if not spec.allow_changed_release:
            raise
        yield str(refusal).partition("\n")[0]
    is_fresh = spec.clone and time.time() < spec.clone.time + _JUST_LAUNCHED and is_first
    if spec.clone is None or (is_fresh and clones.exists(spec.clone)):
        return
    damage = clones.damage(spec.clone)
    if damage and damage.stops(spec):
        raise Refusal(
            str(damage),
            f"A resume freezes them again, if {spec.clone.prefix} is as it was at the launch. To "
            "go on with what that holds now, resume with env.freeze_packages=false.",
        )
    if damage:
        yield str(damage)


def check_release(run: Run) -> None:
    if changed := changed_files(run.tree_root().path, read_release(run).hashes):
        raise Refusal(
            f"The release is not as it was launched: {wording.some(changed)}.",
            "Restore the files, or resume with allow_changed_release=true.",
        )


def check_checkpoints(run: Run, history: History) -> None:
    if not run.output.is_dir():
        raise Refusal(f"The output folder {run.output.resolve()} is missing.")
    output = Output(run.output)
    saved = max((attempt.saved_step for attempt in history.attempts), default=0)
    is_superseded = any(path.name.startswith("superseded") for path in output.set_aside())
    if saved and not (output.newest_step() or is_superseded):
        raise Refusal(
            f"This run had saved step {saved}, but {output.checkpoints} holds no checkpoint now.",
            "Restore it, or start again with overwrite=true or another exp_suffix.",
        )


def check_own_output(run: Run, earlier_places: Iterable[str | None]) -> None:
    """Refuse a copy whose link to `env.symlink_output` leads to its original's output."""
    if not run.output.is_symlink():
        return
    places = set(filter(None, earlier_places))
    with suppress(OSError):
        places.add(os.fsdecode(run.writer_file.read_bytes()))
    storage = run.output.resolve()
    for other in (Run(Path(place)) for place in places):
        if run.is_copy_of(other) and other.output.resolve() == storage:
            link, target = shlex.quote(str(run.output)), shlex.quote(str(storage))
            raise Refusal(
                f"{run.path} and {other.path} are copies of one run, and share one output.",
                f"Give this one its own, then resume: rm {link} && cp -a {target} {link}",
            )


def wait_until_writable(
    run: Run, say: Callable[[str], None], is_wanted: Callable[[], bool]
) -> None:
    """Wait, for a bounded time, until the run can be written and has room for a checkpoint."""
    try:
        _check_writable(run)
    except OSError as error:
        limit = wording.duration(retrying.SECONDS)
        say(f"waiting up to {limit} for the file system. {wording.os_error(error, run.path)}")
        start, errors = time.monotonic(), (*retrying.FAULTS, *retrying.NO_ROOM)
        with suppress(OSError):
            retrying.with_retries(lambda: _check_writable(run), retrying.SECONDS, errors, is_wanted)
            say(f"the file system works again, after {wording.duration(time.monotonic() - start)}.")


def wait_for_nodes(run: Run, spec: JobSpec, is_wanted: Callable[[], bool]) -> None:
    """Wait until all of a job's nodes can list the run. A node that takes longer is soon left."""
    # An srun that is killed as it starts leaves a step behind, so this one must hold no core.
    listing = [*srun_command(spec, shares_job=True), "ls", str(run.meta)]
    deadline = time.monotonic() + scaled(_SECONDS_FOR_NODES)
    while is_wanted() and (seconds := deadline - time.monotonic()) > 0:
        with suppress(OSError, subprocess.SubprocessError):
            subprocess.run(listing, input=b"", capture_output=True, timeout=seconds, check=True)
            return
        time.sleep(scaled(3))


def _check_writable(run: Run) -> None:
    for probe in (hidden_twin(run.history_file), hidden_twin(Output(run.output).metrics)):
        try:
            probe.write_bytes(bytes(256 * 1024))
        finally:
            discard(probe)
    output = Output(run.output)
    newest = output.checkpoint(output.newest_step())
    needed = sum(file.stat().st_size for file in newest.glob("*"))
    if shutil.disk_usage(run.output).free < needed:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(run.output))
