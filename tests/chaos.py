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
import traceback
from collections import Counter, deque
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import psutil

from snaplaunch.common.records import discard
from snaplaunch.runs.state import LIVE
from tests.cluster import Cluster, filled, obstacle, wait_until
from tests.harness import FRAMEWORK_SCRIPTS, ROOT, TOY, Project, flip_a_bit, isolate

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
SHARDED = (*TRAINING, "training.strategy=fsdp")
LAYOUTS = {"fsdp": (1, 4), "hsdp": (2, 2)}  # nodes, and ranks on each
IMPATIENT = {"MessageTimeout": 10}  # or Slurm's commands would sit out the controller's outages
ADAPTED = {
    script: (
        f"script={script}",
        "script_args='size=520 epochs=6 workers slow_disk'",
        "training.checkpoint_every=8",
        "env.variables.OMP_NUM_THREADS=1",
    )
    for script in ("lit.py", "hf.py")
}
LOOP_STEPS = 400
LOOP = (
    *("script=hooked.py", "script_adapter=loop", f"script_args=--epochs {LOOP_STEPS // 20}"),
    r"script_metrics=epoch (?P<step>\d+): loss (?P<loss>\S+)",
    "training.checkpoint_every=8",
    "env.variables.OMP_NUM_THREADS=1",
)
HOOKED = """\
import task, torch, train
torch.save = task.save_slowly
forward = torch.nn.Tanh.forward
torch.nn.Tanh.forward = lambda *args: task.in_batch() or forward(*args)
train.main()
"""
SLOW_DISK = """\
import time, torch, toy
Net, save = toy.Net, torch.save

def save_slowly(state, file, **options):
    save(state, file, **options)
    if (toy.CONTROL / "pace").exists() and isinstance(state, dict):  # and not one of its shards
        time.sleep(0.5)

torch.save = save_slowly
"""


@dataclass
class Tally:
    faults: Counter = field(default_factory=Counter)  # by fault and moment
    runs: int = 0
    attempts: int = 0
    steps_repeated: int = 0

    def __add__(self, other):
        return Tally(*(value + vars(other)[name] for name, value in vars(self).items()))


class Saboteur:
    """Each public method is one fault, done to the run's current attempt.

    Those of `PASSING` need not end it.
    """

    def __init__(self, project, cluster, run, chance):
        self._project, self._cluster, self._run, self._chance = project, cluster, run, chance

    @property
    def _attempt(self):
        return self._run.attempts[-1]

    def _signal(self, role, number):
        self._choose(role).send_signal(number)

    def _choose(self, role):
        def chosen():
            found = []
            for process in self._project.processes():
                with suppress(psutil.Error):
                    words, parent = process.cmdline(), process.parent().cmdline()
                    is_rank = {"snaplaunch.training", "hooked.py", *ADAPTED} & {
                        *words
                    } and "agent" in parent
                    if is_rank if role == "rank" else words[1:3] == ["-I", "-S"] and role in words:
                        found.append(process)
            return found

        return self._chance.choice(wait_until(chosen, f"there is a {role}"))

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
        for process in list(doomed):  # the old step removes the script that a new one would run
            with suppress(psutil.Error):
                doomed += (each for each in process.parents() if each.name() == "slurmstepd")
        self._cluster.set_node(node, "down")
        psutil.wait_procs(doomed, 60)  # Slurm's own delay covers this, but `hasten` skips that
        # A runner that is lost with its node cannot stop avoiding the only other one.
        avoided = self._cluster.job(attempt["owner"]["job_id"])["ExcNodeList"]
        is_needed = any(self._project.control.glob("broken_*"))
        if not is_needed and (node != attempt["hosts"][0] or avoided == "(null)"):
            self._run.wait_for(
                lambda: self._cluster.hasten() or self._attempt["number"] > attempt["number"],
                "the run has left the node",
            )
        self._cluster.set_node(node, "resume")

    def truncate_checkpoint(self):
        files = self._run.output.glob(f"checkpoints/step_{self._run.checkpoints[-1]}/*")
        os.truncate(max(files, key=lambda each: each.stat().st_size), 1000)
        self.kill_rank()  # so that it is needed

    def break_gpu(self):
        """For the rest of the run, the node fails with an ECC error as soon as it computes."""
        self._project.set(f"broken_{self._chance.choice(self._attempt['hosts'])}")

    def stop_controller(self):
        rank = self._choose("rank")  # first, since srun can start none without the controller
        with self._cluster.controller_down():
            rank.kill()  # so that it is needed
            time.sleep(self._chance.uniform(5, 25))

    def _fail_storage(self, error):
        node = self._chance.choice(self._attempt["hosts"])
        with self._cluster.outage(node, self._cluster.small_disk, error):
            time.sleep(self._chance.uniform(0.5, 6))

    def give_eio(self):
        self._fail_storage("EIO")

    def give_estale(self):
        self._fail_storage("ESTALE")

    def fill_disk(self):
        with filled(self._cluster.small_disk):
            time.sleep(self._chance.uniform(2, 8))


FAULTS = [name for name in vars(Saboteur) if not name.startswith("_")]
PASSING = ("give_eio", "give_estale", "fill_disk")


