"""Describe a plan, for `print_only`."""

import shlex
from collections.abc import Iterator

from snaplaunch.common.wording import show
from snaplaunch.config.masking import Mask
from snaplaunch.config.schema import as_list
from snaplaunch.config.shown import taken_from_script
from snaplaunch.launcher.plan import Plan, PlannedRun
from snaplaunch.slurm.srun import srun_command


def preview(plan: Plan, commands: list[list[str]]) -> Iterator[str]:
    mask = plan.mask

    def shown(command: list[str]) -> str:
        return shlex.join(map(mask.text, command))

    yield from plan.headline()
    if plan.sweep:
        yield f"Trials:  {len(plan.runs):,}"
        yield from (f"  {planned.run.path.name}  {_swept(planned, mask)}" for planned in plan.runs)
    if plan.replaces_a_run and plan.launch.overwrite:
        yield f"The folder that is there now would move to {plan.trash}."
    for question in plan.questions():
        yield f"{question.problem} {question.ways_out}"

    taken = (taken_from_script(run.new.recipe, run.config) for run in plan.runs if run.new)
    yield from dict.fromkeys(filter(None, taken))
    yield "Commands:"
    yield from (f"  {shown(line)}" for line in commands)
    steps = {
        "Before training:": (
            mask.text(line)
            for run in plan.runs
            for line in as_list(run.config.settings.env.before_train_commands)
        ),
        "Each job starts one agent on each node with:": (
            shown(srun_command(run.spec, shares_job=any(pack.slots > 1 for pack in plan.packs)))
            for run in plan.runs
            if run.spec.slurm
        ),
        "Each rank runs:": (
            shown(run.spec.command) for run in plan.runs if not run.spec.script.tasks
        ),
        "This runs once, and its launcher lines start the ranks:": (
            shown(run.spec.command) for run in plan.runs if run.spec.script.tasks
        ),
    }
    for title, lines in steps.items():
        if distinct := [f"  {line}" for line in dict.fromkeys(lines)]:
            yield from (title, *distinct)


def _swept(planned: PlannedRun, mask: Mask) -> str:
    if planned.awaits_draw:
        return "(drawn when a slot is free)"
    if planned.new is None:
        return "(resumed)"
    swept = mask.tree(planned.new.identity.swept)
    return " ".join(f"{key}={show(value)}" for key, value in swept.items())
