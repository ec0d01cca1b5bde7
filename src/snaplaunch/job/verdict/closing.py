"""Close an attempt: gather its evidence, judge it, and record whether it got anywhere."""

import os
import re
import shlex
import shutil
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from snaplaunch.checkpoints.manifest import MANIFEST_FILE, Manifest, has_saved_a_loop
from snaplaunch.common.machine import nvidia_smi
from snaplaunch.common.records import read_if_whole
from snaplaunch.job.environment import package_environment
from snaplaunch.job.exchange import Exchange
from snaplaunch.job.script_checkpoints import ScriptCheckpoints
from snaplaunch.job.verdict.judging import Evidence, judge
from snaplaunch.release.manifest import Release
from snaplaunch.runs.attempts import TIME_LIMIT
from snaplaunch.runs.failures import (
    BESIDE_OTHERS,
    GPU_IS_EXCLUSIVE,
    NOT_RELEASED,
    RANK_IS_SET,
    Failure,
    FailureKind,
)
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Attempt, Outcome, Saves
from snaplaunch.runs.output import Output
from snaplaunch.runs.packs import Slot
from snaplaunch.runs.spec import JobSpec
from snaplaunch.slurm.observer import Observer


def close(
    run: Run,
    spec: JobSpec,
    attempt: Attempt,
    noticed: Failure | None = None,
    *,
    vanished: bool = False,
    exchange: Exchange | None = None,
) -> Attempt:
    """Return the attempt with its verdict. `vanished` means its runner died before closing it."""
    if exchange:
        exchange.refresh()
    folder = exchange or run.attempt(attempt.number)
    stops = folder.stops()
    reason = stops[0].reason if stops else "its runner vanished"
    lost_allocation = vanished
    nodes = folder.node_records()
    ended_by_slurm = vanished or any(stop.signal == signal.SIGTERM for stop in stops)
    # srun may lose its tasks or fail to start them before Slurm's signal says that the job is over.
    may_be_over = noticed and (noticed.kind == FailureKind.NODE or not nodes)
    if attempt.owner.job_id and (ended_by_slurm or may_be_over):
        account, loss = Observer().why_ended(run, attempt)
        reason = account if account and (not stops or reason == "SIGTERM") else reason
        was_cut_short = (account or ended_by_slurm) and not nodes
        noticed = loss or (None if was_cut_short else noticed)
        lost_allocation = lost_allocation or loss is not None

    evidence = Evidence(attempt.ranks, spec.built_in, nodes, folder.rank_records(), stops, noticed)
    verdict = judge(evidence)
    failure = verdict.failure
    if failure and lost_allocation and failure.kind == FailureKind.NODE:
        failure = noticed  # the ranks only saw the effects
    if spec.container and not noticed and any(stop.signal == signal.SIGTERM for stop in stops):
        failure = None  # the signal may have unmounted the image. A real fault will come again
    outcome = Outcome.INTERRUPTED if verdict.failure and not failure else verdict.outcome
    if failure and failure.kind == FailureKind.OOM and not failure.details:
        failure = replace(failure, details=nvidia_smi() or "")
    if failure and failure.is_for_lack_of_gpus and not spec.gpus_per_node:  # none was asked for
        failure = replace(failure, kind=FailureKind.SETUP)
    faults = [exchange.recent_fault if exchange else "", *(n.storage_fault for n in evidence.nodes)]
    failure = failure and _after_storage_fault(failure, next(filter(None, faults), ""))
    failure = failure and _with_neighbours(failure, Slot.current())
    failure = failure and _with_interpreter(failure, spec)
    failure = failure and _with_rank_variables(failure, spec)
    failure = failure and _with_slurms_name(failure, attempt, evidence)
    failure = failure and _with_unreleased_file(run, spec, failure)

    saved_step = Output(run.output).newest_step()
    if outcome == Outcome.FINISHED and (failure := _skipped_its_loop(run, evidence, saved_step)):
        outcome = Outcome.FAILED
    if outcome == Outcome.FINISHED:
        shutil.rmtree(Output(run.output).written / "before", ignore_errors=True)
    saves = _way_of_saving(run, spec, evidence, saved_step)
    if saves == Saves.WITH_US:
        progressed = saved_step > attempt.start_step
    elif saves == Saves.BY_ITSELF:
        checkpoints = ScriptCheckpoints(run, spec.script)
        progressed = checkpoints.newest_time() > attempt.own_checkpoint_time
        codes = [view.exit_code for view, _ in evidence.views]
        with suppress(OSError):  # as on a full disk. The files' own formats and times then decide
            checkpoints.take_stock(run.history(), was_killed=set(codes) != {0})
            if outcome == Outcome.FINISHED:
                checkpoints.clean_up()
    else:  # it saves where it likes, so only a failure can count against it
        stopped = outcome == Outcome.INTERRUPTED and (bool(stops) or reason == TIME_LIMIT)
        progressed = stopped or _wrote_output(run, attempt.started)
    return replace(
        attempt,
        step=max(
            [attempt.step, saved_step, *(record.step for record in evidence.records.values())]
        ),
        saved_step=saved_step or attempt.saved_step,
        ended=(attempt.last_seen or attempt.started) if vanished else time.time(),
        outcome=outcome,
        reason=reason if outcome == Outcome.INTERRUPTED else "",
        failure=failure,
        progressed=progressed,
        lost_allocation=lost_allocation,
        threads=next((node.threads for node in evidence.nodes), None),
        saves=saves,
        opening=next((node.opening for node in evidence.nodes if node.node == 0), {}),
        trouble=" ".join(
            filter(None, [attempt.trouble, *_idle_script_keys(run, spec, evidence, saves)])
        ),
    )


