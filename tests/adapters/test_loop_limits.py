"""What `script_adapter=loop` does beside resuming: its refusals, its advice, files and metrics."""

import json
import re
import shutil
import textwrap

import pytest
import torch

from tests import forks
from tests.adapters.test_loops import KILL, STOP, assert_exact, finals
from tests.adapters.test_loops import project as project
from tests.harness import ROOT, Project

pytestmark = pytest.mark.slow

LOOP = "script=own.py", "script_adapter=loop"
HEAD = "import sys\nfrom loops import *\nmodel, optimizer = build()\n"
STEP = "update(model, optimizer, ROWS)"


def write(project, text, ends=()):
    project.write("own.py", HEAD + text.replace("STEP", STEP))
    project.commit()
    project.env["ENDS"] = json.dumps(dict(enumerate(ends)))


IN_A_THREAD = """
import concurrent.futures
batches, pool = iter(shuffled()), concurrent.futures.ThreadPoolExecutor(1)
for _ in range(4):
    pool.submit(next, batches).result()
    STEP
"""
IN_A_CHILD = """
def train():
    for _ in range(9): STEP
child = torch.multiprocessing.get_context("fork").Process(target=train)
child.start()
child.join()
sys.exit(child.exitcode)
"""
SHARDED = """
from torch.distributed.fsdp import fully_shard
model = fully_shard(model.module)
optimizer = torch.optim.SGD(model.parameters())
for _ in range(9): STEP
"""
WITH_A_PIPE = """
class Environments:
    step = reset = None
envs = Environments()
envs.remotes = torch.multiprocessing.Pipe()
for _ in range(9): STEP
"""
REFUSED = {
    "environments": (WITH_A_PIPE, r"envs.remotes\[0\] cannot be saved"),
    "no loop": ("[STEP for _ in range(9)]", r"takes a step at loops.py:\d+, which is in no loop"),
    "a file": ("for line in open(__file__): STEP", "loop at own.py:4, a TextIOWrapper, cannot be"),
    "a thread": (IN_A_THREAD, "a thread of its own"),
    "a child": (IN_A_CHILD, "in a process that the script has started"),
    "sharded": (SHARDED, "sharded"),
    "no pickle": (
        "kept = []\nfor _ in range(9): STEP, kept.append((ROWS + 1, map(open, [sys.stdin])))",
        "kept cannot be saved",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_saved_is_refused_in_the_first_steps(project, case):
    write(project, REFUSED[case][0])
    text = project.launch(*LOOP, f"procs_per_node={1 + (case == 'sharded')}", code=1).text
    assert re.search(f"Cause: setup .*script_adapter=loop cannot .*{REFUSED[case][1]}", text), text
    assert "script_checkpoint and script_resume_args" in text
    assert len(project.run().attempts) == 1


def test_the_advice_after_a_refusal_works(project):
    write(project, "[STEP for _ in range(9)]")
    project.launch(*LOOP, code=1)
    own = "script_checkpoint=out.pt", "script_resume_args=--resume"
    assert "Leave out script_checkpoint" in project.refused(*LOOP, *own, "exp_suffix=both")
    project.launch(f"resume={project.run().name}", "script_adapter=exact", *own)
    assert project.run().status["state"] == "finished"


def test_a_saved_loop_cannot_be_resumed_without_its_adapter(project):
    write(project, "for _ in range(9): STEP", [(3, STOP)])
    project.launch(*LOOP, code=143)
    assert "from step 3" in project.refused(f"resume={project.run().name}", "script_adapter=exact")


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("form", ["persistent_workers", "two_optimizers", "phases", "accelerate"])
@pytest.mark.sampled("two_optimizers-3")
def test_several_ranks_are_exact(project, form, ranks):
    lines = f"procs_per_node={ranks}", "training.checkpoint_every=7"
    assert_exact(project, form, [(3, STOP), (10, KILL)], *lines)


@pytest.mark.parametrize("is_outside", [False, True])
def test_files_are_those_of_an_unbroken_run_after_a_kill_past_an_epochs_end(project, is_outside):
    lines = ["training.checkpoint_every=3"]
    if is_outside:
        lines.append(f"env.variables.FOLDER={project.control}/${{exp_suffix}}")
    assert_exact(project, "own_checkpoints", [(2, KILL), (6, KILL), (9, KILL)], *lines)


def test_a_file_that_other_runs_may_share_keeps_its_lines_and_a_read_of_it_is_named(project):
    shared = project.control / "all.csv"
    text = f"for _ in range(6):\n    STEP\n    with open('{shared}', 'a') as f: print(1, file=f)"
    write(project, f"{text}\nopen('{shared}').read()", [(6, KILL)])
    project.launch(*LOOP, "training.checkpoint_every=3")
    assert shared.read_text() == "1\n" * 8
    assert project.run().status["caveats"] == [
        f"{shared} is read, and is not as it was at the checkpoint."
    ]


BEST = """
import contextlib, tempfile
with NEW_FOLDER as folder, open(f"{folder}/log.txt", "w") as log:
    best = os.path.join(folder, "best.pt")
    torch.save(model.state_dict(), best)
    for step in range(9):
        print(STEP, file=log, flush=True)
        if step == 1:
            torch.save(model.state_dict(), best)
    if os.path.exists(best):
        model.load_state_dict(torch.load(best))
    print("FINAL 0", digest([model, [open(f"{folder}/log.txt").read()]]))
"""
NEW_FOLDERS = {
    "temporary": "tempfile.TemporaryDirectory(dir=os.environ['TOY_CONTROL'])",
    "by the time": "contextlib.nullcontext(os.makedirs(at := f'out/{time.time_ns()}') or at)",
}


@pytest.mark.parametrize("end", [STOP, KILL])
@pytest.mark.parametrize("folder", NEW_FOLDERS)
def test_a_folder_with_a_new_name_in_each_attempt_keeps_its_files(project, folder, end):
    text = BEST.replace("NEW_FOLDER", NEW_FOLDERS[folder])
    write(
        project,
        f"def main():{textwrap.indent(text, '  ')}main()" if folder == "temporary" else text,
    )
    alone = project.launch("script=own.py", "exp_suffix=alone")
    project.env["ENDS"] = json.dumps({0: (4, end), 1: (7, end)})
    result = project.launch(*LOOP, "training.checkpoint_every=3", code=None)
    while result.code == 143:
        result = project.run().train_on()
    assert finals(result.text) == finals(alone.text) != [], project.run().log
    assert (len(project.run().attempts), project.run().status["inexact"]) == (3, False)


def test_a_file_that_is_gone_is_named_when_the_script_looks_for_it(project):
    write(project, BEST.replace("NEW_FOLDER", NEW_FOLDERS["by the time"]), [(4, STOP)])
    project.launch(*LOOP, code=143)
    shutil.rmtree(project.run().path / "out")
    project.run().train_on()
    assert project.run().status["inexact"]
    assert "best.pt is read, and is not as it was" in project.call("status", project.run().path).out


@pytest.mark.parametrize("command", ["cp", "mv"])
@pytest.mark.sampled("mv")
def test_a_shells_commands_between_two_trainings_see_the_files_of_then(project, command):
    text = "for step in range(4):\n    STEP\n    torch.save([sys.argv[1], step], 'output/model.pt')"
    write(project, text, [(7, STOP)])
    between = f"{command} output/model.pt output/first.pt"
    project.write("both.sh", f"set -e\npython own.py one\n{between}\npython own.py two\n")
    project.commit()
    project.launch("script=both.sh", "script_adapter=loop", code=143)
    run = project.run()
    project.launch(f"resume={run.name}")
    saved = [torch.load(run.output / name) for name in ("first.pt", "model.pt")]
    assert (saved, run.attempts[1]["start_step"]) == ([["one", 3], ["two", 3]], 7)


def test_a_function_that_each_turn_defines_is_saved(project):
    closure = "    def closure():\n        return STEP\n    closure()"
    write(project, f"for _ in range(6):\n{closure}", [(3, STOP)])
    project.launch(*LOOP, code=143)
    assert project.run().train_on().code == 0
    assert project.run().status["resume_check"] == "matched"


def test_a_stop_leaves_three_steps_for_the_check_and_no_file_from_them(project):
    saving = "for step in range(1, 10):\n    STEP\n    torch.save(step, 'output/step.pt')"
    write(project, saving, [(3, STOP)])
    project.launch(*LOOP, code=143)
    run = project.run()
    assert (run.status["step"], torch.load(run.output / "step.pt")) == (3, 3)
    assert run.train_on().code == 0
    assert "3 repeated steps" in project.call("status", run.path).out


def test_a_stop_does_not_wait_for_a_long_validation_after_its_save(project):
    write(
        project, "for step in range(9):\n    STEP\n    time.sleep(999 * (step == 3))", [(3, STOP)]
    )
    project.launch(*LOOP, code=143)
    assert (project.run().status["state"], project.run().checkpoints) == ("interrupted", [3])


def test_a_script_that_catches_the_stop_trains_no_further(project):
    inner = "    try:\n        for _ in range(8): STEP\n    except BaseException: pass"
    write(project, f"for _ in range(9):\n{inner}", [(3, STOP)])
    project.launch(*LOOP, "training.checkpoint_every=2", code=143)
    assert project.run().checkpoints == [2, 3]


def test_a_training_that_has_ended_is_not_repeated_after_a_later_failure(project):
    fail = "assert os.environ['SNAPLAUNCH_ATTEMPT'] != '0'"
    write(
        project,
        f"for _ in range(4): print('a step', STEP)\nprint('FINAL 0', digest([model]))\n{fail}",
    )
    first = project.launch(*LOOP, code=1)
    again = project.run().train_on()
    assert (again.code, "a step" in again.text) == (0, False)
    assert finals(again.text) == finals(first.text) != []


def test_state_that_is_not_seen_stops_the_resume_after_a_stop(project):
    hidden = "os.seen = 0\nfor _ in range(9):\n    os.seen += 1\n"
    write(project, f"{hidden}    update(model, optimizer, ROWS, os.seen)", [(3, STOP)])
    project.launch(*LOOP, code=143)
    assert "Cause: mismatch" in project.run().train_on().text


@pytest.mark.parametrize("way", ["sys.exit()", "for _ in range(9): STEP"])
def test_a_script_that_does_not_come_back_to_its_loop_fails_and_keeps_its_checkpoint(project, way):
    text = f"if os.environ['SNAPLAUNCH_ATTEMPT'] != '0':\n    {way}\nfor _ in range(9): STEP"
    write(project, text, [(3, STOP)])
    project.launch(*LOOP, code=143)
    assert "Cause: mismatch" in project.run().train_on().text
    assert project.run().checkpoints == [3]


def test_what_a_resume_prints_and_logs_again_replaces_no_metric(project):
    text = """
import snaplaunch
print("at 0 score", evaluate(model))
for epoch in range(3):
    print("at", 100 * epoch + 1, "score", evaluate(model))
    snaplaunch.log({"start": evaluate(model)})
    for _ in range(4):
        snaplaunch.log({"loss": STEP})
"""
    lines = *LOOP, r"script_metrics=at (?P<step>\d+) score (?P<score>\S+)"
    write(project, text)
    project.launch(*lines, "exp_suffix=unbroken")
    write(project, text, [(6, STOP)])
    project.launch(*lines, code=143)
    assert project.run().train_on().code == 0

    def values(run):
        return {(k, row["step"]): row[k] for row in run.metrics for k in row.keys() - {"step"}}

    assert values(project.run()) == values(project.run("unbroken"))
    assert {step for name, step in values(project.run()) if name == "loss"} == set(range(1, 13))


@pytest.mark.parametrize("first_ends", [[], [(3, STOP)]], ids=["finished", "stopped"])
@pytest.mark.parametrize(
    "items", ["range(2 * int(sys.argv[1]))", "tqdm(range(2 * int(sys.argv[1])))"]
)
@pytest.mark.sampled(r"^range")
def test_new_arguments_move_the_end(project, items, first_ends):
    write(project, f"for _ in {items}: STEP\nprint('FINAL 0', digest([model]))", first_ends)
    last = "script_args=${training.max_steps}", "training.max_steps=3"
    project.launch(*LOOP, "training.checkpoint_every=4", *last, code=None)
    longer = project.launch(f"resume={project.run().name}", "training.max_steps=5")
    alone = project.launch("script=own.py", "exp_suffix=alone", "--", "5")
    assert finals(longer.text) == finals(alone.text) != []
    assert project.run().attempts[1]["start_step"] == (3 if first_ends else 4)


def test_init_from_takes_the_weights(project):
    loop = "print('FINAL 0', digest([model]))\n    STEP\n    print('END', digest([model]))"
    write(project, f"for _ in range(1):\n    {loop}")
    first = project.launch(*LOOP)
    second = project.launch(*LOOP, "exp_suffix=next", f"init_from={project.run().name}")
    assert re.search(r"FINAL 0 (\w+)", second.text)[1] == re.search(r"END (\w+)", first.text)[1]


def test_activations_are_not_saved(project):
    large = "    logits = torch.zeros(1 << 20)\n    update(model, optimizer, ROWS + logits.sum())"
    write(project, f"for _ in range(3):\n{large}")
    project.launch(*LOOP)
    assert (project.run().output / "checkpoints/step_3/state.pt").stat().st_size < 200_000


@pytest.mark.parametrize(("wait", "code"), [("time.sleep(999)", 1), ("busy_for(6)", 0)])
def test_a_hang_is_noticed_and_a_long_validation_is_none(project, wait, code):
    busy = "def busy_for(seconds):\n    end = time.time() + seconds\n"
    busy += "    while time.time() < end: evaluate(model)\n"
    write(project, f"{busy}for step in range(5):\n    STEP\n    if step == 3: {wait}")
    text = project.launch(
        *LOOP, "recovery.hang_seconds=3", "recovery.enabled=false", code=code
    ).text
    assert ("Cause: hang" in text) == bool(code)


@pytest.mark.parametrize("loop", ["for step in range(3): STEP, 1 / (2 - step)", "1 / 0"])
def test_a_script_has_the_globals_and_the_output_that_python_gives_it(tmp_path, loop):
    project = Project(tmp_path, template=ROOT / "tests" / "programs", server=forks.COMMAND)
    names = "__name__, __spec__, __package__, __file__, sys.path[0], sys.argv, dir()"
    write(project, f"print({names}, file=sys.stderr)\n{loop}")
    found = []
    for adapter in ("null", "loop"):
        project.launch(LOOP[0], f"script_adapter={adapter}", "overwrite=true", code=1)
        found.append(re.sub(r"(?m)^snaplaunch: .*\n|^Failed(\.| at).*\n", "", project.run().log))
    project.close()
    assert found[0] == found[1]
    assert 'own.py", line 5, in <module>' in found[1]


def test_a_rehearsal_tries_the_adapter_and_its_command_works(project):
    result = project.call("rehearse", "script=loops.py", "exp_suffix=x", "--", "workers")
    assert "It resumes exactly: from step 7, 5 steps, with the end of an epoch" in result.out
    assert "adapted the loop at loops.py" in project.follow(result.out).text
    assert project.run("x").status["step"] == 12


def test_a_rehearsal_with_the_adapter_on_still_finds_lost_state(project):
    hidden = "os.seen = 0\nfor _ in range(20):\n    os.seen += 1\n"
    write(project, f"{hidden}    update(model, optimizer, ROWS, os.seen)")
    assert "first differs at step 8" in project.call("rehearse", LOOP[0], code=1).out


def test_a_watched_function_keeps_its_attributes(project):
    write(project, "import shutil\nprint('safe', shutil.rmtree.avoids_symlink_attacks)")
    assert "safe True" in project.launch(*LOOP).out
