"""`make chaos`: interrupt each command at every point, in every way, and recover as `status` says.

`SCENARIOS` lists the commands, each with what it acts on and where. After each interruption no
output may be lost and no traceback may have been shown. Doing what `status` advises, or else giving
the command again, must finish the work and leave no job, process or hidden draft.
"""

import argparse
import functools
import itertools
import json
import multiprocessing
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from snaplaunch.config.groups import Groups
from snaplaunch.launcher.planning import make_plan
from snaplaunch.launcher.request import read_request
from tests import faults, forks, sshd
from tests.cluster import new_cluster, obstacle, wait_until
from tests.harness import Project, git, isolate

PROGRAM = """\
import os, sys, time
name, control = f"{sys.argv[1]}-{os.urandom(8).hex()}", os.environ["TOY_CONTROL"]
with open(f"output/{name}", "x") as file:
    file.write("whole")
open(f"{control}/written/{name}", "x").close()
while os.path.exists(f"{control}/hold"):
    time.sleep(0.02)
if os.path.exists(f"{control}/fail") and sys.argv[1] != "a":
    raise ImportError("for now")
print("loss", ord(sys.argv[1]))
"""
# On Slurm, `a` and `b` form an array and `c` is a chain.
SERIES = "experiments: {{a: script_args=a, b: script_args=b, c: script_args=c {links}}}"
SEARCH = [
    *("sweep.sampler=tpe", "sweep.trials=3", "script_args=a,b,c"),
    *("training.monitor=loss", r"script_metrics=loss (?P<loss>\d+)"),
]
NAME = "script_work_x"
COMMANDS = ("launch", "resume", "overwrite", "cancel", "cancel --force")
_WARM = (
    "concurrent.futures.thread",
    "jinja2",
    "snaplaunch.cli.launch",
    "snaplaunch.cli.cancel",
    "snaplaunch.cli.status",
    "snaplaunch.job.runner.main",
)


@dataclass(frozen=True)
class Scenario:
    command: str
    subject: str
    on_slurm: bool

    def __str__(self):
        return f"{self.command} a {self.subject} {'on Slurm' if self.on_slurm else 'locally'}"


SCENARIOS = list(
    itertools.starmap(
        Scenario,
        [
            *itertools.product(COMMANDS, ("run", "sweep"), (False, True)),
            *itertools.product(("launch", "resume", "cancel"), ["packed sweep"], [True]),
            *itertools.product(["launch"], ["TPE search"], (False, True)),
            *itertools.product(("launch --detach", "delete"), ("run", "sweep"), [False]),
            ("fork", "run", False),
            ("fork", "sweep", True),
            ("fetch", "sweep", False),
        ],
    )
)


