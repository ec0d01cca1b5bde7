"""How an agent reaches ranks that run in a container.

Descriptors may be closed on the way in, and /proc shows no other user namespace's. So the status
blocks and the pipe get names in a private folder, which is bound into the container.
"""

import os
import shlex
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from snaplaunch.client import StatusBlock
from snaplaunch.common import descendants
from snaplaunch.environments.containers import STATUS_DESCRIPTOR

_MOUNTER = "squashfuse_ll"


class ContainerLink:
    def __init__(self) -> None:
        memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        self._folder = tempfile.TemporaryDirectory(prefix="snaplaunch-", dir=memory)
        self.path = Path(self._folder.name)

    def pipe(self) -> Path:
        os.mkfifo(path := self.path / "pipe")
        return path

    def status_block_file(self, rank: int) -> Path:
        return self.path / f"board_{rank}"

    def path_with_mount_wrapper(self, search_path: str) -> str:
        """Return a PATH on which the image's mount helper ignores Slurm's SIGTERM to the job.

        The ranks may need the image in order to save. It still ends when that is unmounted.
        """
        if program := shutil.which(_MOUNTER, path=search_path):
            wrapper = self.path / _MOUNTER
            if not wrapper.exists():
                script = f'#!/bin/sh\ntrap "" TERM\nexec {shlex.quote(program)} "$@"\n'
                wrapper.write_bytes(os.fsencode(script))
                wrapper.chmod(0o700)
        return os.pathsep.join([str(self.path), search_path])

    def close(self) -> None:
        self._folder.cleanup()


def process_inside(starter: int, status_block: StatusBlock) -> int | None:
    """Return the rank's PID among Apptainer's processes: the first to hold the status block."""
    ours = os.fstat(status_block.descriptor)
    for pid in (starter, *descendants.of(starter)):
        with suppress(OSError):
            if os.path.samestat(os.stat(f"/proc/{pid}/fd/{STATUS_DESCRIPTOR}"), ours):
                return pid
    return None
