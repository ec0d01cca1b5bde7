"""A script's flags are settings: they are swept, shown and inherited by name."""

import json

import pytest

import snaplaunch
from snaplaunch.config import flags
from tests.job.test_scripts import script

LOGS = """
import argparse, snaplaunch
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
parser.add_argument("--seed", type=int, default=0)
given = parser.parse_known_args()[0]
snaplaunch.log({"val/loss": given.lr + given.seed}, 1)
"""


def test_flags_are_read_in_their_usual_forms():
    words = (
        "cfg.py --lr 1e-3 --batch-size=8 -j 2 --amp --bias -1 --size 3 4 data a.b=007 --t x --t y"
    )
    assert flags.settings_in(words.split()) == {
        **{
            "args.1": "cfg.py",
            "args.lr": 0.001,
            "args.batch_size": 8,
            "args.j": 2,
            "args.amp": True,
        },
        **{
            "args.bias": -1,
            "args.size": [3, 4],
            "args.2": "data",
            "args.a.b": "007",
            "args.t": ["x", "y"],
        },
    }


@pytest.mark.parametrize("text", ["[1,2]", "(0.9,0.95)", '{"a":1,"b":2}', "a, b", "0,", "'0,1'"])
def test_a_comma_that_is_no_separator_stays(text):
    assert flags.split_sweeps(["--a", text]) == (["--a", text], [])


@pytest.mark.parametrize(
    ("old", "new", "merged"),
    [
        ("a --lr 1 --n=2 b", "--n 3 --lr=4 --x", "a --lr 4 --n=3 b --x"),
        ("--t a --t b", "--t c", "--t a --t b --t c"),
        ("data --amp", "other --no-amp", "data --amp other --no-amp"),
    ],
)
def test_a_new_flag_takes_the_place_of_an_old_one(old, new, merged):
    assert flags.merged_words(old.split(), new.split()) == merged.split()


def test_each_trial_gets_its_values_as_they_were_typed_and_in_their_places(plan):
    words = ["--lr", "1e-3,0.10", "train", "--id=007,a\\,b", "--gpus", "0\\,1", "--set", "x=1,2"]
    runs = plan("script=plain.py", "-m", "sweep.zip=[id,set]", "--", *words).runs
    assert [" ".join(run.spec.arguments[1:]) for run in runs] == [
        f"--lr {lr} train --id={name} --gpus 0,1 --set x={x}"
        for name, x in (("007", 1), ("a,b", 2))
        for lr in ("1e-3", "0.10")
    ]
    assert runs[0].run.path.name.startswith("id_007-lr_0.001-set_x_1-")


def test_a_flag_is_drawn_from_an_interval_and_only_a_sweep_splits(plan):
    runs = plan("script=plain.py", "sweep.trials=3", "--", "--n", "int(interval(10,99))").runs
    assert len({int(run.spec.arguments[2]) for run in runs} & {*range(10, 100)}) == 3
    assert plan("script=plain.py", "--", "--n", "1,2").runs[0].spec.arguments[1:] == ["--n", "1,2"]


def test_flags_are_columns_and_a_sweep_over_them_grows(project):
    line = script(project, LOGS)
    long = ["--note", "x" * 60]
    project.launch(line, "-m", "--", *long, "--lr", "0.1,0.2", "--seed", "1,2")
    sweep = project.run("sweep")
    project.launch(f"resume={sweep.name}", "-m", "--", "--lr", "0.3", "--seed", "1,2")
    assert len(sweep.trials) == 6
    groups = json.loads(project.call("compare", "--json", "--over", "seed").out)
    assert [(group["settings"], round(group["mean"], 3)) for group in groups] == [
        ({"args.lr": lr}, lr + 1.5) for lr in (0.1, 0.2, 0.3)
    ]
    assert set(snaplaunch.load_runs(sweep.path)[0].settings) == {"args.lr", "args.seed"}
    project.launch(line, "script_adapter=null", "--", "--lr", "1", "--note", "y" * 60)
    wide, narrow = (project.call("compare", env={"COLUMNS": n}).out for n in ("300", "110"))
    assert wide.split()[4:7] == ["args.lr", "args.seed", "args.note"]
    assert "script_" not in wide.partition("\n")[0]
    assert max(map(len, narrow.splitlines())) <= 110
    assert "No room for args.note" in narrow


def test_other_flags_get_a_name_of_their_own_which_the_same_flags_find_again(project):
    line = script(project, LOGS)
    for lr in "12":
        project.launch(line, "--", "--seed", "0", "--lr", lr)
    first, second = sorted(project.statuses(), key=lambda status: status["launched"])
    assert (first["name"][:18], second["name"][:16]) == ("points_net_default", "points_net_lr_2_")
    again = "--", "--seed", "0", "--lr", "2"
    assert f"{second['name']} already exists" in project.refused(line, *again)
    assert f"Resuming {second['name']}" in project.launch(line, "resume=latest", *again).out


def test_a_secret_in_a_flag_is_masked(project):
    line = script(project, LOGS)
    for number in "12":
        typed = f"script_args=--lr {number} --id ${{oc.env:ID}}", f"exp_suffix={number}"
        project.launch(
            line, *typed, "--", "--api_key", f"key{number}abc", env={"ID": f"id{number}"}
        )
    (run, _) = json.loads(project.call("compare", "--json").out)
    assert run["settings"] == {"args.lr": 1, "args.id": "***", "args.api_key": "***"}
