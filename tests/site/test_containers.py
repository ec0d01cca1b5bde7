"""`env.container`, with a real Apptainer and as an ordinary user."""

import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

from tests.backends.test_chain import drain, outcomes
from tests.cluster import wait_until
from tests.harness import FRAMEWORK_SCRIPTS, PLAIN

pytestmark = [pytest.mark.site, pytest.mark.unforked]

ONE_THREAD = "env.variables.OMP_NUM_THREADS=1"
LIBRARIES = sysconfig.get_path("purelib")
IMAGES_OWN = """\
export PATH=/opt/python/bin:/bin LD_LIBRARY_PATH=/opt/python/lib PYTHONPATH=/libraries COLOUR=image
"""


def _build(folder):
    """An image with a shell and a bare Python. torch is too large to pack, so it is bound in."""
    root, base = folder / "root", Path(sys.base_prefix)
    spare = shutil.ignore_patterns("site-packages", "test", "*.a", "*.opt-?.pyc")
    shutil.copytree(
        sysconfig.get_path("stdlib"),
        root / "opt/python/lib" / Path(LIBRARIES).parent.name,
        ignore=spare,
    )
    for name in ("opt/python/bin", "bin", "libraries", "etc", "tmp", ".singularity.d/env"):
        (root / name).mkdir(parents=True)
    shutil.copy(sys.executable, root / "opt/python/bin/python3")
    for library in base.glob("lib/libpython*.so*"):
        shutil.copy(library, root / "opt/python/lib")
    programs = [shutil.copy(shutil.which(name), root / "bin") for name in ("sh", "bash")]
    linked = [
        *programs,
        sys.executable,
        *root.rglob("*.so"),
        f"{LIBRARIES}/torch/lib/libtorch_cpu.so",
    ]
    needs = subprocess.run(["ldd", *linked], capture_output=True, text=True, check=False).stdout
    usual = [
        x
        for name in ("dl", "rt", "util", "pthread")
        for x in Path("/lib").glob(f"*/lib{name}.so.?")
    ]
    for library in {*re.findall(r"\s(/(?:usr/)?lib\S+) \(", needs), *map(str, usual)}:
        (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, root / library[1:])
    for name in ("passwd", "group", "hosts"):
        (root / "etc" / name).touch()
    (root / ".singularity.d/env/90-environment.sh").write_text(IMAGES_OWN)
    return pack(root, folder / "image.sif")


def pack(root, image, *flags):
    subprocess.run(["apptainer", "--quiet", "build", "--force", *flags, image, root], check=True)
    return image


@pytest.fixture
def image(once):
    return once(_build)


def inside(project, image):
    """Only what snaplaunch binds is there: not /tmp, in which the tests work."""
    binds = f"--bind {LIBRARIES}:/libraries --bind {project.control}"
    return [f"env.container={image}", f"env.container_args='--no-mount tmp,cwd {binds}'"]


def test_a_chain_in_an_image_without_snaplaunch_ends_with_the_same_bytes(
    project, cluster, image, unbroken
):
    training = ["training.max_steps=60", "procs_per_node=2", ONE_THREAD]
    project.set("pace", 0.3)
    project.launch(
        *training,
        *inside(project, image),
        "slurm=true",
        "job_sequence_length=3",
        "sbatch_args.time=30",
    )
    run = project.run()
    run.wait_training(0)
    cluster.call("scancel", run.job_ids[0])  # which signals Apptainer's own processes too
    run.wait_training(1)
    cluster.call("scancel", "--batch", "--signal=USR1", run.job_ids[1])
    run.wait_training(2)
    project.unset("pace")
    drain(cluster)
    assert outcomes(run) == ["interrupted", "interrupted", "finished"], run.log
    assert [x["start_step"] for x in run.attempts[1:]] == [x["step"] for x in run.attempts[:2]]
    assert run.weights == unbroken(*training).weights
    assert list(Path("/dev/shm").glob("snaplaunch-*/board_1")) == []


def test_a_script_has_the_seal_its_data_and_its_variables(project, image, tmp_path):
    (data := tmp_path / "my, data: 1").mkdir()
    (data / "word").write_text("data")
    project.write("lib.py", "WORD = 'old'")
    script = """\
import os, runpy, snaplaunch, lib
snaplaunch.log({"loss": 1})
word = open(os.environ["SNAPLAUNCH_DATASET_PATH"] + "/word").read()
print("sees", lib.WORD, word, os.environ["COLOUR"], os.path.exists("/usr/bin/sbatch"))
"""
    project.write("sees.py", script)
    project.commit()
    keys = [
        f'dataset.path="{data}"',
        "env.variables.COLOUR='$(red), \"x\"'",
        f"env.symlink_output={tmp_path}/out",
    ]
    expected = 'sees old data $(red), "x" False'
    assert expected in project.launch("script=sees.py", *inside(project, image), *keys).out
    run = project.run()
    assert run.metrics == [{"step": 0, "loss": 1}]
    project.write("lib.py", "WORD = 'new'")
    assert expected in project.call("exec", run.name, "--", "python", "sees.py").out
    project.call("exec", run.name, "--", "sh", "-c", "exit 7", code=7)


