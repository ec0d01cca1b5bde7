"""A job file runs once, and its srun, torchrun and accelerate lines start the run's ranks."""

import json
import os
import re
import signal
import sys

import pytest

from tests.backends.test_chain import drain
from tests.harness import ROOT
from tests.job.test_shell_scripts import SLOW_SAVER, shell

LOOPS = (ROOT / "tests/programs/loops.py").read_text()
SHAPE = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
LINES = {
    "srun": "srun -l --cpu-bind none python plain.py a",
    "torchrun": "torchrun --standalone --nproc_per_node=2 plain.py a",
    "module": "srun bash -c 'python -m torch.distributed.run --node_rank $SLURM_PROCID "
    "--nproc-per-node 2 plain.py a' 2>&1 | tee log.txt",
    "accelerate": "srun accelerate launch --num_processes 2 --mixed_precision bf16 plain.py a",
}


def job(project, body, header="-t 10"):
    project.env["PATH"] = project.path_with_python
    return shell(project, f"#!/bin/bash\n#SBATCH {header}\n{body}\n", "job.sbatch")


def shapes(run):
    return sorted(tuple(seen["env"].get(name) for name in SHAPE) for seen in run.seen)


@pytest.mark.parametrize("name", LINES)
def test_a_launcher_line_starts_the_ranks_and_the_other_lines_run_once(project, name):
    before = "set -eu\nmkdir once\ncd once\nln -s ../plain.py\nexport MINE=$RANDOM MASTER_PORT=x"
    after = "echo $SLURM_JOB_ID $(scontrol show hostnames $SLURM_JOB_NODELIST) >> after"
    tasks = "-n 2" if name == "srun" else "-n 1"
    project.launch(job(project, f"{before}\n{LINES[name]}\n{after}", tasks))
    run = project.run()
    assert shapes(run) == [("0", "0", "2"), ("1", "1", "2")]
    (alike,) = {(s["cwd"], *s["argv"], s["env"]["MINE"], s["env"]["MASTER_PORT"]) for s in run.seen}
    assert (alike[:2], alike[3].isdigit()) == ((str(run.path / "once"), "a"), True)
    assert (run.path / "once/after").read_text() == "0 localhost\n"
    precisions = {seen["env"].get("ACCELERATE_MIXED_PRECISION") for seen in run.seen}
    assert precisions == {"bf16" if name == "accelerate" else None}
    assert not project.processes()


def test_a_console_command_runs_and_its_launcher_takes_the_runs_ranks(project):
    project.write(
        "mine.yaml",
        "compute_environment: LOCAL_MACHINE\ndistributed_type: 'NO'\n"
        "num_processes: 2\nmixed_precision: bf16\n",
    )
    project.commit()
    project.launch(
        "script=accelerate",
        "procs_per_node=2",
        "--",
        "launch",
        "--config_file",
        "mine.yaml",
        "plain.py",
    )
    assert shapes(project.run()) == [("0", "0", "2"), ("1", "1", "2")]
    assert project.run().seen[0]["env"]["ACCELERATE_MIXED_PRECISION"] == "bf16"


def test_the_old_launcher_passes_each_rank_its_number(project):
    project.launch(job(project, "python -m torch.distributed.launch --nproc_per_node 2 plain.py"))
    assert sorted(seen["argv"] for seen in project.run().seen) == [
        ["--local-rank=0"],
        ["--local-rank=1"],
    ]


@pytest.mark.parametrize("rank", "01")
@pytest.mark.parametrize("redirect", ["", "> out.txt 2>&1", "2>&1 | tee out.txt"])
def test_a_failed_rank_ends_the_script_and_is_the_cause(project, rank, redirect):
    project.write(
        "bad.py", f"import os\nif os.environ['RANK'] == '{rank}': raise ValueError('mine')"
    )
    body = f"trap 'touch tidied' EXIT\nsrun python bad.py {redirect}\ntouch went_on"
    project.launch(job(project, body, "-n2"), code=1)
    run = project.run()
    failure = run.status["failure"]
    assert (failure["rank"], failure["message"]) == (int(rank), "ValueError: mine")
    assert not (run.path / "went_on").exists()
    assert (run.path / "tidied").exists() or rank == "1"


def test_the_failure_of_another_command_is_left_to_the_script_unless_nothing_has_trained(project):
    body = "srun false || echo it failed\nsrun sleep 600 &\nsrun python plain.py\necho done"
    assert "it failed" in project.launch(job(project, body, "-n2")).out
    assert not project.processes()
    said = project.launch(job(project, "srun pyton plain.py\necho done"), code=1).out
    assert re.search("Cause: .*cannot run pyton", said)


@pytest.mark.parametrize(
    "line", ["srun -n $(echo 3) python", "torchrun --nproc_per_node=$(echo 3)"]
)
def test_another_count_of_ranks_is_named_and_the_advice_works(project, line):
    said = project.launch(job(project, f"{line} plain.py\necho done"), code=1).out
    key = re.search(r"Cause: setup.* starts 3 \w+, but the run has 1 .* needs (\S+)", said)[1]
    project.launch(f"resume={project.run().name}", key)
    assert len(project.run().seen) == 3


