"""The one class that knows every path in a run folder."""

import json
import math
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from snaplaunch.common.records import names_in, read_if_whole, read_record, sync, write_record
from snaplaunch.common.retrying import FAULTS, NO_ROOM
from snaplaunch.runs.attempts import AttemptFolder
from snaplaunch.runs.history import History, Identity, Progress
from snaplaunch.runs.metrics.rows import Row, read_rows
from snaplaunch.runs.old_formats import FrozenCode, frozen_code
from snaplaunch.runs.output import Output
from snaplaunch.runs.spec import JobSpec

META = ".snaplaunch"
ARCHIVE = "snaplaunch.zip"
_LOG = re.compile(r"(slurm|local)_(\d+)\.log")
_RESERVED = {META, "output", "trials", "training_cmd.sh", "experiment_config.yaml"}


def is_reserved(name: str) -> bool:
    """Whether a run folder needs this top-level name for itself."""
    return name in _RESERVED or bool(_LOG.fullmatch(name))


def last_lines(log: Path) -> str:
    """The end of a log, if it can be read."""
    try:
        with log.open("rb") as file:
            file.seek(max(0, file.seek(0, 2) - 16384))
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def earlier_metrics(init: Path) -> Path:
    """Return the file of the metrics that lead up to a run's copy of `init_from`."""
    return init.resolve().with_suffix(".jsonl")


class _Entry:
    """A path below the folder, as an attribute."""

    def __init__(self, relative: str) -> None:
        self._relative = relative

    def __get__(self, run: "Run", owner: type) -> Path:
        return run.path / self._relative


