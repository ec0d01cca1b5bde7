"""Run the built-in loop, and note how far this rank's private memory rises above the imports."""

import os
import re
import threading
import time
from pathlib import Path

import torch.distributed.checkpoint
import torch.distributed.fsdp

from snaplaunch import Session
from snaplaunch.training.builtin.loop import train


def private() -> int:
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def watch() -> None:
    while True:
        samples.append(private())
        time.sleep(0.005)


torch.optim.AdamW([torch.zeros(1)])  # it imports much
samples = [private()]
threading.Thread(target=watch, daemon=True).start()
with Session() as session:
    train(session)
name = f"memory_{os.environ['SNAPLAUNCH_ATTEMPT']}_{session.rank}"
Path(name).write_text(str(max(samples) - samples[0]))
