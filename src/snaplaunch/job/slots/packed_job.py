"""A Slurm job that takes the trials of a pack, and tends its own chain.

A job takes a trial by adding its id to the trial's history, under the trial's lock. The trial is
then that job's for as long as the job runs.
"""

import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from snaplaunch.common import machine, wording
from snaplaunch.common.backoff import Backoff, scaled
from snaplaunch.common.records import Unreadable, read_if_whole, read_record, write_record
from snaplaunch.common.retrying import with_retries
from snaplaunch.common.terminal import write_all
from snaplaunch.job.notifying import notify_if_ended
from snaplaunch.job.runner.admission import as_link
from snaplaunch.job.runner.link import Link
from snaplaunch.job.slots.draws import Draws
from snaplaunch.job.slots.queue import Shares, SlotQueue, Trial
from snaplaunch.runs.attempts import TIME_LIMIT
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Action, History, Saves
from snaplaunch.runs.lock import Locked
from snaplaunch.runs.packs import Pack, PackFolder
from snaplaunch.runs.spec import JobSpec
from snaplaunch.slurm import leftovers
from snaplaunch.slurm.commands import Slurm, SlurmError
from snaplaunch.slurm.endings import PREEMPTED, SCANCEL
from snaplaunch.slurm.observer import Observer, lock_run
from snaplaunch.slurm.srun import cores_in_job

_MOST_KILLS = 3  # of one trial's runner, before the trial is left to the next job
_SECONDS_TO_DIE = 2  # for the ranks of a runner that was killed


def main(argv: list[str], signals: list[int]) -> int:
    sweep, name, chain = argv
    job = with_retries(lambda: PackedJob(PackFolder(Run(Path(sweep)), name), int(chain), signals))
    if not job.is_recorded:
        _note("This job is not part of the sweep's submission. There is nothing to do.")
        return 0
    job.serve()
    if job.trouble:
        print(job.trouble, file=sys.stderr)
    return 1 if job.trouble else 0


def _note(text: str) -> None:
    write_all(1, f"snaplaunch: {wording.printable(text)}\n".encode())


