"""`env.notify_command`: run it once, from whichever process is the last of a run or sweep to end.

A job that is about to end is still in the queue, so it leaves a mark and the others count it as
gone. Of two that end at once, at least one then sees that all is over.
"""

import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from snaplaunch.common.backoff import scaled
from snaplaunch.common.errors import Refusal
from snaplaunch.common.processes import Alive, Owner, callers_own, this_process
from snaplaunch.common.records import names_in
from snaplaunch.common.wording import MASK, ON_VARIABLE, printable, tally
from snaplaunch.runs import catalog, variables
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Submission
from snaplaunch.runs.metrics import metric_names
from snaplaunch.runs.output import format_metrics
from snaplaunch.runs.state import Status, status_of
from snaplaunch.slurm.observer import Observer

_SECONDS = 30
_STATUS_SECONDS = 120
_LONGEST_MESSAGE = 500


class _Afterwards(Observer):
    """Sees the runs as they will be once this process and the marked jobs have ended."""

    def __init__(self, ending: Sequence[str]) -> None:
        super().__init__()
        self._ending, self._me = ending, this_process()

    def alive(self, owner: Owner) -> Alive:
        return False if owner == self._me else super().alive(owner)

    def has_jobs(self, submission: Submission) -> Alive:
        if (jobs := self.live_jobs(submission)) is None:
            return None
        return any(f"job_{job.id}_{job.restart_count}" not in self._ending for job in jobs)


def notify_if_ended(
    run: Run, command: str | None, ending: Owner | None, warn: Callable[[str], None]
) -> None:
    """Run the command if the run, or its whole sweep, is over. `ending` is a job that now ends."""
    if not command:
        return
    try:
        root = run.release_root()
        if (statuses := _last_word(root, ending)) and (problem := _send(root, statuses, command)):
            warn(f"warning: env.notify_command {problem}")
    except (OSError, Refusal, ValueError, subprocess.SubprocessError) as error:
        warn(f"warning: env.notify_command was not run: {error}")


def _last_word(root: Run, ending: Owner | None) -> list[Status]:
    """Return the statuses if all runs have ended, and no other process has told of this end."""
    root.notices.mkdir(exist_ok=True)
    if ending and ending.job_id:
        (root.notices / f"job_{ending.job_id}_{ending.restart_count}").touch()
    observer, statuses = _Afterwards(names_in(root.notices)), list[Status]()
    for run in reversed(catalog.runs_in(root)):  # the last trials are the likeliest to be live
        if (status := status_of(run, observer)).is_live:
            return []
        statuses.insert(0, status)
    ends = ((status.identity.created, status.history) for status in statuses)
    end = repr([(created, len(past.submissions), len(past.attempts)) for created, past in ends])
    try:
        (root.notices / f"end_{hashlib.sha256(end.encode()).hexdigest()[:16]}").mkdir()
    except FileExistsError:
        return []
    return statuses


def _send(root: Run, statuses: Sequence[Status], command: str) -> str:
    """Run the command, and return what went wrong with it, if anything."""
    environment = {k: v for k, v in callers_own(os.environ).items() if k != ON_VARIABLE}
    records = _records(root, statuses, environment)
    environment[variables.MESSAGE] = printable(message(root.path.name, records))[:_LONGEST_MESSAGE]
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as said:
        given.write(json.dumps(records).encode())
        given.seek(0)
        process = subprocess.Popen(
            ["bash", "-c", command],
            cwd=root.path,
            env=environment,
            stdin=given,
            stdout=said,
            stderr=said,
            start_new_session=True,
        )
        try:
            status = process.wait(scaled(_SECONDS))
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            return f"was stopped after {_SECONDS} s."
        said.seek(max(0, said.seek(0, 2) - 2000))
        last_line = said.read().decode(errors="replace").strip().rpartition("\n")[2]
    # The command is a secret, and an error may quote its address or token.
    words = (MASK if _is_part_of(command, word) else word for word in last_line.split())
    return f"exited with {status}: {' '.join(words)}" if status else ""


def _is_part_of(command: str, word: str) -> bool:
    return any(word[at : at + 8] in command for at in range(len(word) - 7))


def _records(root: Run, statuses: Sequence[Status], environment: dict[str, str]) -> list[Any]:
    """Return what `status --json` will print once this process has ended, with secrets masked."""
    done = subprocess.run(
        [sys.executable, "-B", "-m", "snaplaunch", "status", "--json", root.path],
        cwd=root.meta,
        env=environment | {"PYTHONPATH": str(root.own_code)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=_STATUS_SECONDS,
        check=False,
    )
    if done.returncode:
        raise Refusal(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    records: list[Any] = json.loads(done.stdout)
    for record, status in zip(records, statuses, strict=True):
        record["state"] = status.state
        if status.failure and not record["failure"] and record["attempts"]:
            record["failure"] = record["attempts"][-1]["failure"]
    return records


def message(name: str, records: Sequence[Any]) -> str:
    """Return one line on how a run or sweep has ended."""
    first = records[0]
    failed = next((record for record in records if record["failure"]), None)
    cause = failed and f"{failed['failure']['kind']}: {failed['failure']['message']}"
    if "/" in first["name"]:
        states = Counter(record["state"] for record in records).most_common()
        line = f"{name} has ended: {tally(states)}."
        line += f" In {failed['name'].rpartition('/')[2]}, {cause}" if failed else ""
    else:
        metric = metric_names.preferred(first["metrics"])
        result = cause or (metric and format_metrics({metric: first["metrics"][metric]}))
        at = f" at step {first['step']}" if first["step"] else ""
        line = f"{name}: {first['state']}{at}." + (f" {result}" if result else "")
    return " ".join(line.split())
