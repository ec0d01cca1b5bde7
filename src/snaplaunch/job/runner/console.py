"""The runner's output: to the log, and for a local run to the terminal too.

It has the lines that open and close each attempt, and the bar that shows its progress.
"""

import os
import re
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from snaplaunch.common import wording
from snaplaunch.common.records import names_in, read_if_whole
from snaplaunch.common.terminal import write_all
from snaplaunch.release.manifest import Release
from snaplaunch.runs import advice
from snaplaunch.runs.attempts import PRUNED
from snaplaunch.runs.folder import Run, is_reserved
from snaplaunch.runs.history import Action, Attempt, Outcome, Progress, Saves
from snaplaunch.runs.output import Output, format_metrics
from snaplaunch.runs.spec import JobSpec

_MOST_RESULTS = 4
_RECENT_BYTES = 1 << 17
_CLEAR_LINE = b"\r\x1b[K"
_WARNING = re.compile(rb"(?m)^snaplaunch: warning: .*\n")
_NEXT: dict[Action | None, str] = {
    Action.RESTART: "Restarting, from the last checkpoint if there is one.",
    Action.MOVE: "Going on without that node. Its administrator may want to know.",
    Action.SHRINK: "Restarting with a smaller micro-batch. The run is no longer exact.",
}


class Console:
    def __init__(self, log: Path | None, quiet: bool) -> None:
        """`log` is None under Slurm, where stdout is the log and there is no terminal."""
        self._log = 1
        self._has_terminal = log is not None
        if log:
            self._log = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._quiet = quiet
        self._draws = not quiet and os.isatty(1) and os.environ.get("TERM") != "dumb"
        self._bar_shown = self._mid_line = False
        self._recent = b""  # what the user has just seen

    def has_shown(self, traceback: str) -> bool:
        """Whether a rank has printed these lines, with or without its prefix."""
        return all(line.encode(errors="replace") in self._recent for line in traceback.splitlines())

    def has_keyboard(self) -> bool:
        """Whether we are in the foreground of a terminal, so that what is typed is for us."""
        with suppress(OSError):
            return self._has_terminal and not self._quiet and os.tcgetpgrp(0) == os.getpgrp()
        return False

    def write(self, data: bytes) -> None:
        write_all(self._log, data)
        self._show(data, essential=False)

    def _show(self, data: bytes, essential: bool) -> None:
        if self._quiet and not essential:
            data = b"".join(_WARNING.findall(data))
        if data:
            self._recent = (self._recent + data)[-_RECENT_BYTES:]
            if self._has_terminal:
                sys.stdout.buffer.write(_CLEAR_LINE + data if self._bar_shown else data)
            self._bar_shown, self._mid_line = False, not data.endswith(b"\n")

    def say(self, text: str, *, essential: bool = False) -> None:
        start = "\n" if self._mid_line else ""
        line = f"{start}{wording.printable(text)}\n"
        write_all(self._log, line.encode())
        self._show(wording.for_reader(line).encode(), essential)

    def note(self, text: str) -> None:
        self.say(f"snaplaunch: {text}")

    def show(self, progress: Progress) -> None:
        if self._draws and progress.max_steps and not self._mid_line:
            columns = shutil.get_terminal_size().columns
            sys.stdout.buffer.write(
                _CLEAR_LINE + bar(progress, progress.max_steps, columns).encode()
            )
            self._bar_shown = True


def bar(progress: Progress, total: int, columns: int) -> str:
    text = f" {progress.step}/{total}"
    steps = progress.step - progress.start_step
    if progress.training_since and steps > 0:
        rate = steps / max(time.time() - progress.training_since, 0.1)
        text += f"  {rate:.3g} steps/s  {wording.duration((total - progress.step) / rate)} left"
    width = max(0, min(40, columns - len(text) - 1))
    filled = width * min(progress.step, total) // total
    return ("█" * filled + "░" * (width - filled) + text)[: columns - 1]


def opening_line(run: Run, spec: JobSpec, attempt: Attempt, cores: int | None) -> str:
    owner = attempt.owner
    who = f"job {owner.job_id}" if owner.job_id else f"process {owner.pid}"
    requeued = f" (requeue {owner.restart_count})" if owner.restart_count else ""
    start = (
        f"resuming from step {attempt.start_step}" if attempt.start_step else "starting from step 0"
    )
    if not attempt.start_step and run.identity().init_from:
        start = "starting from init_from"
    elif not attempt.start_step and attempt.number and not spec.built_in:
        start = "starting the script again"  # it may resume from a checkpoint of its own
    return (
        f"attempt {attempt.number}, {who}{requeued} on {','.join(attempt.hosts)}, "
        f"{wording.count(spec.ranks, 'rank')}, "
        f"{wording.count(cores, 'core') + ' and ' if cores else ''}"
        f"{wording.count(spec.gpus_per_node, 'GPU')} per node, "
        f"{start}, {datetime.fromtimestamp(attempt.started):%Y-%m-%d %H:%M:%S}"
    )


def closing_lines(run: Run, attempt: Attempt, has_shown: Callable[[str], bool]) -> str:
    at = f" at step {attempt.step}" if attempt.step else ""
    if failure := attempt.failure:
        is_new, instead = not has_shown(failure.traceback), _NEXT.get(attempt.action, "")
        lines = [f"Failed{at}.", failure.explanation(instead, with_traceback=is_new)]
        lines += [advice.fork(run)] if failure.may_need_fork and not instead else []
    elif attempt.outcome == Outcome.FINISHED:
        took = wording.duration((attempt.ended or 0) - attempt.started)
        metrics = format_metrics(Output(run.output).latest_metrics())
        lines = [f"Finished{at} in {took}.", metrics and f"  {metrics}"]
        lines += [f"  Output: {path}" for path in _results(run)]
    else:
        saved = f" Step {attempt.saved_step} is saved." if attempt.saved_step else ""
        lines = [f"Interrupted{at} ({attempt.reason}).{saved}"]
        if attempt.reason == PRUNED:
            lines = [f"Pruned{at}.{saved}"]
        elif attempt.unsaved:
            lines = [f"Interrupted{at} ({attempt.reason}). {attempt.unsaved}"]
        if attempt.saves == Saves.UNKNOWN and (warning := advice.script_starts_over(run.spec())):
            lines.append(f"  {warning}")
        if not attempt.owner.job_id:
            lines.append(f"  Continue it with: {advice.resume(run)}")
    return "\n".join(filter(None, [attempt.trouble, *lines]))


def _results(run: Run) -> list[Path]:
    """Return what the program has added to the run folder, or else the folder for its output."""
    release = read_if_whole(run.release_file, Release)
    names = (*release.hashes, *release.symlinks) if release else ()
    released = {*map(Path, names)}
    folders = {parent for name in released for parent in name.parents}
    released |= folders
    added = [
        run.path / folder / name
        for folder in sorted(folders)
        if not is_reserved(str(folder).partition("/")[0])
        for name in sorted(names_in(run.path / folder))
        if folder / name not in released and not os.path.islink(run.path / folder / name)
        if not (name.startswith((".", "__pycache__")) or is_reserved(str(folder / name)))
        if run.path / folder / name != run.app_config
    ]
    added = added if len(added) <= _MOST_RESULTS else [Path(os.path.commonpath(added))]
    has_output = any(not name.startswith(".") for name in names_in(run.output))
    return [*([run.output] if has_output or not added else []), *added]
