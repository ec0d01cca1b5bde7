import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("script", ["lit.py", "hf.py"])
@pytest.mark.sampled("lit")
def test_both_adapters_pass_a_rehearsal(project, script):
    assert (
        "It resumes exactly" in project.call("rehearse", f"script={script}", "--", "epochs=2").out
    )


def test_a_generator_that_no_module_holds_is_named(project):
    text = (project.path / "task.py").read_text().replace("self.seen / 100", "OWN.random()")
    project.write("task.py", f"{text}\nOWN = random.Random(0)")
    output = project.call("rehearse", "script=hf.py", "--", "epochs=2", code=1).out
    assert "the generator random.Random `OWN` is not saved. Draw from" in output
    assert output.count("Likely cause") == 1
