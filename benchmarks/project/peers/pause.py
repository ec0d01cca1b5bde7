"""Time the pause between two steps for a 500 MB checkpoint, and a blocking save of the same."""

import json
import os
import time
from collections import defaultdict
from pathlib import Path

import torch

from snaplaunch import Session

times = defaultdict(list)
with Session(checkpoint_every=3) as session:
    model = torch.nn.ParameterList(torch.randn(2_500_000) for _ in range(50))
    session.register(model=model)
    step_ended = 0.0
    for step in session.steps(22):
        if step % 3 == 1 and step > 1:
            times["first" if step == 4 else "later"].append(time.perf_counter() - step_ended)
        elif step % 3 == 2:
            time.sleep(4)  # training goes on, and the background work ends
        elif step % 3 == 0:
            start = time.perf_counter()
            with open(f"blocking_{step}.pt", "wb") as file:
                torch.save(model.state_dict(), file)
                os.fsync(file.fileno())
            times["blocking"].append(time.perf_counter() - start)
            os.remove(file.name)
        step_ended = time.perf_counter()
Path("times.json").write_text(json.dumps(times))
