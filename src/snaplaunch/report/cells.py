"""How `status`, `compare` and the report word the same facts about a run."""

from collections.abc import Iterable, Iterator, Sequence

from snaplaunch.common.wording import show, some
from snaplaunch.config.tree import Tree
from snaplaunch.runs.history import GpuUse
from snaplaunch.runs.pruning import Rung, stopping_rung
from snaplaunch.runs.state import State, Status


def note_text(notes: Sequence[str]) -> str:
    """Return the newest note, with the number of earlier ones."""
    return "".join(notes[-1:]) + (f" (+{len(notes) - 1})" if len(notes) > 1 else "")


def pruned_at(status: Status) -> Rung | None:
    return stopping_rung(status.run) if status.state == State.PRUNED else None


def why_ended(status: Status) -> str:
    """Return why snaplaunch pruned or cancelled the run by itself, or an empty string."""
    return str(pruned_at(status) or status.why_cancelled)


def gpu_texts(gpus: GpuUse | None) -> tuple[str, str]:
    """Format the GPUs' utilisation and their peak memory."""
    if gpus is None:
        return "", ""
    return (
        f"{gpus.use:.0%}",
        f"{gpus.peak_memory / 2**30:.1f} of {gpus.total_memory / 2**30:.0f} GiB",
    )


def state_text(status: Status) -> str:
    marks = {"inexact": status.inexact, "packages changed": status.changed_packages}
    marks["metrics lost"] = status.history.metrics_lost_from is not None
    shown = ", ".join(mark for mark, applies in marks.items() if applies)
    return f"{status.state} ({shown})" if shown else status.state


def marks_explained(statuses: Iterable[Status]) -> Iterator[str]:
    """Yield the footnotes that explain the marks in a table of runs."""
    statuses = list(statuses)
    for status in statuses:
        if (step := status.history.metrics_lost_from) is not None:
            yield (
                f"{status.identity.name} lacks metrics from step {step} on, which its disk did "
                "not take. Its best and last values are of the rest."
            )
    if changed := list({change: None for status in statuses for change in status.changed_packages}):
        is_image = all(change.startswith("image ") for change in changed)
        way = (
            "Give each build of an image a file of its own."
            if is_image
            else ("A launch with env.freeze_packages=true freezes them, or says why it cannot.")
        )
        yield f"Packages changed after the launch: {some(changed, 3)}. {way}"


def step_text(status: Status) -> str:
    """Format the step. A framework's total is an estimate, and is dropped if it proved wrong."""
    if status.state == State.FINISHED and not status.history.submission.max_steps:
        return (
            f"{status.step}/{status.step}"
            if status.step == status.max_steps
            else str(status.step or "")
        )
    return f"{status.step}/{status.max_steps}" if status.max_steps else str(status.step or "")


def as_cells(settings: Sequence[Tree]) -> list[dict[str, str]]:
    """Format the runs' settings, with a cell for each key that any of them has."""
    keys = {key: None for values in settings for key in values}
    return [
        {key: show(values[key]) if key in values else "" for key in keys} for values in settings
    ]