def _skipped_its_loop(run: Run, evidence: Evidence, saved_step: int) -> Failure | None:
    """Return the failure of a resumed script that has ended without going back into its loop."""
    is_short = evidence.heartbeat(0).step < saved_step
    if is_short and has_saved_a_loop(Output(run.output)):
        text = f"the script has ended before it came to the loop that saved step {saved_step}"
        return Failure(FailureKind.MISMATCH, text)
    return None


def _after_storage_fault(failure: Failure, fault: str) -> Failure:
    """Blame a recent storage fault, which libraries may report as a missing module or file."""
    if not fault or failure.is_of_storage or failure.kind in (FailureKind.NODE, FailureKind.HANG):
        return failure
    message = f"the file system failed ({fault}), and then: {failure.message}"
    return replace(failure, kind=FailureKind.SETUP, message=message)


def _with_neighbours(failure: Failure, slot: Slot | None) -> Failure:
    """Say first that other trials were there too, if they may be the cause."""
    if slot and failure.kind == FailureKind.OOM:
        return replace(failure, message=f"{BESIDE_OTHERS}: {failure.message}")
    if slot and slot.shares_gpus and "busy or unavailable" in failure.message:
        message = f"{GPU_IS_EXCLUSIVE}: {failure.message}"
        return replace(failure, kind=FailureKind.SETUP, message=message)
    return failure


def _with_interpreter(failure: Failure, spec: JobSpec) -> Failure:
    """Name the Python or image that lacked a module, as it may not be the one expected."""
    if spec.container and "No module named" in failure.message:
        return replace(failure, message=f"{failure.message} in the image {spec.container.image}")
    if os.sep in spec.python or "No module named" not in failure.message:
        return failure
    python = shutil.which(spec.python, path=package_environment(spec, os.environ).get("PATH"))
    note = f"in {python}, which env.before_train_commands left on the PATH"
    return replace(failure, message=f"{failure.message} {note}") if python else failure


def _with_rank_variables(failure: Failure, spec: JobSpec) -> Failure:
    """Note that a script may have taken torchrun's variables for a call to use a GPU."""
    is_alone = not (spec.built_in or spec.gpus_per_node) and spec.ranks == 1
    if is_alone and spec.script.has_rank_variables and failure.is_for_lack_of_cuda:
        return replace(failure, kind=FailureKind.SETUP, message=f"{failure.message}. {RANK_IS_SET}")
    return failure


def _with_slurms_name(failure: Failure, attempt: Attempt, evidence: Evidence) -> Failure:
    """Replace the failure's host with Slurm's name for it, which may lack the domain."""
    if attempt.owner.job_id and failure.host not in attempt.hosts:
        for node in evidence.nodes:
            if node.host == failure.host and node.node < len(attempt.hosts):
                return replace(failure, host=attempt.hosts[node.node])
    return failure


