import subprocess
import sys

import pytest
import safetensors.torch
import torch

pytestmark = pytest.mark.slow

LINEAR = (
    "dataset.augment=null",
    "~model.width",
    "model._target_=torch.nn.Linear",
    "+model.in_features=8",
    "+model.out_features=2",
    "training.metrics.index._target_=toy.mean_index",
)


def tensors(run, name="final"):
    return safetensors.torch.load_file(run.output / f"{name}.safetensors")


def test_ranks_and_accumulation_split_one_effective_batch_and_count_each_sample_once(
    project, unbroken
):
    project.launch(*LINEAR, "procs_per_node=2", "training.micro_batch_size=2")
    run, reference = project.run(), unbroken(*LINEAR)
    torch.testing.assert_close(tensors(run), tensors(reference))
    assert run.metrics[-1] == pytest.approx(reference.metrics[-1], rel=1e-5)
    assert run.metrics[-1]["val/index"] * 37 == pytest.approx(
        round(run.metrics[-1]["val/index"] * 37)
    )


def test_gradients_cross_ranks_once_in_a_step(project):
    count = (
        "import torch.distributed.algorithms.ddp_comm_hooks.default_hooks as hooks, "
        "toy, snaplaunch\n"
        "wrap = snaplaunch.Session.parallel\n"
        "def note(state, bucket):\n    print('sync')\n"
        "    return hooks.allreduce_hook(state, bucket)\n"
        "def parallel(*arguments, **options):\n    model = wrap(*arguments, **options)\n"
        "    model.register_comm_hook(None, note)\n    return model\n"
        "snaplaunch.Session.parallel = parallel\nNet = toy.Net\n"
    )
    project.write("counting.py", count)
    project.commit()
    project.launch(
        "model._target_=counting.Net",
        "model.width=4",
        "procs_per_node=2",
        "training.micro_batch_size=2",
    )
    assert project.run().log.count("[rank 1] sync\n") == 20


def test_the_rate_warms_up_and_decays(unbroken):
    rates = [row["train/lr"] for row in unbroken().metrics]
    assert rates[:3] == pytest.approx([0.01 / 3, 0.02 / 3, 0.01])
    assert rates[2:] == sorted(rates[2:], reverse=True)
    assert rates[-1] == pytest.approx(0.001)


def test_early_stopping_keeps_the_best_weights(project):
    lines = [
        "training.val_every=2",
        "training.patience=3",
        "training.monitor_mode=max",
        "training.max_steps=500",
    ]
    assert "Stopping early" in project.launch(*LINEAR, *lines, "training.precision=bf16").out
    run = project.run()
    assert (run.status["state"], run.status["step"]) == ("finished", 8)
    state = torch.load(run.output / "checkpoints/step_8/state.pt", weights_only=True)
    torch.testing.assert_close(tensors(run), dict(state["shared"]["model"]))
    assert not torch.equal(tensors(run, "best")["weight"], tensors(run)["weight"])


def test_the_last_few_checkpoints_and_the_milestones_are_kept(project):
    project.set("pace", 0.02)
    lines = ["training.checkpoint_every=null", "training.checkpoint_minutes=0.0001"]
    project.launch(*lines, "training.keep_checkpoints=2", "training.milestone_every=8")
    assert project.run().checkpoints == [8, 16, 19, 20]


def test_clipping_bounds_the_update(project):
    lines = [
        "training.optimizer={_target_:torch.optim.SGD}",
        "~training.optimizer.betas",
        "training.checkpoint_every=1",
        "training.max_steps=2",
    ]
    project.launch(
        *LINEAR,
        *lines,
        "training.clip_grad_norm=0.01",
        "training.warmup_steps=0",
        "training.decay_steps=0",
        "training.lr=1",
    )
    before, after = (
        torch.load(project.run().output / f"checkpoints/step_{n}/state.pt")["shared"]["model"]
        for n in (1, 2)
    )
    change = torch.cat([(after[name] - before[name]).flatten() for name in after])
    assert change.norm().item() == pytest.approx(0.01, rel=1e-2)


def test_a_compiled_model_saves_under_its_own_names(project, unbroken):
    project.write(
        "eager.py",
        "import functools, torch\n"
        "torch.compile = functools.partial(torch.compile, backend='aot_eager')\n"
        "from torch.nn import Linear",
    )
    project.commit()
    project.launch(*LINEAR, "model._target_=eager.Linear", "training.compile=true")
    torch.testing.assert_close(tensors(project.run()), tensors(unbroken(*LINEAR)))


def test_two_runs_that_start_together_do_not_clash_and_agree(project):
    launches = [project.start("procs_per_node=2", f"exp_suffix={name}") for name in "ab"]
    for launch in launches:
        project.finish(launch)
    assert project.run("a").weights == project.run("b").weights


def assert_started_by(project, unbroken, starter):
    project.fault("start", "raise KeyError")
    lines = ("procs_per_node=2", "training.micro_batch_size=2", "training.num_workers=2")
    project.launch(*lines, code=1)
    project.unset("fault.json")
    run = project.run()
    command = [*starter, "-m", "snaplaunch.training", "experiment_config.yaml"]
    subprocess.run(command, cwd=run.path, env=project.env | {"OMP_NUM_THREADS": "1"}, check=True)
    torch.testing.assert_close(tensors(run), tensors(unbroken(*lines)))


@pytest.mark.lengthy
def test_the_loop_takes_its_layout_from_torchrun(project, unbroken):
    options = [
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    assert_started_by(project, unbroken, [sys.executable, "-m", "torch.distributed.run", *options])


def test_the_loop_takes_its_layout_from_srun(project, unbroken, cluster):
    assert_started_by(project, unbroken, ["srun", "--nodes=2", "--ntasks=2", sys.executable])
