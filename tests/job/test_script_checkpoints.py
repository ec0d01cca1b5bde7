"""A script that saves by itself, and is told where to go on from."""

import signal
import zipfile

import pytest

from tests.backends.test_chain import drain
from tests.harness import PLAIN
from tests.job.test_scripts import script

SAVER = """
import os, sys, time, zipfile
from pathlib import Path
control, fixed = Path(os.environ["TOY_CONTROL"]), "--fixed" in sys.argv
step = 0
if "--resume" in sys.argv:
    step = int(zipfile.ZipFile("out/last.pt" if fixed else sys.argv[-1]).read("step"))
print("from", step)
if (control / "idle").exists():
    os.kill(os.getpid(), 9)
os.makedirs("out", exist_ok=True)
with zipfile.ZipFile("out/last.pt" if fixed else f"out/at_{step + 1}.pt", "w") as file:
    file.writestr("step", str(step + 1))
print("saved", step + 1)
while (control / f"hold_{step + 1}").exists():
    time.sleep(0.05)
if (control / f"die_{step + 1}").exists():
    os.kill(os.getpid(), 9)
sys.exit((control / "fail").exists())
"""
NUMBERED = ("script_checkpoint=out/at_*.pt", "script_resume_args=--resume {checkpoint}")
FIXED = ("script_args=--fixed", "script_checkpoint=out/last.pt", "script_resume_args=--resume")


def starts(run):
    return [int(line[5:]) for line in run.log.splitlines() if line.startswith("from ")]


@pytest.mark.parametrize("keys", [NUMBERED, FIXED])
def test_a_killed_script_is_restarted_from_its_newest_checkpoint_and_serves_as_init_from(
    project, keys
):
    line = script(project, SAVER)
    project.set("die_1")
    project.set("die_2")
    project.launch(line, *keys)
    assert starts(project.run()) == [0, 1, 2]
    project.set("die_4")
    project.launch(line, *keys, f"init_from={project.run().name}", "exp_suffix=heir")
    assert starts(project.run("heir")) == [3, 4]


def test_only_a_newer_checkpoint_is_progress(project):
    project.set("idle")
    project.launch(script(project, SAVER), *NUMBERED, code=1)
    assert [attempt["progressed"] for attempt in project.run().attempts] == [False, False]


def test_the_next_link_continues_a_script(project, cluster):
    project.set("hold_1")
    launch = project.launch(script(project, SAVER), *FIXED, "slurm=true", "job_sequence_length=2")
    run = project.run()
    run.wait_for(lambda: "saved 1" in run.log, "it has saved")
    cluster.call("scancel", run.job_ids[0])
    drain(cluster)
    assert (starts(run), run.status["state"]) == ([0, 1], "finished")
    assert "warning" not in launch.text
    assert "from its top" not in run.log


def test_the_keys_may_be_added_on_a_resume_and_a_torn_checkpoint_is_passed_over(project):
    line = script(project, SAVER)
    project.set("fail")
    project.launch(line, code=1)
    project.launch(line, "resume=latest", *NUMBERED, code=1)
    run = project.run()
    first, second = (run.path / f"out/at_{step}.pt" for step in (1, 2))
    second.write_bytes(second.read_bytes()[:30])
    assert "at_2.pt was cut short" in project.launch(line, "resume=latest", code=1).out
    first.write_bytes(b"")
    second.write_bytes(b"")
    assert "or delete it" in project.launch(line, "resume=latest", code=1).out
    first.unlink()
    second.unlink()
    project.unset("fail")
    project.launch(line, "resume=latest")
    assert starts(run) == [0, 1, 1, 0]


def test_checkpoints_that_are_not_the_runs_own_are_refused(project, tmp_path):
    line = script(project, SAVER)
    assert "script_checkpoint=" in project.refused(line, "script_resume_args=--resume")
    assert "needs a script" in project.refused(*NUMBERED)
    assert "script_metrics_file needs a script" in project.refused("script_metrics_file=a.csv")
    sweep = (line, "-m", "training.lr=1,2")
    assert "would share" in project.refused(*sweep, f"script_checkpoint={tmp_path}/*.pt")
    project.write("out/at_7.pt")
    project.commit()
    assert "already matches" in project.refused(line, *NUMBERED)
    elsewhere = ("script_checkpoint=*/last.pt", "init_from=out/at_7.pt")
    assert "where to put at_7.pt" in project.refused(line, *elsewhere)


