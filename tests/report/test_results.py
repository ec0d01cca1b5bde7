"""Reading results: `load_runs`, `compare` over seeds, the filters of `status`, notes and Tab."""

import csv
import json
import statistics
import subprocess
import sys

import pytest

import snaplaunch
from snaplaunch.runs.metrics.metric_names import mode_of, preferred
from tests.harness import PLAIN, Project

LOGS = """\
import sys, snaplaunch
lr, seed = float(sys.argv[2]), float(sys.argv[4])
for step in (1, 2):
    snaplaunch.log({"train/loss": 1 / step, "val/f1": lr * step + seed * seed}, step)
snaplaunch.log({"seed": seed}, 2)
"""


def _seeds(folder):
    project = Project(folder)
    project.write("logs.py", LOGS)
    project.commit()
    words = "script_args='--lr ${training.lr} --seed ${training.seed} --something-long the-same'"
    project.launch("script=logs.py", words, "-m", "training.lr=1,2", "training.seed=0,1")
    sweep = project.run("sweep")
    project.launch(f"code_from={sweep.name}", "training.seed=3")
    return project.path / "experiments"


@pytest.fixture
def home(once):
    return once(_seeds)


@pytest.mark.parametrize(
    "name",
    [
        "f1",
        "val/F1Score",
        "eval_macro_f1",
        "AUROC",
        "roc_auc",
        "val/mIoU",
        "eval_bleu",
        "ep_rew_mean",
        "reward",
        "val_acc",
        "acc1",
        "accuracy/top5",
        "val/recall@10",
        "MulticlassAccuracy",
        "mAP",
        "eval_rougeL",
        "val/accuracy",
    ],
)
def test_higher_is_better(name):
    assert mode_of(name) == "max"


@pytest.mark.parametrize(
    "name",
    ["loss", "iou_loss", "reward_model_loss", "top1_error", "wer", "Loss/train", "val_error_rate"],
)
def test_lower_is_better(name):
    assert mode_of(name) == "min"


@pytest.mark.parametrize(
    "name",
    [
        *("val/pass@1", "log_likelihood", "bertscore", "kappa", "elbo", "brier_score", "score"),
        *("top5", "accumulated", "neg_mean_squared_error", "loss_scale", "acc_std", "1-acc"),
        *("loss/dice", "rewards/rejected", "score_matching", "inaccuracy", "val/accuracy_drop"),
        *("steps_to_reward", "time_to_acc", "forgetting_acc", "epochs_until_loss"),
    ],
)
def test_any_other_name_is_not_guessed_at(name):
    assert mode_of(name) is None


def test_a_validation_metric_is_preferred():
    assert preferred(["train/loss", "eval_runtime", "eval_f1", "epoch"]) == "eval_f1"
    assert preferred(["train/loss", "val/acc", "val_loss"]) == "val_loss"
    assert preferred(["lr", "loss_step", "loss_epoch"]) == "loss_epoch"


def test_runs_load_without_torch_and_make_a_table(home):
    code = "import snaplaunch as s, sys; s.load_runs(sys.argv[1])[0].summary(); print(*sys.modules)"
    assert (
        "torch"
        not in subprocess.check_output([sys.executable, "-c", code, home], text=True).split()
    )
    runs = snaplaunch.load_runs("*_sweep", experiments_dir=home)
    assert [run.state for run in runs] == ["finished"] * 4
    run = runs[-1]
    assert (run.config["training"]["lr"], run.settings["training.seed"]) == (2, 1)
    assert run.metrics()[1] == {"step": 2, "train/loss": 0.5, "val/f1": 5, "seed": 1}
    assert run.summary() == {
        "name": run.name,
        "state": "finished",
        "step": 2,
        **run.settings,
        "train/loss": 0.5,
        "val/f1": 5,
        "seed": 1,
    }
    assert [loaded.name for loaded in snaplaunch.load_runs(run.path)] == [run.name]
    assert len(snaplaunch.load_runs(experiments_dir=home)) == 8
    with pytest.raises(Exception, match="There are no runs in"):
        snaplaunch.load_runs(experiments_dir=home / "typo")


def test_compare_takes_the_seeds_together(project, home):
    def compare(*words):
        return project.call("compare", home, "--over", "training.seed", *words).out

    best, other = json.loads(compare("--json", "--metric=val/f1", "--metric=train/loss"))
    values = [4, 5, 13, 13]  # the rerun gave both old trials the seed 3
    assert (best["mean"], best["std"], best["count"]) == (8.75, statistics.stdev(values), 4)
    assert (best["settings"], best["mode"], other["mean"]) == ({"training.lr": 2}, "max", 6.75)
    assert best["others"] == {"train/loss": {"mode": "min", "mean": 0.5, "std": 0, "count": 4}}
    assert compare().split()[:6] == ["MEAN", "val/f1", "(max)", "STD", "COUNT", "training.lr"]
    assert next(csv.DictReader(compare("--csv").splitlines()))["mean"] == "8.75"
    assert (
        "Did you mean training.seed"
        in project.call("compare", home, "--over=training.sed", code=2).err
    )
    table = project.call("compare", home, "--metric=val/f1", "--metric=train/loss").out
    assert ("train/loss (min)" in table, "args.seed" in table, "the-same" in table) == (
        True,
        True,
        False,
    )


