"""What is decided from Slurm's answers. No cluster runs here.

The rows of squeue and sinfo and the words of sbatch were recorded from Slurm 22.05.8 on the test
cluster. Each row's folder and command are put back by `row`.
"""

import os
import signal
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest

from snaplaunch.common.processes import this_process
from snaplaunch.common.records import write_record
from snaplaunch.job.verdict.judging import lost_agent
from snaplaunch.runs.failures import Failure
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Attempt, History, Identity, Parent, Submission
from snaplaunch.runs.spec import SlurmSpec
from snaplaunch.slurm import bad_nodes, chain, commands, endings, follow_ups
from snaplaunch.slurm.observer import Observer

SQUEUE = {
    "running": "3|RUNNING|0|9:56|None|(null)|{}|run|node1|N/A|10:00|",
    "waiting": "4|PENDING|0|10:00|Dependency|afterany:3(unfulfilled)|{}|run|n/a|N/A|10:00|",
    "a held task": "6_1|PENDING|0|10:00|JobHeldUser|(null)|{}|run|n/a|N/A|10:00|",
    "being cancelled": "3|COMPLETING|0|9:56|None|(null)|{}|run|node1|N/A|10:00|",
    "cancelled": "3|CANCELLED|0|9:56|None|(null)|{}|run|node1|N/A|10:00|",
    "being requeued": "7|COMPLETING|1|10:00|None|(null)|{}|run|node1|N/A|10:00|",
    "requeued": "7|PENDING|1|10:00|BeginTime|(null)|{}|run|n/a|N/A|10:00|",
    "being preempted": "8|COMPLETING|0|9:56|None|(null)|{}|run|node2|2026-12-30T07:34:23|10:00|",
    "preempted": "8|PREEMPTED|0|9:56|None|(null)|{}|run|node2|2026-12-30T07:34:23|10:00|",
    "node down": "9|NODE_FAIL|0|9:56|NodeDown|(null)|{}|run|node3|N/A|10:00|",
    "failed": "10|FAILED|0|9:59|NonZeroExitCode|(null)|{}|run|node1|N/A|10:00|",
    "completed": "11|COMPLETED|0|9:59|None|(null)|{}|run|node1|N/A|10:00|",
    "at its limit": "12|COMPLETING|0|0:32|TimeLimit|(null)|{}|run|node1|N/A|1:00|",
    "timed out": "12|TIMEOUT|0|0:32|TimeLimit|(null)|{}|run|node1|N/A|1:00|",
}
SINFO = "node1 completing\nnode1 completing\nnode2 completing\nnode3 down\nnode3 down\n"
FITS = "sbatch: Job 1 to start at 2026-12-30T07:34:19 using 2 processors on nodes node[2-3]"
DOES_NOT_FIT = "allocation failure: Requested node configuration is not available"

FOLDER = "/runs/run"
OWNER = replace(this_process(), job_id="3", cluster_name=None, folder=FOLDER)
ATTEMPT = Attempt(1, 0, OWNER, ["node1", "node2"], 2, "log", 0, 0, 0, 0)
SUBMISSION = Submission(0, 0, OWNER, True, None, folder=FOLDER)


def row(name, folder=FOLDER):
    line = SQUEUE[name].format(f"{folder}|{folder}/.snaplaunch/proxy.sh x")
    return line.replace("|", "\x1f") + "\n"


def job(name):
    return name and next(iter(commands.parse_queue(row(name), None).values()))


@pytest.fixture
def answer(monkeypatch):
    """Have each command of Slurm answered by a function, with its status, stdout and stderr."""

    def answer(function):
        def run(command, **options):
            return subprocess.CompletedProcess(command, *function(command))

        monkeypatch.setattr(
            commands, "subprocess", SimpleNamespace(**vars(subprocess) | {"run": run})
        )

    return answer


def test_a_row_of_squeue():
    (task,) = commands.parse_queue(f"CLUSTER: far\n{row('a held task')}", "far").values()
    assert (task.id, task.cluster, task.folder, task.time_limit) == ("6_1", "far", FOLDER, "10:00")
    assert (task.held, task.is_ours, job("waiting").held) == (True, True, False)


def test_the_id_of_a_submitted_job():
    assert commands.parse_submitted("a site's notice\n7\n") == ("7", None)
    assert commands.parse_submitted("7;far\n") == ("7", "far")
    with pytest.raises(commands.SlurmError, match="no job id"):
        commands.parse_submitted("")


