"""Hand a multirun over from an application's own command line: `hydra/launcher=snaplaunch`.

The launch runs in a subprocess, since this process holds the application's Hydra state.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig, OmegaConf

from snaplaunch.common.processes import environment_in
from snaplaunch.common.records import names_in
from snaplaunch.common.wording import say
from snaplaunch.config.overrides import APP, as_word, key_of, parse_line, plain
from snaplaunch.config.resolve import literal
from snaplaunch.config.sweeps import plain_value, trial_name
from snaplaunch.config.tree import Tree, flatten, under
from snaplaunch.launcher.programs.hydra_app import FLAGS
from snaplaunch.launcher.programs.hydra_settings import SUBMITIT_KEYS, from_submitit
from snaplaunch.runs import advice
from snaplaunch.runs.folder import Run
from snaplaunch.runs.state import State, Status
from snaplaunch.slurm.watch import wait_until_ended

_NOT_FOR_JOBS = ("hydra.launcher", "hydra.sweep", "hydra.mode")
_PLACING = {"exp_suffix", "experiment_name", "project_release_dir", "overwrite"}


class HandOver:
    def __init__(self, config: DictConfig, task_function: Any) -> None:
        self._hydra = config.hydra
        main = sys.modules["__main__"]
        module = main.__spec__.name if main.__spec__ else task_function.__module__
        is_file = not main.__spec__ and (module == "__main__" or sys.argv[0].endswith(".py"))
        self._program = sys.argv[0] if is_file else module.removesuffix(".__main__")
        self._stamp = time.strftime("%Y%m%d-%H%M%S")
        self._sweep: Run | None = None

    def launch(self, jobs: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        _make_sweep_folder(Path(OmegaConf.select(self._hydra, "sweep.dir")))
        typed = list(self._hydra.overrides.task)
        if "BasicSweeper" not in self._hydra.sweeper._target_:
            return self._run_batch(jobs, first, [word for word in typed if word in jobs[0]])
        if first == 0:  # this one launch covers the later batches too
            self._launch(["-m", *self._keys()], typed)
        return [JobReturn(list(job), status=JobStatus.COMPLETED) for job in jobs]

    def _keys(self) -> list[str]:
        given: Tree = plain(self._hydra.launcher, resolve=True)
        theirs = {key: given.pop(key) for key in SUBMITIT_KEYS if key in given}
        keys = {"hydra_app": self._program} | from_submitit(theirs)
        if any(value is not None for value in theirs.values()):
            keys["slurm"] = True
        if "num_gpus" in keys:  # submitit starts one task, however many GPUs there are
            keys.setdefault("procs_per_node", 1)
        if theirs.get("setup"):
            keys["env.python_bin"] = sys.executable
        keys |= flatten({key: value for key, value in given.items() if not key.startswith("_")})
        words = [as_word(key, literal(value)) for key, value in keys.items() if value != {}]
        if not keys.keys() & _PLACING:  # as under Hydra, each command gets a new folder
            usual = "${experiments_dir}/${experiment_name}-${git_hash}"
            words.append(as_word("project_release_dir", f"{usual}_{self._stamp}"))
        return words

    def _launch(self, keys: list[str], words: list[str], *, captures: bool = False) -> str:
        own = [
            word for word in self._hydra.overrides.hydra if not under(key_of(word), _NOT_FOR_JOBS)
        ]
        if any(word.startswith("env.python_bin=") for word in keys):  # it may lack this plugin
            own = [word for word in own if key_of(word) != "hydra/launcher"]
        arguments = [*_flags(), *own, "hydra.mode=RUN", "hydra.job.num=0", "hydra.job.id=0", *words]
        done = subprocess.run(
            [sys.executable, "-m", "snaplaunch", "launch", *keys, "--", *arguments],
            cwd=self._hydra.runtime.cwd,
            env=_first_environment(),
            stdout=subprocess.PIPE if captures else None,
            text=True,
            check=False,
        )
        if done.returncode == 2:
            say("Here, write a key of snaplaunch's as hydra.launcher.KEY=VALUE.", to_stderr=True)
        waits_for_results = self._sweep is not None and done.returncode == 1
        if done.returncode and not waits_for_results:
            sys.exit(done.returncode)
        return done.stdout

    def _run_batch(
        self, jobs: Sequence[Sequence[str]], first: int, fixed: list[str]
    ) -> list[JobReturn]:
        """Add the jobs to one sweep, as the experiments of a series, and wait for them."""
        names = [f"job{first + number}" for number in range(len(jobs))]
        experiments = {
            name: dict(_app_key(word) for word in job if word not in fixed)
            for name, job in zip(names, jobs, strict=True)
        }
        with tempfile.TemporaryDirectory() as folder:
            series = Path(folder, "search.json")
            series.write_text(json.dumps({"experiments": experiments}))
            keys = [*self._keys(), as_word("series", str(series))]
            if self._sweep:
                keys += ["overwrite=false", as_word("resume", str(self._sweep.path))]
            else:
                shown = self._launch([*keys, "--cfg", "job", "--resolve"], fixed, captures=True)
                self._sweep = Run(Path(yaml.safe_load(shown)["project_release_dir"]))
            self._launch(keys, fixed)
        trials = [Run(self._sweep.trials / trial_name({"series": name})) for name in names]
        return list(map(_result, jobs, wait_until_ended(trials)))


def _app_key(word: str) -> tuple[str, Any]:
    parsed = parse_line(word)
    key = parsed.get_key_element()
    return key.replace(key_of(key), APP + key_of(key), 1), plain_value(parsed.value())


def _flags() -> list[str]:
    words = sys.argv[1:]
    return [
        word
        for before, word in zip(["", *words], words, strict=False)
        if before in FLAGS or word.partition("=")[0] in FLAGS
    ]


def _first_environment() -> dict[str, str]:
    """Return the environment that this process started with.

    What the application has added since may point into the checkout.
    """
    return environment_in(Path("/proc/self/environ").read_bytes())


def _make_sweep_folder(folder: Path) -> None:
    """Create the sweeper's folder, and keep its files from counting as uncommitted changes."""
    folder.mkdir(parents=True, exist_ok=True)
    if all(name == "multirun.yaml" or name.endswith(".log") for name in names_in(folder)):
        (folder / ".gitignore").write_text("*\n")


def _result(job: Sequence[str], status: Status) -> JobReturn:
    run = status.run
    result = JobReturn(list(job), working_dir=str(run.output), status=JobStatus.COMPLETED)
    if status.state == State.FINISHED:
        is_kept = run.return_value.exists()
        result.return_value = json.loads(run.return_value.read_bytes()) if is_kept else None
    else:
        ending = status.failure.headline if status.failure else status.state
        result.status = JobStatus.FAILED
        result.return_value = RuntimeError(f"{ending}. See: {advice.command('status', run)}")
    return result
