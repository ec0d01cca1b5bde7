"""What a script says of its own job: the resources in its header, and the lines that start ranks.

A count of ranks is read only where it is plain. The relay checks the real one as the job runs.
"""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.common.wording import some
from snaplaunch.config.overrides import canonical_key
from snaplaunch.config.resolve import literal
from snaplaunch.config.tree import Tree
from snaplaunch.runs.spec import SHELLS
from snaplaunch.slurm.command_lines import options_in
from snaplaunch.slurm.options import RIVALS

SHELL_ENDINGS = (".sh", ".bash", ".sbatch", ".slurm")

_SRUN = re.compile(r"(?<![\w.-])srun(?![\w./=-])")
_FOR_A_NODE = re.compile(
    r"(?<![\w.-])(torchrun|torch\.distributed\.(run|launch)|accelerate(\s+|-|\.commands\.)launch)"
    r"(?![\w./=-])"
)
_OTHER_WRAPPER = re.compile(r"(?m)^\s*(\w+=\S*\s+)*(deepspeed|mpirun|mpiexec|horovodrun)\s")
_OURS = {  # options that a run decides by itself, with what to use
    **dict.fromkeys(("output", "error", "open-mode"), "each link logs to slurm_N.log in the run"),
    **dict.fromkeys(("requeue", "no-requeue"), "job_sequence_length makes a chain"),
    "signal": "signal_lead_seconds times the stop, and script_signal passes it on",
    "export": "jobs inherit your environment",
    **dict.fromkeys(("parsable", "hold", "wait", "quiet", "test-only", "kill-on-bad-exit"), ""),
}
_REFUSED = {
    "array": "Take it out, and sweep a flag that the script reads, as in: -m -- --seed 0,1,2",
    "dependency": "Take it out, and name the run that it follows in after_run or wait_for.",
    "wrap": "Write the command below the header.",
    "gpus-per-socket": "Use --gpus-per-node.",
}
_COUNTS = ("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "cpus-per-task")


@dataclass(frozen=True)
class JobFile:
    name: str
    shell: list[str] = field(default_factory=list)  # the command that runs it; empty for Python
    header: dict[str, str] = field(default_factory=dict)  # sbatch's options by their long names
    late_lines: list[int] = field(default_factory=list)  # #SBATCH lines that sbatch does not read
    commands: str = ""  # of a shell script and those that it names, without comments
    top: Path = Path()

    @classmethod
    def read(cls, path: Path, top: Path) -> "JobFile":
        """Read a script. `top` is its project, in which it may name other scripts."""
        content = path.read_bytes()
        text = os.fsdecode(content)
        shell, lines = _shell_of(path, content), text.split("\n")
        header, end = _header(lines, path.name)
        late = [n for n, line in enumerate(lines[end:], end + 1) if line.startswith("#SBATCH")]
        if not shell:
            return cls(path.name, header=header)
        return cls(path.name, shell, header, late, "\n".join(_commands(path, top, set())), top)

    @property
    def tasks(self) -> str:
        """What srun starts a task for: `rank` or `node`. Empty if no line starts the ranks."""
        if _FOR_A_NODE.search(self.commands):
            return "node" if self._tasks_per_node == 1 else "rank"
        return "rank" if _SRUN.search(self.commands) or _OTHER_WRAPPER.search(self.commands) else ""

    @property
    def takes_arguments(self) -> bool:
        return bool(re.search(r"\$\{?!?[@*#1-9]|\bgetopts\b|\bfor \w+\s*(;|do)", self.commands))

    def settings(self, given: Tree) -> Tree:
        """Return our keys for what the file asks for, apart from those that are `given`."""
        taken = dict(self._from_header(given)) if self.header else {}
        if ranks := self._ranks_per_node(given, given.get("num_nodes", self._nodes)):
            taken["procs_per_node"] = ranks
        for rivals in RIVALS:
            keys = [canonical_key(f"sbatch_args.{name}") for name in rivals]
            if any(given.get(key) is not None for key in keys):
                taken = {key: value for key, value in taken.items() if key not in keys}
        return {key: value for key, value in taken.items() if key not in given}

    def notes(self, ranks_per_node: int) -> Iterator[str]:
        """Yield what is not taken from the header."""
        ours = [name for name in self.header if name in _OURS or name == "dependency"]
        if ours:
            reasons = "; ".join(filter(None, dict.fromkeys(map(_OURS.get, ours))))
            names = ", ".join(f"--{name}" for name in ours)
            yield f"Left out of {self.name}'s header: {names}{reasons and f' ({reasons})'}."
        if self.late_lines:
            yield (
                f"As under sbatch, #SBATCH does nothing after the first command of {self.name}: "
                f"line {some(list(map(str, self.late_lines)))}."
            )
        if not self.tasks and self._tasks_per_node > 1 and ranks_per_node == 1:
            yield (
                f"{self.name} has no srun, so it runs once on a node. For one copy in each task, "
                f"add procs_per_node={self._tasks_per_node}."
            )

    def _count(self, name: str) -> int:
        text = self.header.get(name, "0")
        if not (found := re.fullmatch(r"(\d+)(-\d+)?" if name == "nodes" else r"(\d+)", text)):
            raise Refusal(f"{self.name}: --{name} takes a number, not {text!r}.")
        return int(found[1])

    @property
    def _nodes(self) -> int:
        tasks, on_each = self._count("ntasks"), self._count("ntasks-per-node")
        return self._count("nodes") or (-(-tasks // on_each) if tasks and on_each else 1)

    @property
    def _tasks_per_node(self) -> int:
        if tasks := self._count("ntasks"):
            return self._share(max(tasks, self._nodes), "tasks")
        for_each_gpu = self._count("ntasks-per-gpu")
        return (
            self._count("ntasks-per-node") or (for_each_gpu and for_each_gpu * self._gpus[1]) or 1
        )

    def _share(self, total: int, things: str) -> int:
        if total % self._nodes:
            raise Refusal(
                f"{self.name} asks for {total} {things} on {self._nodes} nodes, and a run has as "
                "many on each node.",
                "Make the one a multiple of the other.",
            )
        return total // self._nodes

    @property
    def _gpus(self) -> tuple[str, int]:
        """The type of GPU with its colon, if one is named, and their number on each node."""
        found = re.search(r"(?:^|,)(?:gres[:/])?gpu(?::([^,]*)|,|$)", self.header.get("gres", ""))
        options = {"gres": found and (found[1] or "1")} | {
            name: self.header.get(name) for name in ("gpus-per-node", "gpus", "gpus-per-task")
        }
        name, request = next((item for item in options.items() if item[1]), ("", "0"))
        kind, _, number = str(request).rpartition(":")
        if not number.isdecimal() and name != "gres":
            raise Refusal(f"{self.name}: --{name} takes a number, not {request!r}.")
        kind, count = (kind, int(number)) if number.isdecimal() else (str(request), 1)
        if name == "gpus-per-task":
            count *= 1 if "ntasks-per-gpu" in self.header else self._tasks_per_node
        return kind and f"{kind}:", self._share(count, "GPUs") if name == "gpus" else count

    def _from_header(self, given: Tree) -> Iterator[tuple[str, object]]:
        header, (kind, gpus) = self.header, self._gpus
        has_gpus = given.get("num_gpus", gpus) and not any(
            given.get(f"sbatch_args.{name}") for name in ("gres", "gpus_per_node")
        )
        yield from {"num_nodes": self._nodes, "num_gpus": gpus}.items()
        if cpus := self._count("cpus-per-task"):
            yield "sbatch_args.cpus_per_task", cpus * self._tasks_per_node
        elif self._tasks_per_node > 1 and not self.tasks and "cpus-per-gpu" not in header:
            yield "sbatch_args.cpus_per_task", self._tasks_per_node
        requests = list(filter(None, header.get("gres", "").split(",")))
        others = [literal(item) for item in requests if not re.match(r"(gres[:/])?gpu(:|$)", item)]
        if gpus and has_gpus and others == requests:
            yield "sbatch_args.gpus_per_node", f"{kind}${{num_gpus}}"
        elif gpus and has_gpus and kind:
            others.append(f"gpu:{kind}${{num_gpus}}")
        if others:
            yield "sbatch_args.gres", ",".join(others)
        for name, value in header.items():
            if name == "export":
                pairs = (item.partition("=") for item in value.split(","))
                yield from ((f"env.variables.{k}", literal(v)) for k, has, v in pairs if has)
            elif name == "chdir":
                yield from self._folder(value, given)
            elif name.endswith("-per-gpu") and not given.get("num_gpus", gpus):
                continue
            elif name not in (*_OURS, *_COUNTS, "dependency", "gres") and name[:4] != "gpus":
                yield canonical_key(f"sbatch_args.{name}"), literal(value) or True

    def _folder(self, typed: str, given: Tree) -> Iterator[tuple[str, object]]:
        if os.path.normpath(typed) != "." and "script_dir" not in given:
            yield "script_dir", literal(typed)

    def _ranks_per_node(self, given: Tree, nodes: object) -> int | None:
        if launched := self.launched_on_a_node(nodes):
            return launched
        if given.get("num_gpus") and self._tasks_per_node == self._gpus[1]:  # one for each GPU
            return None
        if _FOR_A_NODE.search(self.commands):
            return self._tasks_per_node if self._tasks_per_node > 1 else None
        has_tasks = self.tasks and any(name.startswith("ntasks") for name in self.header)
        if has_tasks or (self.header and "num_gpus" not in given):
            return self._tasks_per_node if self.tasks else 1
        return None

    def launched_on_a_node(self, nodes: object) -> int | None:
        """Return the ranks that torchrun or accelerate is told to start on a node, if plain."""
        if not (_FOR_A_NODE.search(self.commands) and type(nodes) is int and nodes > 0):
            return None
        known = {"SLURM_NNODES": str(nodes), "SLURM_JOB_NUM_NODES": str(nodes)}
        counts = {self._number(text, known) for text in self._values_of("nproc[-_]per[-_]node")}
        totals = {self._number(text, known) for text in self._values_of("num[-_]processes")}
        for name in self._values_of("config[-_]file") if not (counts or totals) else ():
            with suppress(OSError, ValueError):
                text = os.fsdecode((self.top / name).read_bytes())
                totals |= set(map(int, re.findall(r"(?m)^num_processes: *(\d+)", text)))
        counts |= {total // nodes if total and not total % nodes else None for total in totals}
        return counts.pop() if len(counts) == 1 else None

    def _values_of(self, option: str) -> list[str]:
        pattern = rf"""--{option}(?:=|\s+)["']?(\$\(\([^)]*\)\)|[^\s"']+)"""
        return re.findall(pattern, self.commands)

    def _number(self, text: str, known: dict[str, str]) -> int | None:
        """Evaluate a product of numbers, and of variables that the script sets once."""
        product = 1
        for factor in re.sub(r"""[$(){}"'\s]""", "", text).split("*"):
            pattern = rf"(?m)^\s*(?:export\s+)?{re.escape(factor)}=(.*)"
            values = [known[factor]] if factor in known else re.findall(pattern, self.commands)
            number = int(factor) if factor.isdecimal() else None
            if number is None and len(values) == 1:
                number = self._number(values[0], known | {factor: "?"}) if factor != "?" else None
            if number is None:
                return None
            product *= number
        return product


def _shell_of(path: Path, content: bytes) -> list[str]:
    """Return the command that runs a shell script, or [] for any other file."""
    plain = content.replace(b"\0", b"")
    first_line = re.match(rb"[^ -~]{0,3}#!(.*)", plain)
    command = os.fsdecode(first_line[1]).split() if first_line else []
    has_header = path.suffix != ".py" and re.search(rb"(?m)^\W{0,3}#SBATCH", plain)
    if not any(os.path.basename(word) in SHELLS for word in command):
        if has_header and command and "python" not in " ".join(command):
            raise Refusal(f"{path} is for {' '.join(command)}. Write it for bash, sh, ksh or zsh.")
        command = ["bash"] if path.suffix in SHELL_ENDINGS or (has_header and not command) else []
    if command and re.search(
        rb"\r$|\r(?=#)|\A(\xef\xbb\xbf|\xff\xfe|\xfe\xff)|\A.?\0", content, re.M
    ):
        raise Refusal(
            f"{path} has Windows line ends or a byte order mark, which a shell cannot read.",
            "Save it as plain UTF-8 with Unix line ends.",
        )
    return command


def _header(lines: list[str], file: str) -> tuple[dict[str, str], int]:
    """Return the options before the first command, and how many lines come before that."""
    end = next((n for n, line in enumerate(lines) if line.strip()[:1] not in ("", "#")), len(lines))
    header: dict[str, str] = {}
    for number, line in enumerate(lines[:end], 1):
        if not line.startswith("#SBATCH"):
            continue
        where = f"{file}, line {number}:"
        try:
            words = shlex.split(line.removeprefix("#SBATCH"), comments=True)
            options, rest = options_in(words, "sbatch")
        except ValueError as error:
            raise Refusal(f"{where} {error}.") from error
        if rest[:1] in (["hetjob"], ["packjob"]):
            raise Refusal(
                f"{where} a run has nodes of one kind, so it cannot be a heterogeneous job.",
                "Launch each part as a run of its own.",
            )
        if odd := rest or [word for word in words if re.search(r"[\xa0\u2010-\u201f]", word)]:
            raise Refusal(f"{where} sbatch cannot read {odd[0]!a}.", "Write it as --option=value.")
        for name, value in options:
            if name in _REFUSED and value != "singleton":
                raise Refusal(f"{where} a run cannot have --{name}.", _REFUSED[name])
            is_added = name == "mail-type" and name in header
            header[name] = f"{header[name]},{value}" if is_added else value
    return header, end


def _commands(path: Path, top: Path, seen: set[Path]) -> Iterator[str]:
    """Yield the text of a shell script, and of the project's other ones that it names."""
    seen.add(path)
    text = os.fsdecode(path.read_bytes()).replace("\\\n", " ")
    text = re.sub(r"(?m)(^|\s)#.*", "", text)
    yield (text := re.sub(r"(?m)^\s*(echo|printf)\s[^;|&\n$]*$", "", text))
    for name in re.findall(rf"[\w./+-]+(?:{'|'.join(map(re.escape, SHELL_ENDINGS))})\b", text):
        for other in (Path(name), top / name.lstrip("/"), path.parent / name.lstrip("/")):
            if other.is_relative_to(top) and other not in seen and os.access(other, os.R_OK):
                yield from _commands(other, top, seen) if other.is_file() else ()