@pytest.mark.parametrize(
    ("how", "keys"), [("SIGTERM", []), ("asks", []), ("SIGUSR1", ["script_signal=USR1"])]
)
def test_a_stop_reaches_every_rank_which_has_time_to_save(project, how, keys):
    project.write("saver.py", SLOW_SAVER)
    launch = project.start(
        job(project, f"srun python saver.py {how} > out\necho went on", "-n2"), *keys
    )
    run = project.run()
    run.wait_for(lambda: run.log.count("ready") == 2, "it runs")
    launch.send_signal(signal.SIGTERM)
    output = project.finish(launch, 143)
    assert (output.count("has saved"), "went on" in output) == (2, False)
    assert not project.processes()


@pytest.mark.slow
def test_behind_torchrun_a_loop_is_saved_restarted_and_exact(project):
    project.write("loops.py", LOOPS)
    line = job(project, "torchrun --nproc_per_node 2 loops.py epochs\necho done")
    alone = project.launch(
        "script=loops.py", "procs_per_node=2", "exp_suffix=alone", "--", "epochs"
    )
    project.env["ENDS"] = json.dumps({0: (6, signal.SIGKILL), 1: (8, signal.SIGTERM)})
    project.launch(line, "script_adapter=loop", "training.checkpoint_every=2", code=143)
    run = project.run()
    ended = run.train_on()
    assert [attempt["start_step"] for attempt in run.attempts] == [0, 4, 8]
    finals = [sorted(re.findall(r"FINAL \d .*", result.text)) for result in (alone, ended)]
    assert finals[0] == finals[1] != []
    assert run.status["resume_check"] == "matched"


def test_on_several_nodes_each_srun_has_its_own_tasks(project, cluster):
    body = """
head=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -n 1)
echo "head $(srun -N1 -n1 -w $head hostname)"
srun --ntasks-per-node=1 bash -c 'mkdir on_$(hostname)_$SLURM_PROCID' || exit
srun torchrun --nnodes $SLURM_NNODES --nproc_per_node 2 --rdzv_endpoint $head:1 plain.py
"""
    project.launch(job(project, body, "-N2 -t 10"), "slurm=true")
    run = project.run()
    drain(cluster)
    first, second = run.attempts[0]["hosts"]
    assert run.status["state"] == "finished", run.log
    assert f"head {first}\n" in run.log
    assert sorted(path.name for path in run.path.glob("on_*")) == [
        f"on_{first}_0",
        f"on_{second}_1",
    ]
    assert shapes(run) == [(str(rank), str(rank % 2), "4") for rank in range(4)]
    assert {(s["host"], s["env"]["GROUP_RANK"]) for s in run.seen} == {(first, "0"), (second, "1")}


WRAPPER = "import subprocess, sys; subprocess.run([sys.executable, *sys.argv[1:]], check=True)"


def test_behind_another_wrapper_the_cause_is_the_childs_and_is_printed_once(project):
    project.write("wrapper.py", WRAPPER)
    project.write("dies.py", "import os; os.kill(os.getpid(), 9)")
    project.set("fail_x")
    said = project.launch(job(project, "python wrapper.py plain.py x"), code=1).out
    assert re.search("Cause: error.* ValueError: told to fail", said)
    assert said.count('plain.py", line') == 1
    project.launch(job(project, "python wrapper.py dies.py"), code=1)
    assert project.run().status["failure"]["kind"] == "node"


def test_a_script_that_takes_rank_for_a_gpu_runs_as_the_advice_says(project):
    text = "import os, snaplaunch\nassert not os.getenv('RANK'), 'no NCCL built in'"
    text += "\nsnaplaunch.log({'a': 1})"
    said = project.launch(shell(project, text, "train.py"), code=1).out
    project.launch(f"resume={project.run().name}", re.search(r"script_rank_variables=\w+", said)[0])
    assert project.run().metrics == [{"step": 0, "a": 1}]


def test_the_end_names_what_the_script_has_written(project):
    project.write("src/.keep")
    said = project.launch(job(project, "mkdir -p out/a src/logs; touch out/a/b")).out
    paths = [os.path.relpath(path, project.run().path) for path in re.findall("Output: (.*)", said)]
    assert paths == ["out", "src/logs"]


@pytest.mark.slow
def test_the_program_that_a_console_command_starts_is_adapted(project, tmp_path):
    (folder := tmp_path / "bin").mkdir()
    (folder / "python").symlink_to(sys.executable)
    (folder / "wraps").write_text(f"#!{sys.executable}\n{WRAPPER}")
    (folder / "wraps").chmod(0o755)
    project.write("loops.py", LOOPS)
    project.launch(job(project, f"{folder}/wraps loops.py epochs"), "script_adapter=loop")
    assert project.run().checkpoints[-1] == 12


def test_a_job_file_starts_in_the_folder_that_it_is_launched_from(project):
    project.write("sub/job.slurm", "#SBATCH -t 5\ncd $SLURM_SUBMIT_DIR\nsrun python ../plain.py")
    project.commit()
    assert not project.launch("script=job.slurm", cwd=project.path / "sub").err
    assert project.run().seen[0]["cwd"] == str(project.run().path / "sub")


def test_a_node_beyond_the_last_is_named(project):
    said = project.launch(job(project, "srun -N1 --relative=1 python plain.py"), code=1).out
    assert re.search("Cause: error.* --relative=1, but the last node is 0", said)


def test_a_progress_bar_gets_its_ranks_mark_once(project):
    project.write("bar.py", r"import sys; sys.stderr.write('\r1/2\r2/2\n')")
    project.commit()
    project.launch("script=bar.py", "procs_per_node=2")
    log = (project.run().path / "local_0.log").read_bytes()
    assert re.findall(rb"\[rank 1\] (\S*)", log) == [b"1/2", b"2/2"]
