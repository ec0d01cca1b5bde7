"""Event files in output/tensorboard, or beside it if the script has events of its own there."""

import json
import math
import time

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from snaplaunch.common.records import publishing
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Outcome
from snaplaunch.runs.metrics import event_files
from snaplaunch.runs.metrics.rows import Row
from snaplaunch.runs.output import Output


class TensorBoard:
    def __init__(self, run: Run, resumed_at: int | None) -> None:
        self._output, self._cursor = Output(run.output), run.tracker_cursor("tensorboard")
        stored = json.loads(self._cursor.read_text()) if self._cursor.exists() else {}
        self._delivered: dict[str, int] = stored  # the last step of each metric
        self._earlier: dict[str, int] = {}
        self._seen: set[tuple[int, str, float | None]] = set()
        self._open()
        if resumed_at is None:  # each metric may have steps of its own, so none can be purged
            self.first_step, self._earlier = 0, dict(stored)
            return
        self._delivered = {name: min(step, resumed_at) for name, step in stored.items()}
        self.first_step = max(self._delivered.values(), default=-1) + 1
        start = SessionLog(status=SessionLog.START)  # readers forget our events from this step on
        self._writer.add_event(
            Event(wall_time=time.time(), step=self.first_step, session_log=start)
        )

    def _open(self) -> None:
        self._folder = event_files.gather(self._output)
        self._writer = EventFileWriter(
            str(self._folder), max_queue_size=1000, filename_suffix=event_files.SUFFIX
        )

    def log(self, row: Row) -> None:
        step: int = row["step"]
        news = {
            name: value
            for name, value in row.items()
            if name != "step" and step > self._earlier.get(name, -math.inf)
        }
        values = [
            Summary.Value(tag=name, simple_value=math.nan if value is None else value)
            for name, value in news.items()
            if (step, name, value) not in self._seen
        ]
        self._seen = {(step, *item) for item in news.items()}
        self._delivered |= {name: max(step, self._delivered.get(name, step)) for name in news}
        if values:
            summary = Summary(value=values)
            self._writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))

    def flush(self) -> None:
        self._writer.flush()
        with publishing(self._cursor, durable=False) as partial:
            partial.write_text(json.dumps(self._delivered))
        if event_files.free_folder(self._output) != self._folder:  # the script writes there now
            self._writer.close()
            self._open()

    def finish(self, outcome: Outcome) -> None:
        self.flush()
        self._writer.close()