def test_failures_are_diagnosed(project, image):
    project.write("lacks.py", "import not_in_the_image")
    project.commit()
    said = project.launch("script=lacks.py", *inside(project, image), code=1).text
    assert f"No module named 'not_in_the_image' in the image {image}" in said
    project.fault("model", "time.sleep(999)", step=3, rank=1)
    keys = [
        "procs_per_node=2",
        "recovery.hang_seconds=15",
        "recovery.enabled=false",
        "exp_suffix=hang",
    ]
    project.launch(*keys, *inside(project, image), code=1)
    failure = project.run("hang").status["failure"]
    assert (failure["kind"], failure["rank"]) == ("hang", 1)
    assert "toy.py" in project.call("status", project.run("hang").name).out
    wait_until(lambda: not project.processes(), "nothing is left", 20)


def test_an_adapted_script_rehearses_inside(project, image):
    for script in FRAMEWORK_SCRIPTS.glob("*.py"):
        shutil.copy(script, project.path)
    assert (
        "resumes exactly" in project.call("rehearse", "script=lit.py", *inside(project, image)).out
    )


def test_a_hydra_application_composes_inside(project, image):
    app = "import hydra, os\nassert os.environ['COLOUR'] == 'image'\n"
    app += "@hydra.main(version_base=None)\ndef main(config): print('lr is', config.lr)\nmain()"
    project.write("app.py", app)
    project.commit()
    assert (
        "lr is 3" in project.launch("hydra_app=app.py", *inside(project, image), "--", "+lr=3").out
    )


def test_a_shell_script_passes_a_stop_on(project, image):
    project.write("go.sh", "python3 plain.py\necho went on")
    project.commit()
    project.set("hold")
    launch = project.start("script=go.sh", *inside(project, image))
    project.run().wait_started()
    project.call("cancel", project.run().name)
    assert "went on" not in project.finish(launch, None)
    assert project.run().status["state"] == "cancelled"


def test_a_changed_image_is_a_mismatch(project, image, tmp_path):
    own = Path(shutil.copy(image, tmp_path / "own.sif"))
    project.set("fail_x")
    project.launch(PLAIN, "script_args=x", *inside(project, own), code=1)
    run = project.run()
    os.utime(own)
    project.launch(f"resume={run.name}", code=1)
    assert run.status["changed_packages"] == []
    pack(image.with_name("root"), own)
    project.unset("fail_x")
    assert "Cause: mismatch" in project.launch(f"resume={run.name}", code=1).out
    project.launch(f"resume={run.name}", "training.on_mismatch=continue")
    assert re.fullmatch(r"image \w+ -> \w+", *run.status["changed_packages"])
    assert "finished (inexact, packages changed)" in project.call("compare").out
    assert "image" in project.call("verify", run.name).out


def test_a_sandbox_folder_is_an_image_too(project, image, tmp_path):
    project.launch(
        PLAIN, *inside(project, pack(image.with_name("root"), tmp_path / "box", "--sandbox"))
    )
    assert project.run().seen[0]["python"] == "/opt/python/bin/python3"


@pytest.mark.parametrize("is_unmounted", [False, True])
def test_a_signal_to_every_process_is_no_failure(project, image, is_unmounted):
    script = """\
import runpy, snaplaunch, time
runpy.run_path("plain.py")
while not snaplaunch.stop_requested(): time.sleep(0.05)
time.sleep(2)
import turtledemo, wave
print("it has saved")
"""
    project.write("slow.py", script)
    project.commit()
    launch = project.start("script=slow.py", *inside(project, image))
    project.run().wait_for(
        lambda: any(
            v["will_stop"] for v in project.run().record("attempts/0/node_0.json").get("ranks", [])
        ),
        "it listens",
    )
    for process in psutil.Process(launch.pid).children(recursive=True):  # as Slurm does
        is_killed = is_unmounted and "squashfuse" in process.name()
        process.send_signal(signal.SIGKILL if is_killed else signal.SIGTERM)
    assert ("it has saved" in project.finish(launch, None)) != is_unmounted
    assert outcomes(project.run()) == ["interrupted"]
