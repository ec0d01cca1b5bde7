import csv
import html
import io
import json
import os
import re
import shutil
import subprocess

import pytest

from snaplaunch.checkpoints.weight_files import weights_damage
from tests.harness import PLAIN, Project

MARKUP = "=1+1</script><img src=x onerror=\"document.title='run'\">\x1b[31m"
PROBE = """<script>
const order = () => [...document.querySelector("tbody").rows].map((r) => r.cells[4].textContent);
const before = order();
document.querySelectorAll("th")[4].click();
setTimeout(() => {
  const charts = [...document.querySelectorAll(".chart")];
  Plotly.Fx.hover(charts[0], [{ curveNumber: 0, pointNumber: 0 }]);
  document.body.dataset.probe = JSON.stringify({
    before, after: order(), title: document.title, text: document.body.innerText,
    images: document.querySelectorAll("img").length,
    requests: performance.getEntriesByType("resource").length,
    hover: charts[0].querySelector(".hoverlayer").textContent,
    traces: charts.map((chart) => chart.querySelectorAll(".trace").length),
    timeline: charts.at(-1).data.flatMap((trace) => trace.hovertext),
  });
}, 1000);
</script>"""


@pytest.fixture
def swept(once):
    return once(_swept)


def _swept(folder):
    """A real sweep: two trials finished, one interrupted, one failed. And a damaged run."""
    project = Project(folder)
    act = (
        "import yaml\nseed = yaml.safe_load(open('experiment_config.yaml'))['training']['seed']\n"
        "if seed == 10: os.kill(os.getpid(), signal.SIGTERM)\n"
        f"if seed == 9: raise ValueError({MARKUP!r} + os.environ['TOKEN'])"
    )
    project.fault("model", act, step=13)
    experiments = {
        name: {
            "training.seed": seed,
            "+note": MARKUP if seed == 9 else name,
            "+token": "${secret}" + name,
        }
        for name, seed in {"a": 100, "b": 2, "stopped": 10, "broken": 9}.items()
    }
    common = {"+secret": "${oc.env:TOKEN}", "model.width": 16}
    project.write("study.json", json.dumps({"common_args": common, "experiments": experiments}))
    project.commit()
    project.launch("series=study.json", env={"TOKEN": "hunter2"}, code=1)
    project.launch(PLAIN, "exp_suffix=damaged")
    (project.run("damaged").path / ".snaplaunch/history.json").write_text("{torn")
    return project


@pytest.mark.slow
class TestASweep:
    def test_status_json_has_the_public_fields_and_survives_a_damaged_run(self, swept):
        statuses = {
            status["name"].split("/")[-1].split("-")[0]: status for status in swept.statuses()
        }
        assert {name: status["state"] for name, status in statuses.items()} == {
            "a": "finished",
            "b": "finished",
            "stopped": "interrupted",
            "broken": "failed",
            "points_net_damaged": "unknown",
        }
        assert statuses["stopped"]["attempts"][0]["reason"] == "SIGTERM"  # only its rank got that
        broken = statuses["broken"]
        assert broken.keys() >= {
            "name",
            "path",
            "state",
            "step",
            "max_steps",
            "job_ids",
            "attempts",
            "failure",
        }
        assert (
            broken["step"],
            broken["max_steps"],
            broken["failure"]["kind"],
            broken["failure"]["rank"],
        ) == (13, 20, "model", 0)
        table = swept.call("status").out
        assert "history.json is damaged" in table
        assert "\x1b" not in table

    def test_compare_ranks_by_the_metric_and_shows_what_differs(self, swept):
        name = swept.run("study").name
        rows = json.loads(swept.call("compare", name, "--json").out)
        best = [row["best"] for row in rows]
        assert best == sorted(
            min(r["val/loss"] for r in trial.metrics if "val/loss" in r)
            for trial in swept.run("study").trials
        )
        assert rows[0]["settings"].keys() == {"training.seed", "note", "token"}
        assert {row["settings"]["token"] for row in rows} == {"***"}
        highest = json.loads(
            swept.call("compare", name, "--json", "--metric=train/loss", "--mode=max").out
        )
        assert highest[0]["best"] >= highest[-1]["best"] > max(best) / 2
        assert "Did you mean val/loss" in swept.call("compare", "--metric=val/los", code=2).err
        assert "\x1b" not in swept.call("compare").out

        notes = [
            row["note"]
            for row in csv.DictReader(io.StringIO(swept.call("compare", name, "--csv").out))
        ]
        assert "'" + MARKUP.replace("\x1b", "\\x1b") in notes

    def test_the_report_works_in_a_browser_with_no_network(self, swept, need, tmp_path):
        need(not shutil.which("chromium") and "this test needs chromium")
        path = swept.path / "experiments/report.html"
        assert swept.call("report", swept.run("study").name).out == f"{path}\n"
        assert "hunter2" not in path.read_text()
        (tmp_path / "copy.html").write_text(path.read_text() + PROBE)
        options = [
            "--headless",
            *(["--no-sandbox"] if os.geteuid() == 0 else []),  # or it does not start as root
            "--disable-background-networking",
            "--disable-gpu",
            f"--user-data-dir={tmp_path}/profile",
            "--host-resolver-rules=MAP * ~NOTFOUND",
        ]
        browser = [
            "chromium",
            *options,
            "--virtual-time-budget=10000",
            "--dump-dom",
            f"file://{tmp_path}/copy.html",
        ]
        dom = subprocess.run(browser, capture_output=True, text=True, check=True).stdout
        seen = json.loads(html.unescape(re.search(r'<body data-probe="([^"]*)"', dom)[1]))

        assert (seen["requests"], seen["images"], seen["title"]) == (0, 0, swept.run("study").name)
        assert sorted(seen["before"]) == sorted(seen["after"])
        assert seen["after"] == ["2", "9", "10", "100"]
        assert seen["traces"][:3] == [4, 4, 4]
        assert "step 10" in seen["hover"]
        for part in (
            MARKUP[:40],
            "Traceback",
            "val/loss against training.seed",
            "time in kept steps",
        ):
            assert part in seen["text"]
        assert any("interrupted (SIGTERM)" in text for text in seen["timeline"])


