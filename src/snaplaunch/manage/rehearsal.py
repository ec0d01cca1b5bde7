"""Plan a rehearsal of a launch in a scratch folder, and follow it until it ends."""

import os
import subprocess
import time
from collections.abc import Sequence
from dataclasses import replace

from snaplaunch.backends.backend import Backend
from snaplaunch.backends.launching import backend_for
from snaplaunch.common.errors import Refusal
from snaplaunch.common.processes import callers_own
from snaplaunch.common.terminal import Terminal
from snaplaunch.common.wording import say
from snaplaunch.config.overrides import Override, as_word
from snaplaunch.launcher.plan import Plan
from snaplaunch.launcher.planning import make_plan
from snaplaunch.launcher.request import Request, read_request
from snaplaunch.launcher.writing import Undo
from snaplaunch.manage.cancel import cancel_runs
from snaplaunch.slurm import options
from snaplaunch.slurm.watch import watch

WITH_LOOPS = "script_adapter=loop"
_MINUTES = 30
_ATTEMPTS = ("unbroken, with a save halfway", "resumed from there", "resumed once more, to compare")
_OWN_ATTEMPTS = ("until it has saved", *_ATTEMPTS[1:])
_ALWAYS = (
    *("resume=null", "overwrite=false", "ignore_uncommitted_changes=true", "wait_for=[]"),
    *("after_run=null", "sweep.prune=null", "sweep.zip=[]"),
    *("job_sequence_length=1", "signal_lead_seconds=null", "training.on_mismatch=continue"),
    *("logger=null", "env.symlink_output=null", "env.variables.WANDB_MODE=disabled"),
)


def plan_rehearsal(
    lines: Sequence[str], multirun: bool, flags: Sequence[Override], words: Sequence[str]
) -> Plan:
    name = f"rehearsal-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    folder = as_word("project_release_dir", f"${{experiments_dir}}/.scratch/{name}")
    lines = [*lines, *_ALWAYS, folder]
    request = read_request(lines, multirun, flags, words)
    if request.is_sweep:
        raise Refusal("A rehearsal is of one run. Give one value for each key of the sweep.")
    if added := [*_one_short_job(request), *_with_loops(request)]:
        request = read_request([*lines, *added], multirun, flags, words)

    plan = make_plan(request)
    (planned,) = plan.runs
    if program := planned.config.settings.program:
        note = f"If {program} has no loop that snaplaunch can save, it will run to its end."
        if planned.spec.script.checkpoint:
            note = f"{program} runs until it has saved twice, so have it save often."
        plan = replace(plan, notes=[*plan.notes, note])
    planned = replace(planned, spec=replace(planned.spec, is_rehearsal=True))
    launch = replace(plan.launch, quiet=True)
    return replace(plan, runs=[planned], launch=launch)


def _with_loops(request: Request) -> list[str]:
    """Try the loop adapter on a script that is not said to resume in another way."""
    assert request.composition
    settings = request.composition.config().settings
    is_open = settings.program and settings.script_adapter and not settings.script_checkpoint
    return [WITH_LOOPS] if is_open else []


def _one_short_job(request: Request) -> list[str]:
    assert request.composition
    settings = request.composition.config().settings
    typed = options.seconds(str(settings.sbatch_args.get("time") or 0))
    is_short = typed is not None and typed <= 60 * _MINUTES
    limit = [] if is_short else [f"sbatch_args.time={_MINUTES}"]
    return ["executor=sbatch", *limit] if settings.slurm else []


class Watched(Backend):
    """Starts the run on its usual backend, and returns when it has ended."""

    may_be_refused = True

    def __init__(self, plan: Plan) -> None:
        self._inner = backend_for(plan)
        self.commands = self._inner.commands

    def start(self, plan: Plan, undo: Undo, terminal: Terminal) -> int:
        say(f"Rehearsing in {plan.root.path}")
        runner = None
        if not plan.on_slurm:
            undo.give_up()
            nowhere, environment = subprocess.DEVNULL, callers_own(os.environ)
            runner = subprocess.Popen(
                self.commands[0], stdin=nowhere, stdout=nowhere, env=environment
            )
        elif status := self._inner.start(plan, undo, terminal):
            return status
        try:
            self._follow(plan, runner)
        except (KeyboardInterrupt, SystemExit):
            if runner:
                runner.terminate()
            cancel_runs([plan.root], force=False)
            raise
        return 0

    def _follow(self, plan: Plan, runner: "subprocess.Popen[bytes] | None") -> None:
        """Print each attempt as it begins, until the runner or its job is gone.

        The run's state cannot tell that: it may be `finished` after any of the attempts.
        """
        shown = 0
        for poll in watch([plan.root]):
            (status,) = poll.statuses
            if status.problem:
                raise Refusal(status.problem)
            names = _OWN_ATTEMPTS if plan.runs[0].spec.script.checkpoint else _ATTEMPTS
            for name in names[shown : len(status.history.attempts)]:
                shown += 1
                say(f"  {shown}: {name}")
            if runner and runner.poll() is not None:
                return
            if not runner and poll.observer.has_jobs(status.history.submission) is False:
                return
