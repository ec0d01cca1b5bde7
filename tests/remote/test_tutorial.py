import re
import shlex
import shutil
import signal

import pytest

from tests.harness import ROOT, git
from tests.sshd import ACTIVATE


@pytest.mark.slow
def test_the_tutorial_can_be_followed(site, project, cluster):
    """With fewer steps, and with this interpreter in place of the two that it installs."""
    shutil.rmtree(project.path)
    project.env["OMP_NUM_THREADS"] = "1"
    site.mirror = site.node.home() / "demo"
    activate = site.node.home() / "snaplaunch-env/bin/activate"
    activate.parent.mkdir(parents=True)
    activate.write_text(f"{ACTIVATE} OMP_NUM_THREADS=1")
    page = (ROOT / "docs/tutorial.md").read_text().replace("login.example.org", "bash")
    project.write("evaluate.py", re.search(r"(?s)```python\n(.*?)```", page)[1])
    typed = page[page.index("$ git init") :].replace("=20000", "=4000").replace("=9000", "=600")
    shown = {}
    for line, printed in re.findall(r"(?m)^\$ (?!.*pip install)(.*)\n((?:[^$`].*\n)*)", typed):
        for program, *words in map(shlex.split, line.split(" && ")):
            if program == "git":
                git(project.path, *words)
            elif program == "ssh":
                chain = site.runs[0]
                chain.wait_training()
                cluster.call(words[1], chain.job_ids[0])
            elif "^C" in printed:
                process = project.start(*words[1:])
                long = project.run("long")
                long.wait_for(lambda run=long: run.metrics, "it prints steps")
                process.send_signal(signal.SIGINT)
                project.finish(process, code=130)
            else:
                shown[words[0]] = project.call(*words).out
    assert site.runs[0].weights == project.run("long").weights
    assert re.search(r"(?m)^points_mlp_chain-\S+ +\S+ +\S+ +0\.9\d", shown["compare"])
    assert all(each.record("rungs.json") for each in project.run("sweep").trials)
    assert project.run("long").checkpoints == [4000]
