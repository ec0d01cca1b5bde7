"""The two questions that a new run may raise: uncommitted changes, and a folder that exists."""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from snaplaunch.common import wording
from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import names_in
from snaplaunch.launcher.plan import Plan
from snaplaunch.runs import advice, catalog
from snaplaunch.runs.state import LIVE, State, status_of
from snaplaunch.slurm.observer import Observer


@dataclass(frozen=True)
class Question:
    problem: str
    prompt: str
    ways_out: str


def questions(plan: Plan) -> Iterator[Question]:
    if plan.release is None:
        return
    if replaces_a_run(plan) and not plan.launch.overwrite:
        yield Question(
            f"{plan.root.path} already exists.",
            "Move it to .trash/ and start afresh?",
            "Continue it with resume=latest, replace it with overwrite=true, "
            "or choose another exp_suffix.",
        )
    changed = plan.release.project.uncommitted
    if changed and not plan.launch.ignore_uncommitted_changes:
        yield Question(
            f"There are uncommitted changes to released files: {wording.some(changed)}.",
            "Freeze them as they are?",
            "Commit them, or freeze them as they are with ignore_uncommitted_changes=true.",
        )


def replaces_a_run(plan: Plan) -> bool:
    path = plan.root.path
    return plan.release is not None and (os.path.isfile(path) or bool(names_in(path)))


def check_replaceable(plan: Plan) -> None:
    root, observer = plan.root, Observer()
    if not root.meta.is_dir():
        raise Refusal(f"{root.path} exists and is not a run. Move it, or choose another name.")
    for status in (status_of(run, observer) for run in catalog.runs_in(root)):
        if status.state in LIVE and not status.problem:
            cancel = "cancel --force" if status.state == State.UNKNOWN else "cancel"
            raise Refusal(
                f"{status.run.path} already exists, and is {status.whereabouts}.",
                f"Choose another exp_suffix, or stop it: {advice.command(cancel, root)}",
            )


def settle(plan: Plan) -> None:
    """Ask on a terminal. Elsewhere refuse, naming every way out at once."""
    if replaces_a_run(plan):
        check_replaceable(plan)
    pending = list(questions(plan))
    if pending and not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        raise Refusal(*(line for each in pending for line in (each.problem, each.ways_out)))
    for question in pending:
        try:
            answer = input(wording.printable(f"{question.problem}\n{question.prompt} [y/N] "))
        except EOFError:
            answer = ""
        if answer.strip().lower() not in ("y", "yes"):
            raise Refusal("Nothing was launched.", question.ways_out)
