"""A wrong network shows in a tiny collective at the start. gloo stands in for NCCL."""

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
import os, sys, time, torch, snaplaunch

def all_reduce(tensor, *arguments, group=None, original=torch.distributed.all_reduce):
    if group is None and "NCCL_SOCKET_IFNAME" not in os.environ:
        time.sleep(600) if sys.argv[1] == "hang" else None
        raise RuntimeError(sys.argv[1])
    return original(tensor, *arguments, group=group)

torch.distributed.all_reduce = all_reduce
with snaplaunch.Session() as session:
    time.sleep(6)  # the rest of start-up has the long limit again
"""
ADVICE = "env.variables.NCCL_SOCKET_IFNAME=NAME"


def fail(project, how):
    project.write("train.py", SCRIPT)
    project.commit()
    limits = ("recovery.hang_seconds=4", "recovery.enabled=false")
    project.launch("script=train.py", "procs_per_node=2", *limits, "--", how, code=1)
    return project.run().status["failure"]


def test_a_hang_ends_at_the_limit_for_a_step_and_the_advice_works(project):
    failure = fail(project, "hang")
    assert (failure["kind"], failure["rank"], ADVICE in failure["advice"]) == ("hang", None, True)
    project.launch("resume=latest", ADVICE.replace("=NAME", "=lo"))


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ("ncclSystemError: connect failed", "node"),
        ("NCCL error: Failed to CUDA calloc 8 bytes", "oom"),
    ],
)
def test_only_an_error_of_the_network_gets_that_advice(project, error, kind):
    failure = fail(project, error)
    assert (failure["kind"], ADVICE in failure["advice"]) == (kind, kind == "node")
