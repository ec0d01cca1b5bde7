"""Make runs in this process, for tests that need a run to exist but not to have trained."""

from snaplaunch.launcher.writing import written
from tests.harness import RunFolder

NO_CLONE = "env.freeze_packages=false"  # a resume and verify compare every file of a clone


def queue(project, plan):
    """Write a plan's runs and start none. They are `queued` for as long as this process lives."""
    with written(plan):
        return RunFolder(project, plan.root.path)


def store(project, plan):
    """Write a plan's runs and cancel them, so that they can be resumed or replaced."""
    root = queue(project, plan)
    for planned in plan.runs:
        planned.run.cancel_marker(planned.history.submission.number).touch()
    return root
