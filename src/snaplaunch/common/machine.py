"""This machine's cores and GPUs."""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

_CUDA, _HIP, _ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
_DEVICES = Path("/dev")
_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def visible_gpus() -> list[str]:
    """Return the caller's GPUs, as `gpu_variable` names them, without loading CUDA."""
    chosen = os.environ.get(gpu_variable())
    if chosen is None:
        return _nvidia_gpus() or _amd_gpus()
    names = [name.strip() for name in chosen.split(",")]
    return [name for name in names if name not in ("", "-1", "NoDevFiles")]


def gpu_variable() -> str:
    """Return the name of the variable that decides which GPUs a process sees.

    ROCm applies ROCR's list first. It picks from that by HIP's list or, without one, by CUDA's.
    """
    first = next((name for name in (_HIP, _CUDA, _ROCR) if name in os.environ), _CUDA)
    return _CUDA if first == _CUDA or _nvidia_gpus() else first


def _nvidia_gpus() -> list[str]:
    """Return the GPUs' indices or, if any is split into MIG slices, which have none, UUIDs."""
    listing = nvidia_smi("-L")
    if listing is None:
        return [str(index) for index, _ in enumerate(_DEVICES.glob("nvidia[0-9]*"))]
    gpus = re.split(r"(?m)^GPU ", listing)[1:]
    if "UUID: MIG-" not in listing:
        return [str(index) for index in range(len(gpus))]
    uuids = [re.findall(r"UUID: ([^)]+)", gpu) for gpu in gpus]
    return [name for found in uuids for name in found[1:] or found]


def _amd_gpus() -> list[str]:
    """Return the indices of the GPUs that we may open. The driver's list has CPUs too."""
    count = 0
    for node in _AMD_NODES.glob("*/properties"):
        with suppress(OSError):
            minor = re.search(r"drm_render_minor (\d+)", node.read_text())
            if minor and os.access(_DEVICES / "dri" / f"renderD{minor[1]}", os.R_OK | os.W_OK):
                count += 1
    return [str(index) for index in range(count)]


def nvidia_smi(*arguments: str) -> str | None:
    if not shutil.which("nvidia-smi"):
        return None
    try:
        return subprocess.check_output(["nvidia-smi", *arguments], text=True, timeout=15)
    except (OSError, subprocess.SubprocessError):
        return None
