import pytest

pytestmark = pytest.mark.slow

both = pytest.mark.parametrize("script", ["script=lit.py", "script=hf.py"])
CROSSED = "It resumes exactly: from step 6, 6 steps, with the end of an epoch and a validation,"


def edit(project, old, new, more=""):
    text = (project.path / "task.py").read_text()
    project.write("task.py", f"{text.replace(old, new)}\n{more}")


@both
def test_a_long_epoch_is_cut_short_and_the_kernels_are_deterministic(project, script):
    edit(
        project,
        "    number = next",
        "    assert torch.are_deterministic_algorithms_enabled()\n    number = next",
    )
    edit(project, "self.seen / 100", "OWN.random()", "OWN = random.Random()")
    output = project.call("rehearse", script, "--", "epochs=1", "size=4000").out
    assert CROSSED in output
    assert "  4: " not in output


@both
@pytest.mark.sampled("lit")
def test_state_that_no_resume_restores_is_found(project, script):
    edit(project, "self.seen / 100", "next(_here.own) / 100", "_here.own = itertools.count()")
    output = project.call("rehearse", script, "--", "size=400", code=1).out
    assert "It does not resume exactly. From step 6, it first differs at step 7, in model" in output


def test_lost_state_is_named_though_the_run_is_not_deterministic(project):
    noise = "np.random.default_rng().random() / 1000 + next(OWN)"
    edit(project, "self.seen / 100", noise, "OWN = (number / 100 for number in range(999))")
    output = project.call("rehearse", "script=hf.py", "--", "size=400", code=1).out
    assert "It is not deterministic: two resumes from step 6 first differ at step 7" in output
    assert "A resume would stop: task.OWN cannot be saved" in output
