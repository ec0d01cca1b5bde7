"""A Hydra application's own process, which composes its configs for the launcher."""

import inspect
import json
import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from snaplaunch.common.errors import Refusal
from snaplaunch.launcher.programs import app_composer


class Application:
    """A process that composes configs on request.

    It is slow to start, since it imports torch and much else, so it serves all the trials of a
    launch.
    """

    _running: ClassVar[dict[str, "Application"]] = {}

    @classmethod
    def of(
        cls,
        python: list[str],
        folder: Path,
        environment: Mapping[str, str],
        settings: dict[str, Any],
    ) -> "Application":
        key = repr((python, folder, environment, settings))
        if key not in cls._running:
            cls.end_all()
            cls._running[key] = cls(python, folder, environment, settings)
        return cls._running[key]

    @classmethod
    def end_all(cls) -> None:
        while cls._running:
            cls._running.popitem()[1]._end()

    def __init__(
        self,
        python: list[str],
        folder: Path,
        environment: Mapping[str, str],
        settings: dict[str, Any],
    ) -> None:
        self._name, self._python = settings["program"][-1], python[-1]
        (requests, to_it), (from_it, replies) = os.pipe(), os.pipe()
        self._requests, self._replies = to_it, os.fdopen(from_it)
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (`_end` closes it)
        settings = {**settings, "requests": requests, "replies": replies}
        self._process = subprocess.Popen(
            [*python, "-B", "-c", inspect.getsource(app_composer), json.dumps(settings)],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            pass_fds=(requests, replies),
        )
        os.close(requests)
        os.close(replies)

    def compose(self, words: Sequence[str]) -> dict[str, Any]:
        return self._ask(words=words)

    def options(self, group: str) -> list[str]:
        return list(self._ask(group=group)["options"])

    def _ask(self, **request: object) -> dict[str, Any]:
        try:
            os.write(self._requests, json.dumps(request).encode() + b"\n")
            reply: dict[str, Any] = json.loads(self._replies.readline())
        except (BrokenPipeError, ValueError):
            raise self._failure() from None
        if "error" in reply:
            raise Refusal(f"{self._name} refuses these overrides: {reply['error']}")
        return reply

    def _failure(self) -> Refusal:
        status = self._process.wait()
        self._output.seek(0)
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        if not status or not lines or "--cfg" in lines[-1]:
            return Refusal(
                f"{self._name} ran without calling a function that has @hydra.main.",
                "If it is no Hydra application, launch it with script= in place of hydra_app=.",
            )
        places = [line.strip() for line in lines if line.startswith('  File "')][-1:]
        return Refusal(
            f"{self._name} fails as it starts, so it cannot compose its config: {lines[-1]}",
            *places,
            f"It was run here by {self._python}. To use another, add env.python_bin=PATH.",
        )

    def _end(self) -> None:
        self._process.kill()
        self._process.wait()
        os.close(self._requests)
        self._replies.close()
        self._output.close()
