"""Run folders that earlier releases wrote. See docs/run-folder.md before touching a fixture."""

import subprocess

import pytest
import safetensors.torch
import torch

from tests.harness import ROOT

FIXTURES = sorted(ROOT.glob("tests/fixtures/format_*.tar.gz"))


@pytest.mark.slow
@pytest.mark.parametrize("archive", FIXTURES, ids=lambda path: path.name)
def test_a_run_of_an_earlier_release_is_listed_and_resumed(project, archive):
    (project.path / "experiments").mkdir()
    subprocess.run(["tar", "-xzf", archive], cwd=project.path / "experiments", check=True)
    (status,) = project.statuses()
    assert (status["state"], status["step"], status["max_steps"]) == ("interrupted", 7, 12)
    for command in ("logs", "verify", "compare", "report"):
        project.call(command, status["name"])

    assert "resuming from step 7" in project.launch(f"resume={status['name']}").out
    run = project.run("fixture")
    assert [row["step"] for row in run.metrics] == list(range(1, 13))
    resumed, unbroken = (
        safetensors.torch.load_file(run.output / f"{name}.safetensors")
        for name in ("final", "unbroken")
    )
    torch.testing.assert_close(resumed, unbroken)  # another machine may round differently

    project.launch(f"init_from={run.output}/checkpoints/step_7", "model.width=8", "exp_suffix=heir")
    assert project.run("heir").metrics[0]["step"] == 8
