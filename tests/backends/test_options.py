import shlex

import pytest

from snaplaunch.backends.launching import backend_for
from snaplaunch.backends.preview import preview
from snaplaunch.common.errors import Refusal
from snaplaunch.slurm.options import seconds, warning_lead


@pytest.fixture
def sbatch(plan):
    """Return the sbatch lines that `print_only` shows, without a cluster."""

    def sbatch(*lines):
        planned = plan("slurm=true", "print_only=true", *lines)
        shown = preview(planned, backend_for(planned).commands)
        return [shlex.split(line) for line in shown if line.startswith("  sbatch ")]

    return sbatch


def test_the_lines_of_a_chain(project, sbatch):
    name = f"points_net_default-{project.commit()}"
    run = f"{project.path}/experiments/{name}"
    lines = sbatch(
        "job_sequence_length=3", "num_nodes=2", "num_gpus=4", "sbatch_args.time=12:00:00"
    )
    assert lines[2] == [
        *(
            "sbatch",
            "--parsable",
            "--hold",
            f"--job-name={name}",
            "--nodes=2",
            "--ntasks-per-node=1",
        ),
        *("--cpus-per-task=16", "--gres=gpu:4", "--time=12:00:00", "--signal=B:USR1@120"),
        *(f"--chdir={run}", f"--output={run}/slurm_2.log", "--open-mode=append", "--export=ALL"),
        "--dependency=afterany:JOB1:JOB2",
        *(f"{run}/.snaplaunch/code/snaplaunch/infra/slurm_job_proxy.sh", run, "0"),
    ]


def test_any_option_passes_through_and_null_removes_one(sbatch):
    given = [
        "never_heard-of=x",
        "exclusive=true",
        "mem=0",
        "gres=gpu:a100",
        "job-name=null",
        "constraint=a|b",
    ]
    (line,) = sbatch("env=cluster", "num_gpus=2", *(f"sbatch_args.{option}" for option in given))
    assert {
        "--never-heard-of=x",
        "--exclusive",
        "--mem=0",
        "--gres=gpu:a100:2",
        "--constraint=a|b",
    } < set(line)
    assert not [word for word in line if word.startswith(("--job-name", "--partition"))]


def test_use_qos_takes_the_account_from_the_environment(sbatch, monkeypatch):
    monkeypatch.delenv("PRIORITY_BOOST_ACC", raising=False)
    with pytest.raises(Refusal, match="PRIORITY_BOOST_ACC"):
        sbatch("use_qos=true")
    monkeypatch.setenv("PRIORITY_BOOST_ACC", "boost")
    assert "--account=boost" in sbatch("use_qos=true")[0]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("sbatch_args.ntasks=8", "clashes"),
        ("sbatch_args.dep=afterok:1", "clashes with how snaplaunch handles --dependency"),
        ("srun_args.output=x", "clashes"),
        ("sbatch_args.time=1h", "not a Slurm time"),
        ("sbatch_args.time=2 signal_lead_seconds=60", "does not fit"),
        ("sbatch_args.mem=1G sbatch_args.mem_per_gpu=1G", "only one of"),
        ("sbatch_args.gres=gpu:2 num_gpus=4", "Make them agree"),
        ("executor=submitit job_sequence_length=2", "max_num_timeout"),
    ],
)
def test_options_that_cannot_work_are_refused(sbatch, lines, message):
    with pytest.raises(Refusal, match=message):
        sbatch(*lines.split())


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        ("90", 5400),
        ("24:00", 1440),
        ("1:30", 120),
        ("1-0", 86400),
        ("1-2:30", 95400),
        ("12:00:00", 43200),
        ("0", None),
    ],
)
def test_a_time_is_read_as_slurm_reads_it(limit, expected):
    assert seconds(limit) == expected


def test_the_default_lead_adapts_to_a_short_limit():
    assert [warning_lead(None, limit) for limit in (None, 3600, 180, 120)] == [120, 120, 60, 30]