class PackedJob(SlotQueue):
    def __init__(self, folder: PackFolder, chain: int, signals: list[int]) -> None:
        self._folder, self._chain_file = folder, folder.chain_file(chain)
        self._pack = pack = read_record(folder.record, Pack)
        self._chain = read_record(self._chain_file, History)
        self._me = as_link(self._chain.submission)
        self._link = Link(folder.sweep, pack.slurm, self._me, Slurm(self._me.cluster))
        cores = pack.cores or max(1, cores_in_job() // pack.slots)
        gpus = machine.visible_gpus() if pack.gpus and pack.slots > 1 else []
        shares = Shares(pack.slots, cores, gpus, pack.per_gpu, is_packed=True)
        draws = Draws(folder.sweep, pack.drawing_python) if pack.drawing_python else None
        super().__init__(shares, signals, draws)
        self._due = dict.fromkeys(Run(folder.sweep.trials / name) for name in pack.trials)
        self._taken: set[Run] = set()
        self._kills: Counter[Run] = Counter()
        self._has_refilled = self._is_leaving = self._has_successor = False
        self._is_any_left = True  # that no running job has, as of the last search
        self._observer, self._searches = Observer(), Backoff(30, 120)
        self._may_find = True

    @property
    def is_recorded(self) -> bool:
        return self._me.job_id in self._chain.submission.job_ids

    def serve(self) -> None:
        places = wording.count(self._pack.slots, "slot")
        _note(f"job {self._me.job_id} on {self._me.host} has {places}.")
        super().serve()
        self._observer = Observer()
        with_retries(lambda: self._search(takes=False))
        try:
            if self._is_any_left:
                self._link.wait_for_controller(_note, lambda: not self.signals)
                self._tend_chain()
            else:
                self._link.end_chain(self._chain)
                self._cancel_spare_jobs()
        except SlurmError as error:
            _note(f"could not cancel the spare jobs, which will do nothing: {error}")
        _note("the next job goes on." if self._is_any_left else "no trial is left to take.")
        notify_if_ended(self._folder.sweep, self._notify_command(), self._me, _note)

    def _notify_command(self) -> str | None:
        specs = (read_if_whole(run.spec_file, JobSpec) for run in self._folder.sweep.trial_runs())
        return next((spec.notify_command for spec in specs if spec), None)

    def take(self, free_gpus: int) -> Trial | None:
        if self._is_leaving:
            return None
        if not self._may_find:  # other jobs may leave trials behind, so look now and then
            if self.running and not self._searches.is_due():
                return None
            self._observer = Observer()
        trial = with_retries(lambda: self._search(takes=True))
        self._may_find = trial is not None
        if not trial and not self._is_any_left:
            with suppress(SlurmError):
                self._cancel_spare_jobs()
        return trial

    def _search(self, *, takes: bool) -> Trial | None:
        """Take the first trial that this job can, and note whether any is left for a later job."""
        self._is_any_left = False
        for run in list(self._due):
            try:
                history = run.history()
                is_due = self._folder.is_due(run, history)
                awaits_draw = is_due and run.identity().awaits_draw
            except Unreadable:  # damaged, or deleted
                is_due = awaits_draw = False
            if not is_due or (awaits_draw and self.trouble):
                del self._due[run]
            elif run not in self.running and not self._is_with_another_job(history):
                self._is_any_left = True
                if not takes:
                    break
                if self._can_take(run, history) and (log := self._claim(run, history)):
                    number = history.submission.number
                    command = ["bash", str(run.command), "--link", str(number)]
                    gpus = self._pack.gpus if self._pack.slots > 1 else 0  # or it has the job's
                    return Trial(run, number, command, gpus, awaits_draw, log)
        return None

    def _is_with_another_job(self, history: History) -> bool:
        ids = history.submission.job_ids
        if not ids or ids[-1] == self._me.job_id:
            return False
        holder = self._me.as_job(ids[-1])
        if self._observer.alive(holder) is False:  # it may have started since squeue was asked
            self._observer = Observer()
        return self._observer.alive(holder) is not False

    def _can_take(self, run: Run, history: History) -> bool:
        # A script that may start over, and was too slow for the rest of a job, gets a whole one.
        last = history.last_current_attempt
        needs_whole_job = last and (last.reason, last.saves) == (TIME_LIMIT, Saves.UNKNOWN)
        return run not in self._taken and not (needs_whole_job and self._has_refilled)

    def _claim(self, run: Run, history: History) -> Path | None:
        """Make the trial this job's, and return its log. None if another job was first."""
        chain, job_id = self._chain.submission, self._link.job_id
        with suppress(Locked), lock_run(run, self._me, 0):
            if run.history() == history:
                if history.submission.job_ids[-1:] != [job_id]:
                    where = {"cluster": chain.cluster, "cluster_name": chain.cluster_name}
                    history = history.with_jobs([job_id], **where)
                    run.write_history(history)
                self._taken.add(run)
                submission = history.submission
                return run.slurm_log(submission.first_log + submission.job_ids.index(job_id))
        return None

    def on_start(self, trial: Trial) -> None:
        _note(f"starting {trial.run.path.name}, {time.strftime('%Y-%m-%d %H:%M:%S')}")
        if not self._has_successor:
            self._has_successor = True
            self._tend_chain()

    def on_end(self, trial: Trial, exit_status: int | None) -> None:
        run, self._may_find = trial.run, True
        self._has_refilled |= exit_status is not None
        try:
            attempts = with_retries(run.history).current_attempts
        except Unreadable:
            attempts = []
        last = attempts[-1] if attempts and attempts[-1].owner.job_id == self._me.job_id else None
        if exit_status and exit_status < 0:
            _note(f"{run.path.name}: its runner was killed by signal {-exit_status}")
            self._kills[run] += 1
            if self._kills[run] < _MOST_KILLS and not self.signals:
                time.sleep(scaled(_SECONDS_TO_DIE))
                self._taken.remove(run)
        elif last is None:  # it was refused or cancelled, or its log says why it could not start
            _note(f"{run.path.name}: it did not start")
            if not self.signals:
                self._due.pop(run, None)
        else:
            _note(f"{run.path.name}: {last.ending}")
            # With a grace time, Slurm tells only the job's steps that it is being preempted.
            self._is_leaving |= last.reason in (TIME_LIMIT, PREEMPTED, SCANCEL)
            if last.action == Action.MOVE:  # this node would fail every trial in turn
                self._is_leaving, chain = True, self._chain
                own = replace(last, number=len(chain.attempts), submission=chain.submission.number)
                self._record(chain.with_attempt(own))

    def _record(self, chain: History) -> None:
        with_retries(lambda: write_record(self._chain_file, chain))
        self._chain = chain

    def _tend_chain(self) -> None:
        try:
            self._link.grow(self._chain, self._record)
        except (SlurmError, OSError) as error:
            _note(f"warning: could not queue the next job: {error}")
        self._link.avoid_bad_nodes(self._chain)

    def _cancel_spare_jobs(self) -> None:
        leftovers.cancel(leftovers.spare_jobs(self._folder, self._observer), only_waiting=True)