def test_a_script_that_dies_of_its_signal_is_told_so(project):
    project.set("hold_1")
    line = script(project, SAVER)
    launch = project.start(line, "script_signal=USR1")
    run = project.run()
    run.wait_for(lambda: "saved 1" in run.log, "it runs")
    launch.send_signal(signal.SIGTERM)
    for text in (project.finish(launch, 143), project.call("status", run.name).out):
        assert "died of SIGUSR1" in text
    project.unset("hold_1")
    project.launch("resume=latest", line, "script_signal=null")


def test_a_script_that_is_stopped_before_it_prints_does_not_blame_its_pattern(project):
    text = "import os, time\nopen(os.environ['TOY_CONTROL'] + '/up', 'w')\ntime.sleep(600)"
    launch = project.start(script(project, text), "script_metrics=loss (?P<loss>.*)")
    project.run().wait_for((project.control / "up").exists, "it has started")
    launch.terminate()
    assert "script_metrics" not in project.finish(launch, 143)


def test_keys_that_do_nothing_are_named_in_time_to_fix_them(project):
    line = script(project, SAVER)
    assert "Only {checkpoint}" in project.refused(line, NUMBERED[0], "script_resume_args=-r {ckpt}")
    project.set("hold_1")
    wrong = ("script_checkpoint=saved/*.pt", NUMBERED[1], "script_metrics=loss (?P<loss>.*)")
    launch = project.start(line, *wrong)
    run = project.run()
    run.wait_for(lambda: "saved 1" in run.log, "it has saved")
    launch.terminate()
    output = project.finish(launch, 143)
    assert "saved/*.pt matches nothing" in output
    assert "gave a number for script_metrics" in output
    project.launch(line, "resume=latest", NUMBERED[0])
    assert starts(run) == [0, 1]


OVERWRITER = """
import os, sys, time, zipfile
from pathlib import Path
form, control = sys.argv[1], Path(os.environ["TOY_CONTROL"])

def half_way(step):
    if step == 3 and os.environ["SNAPLAUNCH_ATTEMPT"] == "0":
        print("saving", flush=True)
        time.sleep(600) if (control / "hold").exists() else os.kill(os.getpid(), 9)

def save(step):
    if form == "zip":
        with zipfile.ZipFile("last", "w") as file:
            file.writestr("step", str(step))
            file.fp.flush()
            half_way(step)
    elif form == "raw":
        with open("last", "wb", 0) as file:
            file.write(b"%d" % step * 20000)
            half_way(step)
            file.write(b"%d" % step * 20000)
    else:
        folder = Path("last" if form == "folder" else f"last_{step}")
        folder.mkdir(exist_ok=form == "folder")
        (folder / "model").write_text(str(step))
        half_way(step)
        (folder / "optimizer").write_text(str(step))

def load(path):
    if form == "zip":
        return int(zipfile.ZipFile(path).read("step"))
    if form == "raw":
        return int(path.read_text()[39999])
    (step,) = {(path / name).read_text() for name in ("model", "optimizer")}
    return int(step)

start = load(Path(sys.argv[2])) if sys.argv[2:] else 0
print("from", start, flush=True)
for step in range(start + 1, 5):
    save(step)
    time.sleep(1.5 * (step < 3))
"""


@pytest.mark.parametrize("form", ["zip", "raw", "folder", "numbered"])
@pytest.mark.parametrize("is_cancelled", [False, True])
@pytest.mark.sampled("False-raw|True-folder")
def test_the_last_whole_checkpoint_survives_an_end_in_mid_save(project, form, is_cancelled):
    keys = [script(project, OVERWRITER), f"script_args={form}", "script_checkpoint=last*"]
    keys.append('script_resume_args=["{checkpoint}"]')
    if is_cancelled:
        project.set("hold")
        launch, run = project.start(*keys), project.run()
        run.wait_for(lambda: "saving" in run.log, "it is half way")
        project.call("cancel", run.name)
        project.finish(launch, 143)
    project.launch(*keys, "resume=latest")
    assert starts(project.run()) == [0, 2]
    assert not list(project.run().output.glob(".snaplaunch-output/*/*"))


