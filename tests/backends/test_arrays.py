import pytest

from tests.backends.test_chain import drain, wrap
from tests.harness import PLAIN

SWEEP = (PLAIN, "slurm=true", "-m")


def most_at_once(trials):
    spans = [
        (attempt["started"], attempt["ended"]) for trial in trials for attempt in trial.attempts
    ]
    return max(sum(start <= moment < end for start, end in spans) for moment, _ in spans)


def test_arrays_split_at_the_sites_limit_and_by_resources_and_survive_preemption(project, new_site):
    cluster = new_site(MaxArraySize=3)
    project.set("hold")
    project.launch(
        *SWEEP, "training.seed=range(4)", "sbatch_args.mem=1G,2G", "sweep.max_parallel=2"
    )
    trials = project.run("sweep").trials
    arrays = [trial.job_ids[0].partition("_")[0] for trial in trials]
    assert sorted(map(arrays.count, set(arrays))) == [1, 1, 3, 3]
    for trial in trials[:2]:
        trial.wait_started()
    assert [status["state"] for status in project.statuses()] == ["running"] * 2 + ["queued"] * 6
    cluster.preempt(trials[0].job_ids[0])
    project.unset("hold")
    trials[0].wait_for(lambda: cluster.hasten() or not cluster.queue(), "the sweep has ended")
    assert {status["state"] for status in project.statuses()} == {"finished"}
    assert [attempt["reason"] for attempt in trials[0].attempts] == ["preempted or requeued", ""]
    assert most_at_once(trials) == 2


def test_chained_trials_get_a_chain_each_within_max_parallel(project, cluster):
    project.set("hold")
    project.launch(
        *SWEEP, "training.seed=range(3)", "job_sequence_length=2", "sweep.max_parallel=2"
    )
    trials = project.run("sweep").trials
    assert len({job for trial in trials for job in trial.job_ids}) == 6
    for trial in trials[:2]:
        trial.wait_started()
    project.unset("hold")
    drain(cluster)
    assert {status["state"] for status in project.statuses()} == {"finished"}
    assert most_at_once(trials) == 2


@pytest.mark.parametrize("words", ["QOSMaxSubmitJobPerUserLimit", "MaxJobCount limit reached"])
def test_at_the_submit_limit_it_says_what_was_queued_and_resume_sends_the_rest(
    project, cluster, words
):
    limit = (
        "[[ $* =~ --array=0-([0-9]+) ]] && (( $(squeue -hr | wc -l) + BASH_REMATCH[1] >= 4 )) && "
        f'{{ echo "sbatch: error: {words}" >&2; exit 1; }}'
    )
    lines = ("training.seed=range(7)", "sbatch_args.begin=now+1hour")
    result = project.launch(*SWEEP, *lines, env=wrap(project, "sbatch", limit), code=1)
    assert "Only 4 of 7 trials were queued" in result.err
    sweep = project.run("sweep")
    project.launch(f"resume={sweep.name}")
    assert len(cluster.queue()) == 7
    project.call("cancel", sweep.name)
    drain(cluster)
    assert {status["state"] for status in project.statuses()} == {"cancelled"}
