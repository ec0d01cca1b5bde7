"""The kinds of failure, the advice for each, and how to tell them from an error's text."""

import re
from dataclasses import dataclass

from snaplaunch.common.records import Word


class FailureKind(Word):
    """What went wrong, as far as it decides the advice and the recovery."""

    OOM = "oom"
    DATA = "data"
    AUGMENTATION = "augmentation"
    MODEL = "model"
    METRIC = "metric"
    TRAINING = "training"
    DIVERGED = "diverged"
    HANG = "hang"
    NODE = "node"
    SETUP = "setup"
    MISMATCH = "mismatch"
    ERROR = "error"

    @classmethod
    def _missing_(cls, value: object) -> "FailureKind":
        return cls.ERROR


class _ForNewRun(str):
    """Advice that no resume can follow, since a run keeps its code and its config."""


class _ForTheSweep(_ForNewRun):
    """The same for a trial that has no config, and so cannot be forked either."""


class _OrFork(str):
    """Advice that has a fork among its ways on."""


_ANEW = "A run keeps its code and its config, so the fix needs a new one."
_AS_IT_IS = (
    "To go on with it as it is now, resume with training.on_mismatch=continue, which marks the run "
    "as inexact."
)
ADVICE = {
    FailureKind.OOM: _OrFork(
        "Resume with more memory, a smaller training.micro_batch_size, "
        "recovery.shrink_micro_batch=true or training.activation_checkpointing=true. "
        "Under DDP, training.strategy=fsdp splits the model and its optimizer over the ranks."
    ),
    FailureKind.DATA: "Check dataset.path and the sample that the traceback names, then resume.",
    FailureKind.AUGMENTATION: _ForNewRun(f"Try dataset.augment on that sample. {_ANEW}"),
    FailureKind.MODEL: _ForNewRun(f"Check the model's settings and input shapes. {_ANEW}"),
    FailureKind.METRIC: _ForNewRun(f"Check training.metrics and training.monitor. {_ANEW}"),
    FailureKind.TRAINING: _ForNewRun(f"Check the loss, optimizer and schedule. {_ANEW}"),
    FailureKind.DIVERGED: _ForNewRun(f"Lower training.lr, or set training.clip_grad_norm. {_ANEW}"),
    FailureKind.HANG: "Read the stacks to see where the ranks wait. If steps are only slow, "
    "resume with a higher recovery.hang_seconds.",
    FailureKind.NODE: "A process or a node was lost. "
    "Resume, with sbatch_args.exclude if one host recurs.",
    FailureKind.SETUP: "Fix the environment (interpreter, packages, paths, disk space), "
    "then resume, with other values of the env.* keys or dataset.path if need be.",
    FailureKind.MISMATCH: f"Put back what has changed, and resume. {_AS_IT_IS}",
    FailureKind.ERROR: _ForNewRun(f"Read the traceback or the log. {_ANEW}"),
}

NOT_RELEASED = "The checkout has it"
RANK_IS_SET = "RANK is set, and the run has no GPU"
CANNOT_FORK = "the fork cannot go on where the run was"
STARTS_OVER = "the script starts over in each link"
POINT_REFUSED = "its point was refused"
NOTHING_TO_LEARN = "sweep.sampler=tpe has nothing to learn from"
SEARCH_STOPPED = "The search has stopped"
BESIDE_OTHERS = "It ran out of memory beside other trials"
GPU_IS_EXCLUSIVE = "It shares its GPU with other trials"
NO_LOG = "could not create its log"
NO_CONTACT = "The ranks' GPUs cannot reach each other"

