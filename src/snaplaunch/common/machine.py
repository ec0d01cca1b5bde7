"""This machine's cores and GPUs."""

import os
import shutil
import subprocess
from pathlib import Path


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def visible_gpus(device: str) -> list[str]:
    """The caller's GPUs, as CUDA_VISIBLE_DEVICES names them. This loads no CUDA."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return [str(index) for index in range(_installed_gpus())]
    names = [name.strip() for name in chosen.split(",")]
    names = [name for name in names if name not in ("", "-1", "NoDevFiles")]
    # With device=cpu the GPUs are only booked, so the caller's word is enough.
    return names if device == "cpu" or _installed_gpus() else []


def _installed_gpus() -> int:
    listing = nvidia_smi("-L")
    if listing is None:
        return len(list(Path("/dev").glob("nvidia[0-9]*")))
    return sum(line.startswith("GPU ") for line in listing.splitlines())


def nvidia_smi(*arguments: str) -> str | None:
    if not shutil.which("nvidia-smi"):
        return None
    try:
        return subprocess.check_output(["nvidia-smi", *arguments], text=True, timeout=15)
    except (OSError, subprocess.SubprocessError):
        return None