def test_diff_shows_config_and_code_between_runs_and_against_the_checkout(project):
    project.launch(PLAIN, "exp_suffix=a", "env.variables.KEY=swordfish")
    project.write("extra.py", "print('new')\n")
    project.commit()
    project.launch(PLAIN, "exp_suffix=b", "training.lr=0.5", "env.variables.KEY=marlin")
    first, second = project.run("a"), project.run("b")
    record = second.record("packages.json")
    record["versions"]["torch"] = "99"
    (second.path / ".snaplaunch/packages.json").write_text(json.dumps(record))

    between = project.call("diff", first.name, second.name).out
    for part in (
        "training.lr: 0.01 -> 0.5",
        "env.variables.KEY: *** -> ***",
        "+++ b/extra.py",
        "+print('new')",
        " -> 99",
    ):
        assert part in between
    assert project.call("diff", first.name, first.name).out.count("the same") == 3

    project.write("configs/model/net.yaml", "name: net\n_target_: toy.Net\nwidth: 7\n")
    today = project.call("diff", first.name).out
    for part in ("model.width: 600 -> 7", "+width: 7", "Packages: the same"):
        assert part in today


@pytest.mark.unforked
def test_every_command_works_on_a_live_run(project):
    project.set("hold")
    project.start(PLAIN)
    run = project.run()
    run.wait_started()
    run.wait_for(lambda: "hello" in run.log, "it has spoken")
    for command, part in {
        "status": "running",
        "logs": "says hello",
        "verify": "intact",
        "diff": "the same",
        "compare": "running",
        "report": "report.html",
    }.items():
        assert part in project.call(command, "points").out


def test_a_name_that_fits_no_run_or_several_is_refused(project):
    for suffix in ("one", "other"):
        project.launch(PLAIN, f"exp_suffix={suffix}")
    assert "matches several runs" in project.call("status", "points_net_o", code=2).err
    assert "Did you mean points_net_one" in project.call("logs", "points_nte_one", code=2).err
    assert len(project.statuses("points_net_on")) == 1
    assert (
        len(
            json.loads(
                project.call(
                    "status", "--json", "--experiments-dir", project.path / "experiments", cwd="/"
                ).out
            )
        )
        == 2
    )


@pytest.mark.parametrize("header", [b"[]", b"3", b'{"w": {}}', b'{"w": 1}', b"{"])
def test_a_weights_file_with_any_other_header_is_damaged(tmp_path, header):
    (path := tmp_path / "w.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    assert weights_damage(path) == "its header is missing or torn"
