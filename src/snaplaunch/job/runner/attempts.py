"""The runner: holds the lock, makes attempts until the policy says stop, and records each."""

import os
import shlex
import signal
import time
from contextlib import suppress
from dataclasses import replace

from snaplaunch.common import wording
from snaplaunch.common.errors import Refusal
from snaplaunch.common.processes import hostname
from snaplaunch.common.records import discard
from snaplaunch.common.retrying import Retrying
from snaplaunch.environments import clones
from snaplaunch.job import init_copy
from snaplaunch.job.environment import own_cores
from snaplaunch.job.notifying import notify_if_ended
from snaplaunch.job.runner import mismatches, preflight
from snaplaunch.job.runner.admission import Admission
from snaplaunch.job.runner.console import Console, closing_lines, opening_line
from snaplaunch.job.runner.link import Link, SharedLink
from snaplaunch.job.runner.pruner import Pruner
from snaplaunch.job.runner.supervision import Supervisor
from snaplaunch.job.script_checkpoints import PLACEHOLDER, ScriptCheckpoints
from snaplaunch.job.verdict import recovery
from snaplaunch.job.verdict.closing import close
from snaplaunch.release import workdir
from snaplaunch.runs import variables
from snaplaunch.runs.attempts import CANCELLED, PRUNED, TIME_LIMIT, Stop
from snaplaunch.runs.failures import STARTS_OVER, Failure, FailureKind
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Action, Attempt, History, Outcome, Saves
from snaplaunch.runs.lock import LockLost
from snaplaunch.runs.output import Output
from snaplaunch.runs.packs import Slot
from snaplaunch.slurm import follow_ups
from snaplaunch.slurm.commands import Slurm, SlurmError
from snaplaunch.slurm.srun import cores_per_node

_STARTS_OVER = f"{STARTS_OVER}, so the chain was ended"


