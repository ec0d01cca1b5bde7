"""`--on NAME fetch`, and what a copy is good for."""

import io
import re
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import snaplaunch
from snaplaunch.common.errors import Refusal
from snaplaunch.remote import fetching
from snaplaunch.remote.channel import Channel
from snaplaunch.report.lookup import Lookup
from snaplaunch.runs.history import Fetched, Identity
from tests import faults
from tests.backends.test_chain import drain
from tests.cluster import wait_until
from tests.harness import PLAIN

COUNTING = """\
import os, sys, time
for step in range(1, 2001):
    print(f"step {step} loss {float(sys.argv[1]) / step}")
    while step == 1990 and os.path.exists(os.environ["TOY_CONTROL"] + "/hold"):
        time.sleep(0.05)
"""
SCRIPT = ("script=counting.py", r"script_metrics=step (?P<step>\d+) loss (?P<loss>\S+)")
# As on a Mac, as far as Python can be made to see that. It must import no torch either.
ELSEWHERE = """\
import os, sys
del os.sched_getaffinity, os.sched_setaffinity
def no_proc(event, arguments):
    if event in ("open", "os.listdir") and str(arguments[0]).startswith("/proc"):
        raise FileNotFoundError(2, "No such file or directory")
sys.addaudithook(no_proc)
sys.modules["torch"] = None
from snaplaunch.cli.main import main
sys.exit(main())
"""


def fetched_bytes(result):
    number, unit = re.search(r"Fetched ([\d.]+) (\w+)", result.out).groups()
    return float(number) * {"B": 1, "kB": 1e3, "MB": 1e6}[unit]


def test_a_live_sweep_is_fetched_again_for_little_and_serves_every_reader(site, project, cluster):
    project.write("counting.py", COUNTING)
    project.commit()
    site.add()
    project.set("hold")
    project.program = [sys.executable, "-c", ELSEWHERE]
    site.call("launch", *SCRIPT, "slurm=true", "-m", "script_args=1,2")
    (there,) = site.runs
    wait_until(lambda: all(len(trial.metrics) >= 1989 for trial in there.trials), "they wait")
    whole = fetched_bytes(site.call("fetch", there.name))
    assert [status["state"] for status in project.statuses()] == ["running"] * 2
    assert "running on big at" in project.call("status").out
    acts = [("cancel", there.name), ("note", there.name, "mine"), ("status", "--wait", there.name)]
    for command in (*acts, ("launch", f"resume={there.name}")):
        told = project.call(*command, code=2).err
        assert "only a copy" in told
    assert "2 running" in project.follow(told).out

    project.unset("hold")
    drain(cluster)
    assert fetched_bytes(site.call("fetch", there.name)) < whole / 10
    assert fetched_bytes(site.call("fetch", there.name)) == 0
    assert project.call("compare").out == site.call("compare").out
    project.call("report")
    runs = snaplaunch.load_runs(experiments_dir=project.path / "experiments")
    assert [run.metrics() for run in runs] == [trial.metrics for trial in there.trials]
    assert project.run("sweep").trials[0].metrics == there.trials[0].metrics
    assert subprocess.check_output(["git", "status", "--short"], cwd=project.path) == b""
    project.call("delete", there.name, "--yes")


@pytest.mark.slow
def test_weights_come_only_when_asked_for(site, project):
    site.add()
    site.call("launch", "training.max_steps=5")
    site.call("fetch", "points_net")
    assert not list(project.run().output.glob("*.safetensors"))
    site.call("fetch", "points_net", "--weights")
    assert project.run().weights == site.runs[0].weights


def test_a_scripts_own_weights_are_found_or_missed_aloud(site, project):
    project.write("given.pt")
    project.write("saves.py", "import os; os.mkdir('out'); open('out/ckpt.pt', 'w').write('x')")
    project.commit()
    site.add()
    site.call("launch", "script=saves.py")
    site.call("launch", PLAIN, "exp_suffix=none")
    told = site.call("fetch", "--weights", "*").err
    assert [path.name for path in project.path.glob("experiments/**/*.pt")] == ["ckpt.pt"]
    assert re.findall(r"warning: (\S+) has no file", told) == [project.run("none").name]


def test_a_copy_replaces_neither_a_local_run_nor_the_copy_of_an_earlier_one(site, project):
    site.add()
    project.launch(PLAIN)
    local = project.run()
    before = local.attempts
    for _ in range(2):
        site.call("launch", PLAIN, "overwrite=true")
        site.call("fetch", local.name)
    assert local.attempts == before
    assert [status["name"] for status in project.statuses()] == [local.name, f"{local.name}@big"]
    assert len(list(project.path.glob("experiments/.trash/*"))) == 1
    assert "There is no run absent" in site.call("fetch", "absent", code=2).err
    assert "--on NAME fetch" in project.call("fetch", local.name, code=2).err


