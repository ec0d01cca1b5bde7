import pytest
import torch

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
