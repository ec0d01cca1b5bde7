"""The kinds of failure, the advice for each, and how to tell them from an error's text."""

import re
from dataclasses import dataclass

_ANEW = "Launch the fix as a new run; init_from=RUN takes over a checkpoint."
ADVICE = {
    "oom": "Resume with a smaller training.micro_batch_size or more memory, "
    "or with recovery.shrink_micro_batch=true.",
    "data": "Check dataset.path and the sample that the traceback names, then resume.",
    "augmentation": f"Try dataset.augment on that sample. {_ANEW}",
    "model": f"Check the model's settings and input shapes. {_ANEW}",
    "metric": f"Check training.metrics and training.monitor. {_ANEW}",
    "training": f"Check the loss, optimizer and schedule. {_ANEW}",
    "diverged": f"Lower training.lr, or set training.clip_grad_norm. {_ANEW}",
    "hang": "Read the stacks to see where the ranks wait. If steps are only slow, "
    "resume with a higher recovery.hang_seconds.",
    "node": "A process or a node was lost. Resume, with sbatch_args.exclude if one host recurs.",
    "setup": "Mend the environment (interpreter, packages, paths, disk space), then resume, "
    "with other values of the env.* keys or dataset.path if need be.",
    "error": "Read the traceback or the log. A run keeps its code, so launch the fix as a new run.",
}

NOT_RELEASED = "The checkout has it"

_ADVICE_BY_PATTERN = {  # for errors that the advice of their kind would not mend
    "BdbQuit": "A debugger needs the terminal. Launch from one, with one rank, "
    "and without slurm=true, quiet=true or a sweep.",
    NOT_RELEASED: "The release leaves out what git ignores. Resume with that link.",
    r"Error loading '(.*)':\s*\w+\(\"No module named '\1'": "Correct the name in `_target_`, "
    "and launch that as a new run.",
    r" in the release\. The checkout has ": f"Have git track that file. {_ANEW}",
}

_CONSEQUENCE = re.compile(
    r"Connection (closed|reset) by peer|connection closed|Dist(Network|Backend|Store)Error"
    r"|nccl(Remote|System)Error|NCCL error|NCCL communicator was aborted"
    r"|Watchdog caught collective|/gloo/transport/",
    re.IGNORECASE,
)
_SIGNS = {
    "oom": re.compile(
        r"OutOfMemoryError|\bMemoryError|ArrayMemoryError|out of memory|can't allocate memory"
        r"|Cannot allocate memory|std::bad_alloc|CUBLAS_STATUS_ALLOC_FAILED|oom[-_]kill",
        re.IGNORECASE,
    ),
    "setup": re.compile(
        r"No space left on device|Disk quota exceeded|\b(ModuleNotFound|Import)Error"
        r"|No module named|can't open file"
    ),
    "node": re.compile(
        r"DataLoader worker .* (killed by signal: (Killed|Terminated)|exited unexp)"
    ),
}


@dataclass(frozen=True)
class Failure:
    kind: str
    message: str
    rank: int | None = None
    host: str | None = None
    time: float = 0
    traceback: str = ""
    details: str = ""

    @property
    def advice(self) -> str:
        special = (
            text for sign, text in _ADVICE_BY_PATTERN.items() if re.search(sign, self.message)
        )
        return next(special, ADVICE.get(self.kind, ADVICE["error"]))

    @property
    def is_consequence(self) -> bool:
        """Whether this is what a rank sees when another one has gone."""
        return self.kind == "node" and bool(_CONSEQUENCE.search(self.message))

    @property
    def headline(self) -> str:
        rank = "" if self.rank is None else f" in rank {self.rank}"
        host = f" on {self.host}" if self.host else ""
        # A line that ends in a colon only announces the next.
        first_line = re.sub(r":\s*\n\s*", ": ", self.message.strip(), count=1).partition("\n")[0]
        return f"{self.kind}{rank}{host}: {first_line}"

    def explanation(self) -> str:
        """The whole story, ending with the lines that matter most."""
        parts = (self.details, self.traceback, f"Cause: {self.headline}", self.advice)
        return "\n".join(part.rstrip() for part in parts if part)


def kind_from_text(text: str) -> str | None:
    """The kind that an error's own words prove, in whichever phase it was raised."""
    for kind, pattern in _SIGNS.items():
        if pattern.search(text):
            return kind
    return "node" if _CONSEQUENCE.search(text) else None


class RunError(Exception):
    """Raise a subclass to tell `snaplaunch status` what kind of failure this is."""

    kind = "error"


class DataError(RunError):
    kind = "data"


class AugmentationError(RunError):
    kind = "augmentation"


class ModelError(RunError):
    kind = "model"


class MetricError(RunError):
    kind = "metric"


class TrainingError(RunError):
    kind = "training"


class DivergedError(RunError):
    kind = "diverged"


class SetupError(RunError):
    kind = "setup"
