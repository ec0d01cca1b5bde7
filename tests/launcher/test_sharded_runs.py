"""Sharded runs through the commands. `make chaos` takes them to the cluster."""

import re

import pytest
import safetensors.torch
import torch

from tests.chaos import SLOW_DISK
from tests.harness import flip_a_bit

pytestmark = pytest.mark.slow

FSDP = ("procs_per_node=2", "training.strategy=fsdp")


def test_the_advice_after_oom_goes_on_in_shards_that_verify_and_init_from_take(project):
    project.fault("model", "torch.empty(1 << 50)", step=7)
    project.launch("procs_per_node=2", code=1)
    run = project.run()
    keys = re.findall(r"training\.(?:strategy|activation_checkpointing)=\w+", run.log)
    project.unset("fault.json")
    shown = project.launch("resume=latest", *keys).text
    assert len(keys) == 2
    assert re.findall(r"(?i)warning: (.*?)\.", shown) == ["the layout changed from DDP to FSDP"]
    project.call("verify", run.name)

    project.launch(
        f"init_from={run.name}", "init_weights_only=true", "training.lr=0", "exp_suffix=heir"
    )
    ours, theirs = (safetensors.torch.load(source.weights) for source in (project.run("heir"), run))
    assert torch.equal(ours["4.weight"], theirs["4.weight"])

    flip_a_bit(run.output / "checkpoints/step_20/__1_0.distcp")
    assert (
        "__1_0.distcp does not match its checksum" in project.call("verify", run.name, code=1).out
    )
    refusal = project.refused(
        f"init_from={run.output}/checkpoints/step_20", "init_weights_only=true", "exp_suffix=other"
    )
    assert "is damaged: __1_0.distcp" in refusal


@pytest.mark.lengthy
def test_a_save_outlasts_an_error_and_a_killed_rank_leaves_no_part_of_one(project, unbroken):
    project.write("slow_disk.py", SLOW_DISK.replace("0.5", "2"))
    project.commit()
    project.set("pace", 0)
    project.fault("model", "1 / 0", step=6, rank=1)
    project.launch(*FSDP, "model._target_=slow_disk.Net", code=1)
    run = project.run()
    assert (run.status["failure"]["rank"], run.checkpoints) == (1, [5])

    kill = "(CONTROL / 'pace').unlink(); os.kill(os.getpid(), signal.SIGKILL)"
    project.fault("model", f"time.sleep(0.5); {kill}", step=11, rank=1, once=True)
    project.launch("resume=latest")
    assert [attempt["start_step"] for attempt in run.attempts] == [0, 5, 5]
    assert (run.weights, run.metrics) == (unbroken(*FSDP).weights, unbroken(*FSDP).metrics)
    assert not list(run.output.glob("checkpoints/.*"))


@pytest.mark.lengthy
def test_a_rehearsal_compares_each_ranks_shards(project):
    assert (
        "It resumes exactly" in project.call("rehearse", *FSDP, "training.build_on_meta=true").out
    )
    project.fault("backward", "factor += int(os.environ['SNAPLAUNCH_ATTEMPT'])", rank=1)
    assert ", in model (" in project.call("rehearse", *FSDP, code=1).out
