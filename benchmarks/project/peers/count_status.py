"""Print how many files of runs `snaplaunch status` opens, its squeue calls, and its seconds."""

import contextlib
import io
import sys
import time

from snaplaunch.cli.main import main

events = []
sys.addaudithook(
    lambda event, details: event in ("open", "subprocess.Popen") and events.append(str(details[0]))
)
start = time.perf_counter()
with contextlib.redirect_stdout(io.StringIO()):
    main(["status"])
print(
    sum("/experiments/" in each for each in events),
    events.count("squeue"),
    time.perf_counter() - start,
)
