"""`snaplaunch rehearse`."""

import pytest

from tests.harness import PLAIN
from tests.job.test_scripts import script

pytestmark = pytest.mark.slow

LOOP = """
import itertools, random, sys, time, numpy as np, snaplaunch, torch
from torch.utils.data import DataLoader
fault = sys.argv[1]
early = torch.nn.Linear(4, 1)
with snaplaunch.Session() as session:
    model = session.parallel(early if fault == "no seed" else torch.nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters())
    decay = torch.optim.lr_scheduler.StepLR(optimizer, 100 if fault == "slow scheduler" else 2)
    session.register(model=model, optimizer=optimizer)
    if "scheduler" not in fault:
        session.register(decay=decay)
    data = torch.randn(400, 4)
    if fault == "loader":
        batches = iter(DataLoader(data, 4, shuffle=True))
    else:
        batches = session.batches(data, 4)
    noise = torch.Generator().manual_seed(0)
    own = np.random.default_rng(0)
    count = 0
    for step in session.steps():
        count += 1
        scale = {
            "generator": lambda: torch.rand(1, generator=noise),
            "numpy": own.random,
            "unseeded": lambda: np.random.default_rng().random(),
            "variable": lambda: count,
            "crash": lambda: 1 / (not session.resumed),
        }.get(fault, random.random)()
        optimizer.zero_grad()
        (model(next(batches)) - scale).square().mean().backward()
        optimizer.step()
        if fault != "idle scheduler":
            decay.step()
"""


def scratch(project):
    return list(project.path.glob("experiments/.scratch/r*"))


def test_the_built_in_loop_resumes_exactly_and_nothing_is_left(project):
    project.write("toy.py", (project.path / "toy.py").read_text() + "# not committed")
    output = project.call("rehearse", "procs_per_node=2", "training.num_workers=1").out
    assert "It resumes exactly: from step 6, 6 steps, with a validation, gave the same" in output
    assert "  2: " in output
    assert "  3: " not in output
    assert (scratch(project), project.statuses()) == ([], [])


FINDINGS = {
    "scheduler": "differs at step 4, in optimizer (param_groups/0/lr)",
    "slow scheduler": "A resume would stop: decay (StepLR) is not registered",
    "idle scheduler": "A later resume would stop: decay (StepLR) is not registered.",
    "generator": "A resume would stop: noise (Generator) is not registered",
    "numpy": "A resume would stop: own (Generator) is not registered",
    "variable": "Likely cause: count changed, and is not saved.",
    "unseeded": "It is not deterministic: two resumes from step 3 first differ at step 4",
    "crash": "It failed as it resumed.",
}


@pytest.mark.parametrize("fault", ["loader", "no seed"])
def test_a_plain_loader_and_weights_from_before_the_session_pass(project, fault):
    output = project.call(
        "rehearse", script(project, LOOP), "training.max_steps=6", "--", fault
    ).out
    assert "It resumes exactly" in output


@pytest.mark.parametrize("fault", FINDINGS)
@pytest.mark.sampled("generator|variable|crash|idle")
def test_each_cause_is_named_and_no_other(project, fault):
    output = project.call(
        "rehearse", script(project, LOOP), "training.max_steps=6", "--", fault, code=1
    ).out
    assert FINDINGS[fault] in output
    assert output.count("Likely cause") == (fault in ("variable", "unseeded"))
    assert "attempt 0" in project.follow(output).out


def test_it_is_one_short_job_on_slurm(project, cluster):
    chain = ("slurm=true", "job_sequence_length=9", "sbatch_args.time=600")
    shown = project.call("rehearse", *chain, "print_only=true").out
    assert (shown.count("sbatch "), "--time=30 " in shown) == (1, True)
    line = script(project, LOOP)
    output = project.call("rehearse", line, *chain, "training.max_steps=4", "--", "none").out
    assert "It resumes exactly: from step 2, 2 steps" in output
    assert (cluster.queue(), scratch(project)) == ({}, [])


def test_what_cannot_be_rehearsed_is_told_so(project):
    result = project.call("rehearse", PLAIN, code=1)
    assert "will run to its end" in result.out
    assert "needs the built-in loop" in result.out
    assert "one value" in project.call("rehearse", "-m", "training.lr=1,2", code=2).err
    assert "too few steps" in project.call("rehearse", "training.max_steps=1", code=1).out


def test_a_program_whose_loop_is_in_an_installed_library_is_rehearsed(project, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "mylib.py").write_text(LOOP)
    project.write("entry.py", "import mylib")
    line = ("script=entry.py", f"env.variables.PYTHONPATH={tmp_path}/site", "training.max_steps=4")
    assert "It resumes exactly" in project.call("rehearse", *line, "--", "none").out