def schedule(chance, count):
    """Rounds of every fault once, which over time come at every moment."""
    turns = itertools.count(chance.randrange(3))
    for start in range(0, count, len(FAULTS)):
        turn = next(turns)
        faults = [(fault, MOMENTS[(at + turn) % 3]) for at, fault in enumerate(FAULTS)]
        yield deque(chance.sample(faults, len(FAULTS))[: count - start])


def campaign(project, cluster, seed, count, training=TRAINING):
    chance, tally = random.Random(seed), Tally()
    project.write("slow_disk.py", SLOW_DISK)
    if training == LOOP:
        project.write("train.py", (ROOT / "examples/loop/train.py").read_text())
        project.write("hooked.py", HOOKED)
    project.keep_runs_on(cluster.small_disk)
    project.launch(*training, "procs_per_node=2", "exp_suffix=unbroken")
    for planned in list(schedule(chance, count)):
        while planned:  # a run that nears its end leaves the rest of the round to another
            project.set("pace", 0.08)
            project.launch(*training, *CHAIN, f"exp_suffix=chaos{tally.runs}")
            run = project.run(f"chaos{tally.runs}")
            _torment(project, cluster, run, planned, chance, tally)
            project.unset("pace")
            run.wait_for(lambda: cluster.hasten() or not cluster.queue(), "no job is left")
            _check(project, run, project.run("unbroken"))
            for flag in project.control.glob("broken_*"):
                flag.unlink()
            tally.runs += 1
            tally.attempts += len(run.attempts)
            tally.steps_repeated += sum(
                max(0, a["step"] - b["start_step"]) for a, b in itertools.pairwise(run.attempts)
            )
            discard(run.path)  # the disk is small, so that a fault can fill it
    return tally


def _torment(project, cluster, run, planned, chance, tally):
    saboteur = Saboteur(project, cluster, run, chance)
    ended = -1  # the last attempt that a fault must end
    just_started = False

    def links():
        return cluster.queue().keys() & run.job_ids

    def reach(condition, what):
        def is_reached():
            cluster.hasten()
            assert links() or run.status["state"] in LIVE, f"the chain has ended:\n{run.log}"
            return condition()

        try:
            run.wait_for(is_reached, what)
        except TimeoutError:
            print(cluster.call("scontrol", "show", "job"), cluster.call("sinfo", "--list-reasons"))
            raise

    def has_saved(beyond=0):
        progress = run.record("progress.json")
        is_current = progress.get("attempt") == run.attempts[-1]["number"]
        return (
            is_current
            and run.attempts[-1]["outcome"] is None
            and progress["saved_step"] > max(beyond, progress["start_step"])
            and len(run.checkpoints) > 2
        )

    def is_near_its_end():
        progress = run.record("progress.json")
        return (progress.get("max_steps") or LOOP_STEPS) - (progress.get("step") or 0) < 80

    while planned and not is_near_its_end():
        fault, wanted = planned.popleft()
        # The policy gives up on a failure that repeats with no progress, as it should. So a fault
        # in start-up follows an attempt that has saved, and the next waits for another save.
        needs_save = just_started or fault == "truncate_checkpoint"
        moment = "training" if wanted == "start-up" and needs_save else wanted
        reach(lambda at=ended: len(run.attempts) > at + 1 and len(links()) > 1, "an attempt starts")
        if moment != "start-up":
            reach(has_saved, "the attempt has saved")
        if moment == "mid-save":
            run.wait_for(
                lambda: list(run.output.glob("checkpoints/.partial-*/*.pt")), "it is saving"
            )
        else:
            time.sleep(chance.uniform(0, 1.5))
        hit = run.attempts[-1]["number"]
        just_started = moment == "start-up" or fault in ("truncate_checkpoint", *PASSING)
        print(f"{run.name}: {fault} in {moment}, attempt {hit}", flush=True)
        project.set("pace", 0.3 if fault in PASSING else 0.08)
        getattr(saboteur, fault)()
        project.set("pace", 0.08)
        tally.faults[fault, moment] += 1
        if fault in PASSING:
            reach(partial(has_saved, max(run.checkpoints, default=0) + 8), "it has got over that")
        else:
            ended = hit
    reach(lambda: len(run.attempts) > ended + 1, "the last fault has taken effect")


def _check(project, run, unbroken):
    assert run.status["state"] == "finished", run.log
    assert run.weights == unbroken.weights, "the weights differ"
    for ours, theirs in itertools.zip_longest(run.steady_metrics, unbroken.steady_metrics):
        assert ours == theirs, f"the metric history has {ours} for {theirs}:\n{run.log}"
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
    assert _endings(run) == ["time limit", "preempted or requeued", "node", None], _endings(run)
    assert run.log.count("after training") == ranks


