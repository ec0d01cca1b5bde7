"""`sweep.sampler=tpe`."""

import json
import os
import re
import signal
import statistics

import pytest
from optuna.trial import TrialState

import snaplaunch
from snaplaunch.config.sweeps import as_key, draws, point_at, read_axis, wheels_of
from snaplaunch.launcher.sweeps.tpe import Result, Search, Space, importances
from tests.backends.test_arrays import most_at_once
from tests.backends.test_chain import drain
from tests.cluster import wait_until
from tests.launcher.stored import NO_CLONE

BOWL = """\
import argparse, os, pathlib, time
parser = argparse.ArgumentParser()
parser.add_argument("--x", type=float)
parser.add_argument("--kind", default="a")
flags = parser.parse_args()
while (pathlib.Path(os.environ["TOY_CONTROL"]) / "hold").exists():
    time.sleep(0.05)
print(f"step 1 loss {(flags.x - 0.3) ** 2}")
"""
TPE = ("sweep.sampler=tpe", NO_CLONE)
SCRIPT = (
    *("script=bowl.py", r"script_metrics=step (?P<step>\d+) loss (?P<loss>\S+)"),
    *("training.monitor=loss", *TPE),
)
FLAGS = ("--", "--x", "interval(0,1)")


@pytest.fixture
def bowl(project):
    project.write("bowl.py", BOWL)
    project.commit()


def space_of(*lines, paired=()):
    return Space(wheels_of([read_axis(line, list) for line in lines], paired))


def swept(project):
    return [trial.record("identity.json")["swept"] for trial in project.run("sweep").trials]


def states(project):
    return [status["state"] for status in project.statuses()]


def searched(space, score, seed, trials):
    search, results = Search(space, "loss", "min", seed), []
    for number in range(trials):
        values = search.draw(number, results).values
        results.append(Result(values, TrialState.COMPLETE, score(values)))
    return results


def test_every_kind_of_axis_is_drawn_and_found_again():
    lines = ("a=tag(log,interval(1e-5,1))", "b=int(interval(1,9))", "c=x,y,null,[1,2]")
    lines += ("d=range(0,1000000000000,5)", "e=range(0,1,0.1)", "+f=1,2,3", "g=4,5,6", "--h=1e-3,2")
    space = space_of(*lines, paired=["f", "g"])
    for result in searched(space, lambda values: values["a"], 0, 15):
        values = result.swept
        assert space.point(space.params(json.loads(json.dumps(values)))).values == values
        assert values["g"] == values["f"] + 3
        assert values["d"] % 5 == 0
    assert space.params(values | {"a": 2.0}) is None


def test_it_beats_random_search_and_names_the_setting_that_matters():
    def score(values):
        return sum((value - 1) ** 2 for value in values.values()) + 9 * (values["x"] - 1) ** 2

    space, ours, theirs = space_of(*(f"{key}=interval(-5,5)" for key in "wxyz")), [], []
    wheels = list(space.wheels.values())
    for seed in range(5):
        results = searched(space, score, seed, 48)
        ours.append(min(result.value for result in results))
        rows = zip(draws(wheels, seed), range(48), strict=False)
        theirs.append(min(score(point_at(wheels, row).values) for row, _ in rows))
    assert statistics.median(ours) < statistics.median(theirs) / 2
    assert next(iter(importances(space, [(r.swept, r.value) for r in results], "min"))) == "x"


def test_no_point_is_drawn_twice():
    results = searched(space_of("a=1,2,3,4,5", "b=x,y,z"), lambda values: values["a"], 0, 15)
    assert len({as_key(result.swept) for result in results}) == 15


def test_a_scripts_flags_are_searched_and_a_resume_draws_more(project, bowl):
    output = project.launch(*SCRIPT, "sweep.trials=4", *FLAGS, "--kind", "a,b").out
    assert "At most 1 trial will run at a time" in output
    sweep, first = project.run("sweep"), swept(project)
    assert most_at_once(sweep.trials) == 1
    project.write("bowl.py", "raise SystemExit('the live code')")
    project.launch(f"resume={sweep.name}", "sweep.trials=11", "sweep.max_parallel=3")
    assert swept(project)[:4] == first
    runs = snaplaunch.load_runs(sweep.path)
    assert [run.state for run in runs] == ["finished"] * 11
    for run in runs:
        assert run.summary()["loss"] == pytest.approx((run.settings["args.x"] - 0.3) ** 2)
    project.call("verify", sweep.name)
    page = project.call("report", sweep.name).out.strip()
    with open(page) as file:
        text = file.read()
    assert "best loss so far" in text
    assert "which settings mattered" in text
    narrower = ("--", "--x", "interval(2,3)", "--kind", "a,b")
    assert "add sweep.trials=11" in project.refused(f"resume={sweep.name}", *narrower)
    project.launch(f"resume={sweep.name}", "sweep.trials=12", *narrower)
    assert 2 <= swept(project)[-1]["args.x"] <= 3