_NO_ROOM = re.compile(
    r"No space left on device|Disk quota exceeded"
    r"|unexpected pos \d+ vs \d+|PytorchStreamWriter failed writing"  # as torch.save puts it
)
_STORAGE = re.compile(
    rf"{_NO_ROOM.pattern}|Input/output error|Stale file handle"
    r"|Transport endpoint is not connected: |Cannot send after transport endpoint shutdown"
)
_OTHER_COUNT = re.compile(r"snaplaunch: .* starts \d+ \w+, but the run has")
_NO_PACKAGE = re.compile(r"\b(ModuleNotFound|Import)Error|No module named")
_NO_GPU = re.compile(
    r"No (CUDA|HIP) GPUs are available|no (CUDA|ROCm)-capable device is detected"
    r"|Found no NVIDIA driver|only supported with GPUs, no GPUs|shows only \d+ of its \d+ GPUs"
)
_NO_CUDA = re.compile(r"not compiled with CUDA|NCCL built in|no attribute '_cuda_")
_HARDWARE = re.compile(
    rf"{_NO_GPU.pattern}|uncorrectable (ECC|NVLink) error|over nvlink or a hardware error"
    r"|unspecified launch failure|busy or unavailable|HW Exception by GPU"
    r"|CUDA driver initialization failed|CUDA unknown error|(CUDA|HIP) error: unknown error"
    r"|Cuda failure (999 )?'unknown error|Error 101: invalid device ordinal"
    r"|system not yet initialized|Driver/library version mismatch"
    r"|nvmlDeviceGetHandleBy\w+\(.*\) failed: (Unknown Error|GPU is lost)"
)
_WRONG_BUILD = re.compile(
    r"Torch not compiled with CUDA|doesn't have NCCL built in|no kernel image is available"
    r"|NVIDIA driver on your system is too old|driver version is insufficient"
    r"|forward compatibility was attempted|unsupported display driver / cuda driver"
)
_SHARED_GPU = re.compile(r"Duplicate GPU detected")
# Every CUDA error has a hint about "device-side assertions", which must not match.
_BAD_KERNEL = re.compile(
    r"device-side assert triggered|illegal (memory access|instruction) was encountered"
    r"|(error: |')misaligned address|Memory access fault by GPU|HSA_STATUS_ERROR_EXCEPTION"
)
_LIBRARY_OOM = re.compile(  # NCCL's words, and those of cuBLAS, cuDNN, cuFFT and cuSOLVER
    r"Failed to CUDA (host )?[cm]?alloc|\b(CU|HIP)[A-Z_]+_ALLOC(ATION)?_FAILED"
)
# A bad kernel can leave errors behind that look like the hardware's, so it comes before them.
_GPU_SIGNS = {
    _WRONG_BUILD: FailureKind.SETUP,
    _SHARED_GPU: FailureKind.SETUP,
    _BAD_KERNEL: None,
    _HARDWARE: FailureKind.NODE,
    _LIBRARY_OOM: FailureKind.OOM,
}