class Runner:
    def __init__(
        self,
        run: Run,
        admission: Admission,
        signals: list[int],
        quiet: bool,
        with_retries: Retrying,
    ) -> None:
        self.run, self.spec, self.signals = run, clones.usable(run.spec()), signals
        self.with_retries = with_retries
        self.lock, self.owner, self.use_srun = admission.lock, admission.owner, admission.use_srun
        self.history = admission.history
        submission, job_id = self.history.submission, self.owner.job_id
        self.slurm = Slurm(submission.cluster)
        self.link = None
        if job_id and self.spec.slurm:
            kind = SharedLink if submission.pack else Link
            self.link = kind(run, self.spec.slurm, self.owner, self.slurm)
            self.log = run.slurm_log(submission.first_log + submission.job_ids.index(job_id))
        else:
            self.log = run.next_local_log()
        self.console = Console(None if self.link else self.log, quiet)
        self.stop_signal: int = signal.SIGTERM
        self.variables: dict[str, str] = {}  # for the next attempt
        self._was_cancelled = False
        was_let_go_on = any(attempt.reason == PRUNED for attempt in self.history.attempts)
        rule = None if was_let_go_on else self.spec.pruning
        self.pruner = Pruner(run, rule, self.console.note) if rule else None

    def serve(self, setup_output: bytes, setup_failure: Refusal | None) -> int:
        try:
            return self._finish(self._make_attempts(setup_output, setup_failure))
        except LockLost:
            if self.link and not self.lock.in_place():  # they would start whatever is here next
                with suppress(SlurmError):
                    self.slurm.cancel(self.link.successors(self.history))
            raise

    def notify(self) -> None:
        """Tell of the end, unless the user is at the keyboard, or submitit will requeue the job."""
        spec = self.spec
        will_requeue = spec.slurm and spec.slurm.executor == "submitit" and self._is_handed_over()
        if not (spec.is_rehearsal or will_requeue or signal.SIGINT in self.signals):
            ending = None if self.owner.shares_job else self.owner
            notify_if_ended(self.run, spec.notify_command, ending, self.console.note)

    def _is_handed_over(self) -> bool:
        last = self.history.attempts[-1]
        return last.action == Action.HAND_OVER and last.reason not in (CANCELLED, PRUNED)

    def _make_attempts(self, setup_output: bytes, setup_failure: Refusal | None) -> Attempt:
        attempt = self.with_retries(self._take_over)
        while attempt is None or attempt.action in (Action.RESTART, Action.SHRINK):
            self._wait_for_storage(attempt)
            if self.link:
                self.link.wait_for_controller(self.console.note, lambda: not self._stops())
            attempt = self._open_attempt()
            self.console.write(setup_output)
            setup_output = b""
            attempt = self._decide(self._train(attempt, setup_failure))
            self._say_how_it_ended(attempt)
        return attempt

    def _wait_for_storage(self, last: Attempt | None) -> None:
        """Wait after a storage failure, since the next attempt would fail the same way."""
        if last and last.failure and last.failure.is_of_storage and last.action != Action.MOVE:
            preflight.wait_until_writable(self.run, self.console.note, lambda: not self._stops())
            if len(last.hosts) > 1:
                preflight.wait_for_nodes(self.run, self.spec, lambda: not self._stops())

    def _say_how_it_ended(self, attempt: Attempt) -> None:
        text = self.with_retries(lambda: closing_lines(self.run, attempt, self.console.has_shown))
        self.console.say(text, essential=True)

    def _record(self, history: History) -> None:
        self.with_retries(lambda: self._write(history))
        self.history = history

    def _write(self, history: History) -> None:
        self.lock.check()
        self.run.write_history(history)

    def _take_over(self) -> Attempt | None:
        """Close the attempt of a runner that vanished. Return it if the run is now over."""
        if not (orphan := self.history.open_attempt):
            return None
        attempt = close(self.run, self.spec, orphan.at(self.run.progress()), vanished=True)
        submission = self.history.submission
        is_extended = "training.max_steps" in submission.keys
        if attempt.outcome == Outcome.FINISHED and not is_extended:  # only its record is missing
            attempt = replace(attempt, submission=submission.number)
        if attempt.submission != submission.number:
            self._record(self.history.with_attempt(attempt))
            return None
        attempt = self._decide(attempt)
        if attempt.action not in (Action.DONE, Action.GIVE_UP):
            return None
        self._say_how_it_ended(attempt)
        return attempt

    def _open_attempt(self) -> Attempt:
        attempt = self.with_retries(self._next_attempt)
        self._record(self.history.with_attempt(attempt))
        has_whole_job = self.use_srun and not Slot.current()
        cores = cores_per_node(self.spec, os.environ) if has_whole_job else own_cores(os.environ)
        self.console.note(
            self.with_retries(lambda: opening_line(self.run, self.spec, attempt, cores))
        )
        return attempt

    def _next_attempt(self) -> Attempt:
        step = Output(self.run.output).newest_step()
        node_list = os.environ.get("SLURM_JOB_NODELIST", "") if self.use_srun else ""
        attempt = Attempt(
            number=len(self.history.attempts),
            submission=self.history.submission.number,
            owner=self.owner,
            hosts=self.slurm.hosts(node_list) or [hostname()],
            ranks=self.spec.ranks,
            log=self.log.name,
            started=time.time(),
            start_step=step,
            step=step,
            saved_step=step,
            max_steps=self.spec.max_steps,
            micro_batch_size=self.spec.shrunk_micro_batch(self.history.micro_batch_cap),
            own_checkpoint_time=ScriptCheckpoints(self.run, self.spec.script).newest_time(),
        )
        self.lock.check()
        self.run.attempt(attempt.number).path.mkdir(parents=True, exist_ok=True)
        return attempt

    def _train(self, attempt: Attempt, setup_failure: Refusal | None) -> Attempt:
        supervisor = Supervisor(
            self.run, self.spec, attempt, self.console, self._stops, self.signals, self.lock
        )
        try:
            if setup_failure and not self.signals:
                raise setup_failure
            self._tend_chain()
            self.run.set_reserve()
            workdir.prepare(self.run)
            if origin := init_copy.bind(self.run, self.spec):
                self.console.note(f"init_from is {origin}")
            for warning in preflight.check(self.run, self.spec, self.history):
                self._warn(warning)
            found = mismatches.installed(self.run, self.spec, os.environ, self._warn)
            if changed := found.differences:
                supervisor.attempt = replace(attempt, changed_packages=changed)
                self._record(self.history.with_attempt(supervisor.attempt))
            if not self._stops():
                private = {
                    variables.RESUME_FROM: self._scripts_own_checkpoint(),
                    variables.WATCH: mismatches.rules_for_ranks(
                        self.run, self.spec, self.history, found
                    ),
                    variables.LOCK: str(self.lock.token),
                    variables.HOSTS: " ".join(attempt.hosts),
                    variables.MICRO_BATCH: str(attempt.micro_batch_size or ""),
                    variables.THREADS: str(self._threads_so_far() or ""),
                }
                supervisor.watch(self.use_srun, {**os.environ, **private, **self.variables})
        except (Refusal, OSError) as error:
            if not self.signals:  # Slurm's SIGTERM also ends the commands that these steps run
                supervisor.noticed = supervisor.noticed or Failure(
                    FailureKind.SETUP,
                    str(error),
                    host=hostname(),
                    details=str(error).partition("\n")[2],
                )
        return self.with_retries(lambda: self._close(supervisor))

    def _close(self, supervisor: Supervisor) -> Attempt:
        self.lock.check()
        folder = supervisor.folder
        for stop in self._stops():
            folder.request_stop(stop)
        self.stop_signal = next((stop.signal for stop in folder.stops()), self.stop_signal)
        closed = close(self.run, self.spec, supervisor.attempt, supervisor.noticed, exchange=folder)
        closed = mismatches.with_mismatches(self.run, self.spec, closed)
        if self.pruner and closed.outcome == Outcome.FINISHED:
            return replace(closed, trouble=f"{closed.trouble} {self.pruner.trouble()}".strip())
        if self.pruner and self.pruner.has_stopped and closed.reason not in ("", CANCELLED):
            return replace(closed, reason=PRUNED)  # whichever request to stop came first
        return closed

    def _warn(self, text: str) -> None:
        self.console.note(f"warning: {text}")

    def _scripts_own_checkpoint(self) -> str:
        """Choose the script's checkpoint to resume from, once, so that all nodes agree on it."""
        checkpoints = ScriptCheckpoints(self.run, self.spec.script)
        checkpoint = checkpoints.to_resume_from(self.history, self._warn)
        if checkpoint:
            given = self.spec.script.resume_arguments
            words = shlex.join(word.replace(PLACEHOLDER, str(checkpoint)) for word in given)
            how = f"it gets the arguments {words}" if words else "it must load that by itself"
            self.console.note(f"the script's newest checkpoint is {checkpoint}, and {how}")
        return str(checkpoint or "")

    def _threads_so_far(self) -> int | None:
        """Return the thread count to keep, since on the CPU it decides the rounding."""
        earlier = [attempt for attempt in self.history.attempts if attempt.threads]
        keeps = earlier and self.spec.device == "cpu" and earlier[-1].ranks == self.spec.ranks
        return earlier[-1].threads if keeps else None

    def _stops(self) -> list[Stop]:
        stops = [
            Stop(TIME_LIMIT, number, is_warning=True)
            if self.link and number == signal.SIGUSR1
            else Stop.by_signal(number)
            for number in self.signals
        ]
        if self._is_pruned():
            stops.insert(0, Stop(PRUNED, signal.SIGTERM))
        if self._is_cancelled():
            stops.insert(0, Stop(CANCELLED, signal.SIGTERM))
        return stops

    def _is_pruned(self) -> bool:
        if self.pruner is None:
            return False
        with suppress(OSError):  # keep the last decision
            self.pruner.poll()
        return self.pruner.has_stopped

    def _is_cancelled(self) -> bool:
        with suppress(OSError):  # keep the last answer
            self._was_cancelled = self.run.is_cancelled(self.history.submission.number)
        return self._was_cancelled

    def _decide(self, attempt: Attempt) -> Attempt:
        spec, history = self.spec, self.history.with_attempt(attempt)
        smaller = spec.smaller_micro_batch(history.micro_batch_cap)
        can_resume = attempt.saves != Saves.UNKNOWN or spec.recovery.restart_scripts
        options = recovery.Options(
            restart=can_resume and not attempt.lost_allocation and not self._stops(),
            shrink=spec.built_in and smaller is not None,
            in_chain=self.link is not None and attempt.reason not in (CANCELLED, PRUNED),
            move=self._can_leave_host(attempt),
        )
        action = recovery.next_action(history.current_attempts, spec.recovery, options)
        # A packed job has a successor even if the user has asked for no chain.
        is_unasked = self.owner.shares_job and spec.slurm is not None and spec.slurm.max_links == 1
        if options.in_chain and recovery.starts_over(
            history.current_attempts, if_unsure=is_unasked
        ):
            action, failure = Action.GIVE_UP, Failure(FailureKind.SETUP, _STARTS_OVER)
            attempt = replace(attempt, failure=failure)
        elif action == Action.GIVE_UP and attempt.failure is None:
            attempt = replace(attempt, failure=_no_progress(spec.recovery.max_without_progress))
        if action != Action.GIVE_UP and attempt.failure and attempt.failure.kind == FailureKind.OOM:
            history = replace(history, micro_batch_cap=smaller)
        attempt = replace(attempt, action=action)
        # A restart is recorded along with the next attempt, so the run never looks failed between.
        if action in (Action.RESTART, Action.SHRINK):
            self.history = history.with_attempt(attempt)
        else:
            self._record(history.with_attempt(attempt))
        return attempt

    def _can_leave_host(self, attempt: Attempt) -> bool:
        host = attempt.failure.host if attempt.failure else None
        if not self.link or not host or attempt.lost_allocation or self._stops():
            return False
        return self.link.can_leave(host, self.history)

    def _tend_chain(self) -> None:
        if self.link:
            try:
                self.link.grow(self.history, self._record)
            except (SlurmError, OSError) as error:
                self._warn(f"could not queue the next link: {error}")
            self.link.avoid_bad_nodes(self.history)

    def _finish(self, attempt: Attempt) -> int:
        discard(self.run.reserve)
        workdir.tidy(self.run)
        is_over = attempt.reason == PRUNED or self._is_cancelled()
        goes_on = attempt.action in (Action.HAND_OVER, Action.MOVE) and not is_over
        if self.link and goes_on:
            self._wait_for_storage(attempt)
            self.link.wait_for_controller(self.console.note, lambda: not self._is_cancelled())
            self._tend_chain()
            if attempt.action == Action.MOVE:
                self.link.move(self.history)
        elif self.link:
            try:
                self.link.end_chain(self.history)
                if attempt.outcome != Outcome.FINISHED:
                    ending = "was pruned" if attempt.reason == PRUNED else "was cancelled"
                    follow_ups.cancel_those_of({self.run: "failed" if attempt.failure else ending})
            except SlurmError as error:
                self.console.note(
                    f"could not cancel the later links, which will do nothing: {error}"
                )
        if attempt.outcome == Outcome.FINISHED or attempt.reason == PRUNED:
            return 0
        if attempt.failure:
            return 1
        if self.link and goes_on and self.link.successors(self.history):
            return 0  # this link has done its part
        return 128 + self.stop_signal


def _no_progress(limit: int) -> Failure:
    return Failure(
        FailureKind.SETUP,
        f"{wording.count(limit, 'attempt')} in a row made no progress, so the chain was ended",
        details="Raise sbatch_args.time or signal_lead_seconds, or checkpoint more often.",
    )
