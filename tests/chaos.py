"""`make chaos`: a seeded campaign of faults against real training on the test cluster.

The seed fixes the faults, their order and the delay before each. Where exactly each lands still
depends on the machine's timing.
"""

import argparse
import itertools
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tests.cluster import Cluster, obstacle, wait_until
from tests.harness import FRAMEWORK_SCRIPTS, TOY, Project, isolate

FAULTS_PER_RUN = 9
MOMENTS = ("start-up", "mid-save", "training")
TRAINING = (
    "training.max_steps=400",
    "training.checkpoint_every=8",
    "training.val_every=20",
    "training.micro_batch_size=4",
    "training.num_workers=1",
    "model._target_=slow_disk.Net",
    "env.variables.OMP_NUM_THREADS=1",
)
CHAIN = (
    *("slurm=true", "num_nodes=2", "job_sequence_length=auto"),
    "recovery.hang_seconds=8",
    "recovery.max_without_progress=4",
)
ADAPTED = {
    script: (
        f"script={script}",
        "script_args='size=520 epochs=6 workers slow_disk'",
        "training.checkpoint_every=8",
        "env.variables.OMP_NUM_THREADS=1",
    )
    for script in ("lit.py", "hf.py")
}
SLOW_DISK = """\
import time, torch, toy
Net, save = toy.Net, torch.save

def save_slowly(state, file):
    save(state, file)
    if (toy.CONTROL / "pace").exists():
        time.sleep(0.5)

torch.save = save_slowly
"""


@dataclass
class Tally:
    faults: Counter = field(default_factory=Counter)  # by fault and moment
    runs: int = 0
    attempts: int = 0
    steps_repeated: int = 0


class Saboteur:
    """Each public method is one fault, done to the run's current attempt."""

    def __init__(self, project, cluster, run, chance):
        self._project, self._cluster, self._run, self._chance = project, cluster, run, chance

    @property
    def _attempt(self):
        return self._run.attempts[-1]

    def _signal(self, role, number):
        def chosen():
            found = []
            for process in self._project.processes():
                with suppress(psutil.Error):
                    words, parent = process.cmdline(), process.parent().cmdline()
                    is_rank = {"snaplaunch.training", *ADAPTED} & {*words} and "agent" in parent
                    if is_rank if role == "rank" else words[1:3] == ["-I", "-S"] and role in words:
                        found.append(process)
            return found

        self._chance.choice(wait_until(chosen, f"there is a {role}")).send_signal(number)

    def kill_rank(self):
        self._signal("rank", signal.SIGKILL)

    def kill_agent(self):
        self._signal("agent", signal.SIGKILL)

    def kill_runner(self):
        self._signal("runner", signal.SIGKILL)

    def suspend_rank(self):
        self._signal("rank", signal.SIGSTOP)

    def scancel_link(self):
        self._cluster.call("scancel", self._attempt["owner"]["job_id"])

    def preempt(self):
        self._cluster.preempt(self._attempt["owner"]["job_id"])

    def set_node_down(self):
        attempt = self._attempt
        node = self._chance.choice(attempt["hosts"])
        doomed = self._project.processes()
        self._cluster.set_node(node, "down")
        psutil.wait_procs(doomed, 60)  # Slurm's own delay covers this, but `hasten` skips that
        # A runner that is lost with its node cannot stop avoiding the only other one.
        avoided = self._cluster.job(attempt["owner"]["job_id"])["ExcNodeList"]
        if node != attempt["hosts"][0] or avoided == "(null)":
            self._run.wait_for(
                lambda: self._cluster.hasten() or self._attempt["number"] > attempt["number"],
                "the run has left the node",
            )
        self._cluster.set_node(node, "resume")

    def truncate_checkpoint(self):
        os.truncate(
            self._run.output / f"checkpoints/step_{self._run.checkpoints[-1]}/state.pt", 1000
        )
        self.kill_rank()  # so that it is needed


FAULTS = [name for name in vars(Saboteur) if not name.startswith("_")]


def schedule(chance, count):
    """Every fault in turn, and over time at every moment."""
    rounds = (
        chance.sample(
            [(fault, MOMENTS[(at + turn) % 3]) for at, fault in enumerate(FAULTS)], len(FAULTS)
        )
        for turn in itertools.count(chance.randrange(3))
    )
    return list(itertools.islice(itertools.chain.from_iterable(rounds), count))


def campaign(project, cluster, seed, count, training=TRAINING):
    chance, tally = random.Random(seed), Tally()
    project.write("slow_disk.py", SLOW_DISK)
    project.commit()
    project.launch(*training, "procs_per_node=2", "exp_suffix=unbroken")
    planned = schedule(chance, count)
    for start in range(0, count, FAULTS_PER_RUN):
        project.set("pace", 0.08)
        project.launch(*training, *CHAIN, f"exp_suffix=chaos{start}")
        run = project.run(f"chaos{start}")
        _torment(project, cluster, run, planned[start : start + FAULTS_PER_RUN], chance, tally)
        project.unset("pace")
        run.wait_for(lambda: cluster.hasten() or not cluster.queue(), "no job is left")
        _check(project, run, project.run("unbroken"))
        tally.runs += 1
        tally.attempts += len(run.attempts)
        tally.steps_repeated += sum(
            max(0, a["step"] - b["start_step"]) for a, b in itertools.pairwise(run.attempts)
        )
    return tally