def test_a_drawn_secret_is_in_no_file_that_others_can_read(project, bowl):
    secrets = "first-secret,second-secret,third-secret"
    project.write("bowl.py", BOWL.replace("--kind", "--api_key"))
    project.commit()
    project.launch(*SCRIPT, "sweep.trials=3", *FLAGS, "--api_key", secrets)
    files = [path for path in project.run("sweep").path.rglob("*") if path.is_file()]
    holders = [path for path in files if b"-secret" in path.read_bytes()]
    assert sum(path.name == "identity.json" for path in holders) == 3
    assert [path for path in holders if path.stat().st_mode & 0o077] == []


def test_a_trial_resumes_with_its_own_flags_and_names_them(project, bowl):
    project.launch("script=bowl.py", "-m", "--", "--x", "one,two", code=1)
    resume = f"resume={project.run('sweep').trials[0].path}"
    assert "it had: --x one" in project.refused(resume, "--", "--x", "3")
    project.launch(resume, "--", "--x", "one", code=1)
    assert len(project.run("sweep").trials[0].attempts) == 2


def test_a_refused_point_fails_only_its_trial(project):
    space = ("training.batch_size=range(15,19)", "procs_per_node=2", "training.max_steps=1")
    output = project.launch(*TPE, "sweep.trials=50", *space, "training.warmup_steps=0").out
    assert "only 4 distinct points" in output
    assert "2 finished, 2 refused" in output or "2 refused, 2 finished" in output
    sweep = project.run("sweep")
    refused = next(trial for trial in sweep.trials if trial.status["state"] == "failed")
    assert "Cannot split training.batch_size" in project.call("status", refused.path).out
    assert "its point was refused" in project.refused(f"resume={refused.path}")
    for command in ("logs", "diff", "fork"):
        assert "its point was refused" in project.call(command, refused.path, code=2).err
    assert "2 refused" in project.launch(f"resume={sweep.name}").out
    assert len(json.loads(project.call("compare", sweep.name, "--json").out)) == 2
    project.call("verify", sweep.name)
    project.launch(f"code_from={sweep.name}", "print_only=true")


def test_ctrl_c_leaves_the_undrawn_trials_to_a_resume(project, bowl):
    project.set("hold")
    launch = project.start(*SCRIPT, "sweep.trials=5", "sweep.max_parallel=2", *FLAGS)
    sweep = project.run("sweep")
    wait_until(lambda: states(project) == ["running"] * 2 + ["queued"] * 3, "two run")
    assert "2 more trials with no point yet" in project.call("status", sweep.name).out
    for key in ("after_run", "code_from"):
        assert "still to be drawn" in project.refused(f"{key}={sweep.name}", "exp_suffix=next")
    assert "Stop the sweep first" in project.refused(f"resume={sweep.name}", "procs_per_node=2")
    os.killpg(launch.pid, signal.SIGINT)
    assert "Traceback" not in project.finish(launch, 130)
    assert "has 5 trials" in project.refused(f"resume={sweep.name}", "sweep.trials=3")
    before = swept(project)[:2]
    project.unset("hold")
    project.follow(project.call("status", sweep.name).out)
    assert states(project) == ["finished"] * 5
    assert swept(project)[:2] == before
    assert "has 5 trials" in project.refused(f"resume={sweep.name}", "sweep.trials=3")


@pytest.mark.parametrize("where", [(), ("slurm=true",)], ids=["here", "slurm"])
def test_a_search_stops_when_its_metric_is_never_logged(project, bowl, request, where):
    cluster = where and request.getfixturevalue("cluster")
    lines = (*SCRIPT, "training.monitor=val_loss", "sweep.trials=3", *where, *FLAGS)
    told = project.launch(*lines, code=0 if where else 1).err
    if cluster:
        drain(cluster)
        told = project.call("status", project.run("sweep").trials[1].path).out
    assert "training.monitor is val_loss, but a finished trial logged loss" in told
    assert [bool(values) for values in swept(project)] == [True, False, False]


APP = """\
import hydra

@hydra.main(config_path=".", config_name="app", version_base=None)
def main(config):
    return -((config.x - 0.3) ** 2)

main()
"""


def test_a_hydra_application_is_searched_by_what_it_returns(project):
    project.write("app.py", APP)
    project.write("app.yaml", "x: 0.0\n")
    project.commit()
    goal = ("training.monitor=objective", "training.monitor_mode=max")
    project.launch("hydra_app=app.py", *TPE, "sweep.trials=3", *goal, "--", "x=interval(0,1)")
    records = json.loads(project.call("compare", "--json").out)
    expected = sorted((-((values["app.x"] - 0.3) ** 2) for values in swept(project)), reverse=True)
    assert [record["best"] for record in records] == pytest.approx(expected)
    assert f"objective {expected[0]:.4g}" in project.call("status").out