def _way_of_saving(run: Run, spec: JobSpec, evidence: Evidence, saved_step: int) -> Saves:
    """Return how the program saves. A checkpoint tells even if it ended during start-up."""
    has_ours = (Output(run.output).checkpoint(saved_step) / MANIFEST_FILE).exists()
    if has_ours or any(evidence.heartbeat(rank).saving for rank in range(evidence.ranks)):
        return Saves.WITH_US
    return Saves.BY_ITSELF if spec.script.checkpoint else Saves.UNKNOWN


def _wrote_output(run: Run, since: float) -> bool:
    files = (
        os.path.join(folder, name) for folder, _, names in os.walk(run.output) for name in names
    )
    ours = str(run.writer_file)
    return any(file != ours and os.lstat(file).st_mtime > since for file in files)


def _idle_script_keys(run: Run, spec: JobSpec, evidence: Evidence, saves: Saves) -> Iterator[str]:
    """Yield a sentence for each `script_*` key that did not work, and for an idle fork."""
    script, views = spec.script, [view for view, _ in evidence.views]
    if name := spec.script_signal:
        number = signal.Signals[name]
        deaths = (-number, 128 + number) if script.shell else (-number,)
        if any(view.told_to_stop and view.exit_code in deaths for view in views):
            yield (
                f"The script died of {name}, its script_signal, and had no time to save. "
                "Give it a handler for that signal, or resume with script_signal=null."
            )
    origin = read_if_whole(run.init / MANIFEST_FILE, Manifest)
    has_ended = views and all(view.exited_cleanly and not view.told_to_stop for view in views)
    goes_on = origin and run.identity().forked and not spec.init_weights_only
    if has_ended and origin and goes_on and evidence.heartbeat(0).step <= origin.step:
        yield f"The fork took no step, as the script's end is not beyond step {origin.step}."
    has_run = any(view.exit_code == 0 or view.told_to_stop for view in views)
    if has_run and saves == Saves.BY_ITSELF and not ScriptCheckpoints(run, script).found():
        yield (
            f"script_checkpoint={script.checkpoint} matches nothing in {run.path / script.folder}, "
            "so the script would start over. If it has saved elsewhere, resume with that glob."
        )
    has_begun = any(view.exit_code == 0 or view.output_bytes for view in views)
    if has_run and has_begun and not any(node.logged_steps for node in evidence.nodes):
        if script.metrics:
            yield "No line of the script's output gave a number for script_metrics."
        if script.metrics_file:
            yield (
                f"script_metrics_file={script.metrics_file} matches no CSV with a header, or JSON "
                f"lines, with numbers in {run.path / script.folder}."
            )


def _with_unreleased_file(run: Run, spec: JobSpec, failure: Failure) -> Failure:
    """Add how to link a missing file to the failure's message, if the checkout has that file."""
    missed = re.search(r"FileNotFoundError|No such file or directory", failure.message)
    release = missed and read_if_whole(run.release_file, Release)
    if not release:
        return failure
    # Libraries word this as they like, so any quoted text or other word may be the path.
    quoted = re.findall(r"'([^']+)'", failure.message)
    words = [word.strip("\"'.,:") if word[0] != "." else word for word in failure.message.split()]
    start = run.path / spec.script.folder
    for name in (os.path.relpath(start / word, run.path) for word in (*quoted, *words)):
        is_there = not name.startswith("..") and os.path.exists(f"{release.project}/{name}")
        if is_there and not os.path.exists(run.path / name):
            break
    else:
        return failure
    # Link as much as the run lacks, since the files beside this one may be needed next.
    parts = [*reversed(Path(name).parents), Path(name)]
    lacking = next((part for part in parts if not os.path.lexists(run.path / part)), name)
    linked = (os.path.relpath(link, release.project) for link in release.imports.linked)
    links = [*(link for link in linked if (run.path / link).is_symlink()), str(lacking)]
    override = shlex.quote(f"env.symlinks_to_create=[{','.join(links)}]")
    return replace(failure, message=f"{failure.message.strip()}. {NOT_RELEASED}: {override}")
