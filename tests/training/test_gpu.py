import re

import psutil
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from snaplaunch.checkpoints.snapshot import Snapshotter
from snaplaunch.ranks import seeding
from snaplaunch.training.data.batches import BatchMaker, load, to_device
from tests.harness import FRAMEWORK_SCRIPTS
from tests.training.test_devices import with_positions

pytestmark = pytest.mark.gpu

STOP = "os.kill(os.getpid(), signal.SIGTERM)"


def need_gpus(count):
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPU(s)")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("gpus", [1, 2])
def test_a_stopped_run_ends_with_the_same_bytes(project, unbroken, gpus, precision):
    """On two GPUs this covers NCCL and SyncBatchNorm."""
    need_gpus(gpus)
    lines = (
        f"num_gpus={gpus}",
        f"training.precision={precision}",
        "training.deterministic=true",
        "training.micro_batch_size=4",
        "training.num_workers=2",
    )
    project.fault("model", STOP, step=7, rank=0, once=True)
    project.launch(*lines, code=143)
    project.launch("resume=latest")
    assert project.run().weights == unbroken(*lines).weights


def test_running_out_of_gpu_memory_is_explained(project):
    need_gpus(1)
    project.fault("model", "torch.empty(1 << 45, device='cuda')", step=2)
    output = project.launch("num_gpus=1", code=1).out
    assert project.run().status["failure"]["kind"] == "oom"
    assert "NVIDIA-SMI" in output
    assert "PyTorch CUDA memory summary" in output


def test_a_loss_that_is_read_late_still_stops_the_run(project):
    need_gpus(1)
    project.fault("model", "factor = float('nan')", step=7)
    project.launch("num_gpus=1", "training.log_every=100", code=1)
    assert (project.run().status["failure"]["kind"], project.run().checkpoints) == ("diverged", [5])


def test_the_reference_model_compiles_and_learns(project):
    need_gpus(1)
    project.launch(
        "num_gpus=1",
        "model=gpt",
        "dataset=pydoc",
        "training.compile=true",
        "training.max_steps=100",
        "training.lr=2e-3",
        "training.val_every=100",
    )
    assert project.run().metrics[-1]["val/loss"] < 3


def test_the_reference_model_runs_with_deterministic_kernels(project):
    need_gpus(1)
    lines = ("num_gpus=1", "model=gpt", "dataset=pydoc", "training.deterministic=true")
    project.launch(*lines, "exp_suffix=one")
    project.launch(*lines, "exp_suffix=two")
    assert project.run("one").weights == project.run("two").weights


@pytest.mark.unforked
def test_a_host_that_shows_no_gpu_is_blamed(project):
    need_gpus(1)
    lines = ("num_gpus=1", "recovery.enabled=false")
    output = project.launch(*lines, env={"CUDA_VISIBLE_DEVICES": "99"}, code=1).out
    assert project.run().status["failure"]["kind"] == "node"
    assert "that host has lost one" in output


def test_a_device_side_assert_is_not_retried(project):
    """Either the rank raises, or NCCL's watchdog aborts it first."""
    need_gpus(2)
    bad_index = "torch.ones(1, device='cuda')[torch.tensor([9], device='cuda')].item()"
    project.fault("model", bad_index, step=3, rank=1)
    project.launch("num_gpus=2", code=1)
    (attempt,) = project.run().attempts
    assert attempt["failure"]["rank"] == 1
    assert "device-side assert triggered" in attempt["failure"]["message"]


def test_a_hang_is_blamed_on_the_rank_that_sleeps(project):
    need_gpus(2)
    project.fault("model", "time.sleep(600)", step=7, rank=1)
    project.launch("num_gpus=2", "recovery.hang_seconds=10", "recovery.enabled=false", code=1)
    failure = project.run().status["failure"]
    assert (failure["kind"], failure["rank"]) == ("hang", 1)


@pytest.mark.unforked
def test_two_ranks_on_one_gpu_are_refused(project):
    need_gpus(2)
    output = project.launch("num_gpus=2", "env.variables.CUDA_VISIBLE_DEVICES=0", code=1).out
    assert [each["failure"]["kind"] for each in project.run().attempts] == ["setup"]
    assert "ranks 0 and 1 would both use cuda:0" in output


def test_a_fused_optimizer_takes_over_from_a_plain_one(project):
    need_gpus(1)
    project.launch("num_gpus=1")
    lines = (f"init_from={project.run().path}", "training.optimizer.fused=true")
    project.launch("num_gpus=1", *lines, "training.max_steps=25", "exp_suffix=fused")
    assert [row["step"] for row in project.run("fused").metrics] == [21, 22, 23, 24, 25]