def test_the_copy_of_a_replaced_trial_goes_to_the_trash_and_gc_frees_it(site, project):
    project.write("writing.py", "import os; open(f'{os.getpid()}.pt', 'w').write('weights')")
    project.commit()
    site.add()
    site.call("launch", "-m", "script=writing.py", "exp_suffix=s", "--", "--seed", "1,2")
    sweep = project.path / "experiments" / site.runs[0].name
    site.call("fetch", sweep.name, "--weights")
    first, _ = sorted(sweep.glob("trials/*"))
    (old,) = first.glob("*.pt")
    site.call("delete", f"{sweep.name}/{first.name}", "--yes")
    site.call("launch", f"resume={sweep.name}", "-m", "--", "--seed", "1,2")
    assert "earlier copy is now" in site.call("fetch", sweep.name, "--weights").err
    assert (old.exists(), len(list(sweep.glob("trials/*/*.pt")))) == (False, 2)
    (aside,) = project.path.glob(f"experiments/.trash/*/{old.name}")
    (mine := aside.with_name("mine.pt")).touch()
    project.call("gc", "--yes")
    assert (aside.exists(), mine.exists()) == (False, True)


SAVING = """\
import torch
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
for step in range(3):
    model(torch.ones(1)).backward()
    optimizer.step()
torch.save(model.state_dict(), "model.pt")
"""


@pytest.mark.slow
def test_a_scripts_model_comes_beside_our_checkpoint_and_never_grows_stale(site, project):
    project.write("saving.py", SAVING)
    project.commit()
    site.add()
    site.call("launch", "script=saving.py", "script_adapter=loop")
    (there,) = site.runs
    site.call("fetch", there.name, "--weights")
    model = project.run().path / "model.pt"
    assert model.read_bytes() == (there.path / "model.pt").read_bytes()
    assert project.run().checkpoints == there.checkpoints[-1:] != []
    assert fetched_bytes(site.call("fetch", there.name)) == 0
    (there.path / "model.pt").write_text("better")
    site.call("fetch", there.name)
    assert model.read_text() == "better"


@pytest.mark.parametrize("name", ["identity.json", "history.json"])
def test_a_killed_fetch_leaves_nothing_in_the_way_of_the_next(site, project, name):
    site.add()
    site.call("launch", PLAIN)
    fetch, home = ("--on", "big", "fetch", site.runs[0].name), project.path / "experiments"
    points = faults.call(project, *fetch, watch=True).points
    shutil.rmtree(home)
    point = next(point for point in points if point.what.endswith(name))
    assert faults.call(project, *fetch, watch=True, target=point, fault="SIGKILL").code == -9
    project.call(*fetch)
    assert [(s["name"], s["state"]) for s in project.statuses()] == [(fetch[-1], "finished")]
    assert not list(home.rglob(".partial-*"))


def test_a_file_that_goes_during_a_fetch_is_left_out(project, tmp_path):
    project.launch(PLAIN)
    run, (ours, theirs) = project.run(), socket.socketpair()

    class Rotating(Channel):
        def receive(self, cls):
            (run.path / "local_0.log").unlink()
            return super().receive(cls)

    lookup = Lookup([str(run.path)], None)
    with ours, theirs, ThreadPoolExecutor() as pool:
        there, here = ((end.makefile("rb"), end.makefile("wb")) for end in (theirs, ours))
        served = pool.submit(fetching.serve, lookup, False, Rotating(*there))
        (copy,), _ = fetching.fetch("big", tmp_path / "copies", Channel(*here))
        served.result()
    assert (copy.logs(), copy.config.exists()) == ([], True)


@pytest.mark.parametrize(
    ("entry", "trial", "name"),
    [("../out", None, "a"), ("/", None, "a"), ("run", "../../..", "a"), ("run", None, "../../a")],
)
def test_nothing_is_written_outside_the_folder_of_runs(tmp_path, entry, trial, name):
    identity = Identity("run", "run", 0, fetched=Fetched("", 0))
    offers = [fetching._Offer(entry, None, identity, [fetching._File(name, 1, 0, 0o644)])]
    offers += [fetching._Offer(entry, trial, identity, [])] if trial else []
    Channel(io.BytesIO(), sent := io.BytesIO()).send(fetching._Offers(offers))
    with pytest.raises(Refusal, match="not below"):
        fetching.fetch("big", tmp_path / "runs", Channel(io.BytesIO(sent.getvalue()), io.BytesIO()))
    assert {path.name for path in tmp_path.iterdir()} <= {"runs"}
