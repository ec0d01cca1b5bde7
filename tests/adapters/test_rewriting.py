"""The rewriter changes no program's behaviour, and finds the loops that train."""

import builtins
import random
import textwrap
import traceback

import pytest

from snaplaunch.adapters.loops import following, rewriting, variables
from snaplaunch.adapters.loops.finding import training_names

NAMES = "abc"


class Follower:
    """A leader that leads nowhere. With `forgets`, it spoils what the loops say needs no saving."""

    def __init__(self, *, forgets=False):
        self.open, self.sites, self.forgets = [], [], forgets

    def enter(self, loop):
        self.open.append(loop)
        self.sites.append(loop.site)

    def turn(self, loop):
        assert loop is self.open[-1]
        if self.forgets:
            spoilt = dict.fromkeys((f"f.{name}" for name in loop.scratch.split()), -999)
            variables.restore("f", loop.frame, spoilt)
        return following.Turn.NEXT

    def leave(self, loop, error):
        assert loop is self.open.pop()


@pytest.fixture
def follow(monkeypatch):
    monkeypatch.setattr(builtins, rewriting.RUNTIME, following, raising=False)

    def follow(leader):
        monkeypatch.setattr(following, "lead", lambda loop: leader)
        return leader

    return follow


def statements(chance, depth, *, in_loop):
    def value():
        return f"note({chance.choice(NAMES)} + {chance.randrange(5)})"

    def block(**options):
        inner = statements(chance, depth - 1, **{"in_loop": in_loop} | options)
        return textwrap.indent("\n".join(inner), "    ")

    def otherwise():
        return f"\nelse:\n{block()}" if chance.random() < 0.3 else ""

    name = chance.choice(NAMES)
    items = chance.choice(["range(3)", "counted(2)", "[]", f"(n + {name} for n in (1, 2))", "7"])
    simple = [
        *[lambda: f"{name} = {value()} % 7"] * 4,
        *[lambda: "backward()"] * 3,
        lambda: f"{name} += 1",
        lambda: f"note([{name} + n for n in range(2)])",
        lambda: f"note((lambda: {name})())",
        lambda: f"if {value()} % 4 == 0: return {value()}",
        lambda: f"if {value()} % 5 == 0: raise {chance.choice(['KeyError', 'StopIteration'])}",
        *[lambda: f"if {value()} % 2: {chance.choice(['break', 'continue'])}"] * (2 * in_loop),
    ]
    compound = [
        *[lambda: f"for {name} in {items}:\n{block(in_loop=True)}{otherwise()}"] * 3,
        lambda: f"while ({name} := next(fuel, 0)) % 4:\n{block(in_loop=True)}{otherwise()}",
        lambda: f"if {value()} % 2:\n{block()}{otherwise()}",
        lambda: f"try:\n{block()}\nexcept Exception:\n{block()}",
        lambda: f"try:\n{block()}\nfinally:\n    {value()}",
        lambda: f"with opened():\n{block()}",
    ]
    return [
        chance.choice(simple + 3 * compound * bool(depth))() for _ in range(chance.randint(1, 3))
    ]


def program(seed):
    chance = random.Random(seed)
    body = "\n".join([*statements(chance, 3, in_loop=False), f"return {chance.choice(NAMES)}"])
    return f"def main(a=0, b=1, c=2):\n{textwrap.indent(body, '    ')}"


def behaviour(code):
    """Return all that a program does: its calls, its result, and the lines of its error."""
    events = []

    def note(value):
        events.append(value)
        return value

    def counted(count):
        try:
            yield from range(count)
        finally:
            note("closed")

    class Opened:
        def __enter__(self):
            note("enter")

        def __exit__(self, kind, *_):
            note(kind)

    scope = {"note": note, "counted": counted, "opened": Opened, "fuel": iter(range(1, 40))}
    exec(code, scope := scope | {"backward": lambda: note("step")})
    try:
        return events, scope["main"]()
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        return events, repr(error), [at.lineno for at in frames if at.filename == "random.py"]


@pytest.mark.parametrize("leader", [None, {}, {"forgets": True}], ids=["unled", "led", "forgetful"])
def test_a_rewritten_program_does_what_it_did(follow, leader):
    follow(leader := None if leader is None else Follower(**leader))
    rewritten = 0
    for source in map(program, range(400)):
        if code := rewriting.rewritten(source, "random.py", {"backward"}):
            assert behaviour(code) == behaviour(compile(source, "random.py", "exec")), source
            assert not following._open
            rewritten += 1
    assert rewritten > 150
    assert leader is None or (len(leader.sites) > 150 and not leader.open)


LIBRARY = """
class Agent:
    def learn(self, batch):
        def closure():
            self.loss(batch).backward()
        closure()

    def act(self):
        return 1  # it never calls learn()

def by_optimizer(
    optimizer,
):
    optimizer.step()

def by_scheduler(scheduler):
    scheduler.step()

fast = torch.compile(by_optimizer)

if __name__ == "__main__":
    Agent().learn(1)
"""


def test_the_functions_that_train_are_found_across_files():
    user = "def one_epoch(agent):\n    agent.learn(0)\n\ndef relearn():\n    pass\n"
    found = training_names([LIBRARY, user]) - training_names([])
    assert found == {"learn", "closure", "by_optimizer", "fast", "one_epoch"}


def test_only_the_loops_that_train_are_followed(follow):
    source = """
def compiled():
    for _ in range(2): backward()
compile(compiled)
def generator():
    for _ in range(2): yield backward()
for _ in range(2): pass
for _ in range(2): compiled(), list(generator())
for _ in range(1):
    while backward(): pass
"""
    leader = follow(Follower())
    code = rewriting.rewritten(source, "a/b.py", {"backward"})
    exec(code, {"backward": bool, "compile": id})
    assert leader.sites == ["loop 1 in b.py", "loop 2 in b.py"]


def test_a_name_that_a_function_gives_is_followed_only_in_its_own_file():
    giving = "def build():\n    model = compile(learn)\n\ndef run():\n    model()\n"
    other = "def generate(model):\n    model()\n"
    found = training_names([LIBRARY, giving, other])
    assert {"model", "run"} <= found
    assert "generate" not in found
