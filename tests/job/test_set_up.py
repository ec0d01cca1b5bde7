"""env.before_train_commands, which follow the same rules in a launch and under `exec`."""

import json

from tests.harness import PLAIN

BLOCK = """\
if true; then
  source "$TOY_CONTROL/lenient.sh"
  ls "$TOY_CONTROL/needed"
  export SET_UP=yes
fi
"""


def test_a_failing_line_inside_a_block_stops_a_launch_and_exec_alike(project):
    project.env["PATH"] = project.path_with_python
    project.set("lenient.sh", "false\ntrue")  # a sourced file keeps its own rules
    project.write("set_up.yaml", f"env.before_train_commands: {json.dumps([BLOCK])}")
    project.commit()
    assert 'needed"` in env.before_train_commands exited with 2' in (
        project.launch(PLAIN, "config_file=set_up.yaml", code=1).out
    )
    show = ("exec", project.run().name, "--", "printenv", "SET_UP")
    assert "before_train_commands exited with 2" in project.call(*show, code=2).err
    project.set("needed")
    assert project.call(*show).out == "yes\n"