def test_a_packed_batch_reaches_a_recurrent_layer():
    need_gpus(1)
    packed = pack_sequence([torch.ones(1, 2), torch.ones(3, 2)], enforce_sorted=False)
    output, _ = nn.GRU(2, 4).cuda()(to_device(packed, torch.device("cuda")))
    assert output.data.shape == (4, 4)


def test_a_snapshot_waits_for_a_gpu_that_is_not_the_current_one():
    need_gpus(2)
    snapshotter, work = Snapshotter(), torch.zeros(8192, 8192, device="cuda:1")
    snapshotter.copy(work[0], ("row",), {})
    for _ in range(20):
        work = work @ work
    assert snapshotter.copy(work[0] + 1, ("row",), {}).min() == 1


def test_use_and_peak_memory_are_recorded_and_freed_before_a_restart(project):
    need_gpus(1)
    hoard = "kept = torch.ones(1 << 28, device='cuda'); time.sleep(12); os.kill(os.getpid(), 9)"
    project.fault("model", hoard, step=7, once=True)
    output = project.launch("num_gpus=1").out
    first, second = project.run().status["attempts"]
    assert first["gpu_peak_memory"] > 1 << 30
    assert (second["outcome"], "still in use" in output) == ("finished", False)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("strategy", ["fsdp", "hsdp"])
def test_a_sharded_run_ends_with_the_same_bytes(project, unbroken, strategy, precision):
    need_gpus(2)
    lines = ("num_gpus=2", f"training.strategy={strategy}", f"training.precision={precision}")
    lines += ("training.deterministic=true", "training.micro_batch_size=4", "training.tf32=true")
    lines += ("training.build_on_meta=true", "training.activation_checkpointing=true")
    project.fault("model", STOP, step=7, rank=0, once=True)
    project.launch(*lines, code=143)
    project.launch("resume=latest")
    assert project.run().weights == unbroken(*lines).weights
    project.launch("resume=latest", "num_gpus=1", "training.max_steps=25")


def launch_script(project, text, *lines, **options):
    project.write("train.py", text)
    project.commit()
    return project.launch("script=train.py", *lines, **options).out


@pytest.mark.unforked
def test_one_rank_of_transformers_is_not_wrapped_in_ddp(project):
    need_gpus(1)
    script = (FRAMEWORK_SCRIPTS / "one_rank.py").read_text()
    assert "trained: NO 0" in launch_script(project, script, "num_gpus=1")


AVERAGING = """
import os, signal, snaplaunch, torch

class Average:
    state = None
    def state_dict(self): return {"weight": self.state}
    def load_state_dict(self, saved): self.state = saved["weight"]

with snaplaunch.Session() as session:
    model, average = session.parallel(torch.nn.Linear(2, 2)), Average()
    rate = torch.tensor(0.1, device=session.device)
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    session.register(model=model, optimizer=optimizer, average=average)
    for step in session.steps(4):
        model(torch.ones(2, device=session.device)).sum().backward()
        optimizer.step()
        weight = next(model.parameters()).detach()
        average.state = weight.clone() if step == 1 else average.state.lerp(weight, 0.1)
        assert optimizer.param_groups[0]["lr"].device == average.state.device == session.device
        if step == 2:
            os.kill(os.getpid(), signal.SIGTERM)
"""


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_hand_written_average_and_a_tensor_lr_return_to_the_gpu(project, gpus):
    need_gpus(gpus)
    launch_script(project, AVERAGING, f"num_gpus={gpus}", code=143)
    assert "resuming from step 2" in project.launch("resume=latest").out


AUTOMATIC = """
import lightning
print("devices:", lightning.Trainer(devices="auto", logger=False).num_devices)
"""


@pytest.mark.unforked
def test_lightning_finds_only_the_runs_own_gpu(project):
    need_gpus(2)
    assert "devices: 1" in launch_script(project, AUTOMATIC, "num_gpus=1")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_with_an_expanded_tensor_reaches_the_gpu(workers):
    need_gpus(1)
    source = BatchMaker([5, 6], 0, collate=with_positions)
    (batch,) = load(source, lambda: [([0, 1], [0, 0])], workers, torch.device("cuda"))
    assert (batch["positions"].is_cuda, batch["positions"].tolist()) == (True, [[0, 1, 2]] * 2)