def _torment(project, cluster, run, planned, chance, tally):
    saboteur = Saboteur(project, cluster, run, chance)
    hit = -1  # the last attempt that a fault was done to
    just_started = False

    def reach(condition, what):
        def is_reached():
            cluster.hasten()
            assert cluster.queue(), f"the chain has ended:\n{run.log}"
            return condition()

        run.wait_for(is_reached, what)

    def has_saved():
        progress = run.record("progress.json")
        is_current = progress.get("attempt") == run.attempts[-1]["number"]
        return (
            is_current
            and progress["saved_step"] > progress["start_step"]
            and len(run.checkpoints) > 2
        )

    for fault, wanted in planned:
        # The policy gives up on a failure that repeats with no progress, as it should. So a fault
        # in start-up follows an attempt that has saved, and the next waits for another save.
        needs_save = just_started or fault == "truncate_checkpoint"
        moment = "training" if wanted == "start-up" and needs_save else wanted
        reach(
            lambda hit=hit: len(run.attempts) > hit + 1 and len(cluster.queue()) > 1,
            "a new attempt starts",
        )
        if moment != "start-up":
            reach(has_saved, "the attempt has saved")
        if moment == "mid-save":
            run.wait_for(
                lambda: list(run.output.glob("checkpoints/.partial-*/state.pt")), "it is saving"
            )
        else:
            time.sleep(chance.uniform(0, 1.5))
        hit, just_started = (
            run.attempts[-1]["number"],
            moment == "start-up" or fault == "truncate_checkpoint",
        )
        print(f"{run.name}: {fault} in {moment}, attempt {hit}", flush=True)
        getattr(saboteur, fault)()
        tally.faults[fault, moment] += 1
    reach(lambda: len(run.attempts) > hit + 1, "the last fault has taken effect")


def _check(project, run, unbroken):
    assert run.status["state"] == "finished", run.log
    assert run.weights == unbroken.weights, "the weights differ"
    assert run.steady_metrics == unbroken.steady_metrics, "the metric history differs"
    wait_until(lambda: not project.processes(), "no process is left", 10)


def time_out_and_preempt(cluster, run):
    """End a chain's first two attempts in these ways, and wait until its third trains."""
    run.wait_training(0)
    cluster.bring_the_limit_near(run.job_ids[0])
    run.wait_training(1)
    cluster.preempt(run.job_ids[1])
    run.wait_training(2)


def three_faults(project, cluster, script, ranks):
    """A time limit, a preemption and a killed rank, to a script that an adapter looks after."""
    lines = (f"script={script}", "script_args='size=100 epochs=9 workers'")
    lines += ("env.variables.OMP_NUM_THREADS=1",)
    project.launch(*lines, f"procs_per_node={ranks}", "exp_suffix=unbroken")
    project.set("pace", 0.4)
    chain = ("slurm=true", f"num_nodes={ranks}", "job_sequence_length=3", "sbatch_args.time=10")
    project.launch(*lines, *chain)
    run = project.run()
    time_out_and_preempt(cluster, run)
    os.kill(run.ranks(2)[ranks - 1], signal.SIGKILL)
    project.unset("pace")
    run.wait_for(lambda: cluster.hasten() or not cluster.queue(), "no job is left")
    _check(project, run, project.run("unbroken"))
    endings = [each["reason"] or (each["failure"] or {}).get("kind") for each in run.attempts]
    assert endings == ["time limit", "preempted or requeued", "node", None], endings
    assert run.log.count("after training") == ranks


def _print(subject, tally):
    for fault in FAULTS:
        print(f"{fault:20}", *(f"{moment} {tally.faults[fault, moment]} " for moment in MOMENTS))
    print(
        f"{subject} survived {tally.faults.total()} faults in {tally.runs} runs and "
        f"{tally.attempts} attempts. "
        f"Every run is byte-identical to an unbroken one. Steps repeated: {tally.steps_repeated}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=54, help="for the built-in loop")
    parser.add_argument("--adapted-faults", type=int, default=9, help="for each adapter")
    arguments = parser.parse_args()
    if problem := obstacle():
        sys.exit(problem)
    with tempfile.TemporaryDirectory(prefix="chaos-") as folder, Cluster() as cluster:
        isolate(Path(folder))

        @contextmanager
        def project_from(template):
            project = Project(Path(tempfile.mkdtemp(dir=folder)), template)
            project.env["SLURM_CONF"] = str(cluster.config)
            try:
                yield project
            finally:
                cluster.clear()
                project.close()

        if arguments.faults:
            with project_from(TOY) as project:
                _print(
                    "The built-in loop",
                    campaign(project, cluster, arguments.seed, arguments.faults),
                )
        for script, lines in ADAPTED.items() if arguments.adapted_faults else ():
            with project_from(FRAMEWORK_SCRIPTS) as project:
                tally = campaign(project, cluster, arguments.seed, arguments.adapted_faults, lines)
                _print(script, tally)
            for ranks in (2, 3):
                with project_from(FRAMEWORK_SCRIPTS) as project:
                    three_faults(project, cluster, script, ranks)
                print(f"{script} on {ranks} ranks survived a time limit, a preemption and a kill.")


if __name__ == "__main__":
    main()