class Stage:
    """A project in which one scenario is set up again and again."""

    settings = ()
    first_launch = "fail"  # what the program does in the launch before the command

    def __init__(self, scenario, top):
        self.scenario = scenario
        self.project = project = Project(Path(tempfile.mkdtemp(dir=top)), template=None)
        self.runs = project.path / "experiments"
        is_chain = scenario.on_slurm and scenario.subject != "packed sweep"
        links = "job_sequence_length=2" if is_chain else ""
        project.write("work.py", PROGRAM)
        project.write("series.yaml", SERIES.format(links=links))
        project.commit()
        shape = {
            "run": ["script_args=r", *links.split()],
            "sweep": ["series=series.yaml"],
            "packed sweep": ["series=series.yaml", "sweep.per_job=2"],
            "TPE search": SEARCH,
        }[scenario.subject]
        self.launch = ["launch", "script=work.py", "exp_suffix=x", f"slurm={scenario.on_slurm}"]
        self.launch += [*shape, *self.settings]
        self.arguments = {
            "launch": self.launch,
            "launch --detach": [*self.launch, "--detach"],
            "resume": [*self.launch, "resume=latest", "env.variables.MENDED=1"],
            "overwrite": [*self.launch, "overwrite=true"],
            "fork": ["fork", NAME, "exp_suffix=y"],
            "delete": ["delete", NAME, "--yes"],
            "fetch": ["--on", "big", "fetch", NAME],
        }.get(scenario.command, [*scenario.command.split(), NAME])
        self.expected = ["finished"] * (1 if scenario.subject == "run" else 3)
        self._saved = None
        self._recovered = set()

    def call(self, *arguments, **options):
        outcome = faults.call(self.project, *arguments, **options)
        text = outcome.out + outcome.err
        # The program's own traceback is shown on purpose.
        assert not re.search(r'Traceback.*\n.*File "(?!.*work\.py)', text), text
        return outcome

    def jobs(self):
        """The state and reason of each of this project's jobs."""
        if not self.scenario.on_slurm:
            return []
        command = ["squeue", "-h", "-r", "-o", "%i %T %r %Z"]
        lines = subprocess.check_output(command, text=True).splitlines()
        return [line.split()[:3] for line in lines if str(self.runs) in line]

    def is_at_rest(self):
        jobs = self.jobs()
        is_stuck = all(reason in ("JobHeldUser", "Dependency") for _, _, reason in jobs)
        is_held = any(reason == "JobHeldUser" for _, _, reason in jobs)
        return (not jobs or (is_stuck and is_held)) and not self.project.processes()

    def set_up(self):
        project, written = self.project, self.project.control / "written"
        for folder in (self.runs, written):
            shutil.rmtree(folder, ignore_errors=True)
        if self._saved:
            for folder in (self.runs, written):
                subprocess.run(["cp", "-a", self._saved / folder.name, folder], check=True)
            return
        written.mkdir()
        if self.scenario.command.startswith("cancel"):
            project.set("hold")
            project.start(*self.launch[1:])
            wait_until(lambda: os.listdir(written), "it has started", 60)
            if self.scenario.on_slurm:
                project.finish(project.started[-1])
        elif not self.scenario.command.startswith("launch"):
            project.set(self.first_launch)
            self.call(*self.launch)
            wait_until(self.is_at_rest, "the first launch has ended")
            project.unset(self.first_launch)
            self._saved = Path(tempfile.mkdtemp(dir=project.control))
            subprocess.run(["cp", "-a", self.runs, written, self._saved], check=True)

    def listing(self):
        """The files in view with their content, and the names of the hidden ones."""
        shown, hidden = set(), set()
        for folder, children, names in os.walk(self.runs):
            for path in (Path(folder, name) for name in (*children, *names)):
                if path.name.startswith(".partial"):
                    hidden.add(faults.alike(str(path)))
                elif path.name != ".gitignore":
                    with suppress(FileNotFoundError):  # a job may be running
                        shown.add((path, path.is_file() and path.read_bytes()))
            children[:] = [each for each in children if not re.match(r"code$|\.partial", each)]
        return shown, frozenset(hidden)

    def points(self):
        self.set_up()
        points = self.call(*self.arguments, watch=True).points
        self.recover()
        return points

    def interrupt(self, point, fault):
        """Say whether the point was reached. Some depend on timing."""
        self.set_up()
        before = self.listing()[0]
        outcome = self.call(*self.arguments, watch=True, target=point, fault=fault)
        if point.kind == "print" and fault != "SIGKILL":
            assert outcome.code == 0, outcome
        self.project.unset("hold")
        shown, hidden = self.listing()
        # If all that can be seen is as it was, the way on is the same as the last time.
        is_untouched = shown == before and self.is_at_rest() and not self.jobs()
        if not is_untouched or hidden not in self._recovered:
            try:
                self.recover()
            except AssertionError as error:
                raise AssertionError(f"{error}\nThe command gave: {outcome}") from None
        if is_untouched:
            self._recovered.add(hidden)
        return bool(outcome.points)

    def recover(self):
        self.project.unset("hold")
        for _ in range(6):
            wait_until(self.is_at_rest, "all is at rest", 90)
            if not (advised := self.advice()):
                break
            self.call(*advised)
        assert [each["state"] for each in self.statuses()] == self.expected, self.call("status").out
        assert self.jobs() == []
        assert not list(self.runs.glob(".partial-*")) + list(self.runs.glob("*/trials/.partial-*"))
        written = os.listdir(self.project.control / "written")
        assert set(written) <= {path.name for path in self.runs.rglob("output/*")}, "output is lost"
        if self.scenario.command == "resume":
            assert sum(name.startswith("a-") for name in written) <= 1, "a finished trial ran again"

    def statuses(self):
        return json.loads(self.call("status", "--json").out)

    def advice(self):
        """What `status` says to do. If there is no run, that is to launch it."""
        statuses = self.statuses()
        if len(statuses) < len(self.expected):
            return self.arguments if statuses else self.launch
        unfinished = [each["name"] for each in statuses if each["state"] != "finished"]
        entries = dict.fromkeys(each["name"].partition("/")[0] for each in statuses)
        for name in (*entries, *unfinished):  # a finished one may have left jobs to clear up
            if advised := re.findall(r"(?m): snaplaunch (.*)$", self.call("status", name).out):
                return shlex.split(advised[-1])
        return None

    def clear(self):
        if ids := [job[0] for job in self.jobs()]:
            subprocess.run(["scancel", *ids], check=False)
        self.project.close()


class ForkStage(Stage):
    settings = ("script_checkpoint=output/[abcr]-*", "script_resume_args={checkpoint}")
    first_launch = "finish"

    def __init__(self, scenario, top):
        super().__init__(scenario, top)
        self.expected *= 2


class DeleteStage(Stage):
    first_launch = "finish"

    def __init__(self, scenario, top):
        super().__init__(scenario, top)
        self.expected = []

    def advice(self):
        states = {each["state"] for each in self.statuses()}
        assert states <= {"finished"}, "a part of it was moved"
        return self.arguments if states else None