def four_faults(project, cluster, strategy):
    """A time limit, a preemption, a rank killed in mid-save and a flipped bit, to a sharded run."""
    nodes, ranks = LAYOUTS[strategy]
    lines = (*TRAINING, "training.max_steps=160", "training.micro_batch_size=2", "slurm=true")
    lines += (f"training.strategy={strategy}", f"num_nodes={nodes}", f"procs_per_node={ranks}")
    project.write("slow_disk.py", SLOW_DISK)
    project.commit()
    project.launch(*lines, "exp_suffix=unbroken")
    project.run("unbroken").wait_for(lambda: not cluster.queue(), "no job is left")
    project.set("pace", 0.2)
    project.launch(*lines, "job_sequence_length=3", "sbatch_args.time=20")
    run = project.run()
    time_out_and_preempt(cluster, run)

    def is_saving():
        return list(run.output.glob("checkpoints/.partial-*/*.distcp"))

    run.wait_for(is_saving, "it is saving")
    saved = run.checkpoints[-1]
    os.kill(run.ranks(2)[3], signal.SIGKILL)
    run.wait_training(3)
    assert run.attempts[3]["start_step"] == saved, "the rank was killed after the save"

    run.wait_for(lambda: run.checkpoints[-1] > saved, "it has saved again")
    *_, whole, flipped = run.checkpoints
    flip_a_bit(run.output / f"checkpoints/step_{flipped}/__3_0.distcp")
    os.kill(run.ranks(3)[0], signal.SIGKILL)  # so that it is needed
    project.unset("pace")
    run.wait_for(lambda: cluster.hasten() or not cluster.queue(), "no job is left")
    _check(project, run, project.run("unbroken"))
    assert _endings(run) == ["time limit", "preempted or requeued", "node", "node", None]
    assert f"(__3_0.distcp does not match its checksum). Falling back to step {whole}." in run.log


def _endings(run):
    return [each["reason"] or (each["failure"] or {}).get("kind") for each in run.attempts]


def _print(subject, tally):
    for fault in FAULTS:
        print(f"{fault:20}", *(f"{moment} {tally.faults[fault, moment]} " for moment in MOMENTS))
    print(
        f"{subject} survived {tally.faults.total()} faults in {tally.runs} runs and "
        f"{tally.attempts} attempts. "
        f"Every run is byte-identical to an unbroken one. Steps repeated: {tally.steps_repeated}.",
        flush=True,
    )


@contextmanager
def _project_on_a_cluster(template):
    with tempfile.TemporaryDirectory(prefix="chaos-") as folder, Cluster(**IMPATIENT) as cluster:
        isolate(Path(folder))
        project = Project(Path(folder), template)
        project.env["SLURM_CONF"] = str(cluster.config)
        try:
            yield project, cluster
        except BaseException:
            traceback.print_exc()  # now, and not when the other workers have ended
            raise
        finally:
            cluster.clear()
            project.close()


def _part(training, seed, count):
    """One worker's share."""
    template = FRAMEWORK_SCRIPTS if training in (*ADAPTED.values(), LOOP) else TOY
    with _project_on_a_cluster(template) as (project, cluster):
        return campaign(project, cluster, seed, count, training)


def _four_faults(strategy):
    with _project_on_a_cluster(TOY) as (project, cluster):
        four_faults(project, cluster, strategy)
    print(f"{strategy} survived a time limit, a preemption, a kill in mid-save and a flipped bit.")


def _three_faults(script, ranks):
    with _project_on_a_cluster(FRAMEWORK_SCRIPTS) as (project, cluster):
        three_faults(project, cluster, script, ranks)
    print(f"{script} on {ranks} ranks survived a time limit, a preemption and a kill.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=208, help="for the built-in loop")
    parser.add_argument("--adapted-faults", type=int, default=len(FAULTS), help="for each adapter")
    parser.add_argument(
        "--loop-faults", type=int, default=2 * len(FAULTS), help="for examples/loop"
    )
    parser.add_argument("--sharded-faults", type=int, default=2 * len(FAULTS), help="under FSDP")
    parser.add_argument("--workers", type=int, default=4, help="each with a cluster of its own")
    arguments = parser.parse_args()
    if problem := obstacle():
        sys.exit(problem)
    seed, count, size = 1000 * arguments.seed, arguments.faults, 2 * len(FAULTS)
    with ProcessPoolExecutor(arguments.workers) as pool:
        parts = {
            "The built-in loop": [
                pool.submit(_part, TRAINING, seed + at, min(size, count - at))
                for at in range(0, count, size)
            ]
        }
        scripts = list(ADAPTED) if arguments.adapted_faults else []
        parts |= {
            each: [pool.submit(_part, ADAPTED[each], seed, arguments.adapted_faults)]
            for each in scripts
        }
        if arguments.loop_faults:
            parts["The example of a loop"] = [pool.submit(_part, LOOP, seed, arguments.loop_faults)]
        rest = [pool.submit(_three_faults, each, ranks) for each in scripts for ranks in (2, 3)]
        if arguments.sharded_faults:
            parts["FSDP"] = [pool.submit(_part, SHARDED, seed, arguments.sharded_faults)]
            rest += [pool.submit(_four_faults, each) for each in LAYOUTS]
        for subject, futures in parts.items():
            if futures:
                _print(subject, sum((future.result() for future in futures), Tally()))
        for future in rest:
            future.result()


if __name__ == "__main__":
    main()
