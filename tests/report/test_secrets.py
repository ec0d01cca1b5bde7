"""Values from the environment are masked wherever a run is shown."""

import pytest

from snaplaunch.config.masking import Mask, is_named_like_a_secret
from snaplaunch.manage.logs import without_secrets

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


@pytest.mark.parametrize(
    ("key", "value", "shown"),
    [
        ("app.db.password", 1234, "***"),
        ("apiKey", ["a", "b"], "***"),
        ("script_args", ["--hf-token", "ab", "--lr", "1"], ["--hf-token", "***", "--lr", "1"]),
        ("script_args", ["+logger.api_key=ab"], ["+logger.api_key=***"]),
        ("script_args", "-v --comet_key 'a b' --token=c", "-v --comet_key '***' --token=***"),
        ("script_args", '--hub {"token":"ab"}', '--hub {"token":"***"}'),
        ("env.before_train_commands", ["export HF_TOKEN=ab"], ["export HF_TOKEN=***"]),
        ("script_args", ["--use_auth_token", "--lr", "1"], None),
        ("script_args", "--token_dropout 0.1 --pad_token <pad> --use_auth true", None),
        ("app.model.first_stage_key", "image", None),
        ("app.hub.token", None, None),
    ],
)
def test_a_value_under_a_name_like_a_secrets_is_masked(key, value, shown):
    assert Mask().value(key, value) == (shown or value)


def test_a_secret_that_was_typed_and_never_exported_is_masked(project):
    project.write("leaky.py", LEAKY)
    project.write("hub.yaml", "api_key: s3cret-old")
    project.commit()
    typed = ("script=leaky.py", "+hub.password=s3cret-1", "--", "--wandb_api_key", "s3cret-2")
    assert_masked(project.launch("print_only=true", *typed).text)
    assert "wandb_api_key is stored in the run folder" in project.launch(*typed, code=1).err
    project.write("hub.yaml", "api_key: s3cret-new")
    project.commit()
    project.launch("script=leaky.py", "exp_suffix=other", code=1)
    run, other = project.run(), project.run("other")
    for words in (["--csv"], ["--json"], []):
        assert_masked(project.call("compare", *words).out)
    for words in (["status", run.name], ["logs", run.name], ["diff", run.name, other.name]):
        assert_masked(project.call(*words).out)
    project.call("report")
    assert_masked((project.path / "experiments/report.html").read_text())
    assert (run.path / "experiment_config.yaml").stat().st_mode & 0o077 == 0


def test_a_log_is_masked_wherever_its_blocks_end():
    log = b"\xff " + "key s3crét, s3".encode()
    for cut in range(len(log)):
        blocks = without_secrets([log[:cut], log[cut:]], Mask(secrets=["s3crét"]))
        assert b"".join(blocks) == b"\xff key ***, s3"


def test_a_trial_is_not_named_after_a_secret(plan):
    trials = plan("script=plain.py", "-m", "+api_key=s3cret-1,s3cret-2", "+x=1,2").runs
    assert {trial.run.path.name.partition("-")[0] for trial in trials} == {"x_1", "x_2"}


def test_which_names_are_those_of_secrets():
    secrets = ["TOK", "HF_TOKEN", "WANDB_API_KEY", "PGPASSWORD", "aws_secret_access_key"]
    others = ["TOKENIZERS_PARALLELISM", "MAX_TOKENS", "PATH", "PWD", "KEYBOARD", "AUTHOR"]
    assert list(filter(is_named_like_a_secret, secrets + others)) == secrets
