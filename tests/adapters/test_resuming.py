"""Scripts for Lightning and transformers, stopped anywhere, against the same scripts left alone."""

import csv
import re

import pytest

pytestmark = pytest.mark.slow

LIT, HF = "script=lit.py", "script=hf.py"
ALONE = "script_adapter=null"
both = pytest.mark.parametrize("script", [LIT, HF])


def stop_and_go(project, lines, batches):
    """Train to the end, with a stop after so many batches of each attempt."""
    project.set("stop_after", batches)
    result, run = project.launch(*lines, code=143), project.run()
    for _ in range(20):
        assert "after training" not in result.text
        if (result := run.train_on()).code != 143:
            break
    assert result.code == 0, result.text
    return run


CASES = {
    "lightning": (LIT, "", 1, 1),
    "lightning on 3 ranks with workers": (LIT, "workers", 3, 4),
    "lightning with a generator and the best weights": (LIT, "generator best", 1, 3),
    "lightning by hand": (LIT, "manual", 1, 4),
    "transformers": (HF, "", 1, 1),
    "transformers on 3 ranks with workers": (HF, "workers", 3, 4),
    "transformers with early stopping and the best weights": (HF, "best epochs=9", 1, 3),
}


@pytest.mark.parametrize(("script", "words", "ranks", "batches"), CASES.values(), ids=CASES)
@pytest.mark.sampled("^(lightning|transformers)$")
def test_stops_change_neither_weights_nor_metrics(project, unbroken, script, words, ranks, batches):
    lines = (script, f"script_args='{words}'", f"procs_per_node={ranks}")
    run = stop_and_go(project, lines, batches)
    assert run.weights == unbroken(*lines, ALONE).weights
    assert run.steady_metrics == unbroken(*lines).steady_metrics
    attempts, status = run.attempts, run.status
    assert len(attempts) > 3
    assert [each["step"] for each in attempts[:-1]] == [each["start_step"] for each in attempts[1:]]
    assert (status["inexact"], status["caveats"], status["resume_check"]) == (False, [], "matched")
    assert "adapted Trainer." in run.log


@both
def test_status_and_compare_show_steps_and_metrics(project, unbroken, script):
    run = unbroken(script, "script_args=''", "procs_per_node=1")
    assert (run.status["step"], run.status["max_steps"]) == (9, 9)
    steps = [row["step"] for row in run.metrics]
    assert steps == sorted(set(steps))
    assert re.search(r"(val/|eval_)loss \(min\)", project.call("compare", run.path).out)


@both
@pytest.mark.sampled("lit")
def test_fast_is_another_name_for_exact(project, unbroken, script):
    run = stop_and_go(project, (script, "script_adapter=fast"), 3)
    assert run.weights == unbroken(script, "script_args=''", "procs_per_node=1", ALONE).weights


DATA = {
    "persistent workers": "script_args='workers=2 persistent'",
    "a stream": "script_args='stream steps=8'",
    "a stream in persistent workers": "script_args='stream steps=8 workers persistent'",
    "more than once": "script_args='fits=2 epochs=1'",
}


@both
@pytest.mark.parametrize("data", DATA)
@pytest.mark.sampled("^persistent workers.*lit|stream-.*hf|once.*hf")
def test_workers_streams_and_several_calls_are_exact(project, unbroken, script, data):
    run = stop_and_go(project, (script, DATA[data]), 4)
    assert run.weights == unbroken(script, DATA[data], ALONE).weights
    status = run.status
    assert (status["inexact"], status["caveats"], status["resume_check"]) == (False, [], "matched")


@both
def test_the_code_after_training_is_run_again_without_the_training(project, unbroken, script):
    project.set("hold")
    launch = project.start(script)
    run = project.run()
    run.wait_for((run.output / "final.safetensors").exists, "it has trained")
    launch.terminate()
    project.finish(launch, 143)
    project.unset("hold")
    project.set("stop_after", 1)
    project.launch(script, "resume=latest")
    whole = unbroken(script, "script_args=''", "procs_per_node=1")
    assert (run.weights, run.steady_metrics) == (whole.weights, whole.steady_metrics)


def test_a_finished_run_trains_on_when_its_end_is_moved(project, unbroken):
    lines = (LIT, "script_args=epochs=${training.max_steps}", "training.checkpoint_every=2")
    project.launch(*lines, "training.max_steps=1")
    assert "resuming at step 2" in project.launch("resume=latest", LIT, "training.max_steps=3").out
    assert project.run().weights == unbroken(LIT, "script_args=''", "procs_per_node=1").weights


@both
@pytest.mark.parametrize(
    ("kind", "fault"), [("node", "os.kill(os.getpid(), 9)"), ("hang", "time.sleep(600)")]
)
@pytest.mark.sampled("node.*lit|hang.*hf")
def test_a_lost_or_hung_rank_is_restarted_from_a_checkpoint_by_the_clock(
    project, unbroken, script, kind, fault
):
    project.set("fault", fault)
    lines = (script, "procs_per_node=2")
    project.launch(*lines, "training.checkpoint_minutes=0.00001", "recovery.hang_seconds=6")
    run, whole = project.run(), unbroken(*lines)
    first, second = run.attempts
    assert (first["failure"]["kind"], second["start_step"] > 0) == (kind, True)
    assert (run.weights, run.steady_metrics) == (whole.weights, whole.steady_metrics)


