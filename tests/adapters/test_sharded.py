"""Both frameworks with FSDP2 and in mixed precision, against the same script left alone."""

import itertools
import json

import pytest
import safetensors.torch
import torch

from snaplaunch.checkpoints.manifest import SHARDED

pytestmark = pytest.mark.slow

ALONE = "script_adapter=null"
FRAMEWORKS = ["lightning", "transformers"]
KILL = """
while not os.path.exists("output/checkpoints/step_5"): time.sleep(0.01)
os.kill(os.getpid(), signal.SIGKILL)
"""


def script(words, ranks=2):
    return "script=mixed.py", f"script_args='{words}'", f"procs_per_node={ranks}"


def stop(project, lines, batches=4):
    project.set("stop_after", batches)
    project.launch(*lines, code=143)
    project.unset("stop_after")
    return project.run()


def assert_exact(run, alone):
    torch.testing.assert_close(weights_of(run), weights_of(alone), rtol=0, atol=0)
    assert (run.status["resume_check"], run.status["inexact"]) == ("matched", False)


def weights_of(run):
    return safetensors.torch.load(run.weights)


CASES = [
    *itertools.product(FRAMEWORKS, ["", "busy", "precision=bf16", "precision=fp16"]),
    ("lightning", "by_tensor"),
    ("transformers", "peft"),
    ("transformers", "llama"),
]


@pytest.mark.parametrize(("framework", "options"), CASES)
@pytest.mark.sampled("^lightning-$")
def test_a_sharded_run_is_exact_after_a_stop(project, unbroken, framework, options):
    """The stop follows a validation, which leaves whole weights in the place of the shards."""
    lines = script(f"{framework} sharded {options}")
    run = stop(project, lines)
    manifest = json.loads((run.output / "checkpoints/step_4/manifest.json").read_text())
    assert (manifest["format"], manifest["mesh"]) == (SHARDED, [2])
    result = run.train_on()
    assert result.code == 0, result.text
    assert_exact(run, unbroken(*lines, ALONE))


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.sampled("^$")
def test_a_sharded_run_is_exact_after_a_kill(project, unbroken, framework):
    lines = script(f"{framework} sharded ")
    project.set("fault", KILL)
    project.launch(*lines, "training.checkpoint_every=5")
    run = project.run()
    assert [attempt["start_step"] for attempt in run.attempts] == [0, 5]
    assert_exact(run, unbroken(*lines, ALONE))
    assert "1 repeated step" in project.call("status", run.name).out


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.sampled("^$")
def test_a_sharded_run_goes_on_with_another_number_of_ranks(project, framework):
    run = stop(project, script(f"{framework} sharded"), batches=2)
    result = project.launch(f"resume={run.name}", "procs_per_node=3")
    assert "resuming at step 2" in result.text
    assert (run.status["state"], run.status["resume_check"]) == ("finished", "close")


@pytest.mark.parametrize(
    ("source", "target"), [("sharded", "sharded"), ("sharded", "whole"), ("whole", "sharded")]
)
@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.sampled("^$")
def test_init_from_takes_the_weights_in_either_form(project, unbroken, framework, source, target):
    ranks = {"sharded": 2, "whole": 1}
    origin = unbroken(*script(f"{framework} {source}", ranks[source]))
    lines = script(f"{framework} {target} seed=1 lr=0.0", ranks[target])
    project.launch(*lines, f"init_from={origin.path}", "init_weights_only=true")
    ours, theirs = weights_of(project.run()), weights_of(origin)
    for name in ("first.weight", "gate.weight", "gate.bias", "middle.3.weight", "last.bias"):
        assert torch.equal(ours[name], theirs[name])


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.sampled("^$")
def test_one_rank_goes_on_from_a_sharded_checkpoint_with_its_optimizer(project, framework):
    origin = stop(project, script(f"{framework} sharded"))
    result = project.launch(*script(framework, 1), f"init_from={origin.path}", "exp_suffix=whole")
    assert "resuming at step 4" in result.text


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.sampled("^$")
def test_shards_go_on_from_one_ranks_checkpoint_with_its_optimizer(project, framework):
    """Nothing would tell how to shard a tensor that was made in training, so this has none."""
    origin = stop(project, script(f"{framework} fixed_average", 1))
    lines = script(f"{framework} fixed_average sharded")
    result = project.launch(*lines, f"init_from={origin.path}", "exp_suffix=shards")
    assert "resuming at step 4" in result.text


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.sampled("^$")
def test_a_sharded_script_can_be_rehearsed(project, framework):
    project.call("rehearse", *script(f"{framework} sharded"))


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.sampled("^$")
def test_verify_finds_a_damaged_shard(project, framework):
    run = stop(project, script(f"{framework} sharded"))
    project.call("verify", run.name)
    shard = max(run.output.glob("checkpoints/step_4/*.distcp"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    assert f"{shard.name} does not match" in project.call("verify", run.name, code=1).text


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.sampled("^transformers-fp16$")
def test_mixed_precision_is_exact(project, unbroken, framework, precision):
    """The stop comes when the scale has grown, and the scaler has counted a step since."""
    lines = script(f"{framework} precision={precision}", ranks=1)
    run = stop(project, lines)
    if precision == "fp16":
        state = torch.load(run.output / "checkpoints/step_4/state.pt", weights_only=False)
        scaler = state.get("scaler") or state["MixedPrecision"]
        assert (scaler["scale"], scaler["_growth_tracker"]) == (2**14, 1)
    result = run.train_on()
    assert result.code == 0, result.text
    assert_exact(run, unbroken(*lines, ALONE))
    if precision == "fp16":  # some steps have overflowed
        assert weights_of(run)["scale"] < 2**20


@pytest.mark.gpu
@pytest.mark.unforked
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(("words", "gpus"), [("", 1), ("sharded", 2)], ids=["whole", "shards"])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_run_on_gpus_is_exact(project, framework, words, gpus, precision):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPU(s)")
    lines = script(f"{framework} {words} device=cuda precision={precision}")[:2]
    lines += (f"num_gpus={gpus}",)
    project.launch(*lines, ALONE, "exp_suffix=alone")
    stop(project, lines)
    project.launch(*lines, "resume=latest")
    assert_exact(project.run(), project.run("alone"))