@pytest.mark.parametrize("way", ["typed", "after the dashes", "a variable"])
def test_runs_whose_arguments_differ_in_more_than_the_seed_stay_apart(project, way):
    project.write("logs.py", LOGS.replace("argv[2]", "argv[-1]").replace("argv[4]", "argv[2]"))
    project.commit()
    for lr in ("100000", "200000"):
        more = {"typed": f" --lr {lr}", "a variable": " --lr ${oc.env:LR}"}.get(way, "")
        lines = ["script=logs.py", f"exp_suffix={lr}", f"script_args='--seed ${{seed}}{more}'"]
        words = [] if more else ["--", "--lr", lr]
        project.launch(*lines, "-m", "+seed=0,1", *words, env={"LR": lr})
    groups = json.loads(project.call("compare", "--over=seed", "--json").out)
    assert [(group["mean"], group["states"]) for group in groups] == [
        (mean, ["finished"] * 2) for mean in (400000.5, 200000.5)
    ]
    shown = "***" if way == "a variable" else 200000
    assert groups[0]["settings"] == {"args.lr": shown}
    assert "training.seed is the same" in project.call("compare", "--over=training.seed").err


def test_a_mean_says_which_runs_it_counts(project):
    project.write("logs.py", LOGS + "sys.exit(seed == 2)")
    project.commit()
    lines = ["script=logs.py", "script_args='--lr 1 --seed ${seed}'", "-m", "+seed=1,2,nan"]
    assert "val/f1 not finite" in project.launch(*lines, code=1).text
    _, row, *notes = project.call("compare", "--over=seed").out.splitlines()
    assert row.split()[:3] == ["3", "1", "2"]  # the mean, the count, and those left out
    assert notes == ["Left out are runs that have not finished, or have no finite val/f1."]


def test_the_report_draws_the_band(project, home, tmp_path):
    project.call("report", home, "--over=training.seed", "-o", tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text().partition('<script type="application/json">')[2]
    *_, band, mean = json.loads(text.partition("</script>")[0])["data"]
    assert (mean["name"], mean["y"], band["x"]) == ("training.lr=2.0", [6.75, 8.75], [1, 2, 2, 1])
    assert band["y"][1] == pytest.approx(8.75 + statistics.stdev([4, 5, 13, 13]), 1e-5)


def test_a_metric_of_one_step_gets_a_bar_in_place_of_the_band(project, home, tmp_path):
    project.call("report", home, "--over=training.seed", "--metric=seed", "-o", tmp_path / "page")
    text = (tmp_path / "page").read_text().partition('<script type="application/json">')[2]
    mean = json.loads(text.partition("</script>")[0])["data"][0]
    assert (mean["y"], mean["error_y"]["array"]) == ([1.75], [statistics.stdev([0, 1, 3, 3])])


def test_status_filters_and_shows_the_latest_metric(project, home):
    def names(*words):
        return [status["name"] for status in project.statuses(f"--experiments-dir={home}", *words)]

    assert len(names("--state=failed,finished", "--since=1d")) == 8
    assert names("--state=failed") == names("--since=2999-01-01") == []
    assert len(names("*_rerun")) == len(names("*_sweep/*")) == 4
    assert len(names("*_sweep/lr_2*")) == 2
    advice = project.call("status", f"--experiments-dir={home}", "*lr_2*", code=2).err
    assert len(names(advice.split("'")[1])) == 4
    assert "the states are" in project.call("status", "--state=done", code=2).err
    shown = project.call("status", home).out
    assert ("STARTED" in shown, "val/f1 13" in shown) == (True, True)


def test_a_note_is_shown_in_the_listings(project):
    project.launch(PLAIN)
    name = project.run().name
    project.call("note", name, "first")
    project.call("note", name, "lr=1 was\ntoo <b>high</b>")
    assert project.run().status["notes"] == ["first", "lr=1 was too <b>high</b>"]
    for command in (["status"], ["status", name], ["compare"]):
        assert "lr=1 was too <b>high</b>" in project.call(*command).out
    project.call("report")
    assert "too &lt;b&gt;high" in (project.path / "experiments/report.html").read_text()
    assert "(no notes)" in project.call("note", name, "--clear").out


def test_tab_completes_commands_and_runs(project):
    project.launch(PLAIN, "-m", "+x=1,2", "exp_suffix='a b'")
    sweep = project.run("a b")

    def completed(line):
        script = """eval "$(snaplaunch completion)"
        COMP_LINE=$1 COMP_POINT=${#1} COMP_WORDBREAKS='= '
        _snaplaunch; eval "printf '%s\\n' ${COMPREPLY[*]}" """
        env = project.env | {"PATH": project.path_with_python}
        return subprocess.check_output(
            ["bash", "-c", script, "-", line], cwd=project.path, env=env, text=True
        ).splitlines()

    assert completed("snaplaunch co") == ["compare", "completion"]
    assert (
        completed("snaplaunch logs -f po") == completed("snaplaunch launch resume=") == [sweep.name]
    )
    assert completed("snaplaunch exec x -- po") == [""]
    assert completed("snaplaunch logs po/x_2") == [f"po/{sweep.trials[1].name}"]
