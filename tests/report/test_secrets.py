"""Values from the environment are masked wherever a run is shown."""

import pytest

from snaplaunch.config.masking import is_named_like_a_secret

SECRET = "it's\\a-s3cret"
ENVIRONMENT = {"HUB_TOKEN": SECRET, "HOST_NAME": "db.internal"}
LEAKY = "import sys\nraise ValueError([word.rpartition('=')[2] for word in sys.argv[1:]])"


@pytest.fixture
def lines(project):
    project.write("leaky.py", LEAKY)
    project.write(
        "args.yaml", "script_args: ['--token=${oc.env:HUB_TOKEN}', '--at=${oc.env:HOST_NAME}']"
    )
    project.commit()
    return "script=leaky.py", "config_file=args.yaml"


def assert_masked(text):
    assert "***" in text
    assert "s3cret" not in text
    assert "db.internal" not in text


def test_print_only_masks_them_and_warns_that_a_secret_would_be_stored(project, lines):
    options = ("slurm=true", "sbatch_args.comment=for-${oc.env:HOST_NAME}", "print_only=true")
    result = project.launch(*lines, *options, env=ENVIRONMENT)
    assert_masked(result.text)
    assert "warning: the value of HUB_TOKEN is stored in the run folder" in result.err


def test_they_stay_masked_for_a_reader_who_lacks_the_variables(project, lines):
    sweep = ("-m", "env.variables.API_KEY=s3cret-1,s3cret-2")
    assert_masked(project.launch(*lines, *sweep, env=ENVIRONMENT, code=1).text)
    trials = project.run("sweep").trials
    project.launch(f"resume={trials[0].path}", "env.variables.NEW=s3cret-3", code=1)
    for command in (["status"], ["status", "--json"], ["status", trials[0].path], ["compare"]):
        assert_masked(project.call(*command).out)
    assert_masked(project.call("diff", trials[0].path, trials[1].path).out)
    project.call("report")
    assert_masked((project.path / "experiments/report.html").read_text())
    assert (trials[0].path / "experiment_config.yaml").stat().st_mode & 0o077 == 0


def test_a_secret_that_the_shell_expanded_is_masked_too(project):
    line = "script_args=--token=s3cret-value"
    result = project.launch("script=plain.py", line, "print_only=true", env={"TOK": "s3cret-value"})
    assert_masked(result.text)


def test_the_runs_own_path_stays_readable(project, tmp_path):
    lines = ("script=plain.py", "experiments_dir=${oc.env:SCRATCH}/runs", "print_only=true")
    shown = project.launch(*lines, env={"SCRATCH": str(tmp_path)}).out
    assert f"bash {tmp_path}/runs/points_net_default-" in shown


def test_which_names_are_those_of_secrets():
    secrets = ["TOK", "HF_TOKEN", "WANDB_API_KEY", "PGPASSWORD", "aws_secret_access_key"]
    others = ["TOKENIZERS_PARALLELISM", "MAX_TOKENS", "PATH", "PWD", "KEYBOARD", "AUTHOR"]
    assert list(filter(is_named_like_a_secret, secrets + others)) == secrets
