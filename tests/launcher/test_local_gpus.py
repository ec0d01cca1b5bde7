"""Which GPUs a local launch finds, and how a sweep hands them out."""

import pytest

from snaplaunch.common import machine
from tests.harness import PLAIN

CUDA, HIP, ROCR = (f"{maker}_VISIBLE_DEVICES" for maker in ("CUDA", "HIP", "ROCR"))
WHOLE = "GPU 0: A100 (UUID: GPU-a)\nGPU 1: A100 (UUID: GPU-b)\n"
SLICED = """GPU 0: A100 (UUID: GPU-a)
  MIG 3g.20gb     Device  0: (UUID: MIG-x)
  MIG 3g.20gb     Device  1: (UUID: MIG-y)
"""


def install_gpus(project, listing):
    program = project.control / "nvidia-smi"
    program.write_text(f"#!/bin/sh\nprintf '{listing}'\n")
    program.chmod(0o755)
    project.env["PATH"] = f"{project.control}:{project.env['PATH']}"


@pytest.fixture
def bare(monkeypatch, tmp_path):
    """A machine with no GPU, which looks for devices and driver files in the returned folder."""
    for name in (CUDA, HIP, ROCR):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(machine, "_DEVICES", tmp_path)
    monkeypatch.setattr(machine, "_AMD_NODES", tmp_path)
    monkeypatch.setattr(machine, "nvidia_smi", lambda *_: None)
    return tmp_path


@pytest.mark.usefixtures("bare")
@pytest.mark.parametrize(
    ("listing", "given", "variable", "gpus"),
    [
        (None, {}, CUDA, []),
        (WHOLE, {}, CUDA, ["0", "1"]),
        (WHOLE, {CUDA: ""}, CUDA, []),
        (WHOLE, {CUDA: "1", HIP: "0", ROCR: "0"}, CUDA, ["1"]),
        (WHOLE, {ROCR: "0"}, CUDA, ["0", "1"]),
        (SLICED + "GPU 1: A100 (UUID: GPU-b)\n", {}, CUDA, ["MIG-x", "MIG-y", "GPU-b"]),
        (SLICED, {CUDA: "MIG-y"}, CUDA, ["MIG-y"]),
        (None, {CUDA: "2, 3"}, CUDA, ["2", "3"]),
        (None, {ROCR: "4,5"}, ROCR, ["4", "5"]),
        (None, {ROCR: "4,5,6", CUDA: "0,2"}, CUDA, ["0", "2"]),
        (None, {ROCR: "4,5,6", CUDA: "0,2", HIP: "1"}, HIP, ["1"]),
    ],
)
def test_the_variable_with_the_last_word_is_trusted(monkeypatch, listing, given, variable, gpus):
    monkeypatch.setattr(machine, "nvidia_smi", lambda *_: listing)
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    assert (machine.gpu_variable(), machine.visible_gpus()) == (variable, gpus)


def test_amd_gpus_count_if_their_device_is_there(bare):
    (bare / "dri").mkdir()
    for node, minor in enumerate((0, 128, 129, 130)):
        (bare / str(node)).mkdir()
        (bare / str(node) / "properties").write_text(f"simd_count 4\ndrm_render_minor {minor}\n")
    for minor in (128, 130):
        (bare / "dri" / f"renderD{minor}").touch()
    assert machine.visible_gpus() == ["0", "1"]


@pytest.mark.parametrize(
    ("listing", "given", "variable", "gpus"),
    [
        ("", {ROCR: "4,5"}, ROCR, ["4", "5"]),
        ("", {ROCR: "4,5,6", HIP: "0,2"}, HIP, ["0", "2"]),
        (SLICED, {}, CUDA, ["MIG-x", "MIG-y"]),
    ],
)
def test_each_trial_gets_a_gpu_of_its_own(project, listing, given, variable, gpus):
    install_gpus(project, listing)
    project.launch("-m", PLAIN, "script_args=a,b", "num_gpus=1", env=given)
    seen = [trial.seen[0]["env"] for trial in project.run("sweep").trials]
    assert [{name: env[name] for name in (CUDA, HIP, ROCR) if name in env} for env in seen] == [
        given | {variable: gpu} for gpu in gpus
    ]


@pytest.mark.parametrize(
    ("listing", "given", "count", "variable", "gpus"),
    [
        (WHOLE, {}, 1, CUDA, "0"),
        (WHOLE, {CUDA: "3,1,2"}, 2, CUDA, "3,1"),
        (SLICED, {}, 1, CUDA, "MIG-x"),
        ("", {ROCR: "4,5"}, 1, ROCR, "4"),
    ],
)
def test_a_single_run_sees_only_its_own_gpus(project, listing, given, count, variable, gpus):
    install_gpus(project, listing)
    project.launch(PLAIN, f"num_gpus={count}", env=given)
    assert [seen["env"][variable] for seen in project.run().seen] == [gpus] * count
