"""A script's #SBATCH header and its launcher lines give the run's resources."""

import pytest

from snaplaunch.common.errors import Refusal
from snaplaunch.config.job_files import JobFile

SRUN, TORCHRUN = "srun python train.py", "srun torchrun"


def read(folder, header, body=SRUN):
    lines = "".join(f"#SBATCH {line}\n" for line in header)
    (folder / "job.sbatch").write_text(f"#!/bin/bash\n{lines}{body}\n")
    return JobFile.read(folder / "job.sbatch", folder)


HEADERS = {
    "-N2 -t 5 -pgpu -J 'a b' # -q high": {
        "nodes": "2",
        "time": "5",
        "partition": "gpu",
        "job-name": "a b",
    },
    "--time 1:00:00 --exclusive --mem=0": {"time": "1:00:00", "exclusive": "", "mem": "0"},
    "--part=a --tasks-per-node 2 -c\t4#cores": {
        "partition": "a",
        "ntasks-per-node": "2",
        "cpus-per-task": "4",
    },
    '--comment="a # b" -t 1 -t 2': {"comment": "a # b", "time": "2"},
    "--mail-type=begin --mail-type end": {"mail-type": "begin,end"},
}


@pytest.mark.parametrize(("line", "options"), HEADERS.items())
def test_options_are_read_in_each_of_their_forms(tmp_path, line, options):
    assert read(tmp_path, [line]).header == options


def test_only_the_lines_that_sbatch_reads_count(tmp_path):
    comments = "\n  # why\n##SBATCH -t 1\n# SBATCH -t 2\n #SBATCH -t 3"
    body = f"{comments}\n#SBATCH--mem=1G\nset -e\n#SBATCH -t 4"
    file = read(tmp_path, ["-t 9"], body)
    assert file.header == {"time": "9", "mem": "1G"}
    assert "line 10" in " ".join(file.notes(1))


@pytest.mark.parametrize(
    ("header", "body", "shape"),
    [
        ("-N2 --ntasks-per-node=4 --gres=gpu:4 -c3", SRUN, (2, 4, 4, 12)),
        ("-n4 --ntasks-per-node=2 --gpus-per-task=v100:1", SRUN, (2, 2, 2, None)),
        ("-N2 -G8 --ntasks-per-gpu=1", SRUN, (2, 4, 4, None)),
        ("-N2-4 --gpus-per-node=2", SRUN, (2, 1, 2, None)),
        ("--gres=gpu:v100:4 -c8", f"{TORCHRUN} --nproc_per_node=$SLURM_GPUS_ON_NODE", (1, 4, 4, 8)),
        ("-N2", f"N=3\n{TORCHRUN} \\\n --nproc-per-node ${{N}} a.py", (2, 3, 0, None)),
        (
            "-N2",
            "G=2\nT=$(($SLURM_NNODES * G))\naccelerate launch --num_processes $T",
            (2, 2, 0, None),
        ),
        ("-t5", "accelerate launch --config_file two.yaml a.py", (1, 2, 0, None)),
        ("-t5", "srun bash inner.sh", (1, 3, 0, None)),
        ("-n8 --gres=gpu:2", "python a.py # no srun\necho or torchrun", (1, 1, 2, 8)),
        ("-n2 --ntasks-per-gpu=2 --gres=gpu:1", SRUN, (1, 2, 1, None)),
        ("--gres=gpu:4", "deepspeed a.py", (1, 1, 4, None)),
    ],
)
def test_the_header_and_the_launcher_line_give_the_shape(project, plan, header, body, shape):
    project.write("two.yaml", "num_processes: 2\n")
    project.write("inner.sh", "torchrun --nproc_per_node 3 a.py\n")
    read(project.path, [header], body)
    (planned,) = plan("script=job.sbatch", "slurm=true", "print_only=true").runs
    spec, cpus = planned.spec, planned.config.settings.sbatch_args.get("cpus_per_task")
    assert (spec.nodes, spec.ranks_per_node, spec.gpus_per_node, cpus) == shape