@both
def test_init_from_takes_over_a_checkpoint_or_its_weights(project, unbroken, script):
    project.set("stop_after", 5)
    project.launch(script, code=143)
    project.unset("stop_after")
    origin = f"init_from={project.run().name}"
    project.launch(script, origin, "exp_suffix=heir")
    whole = unbroken(script, "script_args=''", "procs_per_node=1")
    assert project.run("heir").weights == whole.weights
    project.launch(script, origin, "exp_suffix=tuned", "init_weights_only=true")
    tuned = project.run("tuned")
    assert (tuned.attempts[0]["start_step"], tuned.weights == whole.weights) == (0, False)
    assert "saved by a script" in project.refused(origin, "exp_suffix=ours")


def test_calls_that_begin_with_other_weights_start_over_and_take_no_others_state(project):
    text = (project.path / "hf.py").read_text()
    project.write("hf.py", text.replace("model = Net()", "task.torch.seed()\nmodel = Net()"))
    project.commit()
    lines = (HF, "script_args='fits=2 epochs=2'")
    project.set("stop_after", 12)
    project.launch(*lines, code=143)
    project.unset("stop_after")
    project.set("fault", "1 / 0")  # before it has saved anew
    assert "is set aside" in project.launch(*lines, "resume=latest", code=1).out
    project.launch(*lines, "resume=latest")
    assert [each["start_step"] for each in project.run().attempts] == [0, 0, 0]


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ((HF, "script_args=search"), "auto_find_batch_size"),
        ((LIT, "script_args=strategy=ddp_fork"), "processes of its own"),
        (("script=future.py",), "transformers 9.0 is beyond"),
    ],
)
def test_what_is_beyond_the_adapter_trains_as_it_would_alone(project, lines, reason):
    project.write("future.py", "import transformers\ntransformers.__version__ = '9.0'\nimport hf")
    project.commit()
    project.launch(*lines)
    run = project.run()
    assert (run.checkpoints, bool(run.weights)) == ([], True)
    assert reason in project.call("status", run.name).out


@pytest.mark.lengthy
def test_programs_of_one_shell_script_do_not_take_each_others_checkpoints(project, unbroken):
    project.write("both.sh", "python hf.py epochs=1\npython lit.py epochs=1\necho went on")
    project.commit()
    project.set("stop_after", 3)
    first = project.launch("script=both.sh", code=143)
    project.unset("stop_after")
    project.launch("script=both.sh", "resume=latest")
    assert "went on" not in first.out
    assert project.run().weights == unbroken(LIT, "script_args=epochs=1").weights


def test_ranks_that_have_drifted_apart_are_named(project):
    project.launch(LIT, "script_args=unsynced", "procs_per_node=3")
    assert "ranks hold different weights" in project.run().status["caveats"][0]


def test_lightnings_command_line_resumes_in_a_fixed_folder_and_keeps_its_csv(project):
    code = """
from lightning.pytorch.cli import LightningCLI
from lit import DataLoader, Model, Points
Model.train_dataloader = lambda self: DataLoader(Points(20), 4)
logger = {"class_path": "CSVLogger", "init_args": {"save_dir": "logs", "version": "one"}}
defaults = {"logger": logger, "max_epochs": 2, "log_every_n_steps": 1}
LightningCLI(Model, trainer_defaults=defaults, seed_everything_default=0)
"""
    project.write("cli.py", code)
    project.commit()
    run = stop_and_go(project, ("script=cli.py", "script_args=fit"), 6)
    files = sorted(run.path.glob("logs/*/one/metrics*.csv"), reverse=True)
    rows = [row for file in files for row in csv.DictReader(file.read_text().splitlines())]
    assert [int(row["step"]) for row in rows if row["train/loss_step"]] == list(range(10))


def test_a_trainer_that_leaves_ranks_unused_is_told_how_to_use_them(project):
    text = (project.path / "hf.py").read_text()
    project.write(
        "hf.py", f"import os, task\ndel os.environ['WORLD_SIZE'], os.environ['LOCAL_RANK']\n{text}"
    )
    project.commit()
    assert "each of the 2 ranks trains by itself" in project.launch(HF, "procs_per_node=2").out


def test_a_script_that_catches_the_stop_does_not_train_on(project):
    code = (
        "import runpy\ntry: runpy.run_path('hf.py')\nexcept BaseException: runpy.run_path('hf.py')"
    )
    project.write("stubborn.py", code)
    project.commit()
    lines = ("script=stubborn.py", "script_args=unseeded", "resume=latest")
    project.set("stop_after", 3)
    assert "after training" not in project.launch(*lines, code=143).out
    assert "Without its adapter" in project.refused(*lines, ALONE)
    project.unset("stop_after")
    assert "after training" in project.launch(*lines).out


def test_a_call_whose_last_step_was_saved_already_is_still_known_to_have_ended(project, unbroken):
    lines = (LIT, "script_args='fits=2 epochs=1 stream'", "training.checkpoint_every=1")
    run = stop_and_go(project, lines, 5)
    assert ("set aside" in run.log, run.weights) == (False, unbroken(*lines[:2], ALONE).weights)
