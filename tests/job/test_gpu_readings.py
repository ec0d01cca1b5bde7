"""What an attempt records of its GPUs. A script stands in for nvidia-smi."""

import os
import signal
import time
from uuid import UUID

import pytest

from snaplaunch.job.agent import gpus
from snaplaunch.runs.history import Gpu
from tests.cluster import wait_until
from tests.harness import PLAIN

GIB = 1 << 30
ON_TWO_GPUS = (PLAIN, "num_gpus=2", "device=cpu")


@pytest.fixture
def smi(project):
    """Install a fake nvidia-smi, which by default prints the control file `smi`."""

    def smi(body='cat "$TOY_CONTROL/smi"; echo >>"$TOY_CONTROL/asked"'):
        path = project.control / "bin" / "nvidia-smi"
        path.parent.mkdir()
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
        project.env |= {"PATH": f"{path.parent}:{project.env['PATH']}"}
        project.env |= {"CUDA_VISIBLE_DEVICES": "2,GPU-b"}

    return smi


def show(project, use, mebibytes):
    """The run's two GPUs, and one of a neighbour's."""
    rows = [(0, "a", 3, 80000), (1, "b1", use, mebibytes), (2, "c", use - 20, 100)]
    project.set("smi", "".join(f"{i}, GPU-{u}, {p}, {m}, 81920\n" for i, u, p, m in rows))


def wait_asked(project, run):
    project.set("asked")
    run.wait_for(lambda: len((project.control / "asked").read_text()) > 1, "it has asked twice")


def test_use_and_peak_memory_are_shown(project, smi):
    smi()
    show(project, 90, 40960)
    project.set("hold")
    launch = project.start(*ON_TWO_GPUS)
    run = project.run()
    wait_asked(project, run)
    show(project, 90, 1024)
    wait_asked(project, run)
    project.unset("hold")
    project.finish(launch)
    (attempt,) = run.status["attempts"]
    assert (attempt["gpu_use"], attempt["gpu_peak_memory"]) == (pytest.approx(0.8), 40 * GIB)
    assert "80%      40.0 of 80 GiB" in project.call("status", run.name).out
    (run.output / "metrics.jsonl").write_text('{"step": 1, "loss": 1}\n')
    project.call("report", "-o", "page.html")
    assert ">40.0 of 80 GiB<" in (project.path / "page.html").read_text()


@pytest.mark.parametrize(
    "body",
    [
        "echo 'Unable to determine the device handle for GPU0: Unknown Error'; exit 255",
        "echo '2, GPU-c, [N/A], [Insufficient Permissions], [N/A]'",
        "printf '\\377\\0'; echo '2, GPU-c, 1, 1, 0'",
        "exec sleep 600",
        "exec yes",
    ],
    ids=["fails", "has no figures", "prints rubbish", "hangs", "never stops printing"],
)
def test_a_reading_that_fails_is_left_out(project, smi, body):
    smi(body)
    project.write("short.py", "import time\ntime.sleep(1.5)")
    project.commit()
    project.launch(*ON_TWO_GPUS, "script=short.py")
    assert (project.run().status["attempts"][0]["gpu_use"], project.processes()) == (None, [])


def test_a_restart_waits_for_the_memory_of_the_attempt_before(project, smi):
    smi()
    show(project, 50, 300)
    project.set("hold")
    launch = project.start(*ON_TWO_GPUS, "recovery.restart_scripts=true")
    run = project.run()
    run.wait_started(2)
    wait_asked(project, run)
    show(project, 50, 70000)
    os.kill(run.ranks(0)[0], signal.SIGKILL)
    run.wait_for(lambda: len(run.attempts) == 2, "it restarts")
    time.sleep(3)
    assert len(run.seen) == 2
    project.unset("hold")
    show(project, 50, 400)
    assert "for GPU memory to be freed" in project.finish(launch)


def test_that_wait_is_bounded(project, smi, monkeypatch):
    smi()
    show(project, 50, 70000)
    for name in ("PATH", "TOY_CONTROL"):
        monkeypatch.setenv(name, project.env[name])
    monkeypatch.setattr(gpus, "_LONGEST_WAIT", 3)
    before = [Gpu("GPU-b1", 0, 0, 0, 80 * GIB)]
    said = gpus.GpuMeter(1, "1").wait_until_freed(before, lambda: time.sleep(0.02))
    assert said == "GPU memory is still in use after 3 s."


# CUDA's library on a machine whose fastest GPU, which it counts first, is the second on the bus.
DRIVER = """
import ctypes, os

class Driver:
    order = [0, 1] if os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" else [1, 0]
    visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")

    def cuInit(self, flags):
        return 0

    def cuDeviceGetCount(self, count):
        count[0] = len(self.visible)
        return 0

    def cuDeviceGet(self, device, index):
        device[0] = self.order[int(self.visible[index])]
        return 0

    def cuDeviceGetUuid(self, found, device):
        found.raw = bytes([device.value] * 16)
        return 0

ctypes.CDLL = lambda name: Driver()
"""


@pytest.mark.parametrize(("order", "on_bus"), [(None, 1), ("PCI_BUS_ID", 0)])
def test_cudas_numbers_are_not_taken_for_those_of_nvidia_smi(
    project, smi, monkeypatch, order, on_bus
):
    uuids = [f"GPU-{UUID(bytes=bytes([index] * 16))}" for index in range(2)]
    smi("\n".join(f"echo {index}, {uuid}, 1, 1, 9" for index, uuid in enumerate(uuids)))
    monkeypatch.setenv("PATH", project.env["PATH"])
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    monkeypatch.setattr(gpus, "_LIST_UUIDS", DRIVER + gpus._LIST_UUIDS)
    meter = gpus.GpuMeter(1, "0", order)
    wait_until(lambda: meter.poll(is_training=True) or meter.gpus, "there is a reading")
    assert [gpu.uuid for gpu in meter.gpus] == [uuids[on_bus]]
