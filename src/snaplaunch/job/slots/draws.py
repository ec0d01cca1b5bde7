"""Ask for a trial's point and config. That takes Hydra and Optuna, so a helper process does it."""

import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

from snaplaunch.common.descendants import signal_at_parents_death
from snaplaunch.common.errors import Refusal
from snaplaunch.common.processes import callers_own
from snaplaunch.runs.folder import Run


class Draws:
    """The helper runs the sweep's frozen snaplaunch, and stays, so that it imports only once."""

    def __init__(self, sweep: Run, python: str) -> None:
        self._sweep = sweep
        self._python = python if os.path.exists(python) else sys.executable  # a clone may be gone
        self._helper: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> None:
        with suppress(OSError):  # the first draw reports it
            self._start()

    def __exit__(self, *exception: object) -> None:
        self._end()

    def draw(self, trial: Run, submission: int, is_wanted: Callable[[], bool]) -> None:
        """Return once the trial has its config or its refusal, or is no longer wanted."""
        request = json.dumps([trial.path.name, submission]).encode() + b"\n"
        ending = ""
        for _ in range(2):  # a helper that was killed is started again
            try:
                reply = self._ask(request, is_wanted)
            except OSError as error:
                reply, ending = b"", f"{error.strerror}."
            if reply and (problem := json.loads(reply)):
                raise Refusal(problem)
            if reply or not is_wanted():
                return
            if status := self._end():
                ending = f"It exited with {status}."
        raise Refusal(f"No point could be drawn with {self._python}. {ending}")

    def _ask(self, request: bytes, is_wanted: Callable[[], bool]) -> bytes:
        helper = self._helper or self._start()
        assert helper.stdin
        assert helper.stdout
        os.write(helper.stdin.fileno(), request)
        while is_wanted():
            if select.select([helper.stdout], [], [], 0.1)[0]:
                return helper.stdout.readline()
        return b""

    def _start(self) -> subprocess.Popen[bytes]:
        def detach() -> None:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the queue to act on
            signal_at_parents_death(signal.SIGKILL)

        environment = callers_own(os.environ)
        path = filter(None, [str(self._sweep.own_code), environment.get("PYTHONPATH")])
        self._helper = subprocess.Popen(
            [self._python, "-B", "-m", "snaplaunch.launcher.sweeps.drawing", self._sweep.path],
            cwd=self._sweep.meta,
            env=environment | {"PYTHONPATH": os.pathsep.join(path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            preexec_fn=detach,  # noqa: PLW1509 (it takes no lock)
        )
        return self._helper

    def _end(self) -> int | None:
        helper, self._helper = self._helper, None
        if helper is None:
            return None
        with helper:
            helper.terminate()
        return helper.returncode
