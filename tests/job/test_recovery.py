from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snaplaunch.common.processes import this_process
from snaplaunch.job.verdict.recovery import Options, next_action
from snaplaunch.runs.failures import ADVICE, Failure
from snaplaunch.runs.history import Action, Attempt
from snaplaunch.runs.spec import Recovery

BLANK = Attempt(0, 0, this_process(), ["host"], 2, "log", 0, 0, 0, 0)
flags = st.booleans()
rules = st.builds(
    Recovery,
    enabled=flags,
    shrink_micro_batch=flags,
    max_restarts=st.integers(0, 4),
    max_without_progress=st.integers(1, 4),
)
options = st.builds(Options, flags, flags, flags)


def attempts(kinds=(*ADVICE, None), progressed=flags):
    def build(kind, rank, step, progressed, lost):
        failure = kind and Failure(kind, "", rank)
        outcome = "failed" if kind else "interrupted"
        return replace(
            BLANK,
            outcome=outcome,
            failure=failure,
            step=step,
            progressed=progressed,
            lost_allocation=lost,
        )

    return st.builds(
        build, st.sampled_from(kinds), st.integers(0, 1), st.integers(0, 9), progressed, flags
    )


def play(endings, rules, can):
    """The actions that a run gets, until one ends it."""
    history = []
    for ending in endings:
        history.append(replace(ending, action=next_action([*history, ending], rules, can)))
        if history[-1].action in (Action.DONE, Action.GIVE_UP):
            break
    return [attempt.action for attempt in history]


@given(st.lists(attempts()), rules, options)
def test_a_finished_run_is_done(earlier, rules, can):
    assert next_action([*earlier, replace(BLANK, outcome="finished")], rules, can) == Action.DONE


@given(
    st.lists(attempts()), attempts(sorted(ADVICE.keys() - {"oom", "hang", "node"})), rules, options
)
def test_an_exception_in_the_users_code_is_never_retried(earlier, last, rules, can):
    assert next_action([*earlier, last], rules, can) == Action.GIVE_UP


@given(st.lists(attempts(("hang", "node", "oom", None)), max_size=20), rules, options)
def test_restarts_are_bounded_and_need_permission(endings, rules, can):
    actions = play(endings, rules, can)
    assert actions.count(Action.RESTART) <= (
        rules.max_restarts if rules.enabled and can.restart else 0
    )
    assert Action.SHRINK not in actions or (
        rules.enabled and rules.shrink_micro_batch and can.shrink
    )


@given(st.lists(attempts(("hang", "node", None), st.just(False)), min_size=4), rules, flags)
def test_a_chain_that_makes_no_progress_ends(endings, rules, restart):
    actions = play(endings, rules, Options(restart, shrink=False, in_chain=True))
    assert actions[-1] == Action.GIVE_UP
    assert len(actions) <= rules.max_without_progress


@given(st.lists(attempts(("hang", "node", None), st.just(True)), min_size=1), rules, options)
def test_a_run_that_makes_progress_is_never_given_up(endings, rules, can):
    assert set(play(endings, replace(rules, enabled=True), can)) <= {
        Action.RESTART,
        Action.HAND_OVER,
    }


def test_one_fault_in_start_up_after_another_in_training_is_no_repeat():
    lost = replace(BLANK, outcome="failed", failure=Failure("node", "killed", 1), step=54)
    can = Options(restart=True, shrink=False, in_chain=True)
    assert play([replace(lost, progressed=True), lost, lost], Recovery(), can) == [
        Action.RESTART,
        Action.RESTART,
        Action.GIVE_UP,
    ]


ECC = Failure("node", "CUDA error: uncorrectable ECC error encountered", 1, "a")
KILLED = Failure("node", "killed", 1, "a")
EIO = Failure("setup", "OSError: [Errno 5] Input/output error", 0, "a")
FULL = Failure("setup", "OSError: [Errno 122] Disk quota exceeded", 0, "a")
IN_A_CHAIN = Options(restart=True, shrink=False, in_chain=True, move=True)
NONE_TO_SPARE = replace(IN_A_CHAIN, move=False)
LOCAL = replace(NONE_TO_SPARE, in_chain=False)


@pytest.mark.parametrize(
    ("failures", "can", "actions"),
    [
        ([ECC] * 9, IN_A_CHAIN, ["move"] * 5 + ["give up"]),
        ([ECC] * 9, NONE_TO_SPARE, ["restart", "give up"]),
        ([ECC, ECC, ECC, KILLED], IN_A_CHAIN, ["move", "move", "move", "restart"]),
        ([KILLED, KILLED, replace(KILLED, host="b")], IN_A_CHAIN, ["restart", "move", "give up"]),
        ([KILLED, replace(KILLED, host="b")], IN_A_CHAIN, ["restart", "give up"]),
        ([EIO] * 9, IN_A_CHAIN, ["restart", "move", "give up"]),
        ([EIO] * 9, LOCAL, ["restart", "restart", "give up"]),
        ([FULL] * 9, IN_A_CHAIN, ["restart", "restart", "give up"]),
        ([FULL], LOCAL, ["give up"]),
    ],
)
def test_when_a_node_is_left(failures, can, actions):
    endings = [replace(BLANK, outcome="failed", failure=failure) for failure in failures]
    assert play(endings, Recovery(), can) == actions


def test_a_script_that_only_writes_something_does_not_tour_the_whole_cluster():
    ending = replace(BLANK, outcome="failed", failure=ECC, progressed=True, saves="unknown")
    assert play([ending] * 9, Recovery(), IN_A_CHAIN) == ["move"] * 5 + ["give up"]


def test_broken_nodes_do_not_count_against_progress_but_the_last_one_ends_the_run():
    rules, last = Recovery(max_without_progress=1), replace(BLANK, outcome="failed", failure=ECC)
    attempts = [replace(last, action=Action.MOVE), last]
    assert next_action(attempts, rules, IN_A_CHAIN) == Action.MOVE
    assert next_action(attempts, rules, NONE_TO_SPARE) == Action.GIVE_UP
