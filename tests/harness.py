"""A user's repository in a temporary folder, driven through the real command line."""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml

from tests import forks
from tests.cluster import wait_until

ROOT = Path(__file__).resolve().parent.parent
TOY = ROOT / "tests" / "toy"
FRAMEWORK_SCRIPTS = ROOT / "tests" / "adapters" / "scripts"
PLAIN = "script=plain.py"
_PROGRAM = (sys.executable, "-m", "snaplaunch")
_WRITTEN_BY_A_RUN = re.compile(r"/(attempts(/|$)|progress\.json$|\.partial|\w+\.log$)")
_KEPT = ("PATH", "HOME", "LANG", "LD_LIBRARY_PATH", "TMPDIR", "SLURM_CONF")


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    options = [*identity, "-c", "protocol.file.allow=always", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(
        ["git", *options, *arguments], cwd=folder, text=True, stderr=subprocess.STDOUT
    ).strip()


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err


class Project:
    def __init__(self, folder, template=TOY, name="project", server=forks.COMMAND):
        """Commands are forks of `server` where they can be, and with None new interpreters."""
        self.server = server
        self.path, self.control = folder / name, folder / f"{name}-control"
        self.control.mkdir()
        shutil.copytree(template, self.path) if template else self.path.mkdir()
        self.program = list(_PROGRAM)
        self.env = {name: os.environ[name] for name in _KEPT if name in os.environ}
        self.env |= {"TOY_CONTROL": str(self.control)}
        self.env |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
        self.env |= {"OMP_WAIT_POLICY": "passive"}  # or threads spin while others need the core
        self.started = []
        git(self.path, "init", "-q")
        self.commit()

    @property
    def path_with_python(self):
        """A PATH on which `python` is this interpreter."""
        return os.pathsep.join([os.path.dirname(sys.executable), self.env["PATH"]])

    def write(self, name, text=""):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    def keep_runs_on(self, disk):
        self.write(".gitignore", "experiments\n")
        self.commit()
        (self.path / "experiments").symlink_to(tempfile.mkdtemp(dir=disk))

    def commit(self):
        git(self.path, "add", "-A")
        git(self.path, "commit", "-q", "--allow-empty", "-m", "work")
        return git(self.path, "rev-parse", "--short=7", "HEAD")

    def _spawn(self, arguments, env, cwd, stdout, stderr, server):
        command = [*self.program, *map(str, arguments)]
        options = {"cwd": cwd, "env": self.env | (env or {}), "stdout": stdout, "stderr": stderr}
        needs_start_up = any(name.startswith(("PYTHON", "LC_")) for name in options["env"])
        if server and tuple(self.program) == _PROGRAM and not needs_start_up:
            return forks.Fork(server, self.control, command[1:], **options)
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, start_new_session=True, **options
        )

    def call(self, *arguments, code=0, env=None, cwd=None):
        with tempfile.TemporaryFile("a+") as out, tempfile.TemporaryFile("a+") as err:
            status = self._spawn(arguments, env, cwd or self.path, out, err, self.server).wait()
            out.seek(0)
            err.seek(0)
            result = Result(status, out.read(), err.read())
        assert code in (None, result.code), f"exit status {result.code}:\n{result.text}"
        return result

    def launch(self, *arguments, **options):
        return self.call("launch", *arguments, **options)

    def follow(self, text, **options):
        """Run the last command that a message advises."""
        *_, advised = re.findall(r"(?m): snaplaunch (.*)$", text)
        return self.call(*shlex.split(advised), **options)

    def refused(self, *arguments, **options):
        """Launch, expect a refusal that has changed nothing, and give its text."""
        before = self.listing()
        result = self.launch(*arguments, code=2, **options)
        assert "Traceback" not in result.text
        assert self.listing() == before
        return result.err

    def listing(self):
        """The mode of each path, with a file's content or a link's target."""
        is_live = bool(self.processes())
        found = {}
        for path in self.path.rglob("*"):
            name = str(path.relative_to(self.path))
            if ".git" not in path.parts and not (is_live and _WRITTEN_BY_A_RUN.search(name)):
                found[path] = path.lstat().st_mode, _content(path)
        return found

    def start(self, *arguments, env=None, stdout=None, command="launch"):
        """Launch in the background. `finish` gives the result."""
        log = self.control / f"launch_{len(self.started)}.out"
        with log.open("w") as file:
            server = None if stdout else self.server
            process = self._spawn(
                [command, *arguments], env, self.path, stdout or file, file, server
            )
        process.log = log
        self.started.append(process)
        return process

    def finish(self, process, code=0):
        process.wait(400)
        assert code in (None, process.returncode), (
            f"{process.returncode}:\n{process.log.read_text()}"
        )
        return process.log.read_text()

    def run(self, suffix="default"):
        """The newest run or sweep with this exp_suffix, once it exists."""
        found = wait_until(
            lambda: list(self.path.glob(f"experiments/[!.]*_{suffix}-*")), f"{suffix} exists", 60
        )
        return RunFolder(
            self, max(found, key=lambda path: (path / ".snaplaunch/identity.json").stat().st_mtime)
        )

    def statuses(self, *runs):
        return json.loads(self.call("status", "--json", *runs).out)

    def set(self, name, text=""):
        (self.control / ".partial").write_text(str(text))
        (self.control / ".partial").rename(self.control / name)

    def unset(self, name):
        (self.control / name).unlink(missing_ok=True)

    def fault(self, place, code, *, step=0, rank=None, once=False):
        self.set(
            "fault.json",
            json.dumps({"place": place, "code": code, "step": step, "rank": rank, "once": once}),
        )

    def pause_in(self, step, place="model"):
        """Make rank 0 wait in this step, until `go_on`."""
        wait = "while (CONTROL / 'paused').exists(): time.sleep(0.02)"
        self.fault(place, f"(CONTROL / 'paused').touch()\n{wait}", step=step, rank=0, once=True)

    def wait_paused(self):
        self.run().wait_for((self.control / "paused").exists, "it has paused")

    def go_on(self):
        self.unset("paused")

    def processes(self, word=None):
        """The processes that descend from this project's commands, if they have this argument."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                is_fork = process.name() == forks.process_name(self.control)
                is_ours = is_fork or process.environ().get("TOY_CONTROL") == str(self.control)
                is_meant = is_ours and (word is None or word in process.cmdline())
                if is_meant and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def close(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        for process in self.started:
            process.wait()


class RunFolder:
    def __init__(self, project, path):
        self.project, self.path, self.output = project, path, path / "output"
        self.name = path.name

    def record(self, name):
        with suppress(FileNotFoundError):
            return json.loads((self.path / ".snaplaunch" / name).read_text())
        return {}

    @property
    def status(self):
        (status,) = self.project.statuses(self.path)
        return status

    @property
    def attempts(self):
        return self.record("history.json")["attempts"]

    @property
    def job_ids(self):
        return self.record("history.json")["submissions"][-1]["job_ids"]

    @property
    def config(self):
        return yaml.safe_load((self.path / "experiment_config.yaml").read_text())

    @property
    def weights(self):
        return (self.output / "final.safetensors").read_bytes()

    @property
    def metrics(self):
        return _lines(self.output / "metrics.jsonl")

    @property
    def steady_metrics(self):
        """Without those that come from the clock."""
        timed = re.compile("runtime|per_second")
        return [{k: v for k, v in row.items() if not timed.search(k)} for row in self.metrics]

    @property
    def seen(self):
        return _lines(self.output / "seen.jsonl")

    @property
    def checkpoints(self):
        return sorted(int(path.name[5:]) for path in self.output.glob("checkpoints/step_*"))

    @property
    def log(self):
        return "".join(path.read_text() for path in sorted(self.path.glob("*.log")))

    def train_on(self):
        """Run its training_cmd.sh, which resumes it at half the cost of a launch."""
        project, command = self.project, ["bash", str(self.path / "training_cmd.sh")]
        with tempfile.TemporaryFile("a+") as out:
            streams = project.path, project.env, out, out
            status = forks.Fork(project.server, project.control, command, *streams).wait()
            out.seek(0)
            return Result(status, out.read(), "")

    @property
    def trials(self):
        return [RunFolder(self.project, path) for path in sorted(self.path.glob("trials/[!.]*"))]

    def ranks(self, attempt):
        """The process id of each rank."""
        folder = self.path / ".snaplaunch" / "attempts" / str(attempt)
        nodes = [json.loads(path.read_text()) for path in folder.glob("node_*.json")]
        return {view["rank"]: view["pid"] for node in nodes for view in node["ranks"]}

    def wait_for(self, condition, what):
        try:
            return wait_until(condition, what)
        except TimeoutError as error:
            raise TimeoutError(f"{error}\n{self.log}") from None

    def wait_training(self, attempt=0, steps=2):
        """Wait until this attempt has taken some steps of its own."""

        def is_training():
            progress = self.record("progress.json")
            taken = progress.get("step", 0) - progress.get("start_step", 0)
            return progress.get("attempt") == attempt and taken >= steps

        self.wait_for(is_training, f"attempt {attempt} trains")

    def wait_asked_to_stop(self):
        """Wait until the agent has passed a request to stop on to rank 0."""
        node = f"attempts/{len(self.attempts) - 1}/node_0.json"
        self.wait_for(
            lambda: any(v["told_to_stop"] for v in self.record(node)["ranks"]), "it knows"
        )

    def wait_started(self, count=1):
        self.wait_for(lambda: len(self.seen) >= count, "the script has started")


def _content(path):
    if path.is_symlink():
        return path.readlink()
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def _lines(path):
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.splitlines(keepends=True) if line.endswith("\n")]


def isolate(folder):
    """Keep commands from reaching any Slurm but a test cluster."""
    (folder / "no-slurm.conf").touch()
    for name in [name for name in os.environ if name.startswith(("SLURM", "SBATCH"))]:
        del os.environ[name]
    os.environ["SLURM_CONF"] = str(folder / "no-slurm.conf")
