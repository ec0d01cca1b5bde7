"""What cannot work is refused at once, with a clear message, before anything is queued."""

import json
import time

import pytest

from snaplaunch.common.errors import Refusal
from tests.backends.test_chain import CHAIN, wrap
from tests.cluster import wait_until
from tests.harness import PLAIN
from tests.launcher.stored import NO_CLONE, store

DOUBLING = ["+a0=x", *(f"+a{n + 1}=${{a{n}}}${{a{n}}}" for n in range(40))]
IN_LISTS = ["+a0=x", *(f"+a{n + 1}=[${{..a{n}}},${{a{n}}}]" for n in range(40))]
CHAINED = [*(f"+a{n}=${{a{n + 1}}}" for n in range(600)), "+a600=x"]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["k" * 4000 + "=1"], "limit of 200 characters"),
        (["model=" + "m" * 4000], "There is no configs/model"),
        (["script=" + "s" * 4000 + ".py"], "too long"),
        (["slurm=true", "job_sequence_length=100000"], "limit of 1,000"),
        (["procs_per_node=100000"], "limit of 1,024"),
        (["-m", f"training.seed=range({10**30})"], "limit"),
        (["-m", "training.seed=range(99)", "slurm=true", "job_sequence_length=999"], "50,000 jobs"),
        (["+deep=" + "${" * 2000 + "x" + "}" * 2000], "limit of 16 levels"),
        (DOUBLING, "10,000 interpolations"),
        (IN_LISTS, "10,000 interpolations"),
        (CHAINED, "in a chain"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_without_bound_is_refused_with_the_limit(project, lines, message):
    start = time.monotonic()
    assert message in project.refused(PLAIN, "print_only=true", *lines)
    assert time.monotonic() - start < 20


@pytest.mark.parametrize(
    "key", ["sbatch_args.comment", "env.variables.A", "script_args", "dataset.path", "exp_suffix"]
)
def test_a_nul_in_an_option_is_refused(project, key):
    project.write("nul.json", json.dumps({key: "a\0b"}))
    assert "NUL" in project.refused(PLAIN, "config_file=nul.json", "slurm=true", "print_only=true")


def test_a_disk_that_fills_while_ids_are_recorded_leaves_no_job(project, cluster, small_disk):
    fill = f"[[ $* == *slurm_3.log* ]] && cat /dev/zero >{small_disk}/filler 2>/dev/null"
    lines = (*CHAIN, f"experiments_dir={small_disk}")
    assert "No space left" in project.refused(*lines, env=wrap(project, "sbatch", fill))
    assert (cluster.queue(), project.statuses(f"experiments_dir={small_disk}")) == ({}, [])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model._target_=tyo.Net", "no module tyo.*Did you mean toy"),
        ("dataset.augment._target_=nowhere.Jitter", "no module nowhere"),
        ("training.metrics.f1._target_=torchmetric.F1", "no module torchmetric"),
        ("+model.parts=[{_target_:pkg.modles.Block}]", "no module pkg.modles. Did you mean models"),
        ("model._target_=snaplaunch.tasks.gtp.GPT", "no module snaplaunch.tasks.gtp"),
        ("model._target_=pkg.models.Net", None),
        ("model._target_=pkg.Net.pretrained", None),
        ("model._target_=toy.Net.pretrained", None),
        ("training.loss._target_=operator.sub", None),
    ],
)
def test_a_target_whose_module_exists_nowhere_is_refused(project, plan, line, message):
    project.write("pkg/__init__.py", "from pkg.models import Net")
    project.write("pkg/models.py", "raise SystemExit('imported')")
    if message:
        with pytest.raises(Refusal, match=message):
            plan(line)
    else:
        assert plan(line).runs


def test_it_gets_a_warning_where_set_up_commands_may_bring_the_module(plan):
    (warning,) = plan(
        "model._target_=tyo.Net", "env.before_train_commands='module load x'"
    ).warnings
    assert "may fail in the job: there is no module tyo" in warning


def test_a_name_with_an_equals_sign_is_a_name_and_its_advice_works(project, plan):
    project.set("fail_x")
    project.launch(PLAIN, "script_args=x", "experiment_name='lr=0.1'", NO_CLONE, code=1)
    store(project, plan(PLAIN, "exp_suffix='seed=1, é'", "experiments_dir=elsewhere"))
    store(project, plan(PLAIN))
    assert "told to fail" in project.call("logs", "lr=0.1").out
    (other,) = project.statuses("points_net_seed=1", "experiments_dir=elsewhere")
    assert "elsewhere" in other["path"]
    assert "no key lr" in project.call("logs", "lr=0.2", code=2).err
    assert plan("resume=lr=0.1").runs[0].run.path.name.startswith("lr=0.1-")


@pytest.mark.parametrize("word", ["env=typo", "experiment_dir=runs", ""])
def test_a_typo_in_where_runs_are_is_refused(project, plan, word):
    store(project, plan(PLAIN))
    assert "There are no runs" not in project.call("status", word, code=2).text


def test_advice_works_for_a_run_that_is_not_in_the_usual_place(project):
    project.set("hold")
    launch = project.start(PLAIN, "experiments_dir='my \"runs\", é=1'")
    wait_until(lambda: list(project.path.glob("my*/*/output/seen.jsonl")), "it has started")
    launch.terminate()
    advice = project.finish(launch, 143)
    project.unset("hold")
    assert "Finished" in project.follow(advice).out


def test_a_files_name_needs_no_quotes_for_hydra(project, plan):
    project.write("Zoë's copy (2).yaml", "training.lr: 0.5")
    assert plan("config_file=Zoë's copy (2).yaml").runs[0].config.settings.training.lr == 0.5
