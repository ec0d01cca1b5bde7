"""`training.on_mismatch`: what an attempt does about code that has changed and was not frozen.

The runner finds which packages differ from the launch. The import guard in each rank knows which
of them, and which other libraries, the run really imports, and reports those.
"""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from snaplaunch.common import wording
from snaplaunch.common.errors import Refusal, Warn
from snaplaunch.common.records import read_if_whole, write_record
from snaplaunch.environments import containers, packages
from snaplaunch.environments.packages import Packages
from snaplaunch.job.environment import as_set_up, package_environment
from snaplaunch.job.script_checkpoints import ScriptCheckpoints
from snaplaunch.release.manifest import read_release
from snaplaunch.runs.failures import Failure, FailureKind
from snaplaunch.runs.folder import Run, last_lines
from snaplaunch.runs.history import Attempt, History, Outcome
from snaplaunch.runs.spec import JobSpec

_CHOOSE_PACKAGES = {"env.python_bin", "env.container", "env.freeze_packages"}


@dataclass(frozen=True)
class Installed:
    at_launch: Packages
    now: Packages

    @property
    def differences(self) -> list[str]:
        return packages.differences(self.at_launch, self.now)


def installed(
    run: Run,
    spec: JobSpec,
    inherited: Mapping[str, str],
    warn: Warn,
    *,
    records: bool = True,
) -> Installed:
    """Return the packages at launch and now. The first attempt may have to record the former."""
    if spec.container:
        containers.check_installed(as_set_up(inherited))
        now = containers.state_of(spec.container.image)
    else:
        now = packages.installed(spec.python, package_environment(spec, inherited))
    has_its_own = any(key.partition(".")[0] == "env" for key in run.identity().swept)
    record = (run if has_its_own else run.release_root()).packages_file
    if (before := read_if_whole(record, Packages)) is None:
        if records:  # the launcher could not know what before_train_commands would activate
            write_record(record, now)
        if live := now.unfrozen(read_release(run).imports.frozen):
            warn(packages.editable_warning(live))
    found = Installed(before or now, now)
    if changes := found.differences:
        warn(f"Installed packages have changed since the launch: {wording.some(changes, 10)}.")
    return found


def rules_for_ranks(run: Run, spec: JobSpec, history: History, found: Installed) -> str:
    """Return the rules for each rank's import guard. An image, used whole, is checked here."""
    changes = packages.differences(_accepted(run, history, found), found.now)
    report = _report(run, len(history.attempts) - 1)
    if changes and (found.now.is_image or found.at_launch.is_image):
        report.write_text("\n".join(map(json.dumps, changes)))
        if spec.on_mismatch == "stop":
            raise Refusal("The image has changed.")
        changes = []
    rules = {
        "changed": {
            module: change
            for change in changes
            for module in packages.modules_of(change.partition(" ")[0], found.now)
        },
        "listed": None if found.now.is_image else found.now.folders,
        "checkpoint": ScriptCheckpoints(run, spec.script).rule_for_ranks(),
        "editable": list(found.now.editable.values()),
        "released": [os.path.realpath(path) for path in (run.release_root().path, run.output)],
        "launched": run.identity().created,
        "record": str(run.libraries_file),
        "report": str(report),
        "stops": spec.on_mismatch == "stop",
        "written": str(run.written_live),
        "clone": spec.clone and [spec.clone.prefix, spec.clone.path],
    }
    return json.dumps(rules)


def _accepted(run: Run, history: History, found: Installed) -> Packages:
    """Return the packages that the attempt must match: the launch's, or those a resume chose.

    A resume chooses by naming another environment, or by coming after a package was missing.
    """
    accepted = read_if_whole(run.accepted_file, Packages) or found.at_launch
    if len(history.current_attempts) > 1 or accepted == found.now:
        return accepted
    if _CHOOSE_PACKAGES & {*history.submission.keys}:
        accepted = found.now
    elif _lacked_a_package(earlier := history.attempts[:-1]):
        has_saved = any(attempt.saved_step or attempt.progressed for attempt in earlier)
        kept = accepted.versions if has_saved else {}  # else there is nothing that they could spoil
        accepted = replace(found.now, versions=found.now.versions | kept)
    else:
        return accepted
    write_record(run.accepted_file, accepted)
    return accepted


def _lacked_a_package(attempts: Sequence[Attempt]) -> bool:
    """Whether the last of these attempts failed for a reason that an install may fix."""
    failure = attempts[-1].failure if attempts else None
    return failure is not None and failure.is_for_lack_of_a_package


def needs_todays_packages(attempts: Sequence[Attempt]) -> bool:
    """Whether the user was told to install a package, or to put an old version of one back."""
    last = attempts[-1] if attempts else None
    if last and last.failure and last.failure.kind == FailureKind.MISMATCH:
        return any(change in last.failure.message for change in last.changed_packages)
    return _lacked_a_package(attempts)


def with_mismatches(run: Run, spec: JobSpec, attempt: Attempt) -> Attempt:
    """Return a closed attempt, failed or marked for the mismatches that its ranks reported."""
    if attempt.check and not attempt.check.went_on:  # even if the script has caught the error
        failure = Failure(FailureKind.MISMATCH, attempt.check.complaint)
        return replace(attempt, outcome=Outcome.FAILED, reason="", failure=failure)
    lines = filter(None, last_lines(_report(run, attempt.number)).splitlines())
    changes = list(dict.fromkeys(json.loads(line) for line in lines if re.fullmatch('".*"', line)))
    if not changes or spec.on_mismatch != "stop" or attempt.outcome == Outcome.FINISHED:
        return replace(attempt, mismatches=changes)
    message = f"the run uses what has changed since its launch: {wording.some(changes)}"
    failure = Failure(FailureKind.MISMATCH, message)
    return replace(attempt, outcome=Outcome.FAILED, reason="", failure=failure)


def _report(run: Run, attempt: int) -> Path:
    return run.attempt(attempt).path / "mismatches.jsonl"
