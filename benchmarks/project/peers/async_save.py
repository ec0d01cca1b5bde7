"""Take turns between our checkpoint and `dcp.async_save`, and time how long all ranks stand."""

import json
import shutil
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from snaplaunch import Session
from snaplaunch.training.builtin import parts

times = defaultdict(list)
with Session(checkpoint_every=2) as session:
    data = parts.build_data(session.config["dataset"]).train
    bare = parts.build_model(session.config["model"], data)
    model = session.parallel(bare)
    optimizer = torch.optim.AdamW(model.parameters())
    session.register(model=model, optimizer=optimizer)
    model(data[0][0][None]).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    channel, began = dist.new_group(backend="gloo"), 0.0
    for step in session.steps(19):
        dist.barrier()
        if step % 2 and step > 1:
            times["snaplaunch"].append(time.perf_counter() - began)
        session.recorder.wait()
        if step % 2 == 0:
            dist.barrier()
            began = time.perf_counter()
            state = {"model": bare.state_dict(), "optimizer": optimizer.state_dict()}
            saving = dcp.async_save(state, checkpoint_id=f"theirs_{step}", process_group=channel)
            dist.barrier()
            times["async_save"].append(time.perf_counter() - began)
            saving.result()
            shutil.rmtree(f"theirs_{step}", ignore_errors=True)
        dist.barrier()
        began = time.perf_counter()
if session.rank == 0:
    Path("times.json").write_text(json.dumps(times))