def test_the_order_of_writing_outlasts_the_files_times(project):
    text = "import sys, time\nprint('from', *sys.argv[1:])\nfor name in sys.argv[1:] or 'cab':\n"
    text += "    open(name + '.pt', 'w').write(name); time.sleep(0.02)\nsys.exit(not sys.argv[1:])"
    keys = (script(project, text), "script_checkpoint=*.pt", 'script_resume_args=["{checkpoint}"]')
    project.launch(*keys, code=1)
    for name in "bac":
        (project.run().path / f"{name}.pt").touch()
    assert f"from {project.run().path}/b.pt" in project.launch(*keys, "resume=latest").out


def test_with_no_record_and_no_times_the_highest_number_is_the_newest(project):
    project.set("fail")
    project.launch(line := script(project, SAVER), code=1)
    for step in (12, 9):
        with zipfile.ZipFile(project.run().path / f"out/at_{step}.pt", "w") as file:
            file.writestr("step", str(step))
    project.launch(line, "resume=latest", *NUMBERED, code=1)
    assert starts(project.run()) == [0, 12]


def test_runs_do_not_share_checkpoints_in_a_linked_folder(project):
    line = script(project, SAVER)
    (project.path / "out").mkdir()
    keys = (line, *FIXED, "env.symlinks_to_create=[out]")
    project.set("hold")
    blocker = project.start(PLAIN, "exp_suffix=first")
    project.run("first").wait_started()
    waiting = project.start(*keys, f"wait_for=[{blocker.pid}]", "exp_suffix=a")
    run = project.run("a")
    assert f"{run.name} saves its checkpoints to" in project.refused(*keys)
    project.call("cancel", run.name)
    project.finish(waiting, None)
    project.unset("hold")
    project.finish(blocker)
    project.launch(*keys)
    theirs = (project.path / "out/last.pt").read_bytes()
    assert "this run did not write" in project.launch(f"resume={run.name}", code=1).out
    assert (project.path / "out/last.pt").read_bytes() == theirs
    (project.path / "out/last.pt").rename(project.control / "last.pt")
    project.launch(f"resume={run.name}")
    assert starts(run) == [0]


@pytest.mark.parametrize("words", ["--output_dir {}", "--save-dir={}/x", "--out linked/x"])
def test_trials_that_would_write_to_one_folder_are_refused(project, plan, tmp_path, words):
    (project.path / "linked").mkdir()
    sweep = (script(project, SAVER), "-m", "training.lr=1,2", "env.symlinks_to_create=[linked]")
    assert "would write to" in project.refused(*sweep, "--", *words.format(tmp_path).split())
    apart = ("--output_dir", "output", "--data_dir", str(tmp_path))
    trials = plan(*sweep, f"env.symlink_output={tmp_path}/big", "--", *apart).runs
    assert len({trial.new.output for trial in trials}) == 2


HASTY = """
import os, pickle, sys, time
class Kill:
    def __reduce__(self):
        os.kill(os.getpid(), 9)
if sys.argv[1] == "torch":
    from torch import load, save
else:
    load = lambda name: pickle.load(open(name, "rb"))
    def save(value, name):
        with open(name, "wb") as file:
            pickle.dump(value, file)
names = ["model.ckpt", "optimizer.ckpt"]
(start,) = {load(name)[0] for name in names} if sys.argv[3:] else {0}
print("from", start, flush=True)
for step in range(start + 1, 6):
    time.sleep(0.05)
    for name in names:
        dies = (step, name, start) == (4, sys.argv[2], 0)
        save([step, "x" * 500_000, Kill() if dies else 0], name)
"""


@pytest.mark.parametrize("torn", ["model.ckpt", "optimizer.ckpt"])
@pytest.mark.parametrize("way", ["pickle", pytest.param("torch", marks=pytest.mark.slow)])
def test_no_save_is_too_quick_to_be_kept_with_all_of_its_files(project, way, torn):
    keys = ("script_checkpoint=*.ckpt", "script_resume_args=--resume", "--", way, torn)
    project.launch(script(project, HASTY), *keys)
    assert starts(project.run()) == [0, 3]
