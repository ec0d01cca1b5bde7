import pytest

from snaplaunch.common.errors import Refusal
from snaplaunch.config.overrides import as_word
from tests.harness import ROOT

LOG_RATES = "training.lr=tag(log,interval(1e-5,1e-2))"


def names(plan):
    return [planned.run.path.name for planned in plan.runs]


def values(plan, key):
    return [planned.config.tree["training"][key] for planned in plan.runs]


def test_a_grid_crosses_values_groups_and_ranges(plan):
    grid = plan("training.lr=1e-3,3e-4", "-m", "model=net,gpt", "training.seed=range(3)")
    settings = [planned.config.settings for planned in grid.runs]
    assert (
        len({(trial.training.lr, trial.model.name, trial.training.seed) for trial in settings})
        == 12
    )
    assert {planned.run.path.parent for planned in grid.runs} == {grid.root.trials}


def test_a_trials_name_ignores_order_and_spelling(plan):
    first = names(plan("-m", "training.lr=1e-3,1", "training.seed=0,1"))
    second = names(plan("-m", "training.seed=range(2)", "training.lr=1.0,0.001,0.0010"))
    assert sorted(first) == sorted(second)
    assert first[0].startswith("lr_0.001-seed_0-")


def test_random_search_is_seeded_distinct_and_keeps_its_earlier_trials(plan):
    few, more = (plan(f"sweep.trials={n}", LOG_RATES, "training.seed=range(1000)") for n in (5, 20))
    rates = values(more, "lr")
    assert names(more)[:5] == names(few)
    assert len(set(rates)) == 20
    assert 1e-5 <= min(rates) < 1e-4 < 1e-3 < max(rates) <= 1e-2
    assert values(plan("sweep.trials=5", "sweep.seed=1", LOG_RATES), "lr") != rates[:5]


def test_a_small_space_is_drawn_whole_and_no_more(plan):
    assert sorted(values(plan("sweep.trials=50", "training.seed=1,2,3"), "seed")) == [1, 2, 3]


def test_a_series_crosses_with_the_command_line_which_wins(project, plan):
    project.write(
        "study.yaml",
        "common_args: {training.lr: 0.5, training.patience: 2}\n"
        "experiments:\n  base:\n  slow: [training.lr=0.1]\n"
        "  wide: {model: {width: 8}, training.patience: 9}\n",
    )
    series = plan("series=study.yaml", "training.seed=1,2", "sweep.only=[base,slow]")
    assert values(series, "lr") == [0.5, 0.5, 0.1, 0.1]
    assert series.root.path.name.startswith("points_net_study-")
    assert values(plan("series=study.yaml"), "patience") == [2, 2, 9]
    assert values(plan("series=study.yaml", "training.patience=4"), "patience") == [4, 4, 4]


def test_the_shipped_series_composes(plan):
    series = plan(f"series={ROOT}/examples/series.yaml")
    assert (
        len({repr(planned.config.tree["model"]) for planned in series.runs}) == len(series.runs) > 1
    )


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (
            "-m dataset=points,pydoc,shakespeare training.seed=1,2",
            "In the trial dataset=shakespeare training.seed=1:\ndataset.path has no value",
        ),
        ("-m script=plain.py,wrong.py", "In the trial script=wrong.py:\nThere is no script"),
        ("-m training.seed=range(1000000000)", "1,000,000,000 trials, over the limit of 10,000"),
        ("-m training.lr=interval(0,1)", "sweep.trials=20"),
        ("-m slurm=true,false", "slurm cannot differ"),
        ("-m training.seed=1,2 training.seed=3,4", "swept twice"),
        ("sweep.trials=3", "needs something to draw"),
    ],
)
def test_a_bad_sweep_is_refused_whole(plan, lines, message):
    with pytest.raises(Refusal, match=message):
        plan(*lines.split())


def test_a_range_of_floats_names_the_trials_that_a_list_would(plan):
    assert names(plan("-m", "training.lr=range(0.1,0.45,0.1)")) == names(
        plan("-m", "training.lr=0.1,0.2,0.3,0.4")
    )


def test_a_sweep_that_never_reaches_the_script_gets_a_warning(plan):
    lines = ["-m", "script=plain.py", "training.lr=0.1,0.2"]
    assert "the very same command" in plan(*lines).warnings[0]
    assert plan(*lines, "script_args=${training.lr}").warnings == []


def test_each_trial_has_the_config_that_it_would_have_alone(project, plan):
    project.write(
        "configs/snaplaunch_hooks.py",
        "from omegaconf import OmegaConf\n"
        "register = getattr(OmegaConf, 'register_new_resolver', OmegaConf.register_resolver)\n"
        "register('twice', lambda x: 2 * x, use_cache=True, replace=True)\n",
    )
    fixed = ("+double='${twice:${training.lr}}'", "+label=${word}-${training.max_steps}")
    axes = ("training.lr=1,0.5", "+word=a,'7',7,null,'${training.lr}'", "training.max_steps=5,6")
    trials = plan(*fixed, "-m", *axes).runs
    assert len(trials) == 20
    for trial in trials:
        words = [
            as_word(override.prefix + override.key, override.value)
            for override in trial.new.recipe.overrides
        ]
        assert plan(*words).runs[0].config.tree == trial.config.tree
