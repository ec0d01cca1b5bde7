"""What nvidia-smi says of a node's GPUs. A reading that fails or stalls is left out."""

import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from snaplaunch.common.backoff import Backoff
from snaplaunch.runs.history import Gpu

_QUERY = "--query-gpu=index,uuid,utilization.gpu,memory.used,memory.total"
_ROW = re.compile(rb"(?m)^(\d+), ([\w-]+), (\d+), (\d+), ([1-9]\d*)$")  # not [N/A], as under MIG
_MIB = 1 << 20
_SLACK = 256 * _MIB  # less than a process holds
_LONGEST_WAIT = 60
# nvidia-smi numbers GPUs by their bus, and CUDA by their speed. This prints the UUIDs in CUDA's
# order. It opens no context, and runs in a process of its own because a driver can hang.
_LIST_UUIDS = """
import ctypes, uuid
cuda, count, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
found = ctypes.create_string_buffer(16)
assert cuda.cuInit(0) == cuda.cuDeviceGetCount(ctypes.pointer(count)) == 0
for index in range(count.value):
    assert cuda.cuDeviceGet(ctypes.pointer(device), index) == 0
    assert cuda.cuDeviceGetUuid(found, device) == 0
    print(f"GPU-{uuid.UUID(bytes=found.raw)}")
"""


@dataclass(frozen=True)
class _Reading:
    uuid: str
    use: float
    memory: int
    total_memory: int


class GpuMeter:
    """Samples nvidia-smi without ever blocking on it, since it can hang on a broken GPU."""

    def __init__(self, count: int, visible: str | None, order: str | None = None) -> None:
        """`visible` and `order` are the ranks' CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER."""
        names = visible.split(",") if visible is not None else map(str, range(count))
        self._names = [name.strip() for name in names if name.strip()][:count]
        self._program = shutil.which("nvidia-smi") if self._names else None
        self._process: subprocess.Popen[bytes] | None = None
        self._listing: subprocess.Popen[bytes] | None = None
        if self._program and any(name.isdigit() for name in self._names):
            given = {"CUDA_VISIBLE_DEVICES": ",".join(self._names), "CUDA_DEVICE_ORDER": order}
            self._cuda_variables = {name: value for name, value in given.items() if value}
        else:
            self._cuda_variables = {}
        self._pace = Backoff(1, 10)
        self._gpus: dict[str, Gpu] = {}
        self._counts: dict[str, int] = {}  # of the readings in each mean
        self._is_training = False

    @property
    def gpus(self) -> list[Gpu]:
        return list(self._gpus.values())

    def poll(self, is_training: bool) -> None:
        """Add a reading if one is ready. Once training has begun, start-up does not count."""
        if is_training and not self._is_training:
            self._is_training = True
            self._counts.clear()
            self._pace.reset()
        for now in self._readings():
            gpu = self._gpus.get(now.uuid) or Gpu(now.uuid, 0, now.memory, 0, now.total_memory)
            count = self._counts[now.uuid] = self._counts.get(now.uuid, 0) + 1
            mean, peak = gpu.use + (now.use - gpu.use) / count, max(gpu.peak_memory, now.memory)
            self._gpus[now.uuid] = replace(gpu, use=mean, peak_memory=peak)

    def wait_until_freed(self, before: Sequence[Gpu], pause: Callable[[], None]) -> str:
        """Wait until GPU memory is as low as when an earlier attempt began. Return a log line.

        A driver may need many seconds to take back the memory of a process that was killed.
        """
        most = {gpu.uuid: gpu.first_memory + _SLACK for gpu in before}
        start, was_held = time.monotonic(), False
        while self._program and most and time.monotonic() < start + _LONGEST_WAIT:
            was_reading = self._process is not None
            held = [
                reading
                for reading in self._readings()
                if reading.memory > most.get(reading.uuid, 1e30)
            ]
            if was_reading and self._process is None and not held:
                waited = time.monotonic() - start
                return f"waited {waited:.0f} s for GPU memory to be freed." if was_held else ""
            was_held = was_held or bool(held)
            pause()
        return f"GPU memory is still in use after {_LONGEST_WAIT} s." if was_held else ""

    def _readings(self) -> list[_Reading]:
        """Start nvidia-smi when that is due, and return its readings once it has ended."""
        if not self._has_names():
            return []
        if self._process is None and self._program and self._pace.is_due():
            self._process = _start([self._program, _QUERY, "--format=csv,noheader,nounits"], {})
        elif self._process and (output := _output(self._process)) is not None:
            self._process = None
            return self._parse(output)
        return []

    def _has_names(self) -> bool:
        """Replace CUDA's indices with UUIDs, if its driver has them. False until that is done."""
        if variables := self._cuda_variables:
            self._cuda_variables = {}
            self._listing = _start([sys.executable, "-I", "-S", "-c", _LIST_UUIDS], variables)
        elif self._listing and (output := _output(self._listing)) is not None:
            if self._listing.returncode == 0 and output:
                self._names = output.decode().split()
            self._listing = None
        return self._listing is None

    def _parse(self, output: bytes) -> list[_Reading]:
        rows = ([cell.decode() for cell in row] for row in _ROW.findall(output))
        return [
            _Reading(uuid, int(use) / 100, int(used) * _MIB, int(total) * _MIB)
            for index, uuid, use, used, total in rows
            if any(name == index or uuid.startswith(name) for name in self._names)
        ]


def _start(command: list[str], variables: Mapping[str, str]) -> subprocess.Popen[bytes] | None:
    with suppress(OSError):
        return subprocess.Popen(
            command,
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
    return None


def _output(process: subprocess.Popen[bytes]) -> bytes | None:
    """What a process has printed, or None while it runs."""
    if process.poll() is None or process.stdout is None:
        return None
    with process.stdout as pipe:
        os.set_blocking(pipe.fileno(), False)
        return pipe.read() or b""