_ADVICE_BY_PATTERN = {  # for errors that the advice of their kind would not fix
    POINT_REFUSED: _ForTheSweep("The search counts it as a poor point, and goes on."),
    NOTHING_TO_LEARN: _ForTheSweep("Launch a new sweep, with that metric in training.monitor."),
    SEARCH_STOPPED: _ForTheSweep(
        "See why with the status of one of them. If its values are the cause, resume the sweep "
        "with another space and more sweep.trials. For whole numbers, write int(interval(1,9))."
    ),
    BESIDE_OTHERS: "Resume the sweep with a lower sweep.per_gpu or, if it was the host's memory, "
    "with a lower sweep.per_job or more sbatch_args.mem. A trial that is resumed alone runs alone.",
    GPU_IS_EXCLUSIVE: "A GPU in exclusive-process mode takes one process at a time. "
    "Resume the sweep with sweep.per_gpu=1.",
    RANK_IS_SET: "Some scripts take RANK to mean NCCL on a GPU. For what `python` alone would do, "
    "resume with script_rank_variables=false. If the script needs a GPU, resume with num_gpus=1.",
    STARTS_OVER: "To have its loop saved and resumed, resume with script_adapter=loop. If it has "
    "checkpoints of its own, name them in script_checkpoint and script_resume_args.",
    CANNOT_FORK: "To start at step 0 with its weights, fork that run with init_weights_only=true.",
    _OTHER_COUNT.pattern: _OrFork(
        "Resume with the procs_per_node and num_nodes that the script expects, "
        "or change its count and fork the run."
    ),
    "is in a container that the script starts": _OrFork(
        "Put srun before the container's command, or "
        "take that out and name its image in env.container. Then fork the run."
    ),
    "srun's option .* must be in srun_args": _OrFork("Move it there, and fork the run."),
    "script_adapter=loop cannot": "If the script has checkpoints of its own, "
    "resume with script_adapter=exact, and name them in script_checkpoint and script_resume_args. "
    "Or give its loop a Session, and launch that.",
    " is not registered, and starts": _OrFork(
        f"Pass it to session.register, and fork the run. {_AS_IT_IS}"
    ),
    "differs: .*(cannot be saved|that is not saved)": _OrFork(
        f"Keep that state in plain objects, and fork the run. {_AS_IT_IS}"
    ),
    "differs: .*(set-up has given|other samples)": _OrFork(
        "Put back what has changed, and resume. If it "
        f"is drawn at random, give its generator a seed and fork the run. {_AS_IT_IS}"
    ),
    "BdbQuit": "A debugger needs the terminal. Launch from one, with one rank, "
    "and without slurm=true, quiet=true or a sweep.",
    NOT_RELEASED: "The release leaves out what git ignores. Resume with that link.",
    r"Error loading '(.*)':\s*\w+\(\"No module named '\1'": _ForNewRun(
        f"Correct the name in `_target_`. {_ANEW}"
    ),
    r" in the release\. The checkout has ": _ForNewRun(f"Have git track that file. {_ANEW}"),
    r"`conda activate.*` in env.before_train_commands exited with 127": "This shell has no conda. "
    "Resume with conda.sh of your installation before it, as in: "
    "source ~/miniconda3/etc/profile.d/conda.sh",
    r"`conda activate.*` in env.before_train_commands": "A script's shell has not read conda.sh. "
    'Resume with this command before it: source "$(conda info --base)/etc/profile.d/conda.sh"',
    r"`(module|ml) .*` in env.before_train_commands exited with 127": "This shell has no `module`. "
    "Resume with its start-up file before it, which is modules.sh or lmod.sh in /etc/profile.d, "
    "as in: source /etc/profile.d/lmod.sh",
    "Cannot run the interpreter python:": "Ranks use the `python` that env.before_train_commands "
    "leave on the PATH. Load or activate one there, or resume with env.python_bin=PATH.",
    "error while loading shared libraries": "If that library comes from a module, resume with "
    "its `module load` in env.before_train_commands, after any `module purge`.",
    NO_LOG: _ForNewRun(
        "The nodes must be able to write to the run folder. Launch a new run with "
        "experiments_dir=DIR, on storage that they share, such as the site's scratch space."
    ),
    NO_CONTACT: "Between nodes, NCCL may have chosen the wrong network: resume with "
    "env.variables.NCCL_SOCKET_IFNAME=NAME, or env.variables.NCCL_IB_DISABLE=1. On one node, try "
    "env.variables.NCCL_P2P_DISABLE=1. env.variables.NCCL_DEBUG=INFO logs its choice.",
    "No module named": "Install that package in the run's environment, then resume. Or "
    "resume with the interpreter that has it: env.python_bin=PATH. If it came from PYTHONPATH at "
    "the launch, set that again.",
    _NO_ROOM.pattern: "The disk or your quota is full. Make room, then resume.",
    _STORAGE.pattern: "The file system failed. Resume when it works again.",
    _WRONG_BUILD.pattern: "Install a build of torch that suits this GPU and its driver, or "
    "resume with an env.python_bin that has one.",
    _SHARED_GPU.pattern: "Each rank needs a whole GPU of its own. Check num_gpus and "
    "CUDA_VISIBLE_DEVICES, and that a script chooses its device by LOCAL_RANK.",
    _BAD_KERNEL.pattern: _ForNewRun(
        "Look for an index or a label that is out of range. With "
        f"env.variables.CUDA_LAUNCH_BLOCKING=1 the traceback shows the true line. {_ANEW}"
    ),
    _NO_GPU.pattern: "Check that num_gpus asks for the GPUs that the program uses. If it does, "
    "that host has lost one: tell its administrator, and resume elsewhere (sbatch_args.exclude).",
    _HARDWARE.pattern: "A GPU of that host, or its driver, is out of order. Tell its "
    "administrator, and resume elsewhere (sbatch_args.exclude).",
    "nll_loss2d.* a deterministic implementation": _ForNewRun(
        "Give the loss its logits as (positions, "
        f"classes), with logits.movedim(1, -1).flatten(0, -2) and target.flatten(). {_ANEW}"
    ),
    "does not have a deterministic implementation": _ForNewRun(
        "Replace that operation, or give up exact "
        f"resume on GPUs with training.deterministic=false. {_ANEW}"
    ),
}