@dataclass(frozen=True)
class Run:
    """A run or a sweep. A trial links to its sweep's records of the release."""

    path: Path

    command = _Entry("training_cmd.sh")
    config = _Entry("experiment_config.yaml")
    app_config = _Entry("app_config.yaml")
    output = _Entry("output")
    trials = _Entry("trials")
    writer_file = _Entry("output/.snaplaunch-writer")

    meta = _Entry(META)
    identity_file = _Entry(f"{META}/identity.json")
    launch_file = _Entry(f"{META}/launch.json")
    spec_file = _Entry(f"{META}/job.json")
    history_file = _Entry(f"{META}/history.json")
    progress_file = _Entry(f"{META}/progress.json")
    locks = _Entry(f"{META}/claims")
    return_value = _Entry(f"{META}/return_value.json")
    app_answers = _Entry(f"{META}/app_answers.json")
    rungs_file = _Entry(f"{META}/rungs.json")
    script_checkpoints_file = _Entry(f"{META}/script_checkpoints.json")
    libraries_file = _Entry(f"{META}/libraries.jsonl")
    accepted_file = _Entry(f"{META}/accepted_packages.json")
    written_live = _Entry(f"{META}/written_live")
    notes_file = _Entry(f"{META}/notes.txt")
    detached_log = _Entry(f"{META}/detached.log")
    notices = _Entry(f"{META}/notices")
    reserve = _Entry(f"{META}/reserve")
    init = _Entry(f"{META}/init")
    extensions = _Entry(f"{META}/torch_extensions")
    submitit = _Entry(f"{META}/submitit")
    arrays = _Entry(f"{META}/arrays")
    packs = _Entry(f"{META}/packs")

    release_file = _Entry(f"{META}/release.json")
    diff_file = _Entry(f"{META}/uncommitted.diff")
    packages_file = _Entry(f"{META}/packages.json")
    git = _Entry(f"{META}/git")
    tree_built = _Entry(f"{META}/tree_built")
    code = _Entry(f"{META}/code")
    archive = _Entry(f"{META}/code/{ARCHIVE}")
    runner = _Entry(f"{META}/code/snaplaunch/job/__main__.py")
    proxy = _Entry(f"{META}/code/snaplaunch/infra/slurm_job_proxy.sh")

    @property
    def own_code(self) -> Path:
        """Where snaplaunch is imported from: its zip file, or the folder if it is unzipped."""
        return self.archive if self.archive.exists() else self.code

    @property
    def frozen_code(self) -> FrozenCode:
        return frozen_code(self.release_file, self.archive)

    @property
    def init_copy(self) -> Path | None:
        """The run's own copy of `init_from`: a checkpoint, or a file or folder of weights."""
        return next(self.init.glob("weights*"), self.init) if self.init.is_dir() else None

    def exists(self) -> bool:
        return self.identity_file.is_file()

    def may_exist(self) -> bool:
        """Whether a run is here, whole or not, or a folder that its owner has closed to us."""
        try:
            return stat.S_ISDIR(self.meta.stat().st_mode)
        except PermissionError:
            return os.path.isdir(self.path) and self.path.name != "lost+found"
        except OSError as error:
            return error.errno in FAULTS

    def identity(self) -> Identity:
        return read_record(self.identity_file, Identity)

    def spec(self) -> JobSpec:
        return read_record(self.spec_file, JobSpec)

    def history(self) -> History:
        return read_record(self.history_file, History)

    def progress(self) -> Progress | None:
        return read_if_whole(self.progress_file, Progress)

    def objectives(self) -> dict[str, float]:
        """Return the numbers that a Hydra application returned: `objective`, or `objective_N`."""
        try:
            returned = json.loads(self.return_value.read_bytes())
        except (FileNotFoundError, PermissionError, ValueError):
            return {}
        values = returned if isinstance(returned, list) else [returned]
        if not all(type(value) in (int, float) for value in values):
            return {}
        names = [f"objective_{at}" for at in range(len(values))] if values[1:] else ["objective"]
        return dict(zip(names, values, strict=False))

    def whole_history(self) -> Iterator[Row]:
        """Yield the metrics from before `init_from` up to the run's first step, then its own."""
        own = Output(self.output)
        first = next(own.rows(), {"step": math.inf})["step"]
        yield from (row for row in read_rows(earlier_metrics(self.init)) if row["step"] < first)
        yield from own.rows()

    def attempt(self, number: int) -> AttemptFolder:
        return AttemptFolder(self.meta / "attempts" / str(number))

    def step_records(self, rank: int) -> Path:
        """What a rank has recorded of the steps after its last few checkpoints."""
        return self.meta / "steps" / str(rank)

    def cancel_marker(self, submission: int) -> Path:
        return self.meta / f"cancelled_{submission}"

    def is_cancelled(self, submission: int) -> bool:
        return self.cancel_marker(submission).name in names_in(self.meta)

    def tracker_cursor(self, name: str) -> Path:
        """Return the file that holds the last step sent to a tracker."""
        return self.meta / f"delivered_to_{name}"

    def slurm_log(self, number: int) -> Path:
        return self.path / f"slurm_{number}.log"

    def logs(self) -> list[Path]:
        return [self.path / name for name in names_in(self.path) if _LOG.fullmatch(name)]

    def next_local_log(self) -> Path:
        taken = [
            int(m[2]) for m in map(_LOG.fullmatch, names_in(self.path)) if m and m[1] == "local"
        ]
        return self.path / f"local_{max(taken, default=-1) + 1}.log"

    def trial_runs(self) -> list["Run"]:
        try:
            names = sorted(names_in(self.trials))
        except PermissionError:  # another user's, which then shows as one run that is unknown
            return []
        return [Run(self.trials / name) for name in names if not name.startswith(".")]

    @property
    def sweep(self) -> "Run":
        """The sweep that this trial lies in, by its path alone. Meaningless for any other run."""
        return Run(self.path.parent.parent)

    def release_root(self) -> "Run":
        """The folder that holds this run's release: itself, or its sweep."""
        return Run(self.code.resolve().parent.parent)

    def tree_root(self) -> "Run":
        """The folder with the files that this run uses: its sweep, until a trial has its own."""
        return self if self.tree_built.exists() else self.release_root()

    def is_same_folder(self, other: "Run") -> bool:
        """Compare by inode alone, because two mounts of one file system differ in their device."""
        return self.meta.stat().st_ino == other.meta.stat().st_ino

    def is_copy_of(self, other: "Run") -> bool:
        """Whether `other` is a second folder of this same run. False after a mere move."""
        try:
            return (
                other != self
                and not self.is_same_folder(other)
                and self.identity_file.read_bytes() == other.identity_file.read_bytes()
            )
        except OSError:
            return False

    def notes(self) -> list[str]:
        """Read the user's notes, one to a line."""
        return last_lines(self.notes_file).splitlines() if os.path.exists(self.notes_file) else []

    def add_note(self, text: str) -> None:
        with self.notes_file.open("ab") as file:
            file.write(os.fsencode(" ".join(text.split())) + b"\n")
        sync(self.notes_file)

    def set_reserve(self) -> None:
        """Keep a little disk space back, so that a full disk can still be reported."""
        self.reserve.write_bytes(bytes(256 * 1024))

    def write_history(self, history: History) -> None:
        """Write the history, giving up the reserve if that is what it takes."""
        try:
            write_record(self.history_file, history)
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            self.reserve.unlink(missing_ok=True)
            write_record(self.history_file, history)