@pytest.mark.parametrize(
    ("output", "is_alive", "has_jobs"),
    [
        (row("running"), True, True),
        (row("waiting"), False, True),
        (row("being cancelled"), True, True),
        (row("being requeued"), True, True),
        (row("requeued"), False, True),
        (row("requeued").replace("PENDING", "RUNNING"), False, True),
        *((row(name), False, False) for name in ("cancelled", "preempted", "node down", "failed")),
        (row("timed out"), False, False),
        (row("running", "/runs/another"), False, False),  # Slurm has used the id again
        *(
            (row("running").replace("RUNNING", rare), False, True)
            for rare in ("EXPEDITING", "REQUEUE_FED", "RESV_DEL_HOLD")
        ),
        (row("running").replace("RUNNING", "REVOKED"), None, None),
        ("", False, False),
    ],
)
def test_whether_a_runner_lives_and_its_run_has_jobs(answer, output, is_alive, has_jobs):
    answer(lambda command: (0, output, ""))
    job_id, observer = output.partition("\x1f")[0] or "3", Observer()
    assert observer.alive(replace(OWNER, job_id=job_id)) is is_alive
    assert observer.has_jobs(replace(SUBMISSION, job_ids=[job_id])) is has_jobs


def test_nothing_is_known_without_an_answer(answer):
    answer(lambda command: (1, "", "Unable to contact slurm controller"))
    assert Observer().alive(OWNER) is None


def test_a_question_that_slurms_own_sigterm_ends_is_asked_again(answer):
    answers = iter([(-signal.SIGTERM, "", ""), (0, row("running"), "")])
    answer(lambda command: next(answers))
    assert list(commands.Slurm().queue(os.getuid())) == ["3"]


LOST = "srun: error: Node failure on node2\n"


@pytest.mark.parametrize(
    ("name", "hosts", "log", "reason", "failure"),
    [
        ("running", ["node1"], "", None, None),
        (None, ["node1"], "", None, None),
        ("being cancelled", ["node1"], "", "scancel", None),
        ("cancelled", ["node1"], "", "scancel", None),
        ("being requeued", ["node1"], "", "preempted or requeued", None),
        ("being preempted", ["node2"], "", "preempted or requeued", None),
        ("preempted", ["node2"], "", "preempted or requeued", None),
        ("at its limit", ["node1"], "", "time limit", None),
        ("timed out", ["node1"], "", "time limit", None),
        ("being cancelled", ["node1", "node3"], "", None, ("node", "node3")),
        ("node down", ["node1", "node2"], "", None, ("node", "node1")),
        ("node down", ["node1", "node2"], LOST, None, ("node", "node2")),
        ("cancelled", ["node2"], f"{LOST}snaplaunch: attempt 1, job 3", "scancel", None),
    ],
)
def test_why_slurm_ended_a_job(name, hosts, log, reason, failure):
    states = commands.parse_node_states(SINFO)
    said, found = endings.why_ended(replace(ATTEMPT, hosts=hosts), job(name), states, log)
    assert (said, found and (found.kind, found.host)) == (reason, failure)


@pytest.mark.parametrize(
    ("name", "log", "message"),
    [
        ("failed", None, "job 3 could not create its log"),
        ("failed", "no licence\nbye", "job 3 ended as FAILED before it could train: no licence"),
        ("timed out", "", "job 3 ended as TIMEOUT before it could train"),
        (None, "no licence", "job 3 ended before it could train: no licence"),
        (None, None, ""),
        ("cancelled", None, ""),
        ("completed", "Already finished", ""),
    ],
)
def test_why_a_job_never_reached_an_attempt(name, log, message):
    failure = endings.false_start("3", job(name), log)
    assert (failure.message.partition(",")[0] if failure else "") == message


@pytest.mark.parametrize(
    ("said", "kind", "host"),
    [
        ("Task launch for StepId=2.0 failed on node node1: Communication failure", "node", "node1"),
        ("Unable to confirm allocation: Job is pending execution", "node", None),
        (
            "Unable to create step for job 2: Memory required by task is not available",
            "setup",
            None,
        ),
    ],
)
def test_why_srun_could_not_start(said, kind, host):
    failure = lost_agent(1, [], f"srun: error: {said}\n")
    assert (failure.kind, failure.host) == (kind, host)


def failed(host, message, action):
    failure = Failure("node", message, host=host)
    return replace(ATTEMPT, hosts=[host], outcome="failed", failure=failure, action=action)


def killed(host, action="restart"):
    return failed(host, "killed from outside by SIGKILL", action)


def broken(host):
    return failed(host, "CUDA error: uncorrectable ECC error encountered", "move")


def site(in_service):
    """Answer `sbatch --test-only` for a job of two nodes. None stands for a full queue."""

    def sbatch(command):
        if in_service is None:
            return 1, "", "sbatch: error: QOSMaxSubmitJobPerUserLimit"
        options = dict(word.partition("=")[::2] for word in command)
        left = set(in_service) - set(options.get("--exclude", "").split(","))
        return (0, "", FITS) if len(left) >= 2 else (1, "", DOES_NOT_FIT)

    return sbatch


