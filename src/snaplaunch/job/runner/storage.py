"""How a runner waits for a file system that is full or out of order."""

import errno
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress

from snaplaunch.common import retrying, wording
from snaplaunch.common.records import discard, hidden_twin
from snaplaunch.common.timers import scaled
from snaplaunch.runs.folder import Run
from snaplaunch.runs.output import Output
from snaplaunch.runs.spec import JobSpec
from snaplaunch.slurm.srun import srun_command

_SECONDS_FOR_NODES = 60


def wait_until_writable(
    run: Run, say: Callable[[str], None], is_wanted: Callable[[], bool]
) -> None:
    """Wait, for a bounded time, until the run can be written and has room for a checkpoint."""
    try:
        _check(run)
    except OSError as error:
        limit = wording.duration(retrying.SECONDS)
        say(f"waiting up to {limit} for the file system. {wording.os_error(error, run.path)}")
        start, errors = time.monotonic(), (*retrying.FAULTS, *retrying.NO_ROOM)
        with suppress(OSError):
            retrying.with_retries(lambda: _check(run), retrying.SECONDS, errors, is_wanted)
            say(f"the file system works again, after {wording.duration(time.monotonic() - start)}.")


def wait_for_nodes(run: Run, spec: JobSpec, is_wanted: Callable[[], bool]) -> None:
    """Wait until all of a job's nodes can list the run. A node that takes longer is soon left."""
    deadline = time.monotonic() + scaled(_SECONDS_FOR_NODES)
    while is_wanted() and (seconds := deadline - time.monotonic()) > 0:
        with suppress(OSError, subprocess.SubprocessError):
            listing = [*srun_command(spec), "ls", str(run.meta)]
            subprocess.run(listing, input=b"", capture_output=True, timeout=seconds, check=True)
            return
        time.sleep(scaled(3))


def _check(run: Run) -> None:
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
