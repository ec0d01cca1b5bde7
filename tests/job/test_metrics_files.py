"""`script_metrics_file`, and what shows that a script starts over."""

import pytest

from snaplaunch.job.agent.metrics_files import MetricsFiles
from snaplaunch.runs.metrics.log import ScriptLog
from snaplaunch.runs.openings import Opening, goes_on
from snaplaunch.runs.output import Output
from tests.backends.test_chain import drain
from tests.job.test_scripts import script

ROWS = [{"step": 1, "loss": 0.5}, {"step": 2, "loss": 0.25}]


def follow(folder, *versions, name="log.csv", pattern="log.csv"):
    """Return the run's rows and warnings after the file has had each of these contents."""
    output, warnings = Output(folder / "output"), []
    output.path.mkdir(exist_ok=True)
    files, log = MetricsFiles(pattern, folder, output, 0, warnings.append), ScriptLog(output)
    for number, text in enumerate(versions, 1):
        (folder / name).write_text(text, newline="")
        for row in files.news(is_last=number == len(versions)):
            log.add(row["values"], row["step"], may_go_back=True)
        log.flush()
    return list(output.rows()), warnings


@pytest.mark.parametrize(
    "text",
    [
        "step,loss\n1,0.5\n2,0.25",
        "\ufeffStep,loss\r\n1,0.5\r\n\r\n2,0.25\r\n",
        "     epoch,    loss\n         1,     0.5\n         2,    0.25\n",
        "step;loss\n1;0,5\n2;0,25\n",
        "iter\tloss\n1\t5e-1\n2\t.25\n",
        "step  loss\n1  0.5\n2  0.25\n",
        'Results of run 3\n# lr=0.1\n"","step","loss",note\n0,1,0.5,"a, b"\n1,2,0.25,\n',
        "step,loss\n1,0.5\n2,9\n3,9\nstep,loss\n2,0.25\n",
        "step,loss\n1,\"tensor(0.5000, device='cuda:0')\"\n2,tensor(0.2500)\n",
        "step,loss\n-,nats\n1,0.5\n2,0.25\n",
        "loss\n0.5\n0.25\n",
        '{"epoch": 1, "loss": 0.5, "ok": true}\n{"epoch": 2, "lo\n{"epoch": 2, "loss": "0.25"}\n',
        "{'step': 1, 'loss': tensor(0.5)}\n{'step': 2, 'loss': 0.25}\n",
    ],
)
def test_files_are_read_as_they_are_written(tmp_path, text):
    assert follow(tmp_path, text) == (ROWS, [])


def test_a_file_is_followed_as_it_grows_and_when_it_is_written_anew(tmp_path):
    first = "step,loss\n1,0.5\n2,0.2"
    rows, _ = follow(tmp_path, first, f"{first}5\n", "acc,step,loss\n,1,0.5\n,2,0.25\nnan,3,\n")
    assert rows == [*ROWS, {"step": 3, "acc": None}]


def test_phases_are_kept_apart_and_steps_within_an_epoch_are_counted_on(tmp_path):
    rows, _ = follow(tmp_path, "epoch,iter,split,loss\n0,1,a,1\n0,2,a,2\n0,2,b,3\n1,1,a,4\n")
    assert [(row["step"], row.get("a/loss"), row.get("b/loss")) for row in rows] == [
        (1, 1, None),
        (2, 2, 3),
        (3, 4, None),
    ]


def test_a_number_that_is_ambiguous_is_named(tmp_path):
    rows, (warning,) = follow(tmp_path, 'step,n,loss\n1,"1,234",0.5\n2,"2,345",0.25\n')
    assert (rows, warning[:10]) == (ROWS, "n is 1,234")


@pytest.mark.parametrize("text", ['step,a\n"1,000",2', "step;a\n1.000;2", "step;a\n1\xa0000;2"])
def test_a_step_may_have_its_digits_in_groups(tmp_path, text):
    assert follow(tmp_path, text) == ([{"step": 1000, "a": 2}], [])


def test_a_json_list_is_named_and_not_misread(tmp_path):
    rows, (warning,) = follow(tmp_path, '[\n {\n  "step": 1,\n  "loss": 0.5\n }\n]')
    assert (rows, "not CSV or JSON lines" in warning) == ([], True)


def test_a_run_gets_the_metrics_of_its_file_and_says_if_there_is_none(project):
    line = script(project, "open('log.txt', 'w').write('step,loss\\n1,0.5\\n2,0.25')")
    project.launch(line, "script_metrics_file=*.txt")
    assert project.run().metrics == ROWS
    assert "matches no CSV" in project.launch(line, "script_metrics_file=a.csv", "exp_suffix=a").out


@pytest.mark.parametrize(
    ("before", "after", "result"),
    [
        ("Epoch: [0] step 5|Epoch: [1] step 1", "Epoch: [0] step 5|Epoch: [1] step 1", False),
        ("iter 0|iter 10|iter 20", "iter 0|iter 510|iter 520", True),
        ("epoch 0|epoch 1", "loaded epoch 0|epoch 1|epoch 2", True),
        ("step 1|step 2|step 1|step 2", "step 1|step 2|step 1", None),
        ("epoch 0", "epoch 0", None),
    ],
)
def test_counters_show_whether_a_script_goes_on(before, after, result):
    openings = Opening(), Opening()
    for opening, text in zip(openings, (before, after), strict=True):
        for line in text.split("|"):
            opening.scan(line.encode())
    assert goes_on(*(opening.counts for opening in openings)) is result


@pytest.mark.lengthy
def test_a_chain_ends_once_its_script_has_started_over(project, cluster):
    text = "import time\nfor step in range(9999): print('step', step); time.sleep(0.1)"
    project.launch(script(project, text), "slurm=true", "job_sequence_length=4")
    run = project.run()
    for number, job in enumerate(run.job_ids[:2], 1):
        run.wait_for(lambda n=number: run.log.count("step 5\n") == n, "it counts")
        cluster.call("scontrol", "update", f"JobId={job}", "TimeLimit=0:01")
    drain(cluster)
    assert len(run.attempts) == 2
    assert "script_adapter=loop" in run.status["failure"]["advice"]
