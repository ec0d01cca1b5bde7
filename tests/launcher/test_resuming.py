import shutil

import pytest
import torch

from snaplaunch.common.errors import Refusal
from tests.harness import PLAIN
from tests.launcher.stored import NO_CLONE, store

ORIGINAL = (
    PLAIN,
    "script_args=x",
    "training.lr=0.5",
    "+stamp=${now:%H%M%S%f}",
    "training.max_steps=30",
)


@pytest.fixture
def stopped(project, plan):
    return store(project, plan(NO_CLONE, *ORIGINAL))


def test_the_original_command_resumes_the_frozen_code_after_new_commits(project):
    project.set("fail_x")
    project.launch(*ORIGINAL, code=1)
    project.unset("fail_x")
    stopped = project.run()
    config = stopped.config
    project.write("plain.py", "raise SystemExit('new code')")
    project.write("configs/model/net.yaml", "name: net\nwidth: 1")
    project.commit()
    output = project.launch(*ORIGINAL, "resume=latest").out
    assert f"Resuming {stopped.name}" in output
    assert "The checkout differs" in output
    assert (stopped.status["state"], stopped.config) == ("finished", config)
    assert "Already finished" in project.launch(*ORIGINAL, "resume=latest").out


def test_latest_picks_the_newest_and_names_the_others(project, plan, stopped):
    project.commit()
    store(project, plan(*ORIGINAL))
    assert (
        plan(PLAIN, "resume=latest").notes[0]
        == f"Resuming {project.run().name}. Older runs of this experiment: {stopped.name}."
    )


def test_latest_with_no_such_run_starts_one_and_says_so_even_when_quiet(project, stopped):
    output = project.launch(PLAIN, "exp_suffix=defualt", "resume=latest", "quiet=true").out
    assert "so one is started. The nearest names are points_net_default" in output
    assert project.run("defualt").status["state"] == "finished"


def test_a_named_run_resumes_although_the_configs_are_broken(project, stopped):
    project.write("configs/config.yaml", "defaults: [snaplaunch\n")
    project.launch(f"resume={stopped.name[:12]}")
    assert stopped.status["state"] == "finished"


def test_resources_and_intervals_apply_and_are_recorded(project, stopped):
    project.launch(*ORIGINAL, "resume=latest", "procs_per_node=2", "training.val_every=3")
    assert (len(stopped.seen), stopped.config["training"]["val_every"]) == (2, 3)
    assert (
        "resumed with procs_per_node=2 training.val_every=3"
        in project.call("status", stopped.name).out
    )


@pytest.mark.parametrize(
    ("line", "difference"),
    [
        ("training.lr=0.1", "training.lr: 0.5 -> 0.1"),
        ("model=convnet", "model.width: 600 -> 32"),
        ("+new=1", r"new: \(absent\) -> 1"),
        ("script_args=y", "script_args: x -> y"),
    ],
)
def test_any_other_override_that_differs_is_refused(plan, stopped, line, difference):
    with pytest.raises(Refusal, match=f"(?s){difference}.*snaplaunch fork"):
        plan(f"resume={stopped.name}", line)


def test_an_override_that_agrees_with_the_frozen_config_is_fine(plan, stopped):
    assert plan(f"resume={stopped.name}", "training.lr=5e-1", "model=net", "training.seed=0").runs


def test_what_was_computed_from_a_resource_follows_it(project, plan):
    store(project, plan(PLAIN, NO_CLONE, "script_args='--x --ranks ${procs_per_node}'"))
    (run,) = plan("resume=points", "slurm=true", "print_only=true", "num_gpus=4").runs
    assert (run.spec.device, run.spec.arguments) == ("cuda", ["plain.py", "--x", "--ranks", "4"])


@pytest.mark.slow
def test_raising_max_steps_extends_a_finished_run_on_its_first_schedule(project):
    original = ["training.max_steps=12", "training.keep_checkpoints=1"]
    project.launch(*original)
    run = project.run()
    first = run.weights
    project.launch("resume=latest", "training.max_steps=24")
    assert run.checkpoints == [12, 24]
    assert (run.output / "final_at_12.safetensors").read_bytes() == first != run.weights
    assert [row["step"] for row in run.metrics] == list(range(1, 25))
    assert {row["train/lr"] for row in run.metrics[11:]} == {0.001}
    assert "Already finished, at step 24" in project.launch(*original, "resume=latest").out

    shutil.rmtree(run.output / "checkpoints")
    assert "holds no checkpoint now" in project.refused("resume=latest", "training.max_steps=30")


@pytest.mark.slow
def test_a_crash_is_continued_on_fixed_code_with_init_from(project, unbroken):
    good = (project.path / "toy.py").read_text()
    project.write(
        "toy.py",
        good.replace(
            "        if not self.training:",
            '        assert step() < 13, "a bug"\n        if not self.training:',
        ),
    )
    project.commit()
    project.launch(code=1)
    crashed = project.run()
    project.write("toy.py", good)
    project.commit()
    again = project.launch("resume=latest", code=1).out
    assert "The checkout differs" in again
    assert "a bug" in again

    project.launch(f"init_from={crashed.name}")
    fixed = project.run()
    assert fixed.weights == unbroken().weights
    assert [row["step"] for row in fixed.metrics] == list(range(11, 21))
    assert (
        f"started from {crashed.output}/checkpoints/step_10"
        in project.call("status", fixed.name).out
    )

    project.launch(
        f"init_from={crashed.name}",
        "exp_suffix=tuned",
        "training.lr=1e-4",
        "training.optimizer.betas=[0.5,0.6]",
    )
    state = torch.load(
        project.run("tuned").output / "checkpoints/step_20/state.pt", weights_only=True
    )
    (group,) = state["shared"]["optimizer"]["param_groups"]
    assert (list(group["betas"]), group["lr"]) == ([0.5, 0.6], pytest.approx(1e-5))


@pytest.mark.slow
def test_initial_weights_apply_once_and_then_the_runs_own_checkpoint_wins(
    project, unbroken, tmp_path
):
    source = unbroken()
    assert "leaves nothing to do" in project.refused(f"init_from={source.path}")
    project.launch(f"init_from={source.path}", "init_weights_only=true", "exp_suffix=whole")
    weights = shutil.copy(source.output / "final.safetensors", tmp_path)
    project.fault("model", "os.kill(os.getpid(), signal.SIGTERM)", step=7, once=True)
    project.launch(f"init_from={weights}", code=143)
    (tmp_path / "final.safetensors").unlink()
    project.launch("resume=latest")
    assert project.run().weights == project.run("whole").weights != source.weights


def test_init_from_says_what_a_folder_or_a_name_of_the_hub_lacks(project, plan):
    with pytest.raises(Refusal, match=r"(?s)no run of that name.*download it"):
        plan("init_from=distilbert/distilgpt2")
    project.write("saved/weights.pt", "PK")
    with pytest.raises(Refusal, match=r"(?s)holds no model\.safetensors.*Name the file"):
        plan("init_from=saved")
    for name in ("one", "two"):
        (project.path / "experiments" / name / ".snaplaunch").mkdir(parents=True)
    assert f"There is no run {project.path}/saved in" in project.refused(
        f"resume={project.path}/saved"
    )
    assert plan("init_from=saved/weights.pt").origins == [project.path / "saved/weights.pt"]


@pytest.mark.slow
def test_init_from_a_run_with_another_seed_gets_a_warning(plan, unbroken):
    lines = (f"init_from={unbroken().path}", "init_weights_only=true")
    (warning,) = plan(*lines, "training.seed=3").warnings
    assert plan(*lines, warning.split()[-1].rstrip(".")).warnings == []
