"""A ranked column compares like with like, and each number is shown as what it is."""

import csv
import json

import pytest

import snaplaunch
from snaplaunch.report.cells import step_text
from snaplaunch.runs.history import Attempt, History, Submission
from snaplaunch.runs.state import State, Status
from tests.harness import PLAIN, Project

TRAINS = """\
import sys, snaplaunch
size, seed = map(int, sys.argv[1:])
for step, share in enumerate((9, 1, 2), 1):
    snaplaunch.log({"val/loss": share * size, "elbo": share * size, "state": 7, "size": 0}, step)
    if size == 3 or (size, seed) == (1, 1):
        sys.exit(1)
"""
EVALUATES = """\
import sys, snaplaunch
snaplaunch.log({"test/accuracy": int(sys.argv[1]) + int(sys.argv[2])})
"""
SEARCHED = """\
import hydra
@hydra.main(version_base=None, config_path="search", config_name="main")
def main(config):
    return config.x * 2
main()
"""


def _sweep(folder):
    project = Project(folder)
    project.write("trains.py", TRAINS)
    project.commit()
    lines = ("script=trains.py", "script_args='${size} ${seed}'")
    project.launch(*lines, "-m", "+size=2,3,1", "+seed=0,1", code=1)
    return project.run("sweep").path


@pytest.fixture
def sweep(once):
    return once(_sweep)


def compared(project, *words):
    return json.loads(project.call("compare", *words, "--json").out)


def test_a_metric_of_unknown_direction_is_shown_unranked(project, sweep, tmp_path):
    header, *_, note = project.call("compare", sweep, "--metric=elbo").out.splitlines()
    assert header.split()[1:6] == ["elbo", "(lowest)", "elbo", "(highest)", "LAST"]
    rows = compared(project, sweep, "--metric=elbo")
    assert [row["name"] for row in rows] == [run.name for run in snaplaunch.load_runs(sweep)]
    row = next(row for row in rows if (row["settings"]["size"], row["state"]) == (2, "finished"))
    assert [row[key] for key in ("mode", "best", "lowest", "highest", "last")] == [
        None,
        None,
        2,
        18,
        4,
    ]
    advice = note.rstrip(".").split()[-2:]
    assert compared(project, sweep, "--metric=elbo", *advice)[0]["best"] == 27
    groups = project.call("compare", sweep, "--metric=elbo", "--over=seed").out
    assert ("MEAN elbo (last)" in groups, note in groups) == (True, True)
    project.call("report", sweep, "--metric=elbo", "--over=seed", "-o", tmp_path / "page")
    page = (tmp_path / "page").read_text()
    assert (note in page, "ranked by the" in page) == (True, False)


def test_a_groups_figure_is_of_its_finished_runs(project, sweep, tmp_path):
    groups = compared(project, sweep, "--over=seed")
    figures = [
        (group["settings"]["size"], group["mean"], group["count"], group["left_out"])
        for group in groups
    ]
    assert figures == [(1, 1, 1, 1), (2, 2, 2, 0), (3, None, 0, 2)]
    ranked, apart = project.call("compare", sweep, "--over=seed").out.split("No run has finished")
    assert ("LEFT OUT" in ranked, "2 failed" in ranked, "2 failed" in apart) == (True, False, True)
    rows = csv.DictReader(project.call("compare", sweep, "--over=seed", "--csv").out.splitlines())
    assert [row["left_out"] for row in rows] == ["1", "0", "2"]
    project.call("report", sweep, "--over=seed", "-o", tmp_path / "page")
    tables, _, charts = (tmp_path / "page").read_text().partition('"application/json">')
    assert "Groups with no finished run" in tables
    assert json.loads(charts.partition("</script>")[0])["data"][-1]["y"] == [9, 1, 2]


def test_a_metric_replaces_no_field_of_the_summary(sweep):
    row = next(run for run in snaplaunch.load_runs(sweep) if run.state == "finished").summary()
    assert (row["state"], row["metrics.state"], row["metrics.size"]) == ("finished", 7, 0)
    assert row["size"] in (1, 2)


def test_a_sweeps_heading_counts_the_trials_that_a_filter_hides(project, sweep):
    heading = project.call("status", sweep, "--state=failed").out.splitlines()[0]
    assert all(part in heading for part in ("6 trials", "3 finished", "3 failed", "3 shown"))


def test_a_column_holds_one_evaluation(project):
    project.write("evaluates.py", EVALUATES)
    project.commit()
    project.launch(PLAIN, "-m", "+x=1,2")
    sweep = project.run("sweep")
    first, second = (f"{sweep.name}/{trial.path.name}" for trial in sweep.trials)

    def evaluate(parent, suffix, bonus):
        lines = (f"code_from={parent}", f"after_run={parent}", f"exp_suffix={suffix}")
        project.launch(*lines, "script=evaluates.py", f"script_args='${{x}} {bonus}'")

    def column(name):
        return [row["best"] for row in compared(project, f"--metric={name}")]

    evaluate(sweep.name, "hard", 0)
    evaluate(first, "easy", 10)
    (hard,) = (
        name for name in compared(project)[0]["follow_ups"] if name.endswith("hard:test/accuracy")
    )
    assert (column("test/accuracy"), column(hard)) == ([11, None], [2, 1])
    assert project.call("compare").out.endswith("_easy.\n")
    summaries = [run.summary() for run in snaplaunch.load_runs(sweep.path)]
    assert [(summary.get("test/accuracy"), summary[hard]) for summary in summaries] == [
        (11, 1),
        (None, 2),
    ]
    evaluate(second, "same", 10)  # the same procedure, though launched apart
    assert (column("test/accuracy"), column(hard)) == ([12, 11], [2, 1])


def test_what_a_search_was_told_is_shown_and_ranks_its_way(project):
    project.write("searched.py", SEARCHED)
    project.write("search/main.yaml", "x: 0")
    project.commit()
    project.launch("hydra_app=searched.py", "-m", "--", "x=1,2")
    sweep = project.run("sweep")
    assert [(row["metric"], row["mode"]) for row in compared(project)] == [("objective", None)] * 2
    for trial in sweep.trials:  # as Hydra records Optuna's sweeper
        record = trial.output / ".hydra/hydra.yaml"
        record.write_text(
            record.read_text().replace("sweeper:\n", "sweeper:\n    direction: maximize\n", 1)
        )
    assert [(row["best"], row["objectives"]) for row in compared(project)] == [
        (value, {"objective": value}) for value in (4, 2)
    ]
    assert [run.summary()["objective"] for run in snaplaunch.load_runs(sweep.path)] == [2, 4]


@pytest.mark.parametrize(
    ("state", "step", "text"),
    [(State.RUNNING, 51, "51/60"), (State.FINISHED, 51, "51"), (State.FINISHED, 60, "60/60")],
)
def test_a_finished_run_is_not_shown_short_of_its_frameworks_estimate(state, step, text):
    attempt = Attempt(1, 1, None, [], 1, "", 0, 0, step, 0, max_steps=60)
    history = History([Submission(1, 0, None, False, None)], [attempt])
    assert step_text(Status(None, None, history, state)) == text
