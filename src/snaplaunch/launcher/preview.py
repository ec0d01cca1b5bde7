"""A plan in words, for `print_only` and for the first lines of a launch."""

import shlex
from collections.abc import Iterator

from snaplaunch.common.wording import count, show, size, some
from snaplaunch.config.masking import Mask
from snaplaunch.config.schema import as_list
from snaplaunch.launcher import submitting, waiting
from snaplaunch.launcher.local_queue import local_command
from snaplaunch.launcher.plan import Plan, PlannedRun
from snaplaunch.launcher.questions import questions, replaces_a_run
from snaplaunch.slurm.srun import srun_command


def headline(plan: Plan) -> Iterator[str]:
    yield f"{'Sweep:' if plan.sweep else 'Run:':9}{plan.root.path}"
    if release := plan.release:
        trees = [release.project, *release.added.values()]
        files, total = sum(len(each.files) for each in trees), sum(each.size for each in trees)
        commit = f" at commit {release.commit[:7]}" if release.commit else ""
        edits = " with uncommitted changes" if release.project.uncommitted else ""
        source = f"{release.project.root}{commit}{edits}"
        yield f"Release: {count(files, 'file')}, {size(total)}, from {source}"
    for origin in plan.origins:
        yield f"From:    {plan.mask.text(str(origin))}"
    if awaited := waiting.describe(plan.waits):
        yield f"Waits:   for {some(awaited)}"


def preview(plan: Plan) -> Iterator[str]:
    mask = plan.mask

    def shown(command: list[str]) -> str:
        return shlex.join(map(mask.text, command))

    yield from headline(plan)
    if plan.sweep:
        yield f"Trials:  {len(plan.runs):,}"
        yield from (f"  {each.run.path.name}  {_swept(each, mask)}" for each in plan.runs)
    if replaces_a_run(plan) and plan.launch.overwrite:
        yield f"The folder that is there now would move to {plan.trash}."
    for question in questions(plan):
        yield f"{question.problem} {question.ways_out}"

    yield "Commands:"
    yield from (f"  {shown(line)}" for line in _commands(plan))
    steps = {
        "Before training:": (
            mask.text(line)
            for run in plan.runs
            for line in as_list(run.config.settings.env.before_train_commands)
        ),
        "Each job starts one agent on each node with:": (
            shown(srun_command(run.spec)) for run in plan.runs if run.spec.slurm
        ),
        "Each rank runs:": (shown([run.spec.python, *run.spec.arguments]) for run in plan.runs),
    }
    for title, lines in steps.items():
        if distinct := [f"  {line}" for line in dict.fromkeys(lines)]:
            yield from (title, *distinct)


def _swept(planned: PlannedRun, mask: Mask) -> str:
    if planned.new is None:
        return "(resumed)"
    swept = mask.tree(planned.new.identity.swept)
    return " ".join(f"{key}={show(value)}" for key, value in swept.items())


def _commands(plan: Plan) -> list[list[str]]:
    if not plan.on_slurm:
        quiet = plan.launch.quiet or plan.sweep is not None
        return [
            local_command(each.run, each.history.submission.number, quiet) for each in plan.runs
        ]
    lines: list[list[str]] = []

    def pretend(line: list[str]) -> str:
        lines.append(line)
        return f"JOB{len(lines)}"

    dispatcher = submitting.Dispatcher(plan)
    for batch in submitting.batches(plan):
        dispatcher.send(batch, pretend)
    return [*lines, ["scontrol", "release", ",".join(f"JOB{n + 1}" for n in range(len(lines)))]]
