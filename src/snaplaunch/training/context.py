"""Where a session finds its config and output: from the launcher, or by itself in a debugger."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from snaplaunch.client import StatusBlock
from snaplaunch.common.processes import this_process
from snaplaunch.common.records import encode_record, write_record
from snaplaunch.config.files import read_frozen
from snaplaunch.config.schema import defaults
from snaplaunch.config.tree import Tree
from snaplaunch.runs import variables
from snaplaunch.runs.attempts import RankRecord
from snaplaunch.runs.folder import Run
from snaplaunch.runs.lock import Lock, take
from snaplaunch.slurm.observer import alive_now


@dataclass(frozen=True)
class RankContext:
    config: Tree
    output: Path
    run: Run | None  # None outside a run folder
    attempt: int | None  # None if no runner started this process
    visited: Run | None = None  # under `exec`, the run whose state is loaded

    @classmethod
    def find(cls, output_dir: str | os.PathLike[str] | None) -> "RankContext":
        environment = os.environ
        config, run = defaults(), None
        if path := environment.get(variables.CONFIG):
            config, run = read_frozen(Path(path)), Run(Path(path).parent)
        if data := environment.get(variables.DATASET_PATH):
            config["dataset"]["path"] = data
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        if spare := environment.get(variables.GUEST):
            return cls(config, Path(spare, name), None, None, run)
        scratch = f"experiments/.scratch/{name}"
        output = Path(environment.get(variables.OUTPUT_DIR) or output_dir or scratch).absolute()
        attempt = environment.get(variables.SUPERVISED)
        is_run = run is not None and run.exists() and run.output.resolve() == output.resolve()
        return cls(config, output, run if is_run else None, int(attempt) if attempt else None)

    def lock(self) -> Lock | None:
        """Return the runner's lock or, under torchrun or srun, take one for this process's life."""
        if self.run is None:
            return None
        if self.attempt is None:
            return take(self.run.locks, this_process(), alive_now)
        return Lock(Path(os.environ[variables.LOCK]))

    def report(self, rank: int, record: RankRecord, status_block: StatusBlock) -> bool:
        """Report how this rank has ended, and return whether the report will reach the runner."""
        if self.run is None or self.attempt is None:
            return False
        is_told = status_block.leave(encode_record(record))
        with suppress(OSError):
            if Lock(Path(os.environ[variables.LOCK])).in_place():
                write_record(self.run.attempt(self.attempt).rank_file(rank), record)
                return True
        return is_told