def test_a_profile_and_typed_keys_win_over_the_header_but_blank_ones_do_not(project, plan):
    profile = "slurm: true\nsbatch_args: {partition: ours, account: null, mem_per_cpu: 1G}"
    project.write("configs/env/site.yaml", f"# @package _global_\n{profile}")
    read(project.path, ["-p theirs -A lab --mem=8G -t 9 -q low --gres=gpu:v100:4,tmp:5 -n4"])
    typed = (
        "env=site",
        "print_only=true",
        "num_gpus=2",
        "sbatch_args.time=20",
        "sbatch_args.qos=null",
    )
    options = plan("script=job.sbatch", *typed).runs[0].spec.slurm.sbatch_options
    wanted = {"partition": "ours", "account": "lab", "time": "20", "gres": "tmp:5,gpu:v100:2"}
    assert wanted.items() <= options.items()
    assert not {"mem", "qos"} & options.keys()


def test_print_only_shows_what_was_taken_and_names_our_options_once(project):
    read(project.path, ["-t 9 -o a.log", "--signal=B:USR1@60 --requeue"], f'{SRUN} "$@"')
    out = project.launch(
        "script=job.sbatch", "slurm=true", "print_only=true", "-m", "--", "-a", "1,2"
    ).out
    assert "From job.sbatch: num_nodes=1 num_gpus=0 sbatch_args.time=9 procs_per_node=1" in out
    assert out.count("--output, --signal, --requeue") == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-a 1-3", "-m -- --seed"),
        ("hetjob", "heterogeneous"),
        ("-d afterok:5", "after_run"),
        ("--job-name=two words", "line 2: sbatch cannot read 'words'"),
        ("\u2013time=5", "sbatch cannot read"),
        ("--comment='open", "line 2: No closing quotation"),
        ("-t", "needs a value"),
        ("-N two", "takes a number"),
        ("-N2 -n3", "3 tasks on 2 nodes"),
    ],
)
def test_what_a_run_cannot_have_is_refused(tmp_path, line, message):
    with pytest.raises(Refusal, match=message):
        read(tmp_path, [line]).settings({})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_no_shell_reads_is_refused(tmp_path, encoding):
    (path := tmp_path / "job").write_text("#!/bin/bash\n#SBATCH -t 5\n", encoding)
    with pytest.raises(Refusal, match="byte order mark"):
        JobFile.read(path, tmp_path)


def test_a_count_or_arguments_that_the_script_would_ignore_are_refused(project, plan):
    read(project.path, ["-t 5"], "torchrun --nproc_per_node=2 a.py")
    with pytest.raises(Refusal, match="add procs_per_node=2"):
        plan("script=job.sbatch", "procs_per_node=3")
    with pytest.raises(Refusal, match="does not pass its arguments on"):
        plan("script=job.sbatch", "--", "--lr", "1")
    read(project.path, ["-t 5"], "srun -l --container-image=a.sqsh python a.py")
    with pytest.raises(Refusal, match="Move it to srun_args"):
        plan("script=job.sbatch")


def test_slurm_gives_a_run_the_job_that_it_gives_the_file(project, cluster):
    header = [
        "-N2 --ntasks-per-node 2 -c3 # twelve",
        "-t 1:30 --gres gpu:v100:2",
        "--mem 2G -Cib -J 'a b'",
    ]
    read(project.path, [*header, "--begin=now+1hour"])
    project.commit()
    theirs = cluster.call("sbatch", "--parsable", str(project.path / "job.sbatch")).strip()
    project.launch("script=job.sbatch", "slurm=true")
    columns = "--format=%D %C %l %m %f %j"
    asked = [
        cluster.call("squeue", "-h", columns, "-j", job) for job in (theirs, *project.run().job_ids)
    ]
    assert asked[0].split() == asked[1].split() == ["2", "12", "2:00", "2G", "ib", "a", "b"]
    read(project.path, ["-p theirs"])
    assert "From job.sbatch: " in project.refused("script=job.sbatch", "slurm=true", "exp_suffix=b")