_CONSEQUENCE = re.compile(
    r"Connection (closed|reset) by peer|connection closed|Dist(Network|Backend|Store)Error"
    r"|nccl(Remote|System)Error|NCCL error|NCCL communicator was aborted"
    r"|Watchdog caught collective|/gloo/transport/",
    re.IGNORECASE,
)
_SIGNS = {
    FailureKind.OOM: re.compile(
        r"OutOfMemoryError|\bMemoryError|ArrayMemoryError|out of memory|can't allocate memory"
        r"|Cannot allocate memory|std::bad_alloc|oom[-_]kill"
        r"|exceeded (virtual |job )?memory limit",
        re.IGNORECASE,
    ),
    FailureKind.SETUP: re.compile(
        rf"{_STORAGE.pattern}|{_NO_PACKAGE.pattern}|{_OTHER_COUNT.pattern}|can't open file"
    ),
    FailureKind.NODE: re.compile(
        r"DataLoader worker .* (killed by signal: (Killed|Terminated)|exited unexp)"
    ),
}


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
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
        return next(special, ADVICE[self.kind])

    @property
    def needs_new_run(self) -> bool:
        return isinstance(self.advice, _ForNewRun)

    @property
    def may_need_fork(self) -> bool:
        return type(self.advice) in (_ForNewRun, _OrFork)

    @property
    def is_consequence(self) -> bool:
        """Whether this only reports that another rank has gone, as a lost connection does."""
        is_echo = self.kind == FailureKind.NODE and bool(_CONSEQUENCE.search(self.message))
        return is_echo and not self.is_of_hardware

    @property
    def is_of_hardware(self) -> bool:
        """Whether its host has a broken GPU or driver, and would fail again."""
        return self.kind == FailureKind.NODE and bool(_HARDWARE.search(self.message))

    @property
    def is_for_lack_of_gpus(self) -> bool:
        return self.is_of_hardware and bool(_NO_GPU.search(self.message))

    @property
    def is_for_lack_of_cuda(self) -> bool:
        """Whether a program has asked for a GPU where there is none, or torch is built for none."""
        return bool(_NO_GPU.search(self.message) or _NO_CUDA.search(self.message))

    @property
    def is_for_lack_of_a_package(self) -> bool:
        return self.kind == FailureKind.SETUP and bool(_NO_PACKAGE.search(self.message))

    @property
    def is_of_storage(self) -> bool:
        """Whether a file system was full or out of order, which may pass."""
        return self.kind == FailureKind.SETUP and bool(_STORAGE.search(self.message))

    @property
    def is_for_lack_of_room(self) -> bool:
        return self.is_of_storage and bool(_NO_ROOM.search(self.message))

    @property
    def headline(self) -> str:
        rank = "" if self.rank is None else f" in rank {self.rank}"
        host = f" on {self.host}" if self.host else ""
        # A line that ends in a colon only announces the next.
        first_line = re.sub(r":\s*\n\s*", ": ", self.message.strip(), count=1).partition("\n")[0]
        return f"{self.kind}{rank}{host}: {first_line}"

    def explanation(self, instead_of_advice: str = "", *, with_traceback: bool = True) -> str:
        """Return the details, the traceback, and last the cause and the advice."""
        last = instead_of_advice or self.advice
        parts = (
            self.details,
            self.traceback if with_traceback else "",
            f"Cause: {self.headline}",
            last,
        )
        return "\n".join(part.rstrip() for part in parts if part)


def kind_from_text(text: str) -> FailureKind | None:
    """Return the kind that an error's text proves, in whichever phase it was raised, or None."""
    for pattern, proven in _GPU_SIGNS.items():
        if pattern.search(text):
            return proven
    for kind, pattern in _SIGNS.items():
        if pattern.search(text):
            return kind
    return FailureKind.NODE if _CONSEQUENCE.search(text) else None


def gpu_fault(text: str) -> str | None:
    """Return the line that names a GPU fault, or None. Indented lines are source, and skipped."""
    lines = re.findall(r"(?m)^\S.*", text)
    return next((line for sign in _GPU_SIGNS for line in lines if sign.search(line)), None)


def with_cause_first(message: str) -> str:
    """Move an error's inner cause to the front of its text. NCCL prints that last."""
    first, newline, rest = message.partition("\n")
    last_error = re.search(r"(?m)^Last error:\n(?!Exception raised)(.+)", rest)
    inner = gpu_fault(message) or (last_error[1] if last_error else first)
    return message if inner == first else f"{inner} ({first}){newline}{rest}"


class RunError(Exception):
    """Raise a subclass to tell `snaplaunch status` what kind of failure this is."""

    kind = FailureKind.ERROR


class DataError(RunError):
    kind = FailureKind.DATA


class AugmentationError(RunError):
    kind = FailureKind.AUGMENTATION


class ModelError(RunError):
    kind = FailureKind.MODEL


class MetricError(RunError):
    kind = FailureKind.METRIC


class TrainingError(RunError):
    kind = FailureKind.TRAINING


class DivergedError(RunError):
    kind = FailureKind.DIVERGED


class MismatchError(RunError):
    kind = FailureKind.MISMATCH


class SetupError(RunError):
    kind = FailureKind.SETUP
