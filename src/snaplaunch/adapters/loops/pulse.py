"""Send heartbeats for a script that is at work between two steps, as in a validation."""

import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from snaplaunch.adapters.rank import AdaptedRank

_SAMPLES = 10  # in the time after which silence counts as a hang


@contextmanager
def beating_while_moving(rank: AdaptedRank) -> Iterator[None]:
    """Beat whenever the main thread is found at another place, for `busy_seconds` at most."""
    rules, done, main = rank.spec.recovery, threading.Event(), threading.get_ident()
    seconds = rules.step_seconds / _SAMPLES

    def watch() -> None:
        place, ticks, silence = None, 0, 0.0
        while not done.wait(seconds):
            frames = traceback.walk_stack(sys._current_frames()[main])
            before, place = place, [(frame.f_code, frame.f_lasti) for frame, _ in frames]
            silence = silence + seconds if rank.status_block.read().ticks == ticks else 0
            if 0 < silence < rules.busy_seconds and place != before:
                rank.status_block.tick()
            ticks = rank.status_block.read().ticks

    threading.Thread(target=watch, name="snaplaunch-pulse", daemon=True).start()
    try:
        yield
    finally:
        done.set()