def request(**options):
    return SlurmSpec({"nodes": "2", **options}, {}, 1, 1, "sbatch", 0)


SUSPECT = [killed("b"), killed("b", "move")]
EXCLUSIONS = {  # the attempts, the nodes in service, the user's options, and the list
    "one failure is no reason": ([killed("a")], "abc", {}, None),
    "two are": ([killed("a"), killed("a")], "abc", {}, "a"),
    "so is one of the hardware": ([broken("a")], "abc", {}, "a"),
    "a broken node that is needed": ([broken("a")], "ab", {}, ""),
    "a suspect that is needed": (SUSPECT, "ab", {}, ""),
    "a suspect is taken back in place of a broken one": ([*SUSPECT, broken("c")], "abc", {}, "c"),
    "both are avoided if they can be": ([*SUSPECT, broken("c")], "abcd", {}, "c,b"),
    "no node is spare on a guess": ([killed("a"), killed("b")] * 2, None, {}, ""),
    "but one that was left stays so": ([broken("a")], None, {}, "a"),
    "as it does in maintenance": ([broken("a"), killed("b"), killed("b")], "", {}, "a"),
    "the user's list stays": ([broken("a")], "abcd", {"exclude": "d"}, "d,a"),
    "and counts": ([broken("a")], "abd", {"exclude": "d"}, "d"),
    "the user has chosen the nodes": ([broken("a")], "abc", {"nodelist": "a,b"}, None),
}


@pytest.mark.parametrize("case", EXCLUSIONS)
def test_which_nodes_are_excluded(answer, case):
    attempts, in_service, options, excluded = EXCLUSIONS[case]
    answer(site(in_service))
    assert bad_nodes.excluded_nodes(History([SUBMISSION], attempts), request(**options)) == excluded


@pytest.mark.parametrize(
    ("attempts", "in_service", "options", "can"),
    [
        ([], "abc", {}, True),
        ([], None, {}, True),
        (SUSPECT, "abc", {}, True),
        ([broken("a")], "abc", {}, False),
        ([], "abc", {"nodelist": "b,c"}, False),
    ],
)
def test_whether_a_run_can_leave_a_node(answer, attempts, in_service, options, can):
    answer(site(in_service))
    assert bad_nodes.can_spare("c", History([SUBMISSION], attempts), request(**options)) is can


@pytest.mark.parametrize(
    ("dependency", "extended"),
    [
        (job("waiting").dependency, "afterany:3:5"),
        ("afterany:3(unfulfilled),afterany:6_*(unfulfilled)", "afterany:3:6:5"),
        ("afterany:3(unfulfilled),afterany:5(unfulfilled)", None),
        ("afterany:33(unfulfilled)", None),
        (job("running").dependency, None),
    ],
)
def test_who_waits_for_a_link_waits_for_its_successor(dependency, extended):
    assert chain.extended_dependency(dependency, "3", ["5"]) == extended


@pytest.mark.parametrize(
    ("first", "last", "events"),
    [(True, True, "ALL"), (True, False, "BEGIN"), (False, False, ""), (False, True, "END,FAIL")],
)
def test_which_link_mails_what(first, last, events):
    assert chain.mail_events("ALL", first=first, last=last) == events


@pytest.mark.parametrize(
    ("ended", "started", "cancelled"),
    [("a", "", "bc"), ("b", "", "c"), ("c", "", ""), ("a", "b", ""), ("a", "c", "b")],
)
def test_which_follow_ups_are_cancelled_with_a_run(answer, tmp_path, ended, started, cancelled):
    """In this line of runs, c follows b, and b follows a. Each has one job in the queue."""
    runs = {name: Run(tmp_path / name) for name in "abc"}
    ids, parent, asked = dict(zip(runs, "456", strict=True)), None, []
    for name, run in runs.items():
        run.meta.mkdir(parents=True)
        write_record(run.identity_file, Identity(name, name, 0, after=parent))
        write_record(run.history_file, History([SUBMISSION], [ATTEMPT] if name in started else []))
        parent = Parent(str(run.path), f"../{name}", 0)
    queue = "".join(ids[name] + row("waiting", run.path)[1:] for name, run in runs.items())
    answer(lambda command: asked.append(command) or (0, queue, ""))
    assert follow_ups.cancel_those_of({runs[ended]: "failed"}) == len(cancelled)
    assert [name for name, run in runs.items() if run.is_cancelled(0)] == list(cancelled)
    scancelled = [word for command in asked if command[0] == "scancel" for word in command[1:]]
    assert sorted(scancelled) == [ids[name] for name in cancelled]