class FetchStage(Stage):
    """The runs are behind `login_node`. The next fetch must leave what an unbroken one does."""

    login_node = None

    def __init__(self, scenario, top):
        super().__init__(scenario, top)
        self.project.env |= self.login_node.env
        there = self.project.path.with_name("mirror")
        activate = f"{sshd.ACTIVATE} TOY_CONTROL={self.project.control}"
        (self.project.control / "written").mkdir()
        self.project.call("remote", "add", "big", f"bash:{there}", "--activate", activate)
        self.project.call("--on", "big", *self.launch)
        self.call(*self.arguments)
        self._whole = self._copies()

    def _copies(self):
        """An identity holds the time of its fetch."""
        shown, hidden = self.listing()
        return {(path, path.name == "identity.json" or data) for path, data in shown}, hidden

    def set_up(self):
        shutil.rmtree(self.runs, ignore_errors=True)

    def recover(self):
        self.call("status")
        outcome = self.call(*self.arguments)
        assert outcome.code == 0, outcome
        assert [each["state"] for each in self.statuses()] == self.expected
        assert self._copies() == self._whole, self._copies()[1]
        assert git(self.project.path, "status", "--short") == ""


@functools.cache
def _stage(scenario, top):
    kinds = {"fork": ForkStage, "delete": DeleteStage, "fetch": FetchStage}
    return kinds.get(scenario.command, Stage)(scenario, top)


def _warm_up(top):
    """Plan once in this process, so that its forks have every module and parser ready.

    They also share Hydra's composition, which only reads, and is the same in every scenario.
    A first launch freezes the packages, or each of their files would be a point of every scenario.
    """
    composed = {}
    Groups._composed = property(lambda _: composed, lambda *_: None)
    stage = Stage(Scenario("launch", "sweep", on_slurm=False), top)
    before = os.getcwd()
    os.chdir(stage.project.path)
    make_plan(read_request(stage.launch[1:], multirun=False))
    os.chdir(before)
    forks.warm_up()
    for name in _WARM:
        import_module(name)
    stage.set_up()
    assert stage.call(*stage.arguments).code == 0


def _points(top, scenario):
    return _stage(scenario, top).points()


def _try(top, case):
    scenario, point, fault = case
    stage = _stage(scenario, top)
    try:
        return case, stage.interrupt(point, fault), None
    except (AssertionError, TimeoutError) as error:
        stage.clear()
        return case, True, f"{error}\n{stage.jobs()}"


def _sample(cases, count, seed):
    """Draw from each scenario and kind of point in turn, so that the rare ones are not missed."""
    chance, groups = random.Random(seed), {}
    for case in chance.sample(cases, len(cases)):
        scenario, point, _ = case
        kind = "draft" if ".partial/" in point.what else point.kind
        groups.setdefault((str(scenario), kind), []).append(case)
    rounds = itertools.zip_longest(
        *(groups[key] for key in chance.sample(sorted(groups), len(groups)))
    )
    return list(filter(None, itertools.chain.from_iterable(rounds)))[:count]


def enumerate_all(top, scenarios, workers, sample, seed):
    tally, failures = Counter(), 0
    _warm_up(top)
    with multiprocessing.get_context("fork").Pool(workers) as pool:
        found = pool.map(functools.partial(_points, top), scenarios, chunksize=1)
        cases = [
            (scenario, point, fault)
            for scenario, points in zip(scenarios, found, strict=True)
            for point in points
            for fault in faults.FAULTS[point.kind]
        ]
        cases = _sample(cases, sample, seed) if sample else cases
        print(f"{sum(map(len, found)):,} points; {len(cases):,} interruptions to try.", flush=True)
        for case, is_reached, problem in pool.imap_unordered(functools.partial(_try, top), cases):
            scenario, point, fault = case
            tally[str(scenario) if is_reached else None] += 1
            if problem:
                failures += 1
                print(f"FAILED: {scenario}, {fault} at {point}\n{problem}\n", flush=True)
            elif tally.total() % 1000 == 0:
                print(f"{tally.total():,} done", flush=True)
    missed = tally.pop(None, 0)
    for scenario in scenarios:
        print(f"{tally[str(scenario)]:6,}  {scenario}")
    print(f"Tried {tally.total():,} interruptions, and {failures} failed.", end=" ")
    print(f"{missed} more were at points that depend on timing and did not come.")
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, help="try only this many")
    parser.add_argument("--seed", type=int, default=0, help="chooses the sample")
    parser.add_argument(
        "--only", default="", help="a pattern for scenarios, such as 'resume.*Slurm'"
    )
    parser.add_argument("--workers", type=int, default=3 * len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    scenarios = [each for each in SCENARIOS if re.search(arguments.only, str(each))]
    fetches = any(each.command == "fetch" for each in scenarios)
    if problem := obstacle() or (fetches and sshd.obstacle()):
        sys.exit(problem)
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="interruptions-") as top, new_cluster() as cluster:
        isolate(Path(top))
        os.environ["SLURM_CONF"] = str(cluster.config)
        login_node = sshd.LoginNode({"SLURM_CONF": cluster.config}) if fetches else nullcontext()
        with login_node as FetchStage.login_node:
            failures = enumerate_all(
                top, scenarios, arguments.workers, arguments.sample, arguments.seed
            )
    print(f"It took {(time.monotonic() - start) / 60:.0f} min.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
