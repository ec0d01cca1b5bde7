"""Time the pause between two steps for a 500 MB checkpoint, and a blocking save of the same."""

import json
import os
import time
from collections import defaultdict
from pathlib import Path

import torch

from snaplaunch import Session

times = defaultdict(list)
with Session(checkpoint_every=1) as session:
    model = torch.nn.ParameterList(torch.randn(2_500_000) for _ in range(50))
    session.register(model=model)
    step_ended = 0.0
    for step in session.steps(9):
        if step > 1:
            times["first" if step == 2 else "later"].append(time.perf_counter() - step_ended)
            while not (session.output_dir / f"checkpoints/step_{step - 1}").exists():
                time.sleep(0.05)
            time.sleep(1)  # and for the oldest checkpoint to be pruned
            start = time.perf_counter()
            with open(f"blocking_{step}.pt", "wb") as file:
                torch.save(model.state_dict(), file)
                os.fsync(file.fileno())
            times["blocking"].append(time.perf_counter() - start)
            os.remove(file.name)
        step_ended = time.perf_counter()
Path("times.json").write_text(json.dumps(times))