def test_pinned_buffers_take_about_the_size_of_the_state():
    need_gpus(1)
    state = {index: torch.ones((1 << 24) + 1, device="cuda") for index in range(8)}
    before, snapshotter = psutil.Process().memory_info().rss, Snapshotter()
    copies = snapshotter.copy(state, (), {})
    assert all(copy.is_pinned() and copy.min() == 1 for copy in copies.values())
    assert psutil.Process().memory_info().rss - before < 1.2 * 8 * state[0].nbytes


def test_training_goes_on_after_pinning_has_failed(monkeypatch):
    need_gpus(1)
    monkeypatch.setattr("snaplaunch.checkpoints.snapshot._FOR_EVERY_GPU", 1 << 20)  # no such flag
    weight = torch.ones(1 << 20, device="cuda")
    copy = Snapshotter().copy(weight, (), {})
    assert (copy.is_pinned(), copy.min().item(), (weight + 1).max().item()) == (False, 1, 2)


CROWDED = """
import contextlib, os, torch
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
one, hoard = torch.ones(1, device="cuda"), []
with contextlib.suppress(torch.OutOfMemoryError):
    while True:
        hoard.append(torch.empty(1 << 22, device="cuda"))
torch.distributed.all_reduce(one)
"""


@pytest.mark.unforked
def test_nccl_without_memory_is_no_lost_node(project):
    need_gpus(2)
    launch_script(project, CROWDED, "num_gpus=2", code=1)
    assert [each["failure"]["kind"] for each in project.run().attempts] == ["oom"]


@pytest.mark.unforked
def test_a_wrong_network_fails_at_the_start_and_the_advice_works(project):
    need_gpus(2)
    lines = ("num_gpus=2", "recovery.hang_seconds=60", "recovery.enabled=false")
    output = project.launch(*lines, "env.variables.NCCL_SOCKET_IFNAME=missing0", code=1).out
    assert "env.variables.NCCL_SOCKET_IFNAME=NAME" in output
    project.launch("resume=latest", "env.variables.NCCL_SOCKET_IFNAME=lo")


SPARING = """
import torch

def optimizer(model, lr):
    norms = [layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm1d)]
    print("spared:", len(norms))
    return torch.optim.AdamW(model.parameters(), lr)
"""


@pytest.mark.parametrize("gpus", [1, 2])
def test_an_optimizer_finds_a_synchronized_batch_norm(project, gpus):
    need_gpus(gpus)
    project.write("sparing.py", SPARING)
    project.commit()
    lines = ("training.optimizer._target_=sparing.optimizer", "~training.optimizer.betas")
    assert "spared: 1" in project.launch(f"num_gpus={gpus}", *lines).out


def test_the_generator_of_a_second_gpu_is_seeded_and_saved():
    need_gpus(2)
    torch.cuda.init()
    seeding.seed_all(7, torch.device("cuda", 0))
    with seeding.generators_restored(with_gpu=True):
        first = torch.rand((), device="cuda:1")
    assert torch.rand((), device="cuda:1") == first
    seeding.seed_all(7, torch.device("cuda", 0))
    assert torch.rand((), device="cuda:1") == first


PLACED = """
import snaplaunch, time, torch
with snaplaunch.Session() as session:
    print("on", session.device, f"GPU-{torch.cuda.get_device_properties(session.device).uuid}")
    time.sleep(15)
"""


@pytest.mark.unforked
def test_two_ranks_on_four_gpus_get_two_each(project):
    need_gpus(4)
    output = launch_script(project, PLACED, "num_gpus=4", "procs_per_node=2")
    assert sorted(re.findall(r"on (cuda:\d)", output)) == ["cuda:0", "cuda:2"]


@pytest.mark.unforked
def test_the_readings_are_of_the_gpu_that_cuda_uses(project):
    need_gpus(2)
    output = launch_script(project, PLACED, "num_gpus=1", env={"CUDA_VISIBLE_DEVICES": "1"})
    read = project.run().record("attempts/0/node_0.json")["gpus"]
    assert [gpu["uuid"] for gpu in read] == re.findall(r"on cuda:0 (\S+)", output)


def test_trials_that_share_a_gpu_end_as_they_would_alone(project, unbroken):
    need_gpus(1)
    lines = ("num_gpus=1", "training.deterministic=true")
    project.launch(
        *lines, "-m", "training.seed=1,2", "sweep.per_gpu=2", env={"CUDA_VISIBLE_DEVICES": "0"}
    )
    for seed, trial in enumerate(project.run("sweep").trials, 1):
        assert trial.weights == unbroken(*lines, f"training.seed={seed}").weights