def test_an_application_that_cannot_compose_its_space_says_why(project):
    project.write("app.py", APP)
    project.write("app.yaml", "defaults: [override hydra/sweeper: absent]\n")
    project.commit()
    assert "hydra/sweeper/absent" in project.refused("hydra_app=app.py", *TPE, "sweep.trials=3")


def test_a_search_stops_when_all_its_first_trials_fail(project, bowl):
    told = project.launch(*SCRIPT, "sweep.trials=15", *FLAGS, "--typo", code=1).err
    assert "10 trials failed and none finished" in told
    assert states(project) == ["failed"] * 10 + ["interrupted"] * 5


def test_a_search_that_has_stopped_takes_the_space_that_is_advised(project, bowl, cluster):
    project.write("bowl.py", BOWL.replace("type=float", "type=int"))
    project.commit()
    project.launch(*SCRIPT, "slurm=true", "sweep.trials=12", *FLAGS)
    drain(cluster)
    sweep = project.run("sweep")
    assert [bool(trial.attempts) for trial in sweep.trials] == [True] * 10 + [False] * 2
    told = project.call("status", sweep.trials[10].path).out
    assert "10 trials failed and none finished" in told
    space = ("--", "--x", re.search(r"write (int\S+)\.", told)[1])
    project.launch(f"resume={sweep.name}", "slurm=false", "sweep.trials=13", *space, code=1)
    assert states(project) == ["failed"] * 10 + ["finished"] * 3


def test_a_random_search_becomes_one_that_learns(project, bowl):
    project.launch(*SCRIPT, "sweep.sampler=random", "sweep.trials=2", *FLAGS)
    sweep = project.run("sweep")
    project.launch(f"resume={sweep.name}", "sweep.sampler=tpe", "sweep.trials=3")
    assert states(project) == ["finished"] * 3
    assert "keeps it" in project.refused(f"resume={sweep.name}", "sweep.sampler=random")


def test_jobs_draw_side_by_side_and_a_killed_helper_loses_nothing(project, bowl, cluster):
    project.set("hold")
    packing = ("slurm=true", "sweep.per_job=2", "sweep.max_parallel=4")
    project.launch(*SCRIPT, "sweep.trials=9", *packing, "--", "--x", "range(0,9)")
    wait_until(lambda: states(project).count("running") == 4, "four run")
    helpers = project.processes("snaplaunch.launcher.sweeps.drawing")
    assert len(helpers) == 2
    helpers[0].kill()
    project.unset("hold")
    drain(cluster)
    trials = project.run("sweep").trials
    assert states(project) == ["finished"] * 9
    assert sorted(values["args.x"] for values in swept(project)) == list(range(9))
    assert {len(trial.attempts) for trial in trials} == {1}
    assert most_at_once(trials) == 4


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        (["-m", "training.lr=1,2"], "how many trials"),
        (["sweep.trials=5", "training.lr=tag(lg,interval(1,2))"], "is log, not lg"),
        (
            ["sweep.trials=5", "script=plain.py", "--", "--x", "log(interval(1,2))"],
            "function 'log'",
        ),
        ([], "a space to search"),
        (["sweep.trials=5", "training.lrr=interval(0,1)"], "no key training.lrr"),
        (["sweep.trials=5", "training.lr=interval(0,1)", "training.precision=fp32,pf16"], "pf16"),
        (["sweep.trials=5", "procs_per_node=1,2"], "any slot takes any trial"),
        (["sweep.trials=5", "script=plain.py", "training.monitor=odd", *FLAGS], "low or high"),
        (["sweep.trials=5", "script=plain.py", *FLAGS], "training.monitor=NAME"),
        (["sweep.trials=5", "script=plain.py", *FLAGS, "--out_dir", "/o"], "would write to /o"),
    ],
)
def test_the_space_is_checked_at_launch(project, lines, said):
    assert said in project.refused(*TPE, *lines)


def test_drawn_trials_get_the_sweeps_origin_storage_and_nodes(project, bowl, cluster, tmp_path):
    origin = project.control / "start.pt"
    origin.write_text("as at the launch")
    project.set("hold")
    lines = (f"init_from={origin}", f"env.symlink_output={tmp_path}/storage", "sweep.trials=3")
    project.launch(*SCRIPT, *lines, "slurm=true", "num_nodes=2", *FLAGS)
    origin.unlink()
    project.unset("hold")
    drain(cluster)
    assert states(project) == ["finished"] * 3
    trials = project.run("sweep").trials
    assert {trial.output.resolve() for trial in trials} == set((tmp_path / "storage").iterdir())
    for trial in trials:
        assert len(trial.attempts[0]["hosts"]) == 2
        (weights,) = trial.path.glob(".snaplaunch/init/weights*")
        assert weights.read_text() == "as at the launch"
