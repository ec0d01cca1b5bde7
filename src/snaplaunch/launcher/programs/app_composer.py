"""Run a Hydra application until Hydra is set up, then compose configs for the launcher.

The launcher passes this file to the application's interpreter as text. So it must stay valid for
Python 3.8, and cannot import snaplaunch.
"""

from __future__ import annotations

import builtins
import json
import os
import re
import runpy
import sys
import threading
import time
import traceback
from contextlib import suppress
from datetime import datetime
from typing import Any

# Errors that may not occur in the job.
_MAY_RESOLVE_LATER = re.compile("HydraConfig|Unsupported interpolation|Environment variable")
_SECONDS_WITHOUT_HYDRA = 10  # not counting the time spent in imports
_CLOCKS = {"now", "utcnow", "today", "time", "time_ns", "localtime", "gmtime", "ctime", "asctime"}


def main(settings: dict[str, Any]) -> None:
    _when_hydra_is_ready(lambda config_name: _serve(config_name, settings))
    _end_unless_it_imports_hydra()
    first, *rest = settings["program"]
    sys.argv = [first, *settings["flags"], "--cfg", "job"]
    sys.path += settings["roots"]
    if first == "-m":
        sys.path[0] = os.getcwd()
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.abspath(first))
        runpy.run_path(os.path.abspath(first), run_name="__main__")


def _end_unless_it_imports_hydra() -> None:
    """Keep a program that is no Hydra application from training in the checkout."""
    has_imported, real_import, main_thread = (
        threading.Event(),
        builtins.__import__,
        threading.get_ident(),
    )

    def watched_import(name: str, *args: Any, **options: Any) -> Any:
        if name.partition(".")[0] == "hydra":
            has_imported.set()
            builtins.__import__ = real_import
        return real_import(name, *args, **options)

    def watch() -> None:
        worked = 0.0
        while not has_imported.wait(0.1):
            stack = traceback.walk_stack(sys._current_frames()[main_thread])
            if not any("importlib._bootstrap" in frame.f_code.co_filename for frame, _ in stack):
                worked += 0.1
            if worked > _SECONDS_WITHOUT_HYDRA:
                os._exit(0)

    builtins.__import__ = watched_import
    threading.Thread(target=watch, daemon=True).start()


class _Reads:
    """Records the variables and resolver calls used while one config is composed and resolved."""

    def __init__(self) -> None:
        from omegaconf.base import Container

        self.variables: dict[str, str | None] = {}
        self._calls: dict[str, tuple[Any, dict[str, Any], Any]] = {}
        self._evaluate = Container._evaluate_custom_resolver

        def ask(container: Any, **call: Any) -> Any:
            return self._ask(container, call)

        Container._evaluate_custom_resolver = ask  # type: ignore[method-assign, assignment]

    def clear(self) -> None:
        self.variables.clear()
        self._calls.clear()

    def _ask(self, container: Any, call: dict[str, Any]) -> Any:
        place, resolver = call["node"]._get_full_key(None), call["inter_type"]
        if resolver == "oc.env" and call["inter_args"]:
            self.variables[str(call["inter_args"][0])] = os.environ.get(str(call["inter_args"][0]))
        if resolver in ("now", "hydra") or resolver.startswith("oc.") or place.startswith("hydra."):
            return self._evaluate(container, **call)
        name = json.dumps([place, resolver, call["inter_args_str"]])
        if name not in self._calls:
            self._calls[name] = container, call, self._evaluate(container, **call)
        return self._calls[name][2]

    def unsteady_answers(self) -> dict[str, Any]:
        """Call each resolver again, and return the first results of the random or time-based ones.

        Any other depends only on frozen files, or describes the machine and must run in the job.
        """
        from omegaconf import OmegaConf

        answers, clocks = {}, []

        def watch(frame: Any, event: str, function: Any) -> None:
            code = frame.f_code
            if event == "c_call" and _reads_clock(frame, function):
                clocks.append(function)
            elif event == "call" and code is type(os.environ).__getitem__.__code__:
                variable = frame.f_locals["key"]
                self.variables[variable] = os.environ.get(variable)

        for name, (container, call, first) in list(self._calls.items()):
            clocks.clear()
            OmegaConf.clear_cache(container._get_root())
            with suppress(Exception):
                sys.setprofile(watch)
                try:
                    again = self._evaluate(container, **call)
                finally:
                    sys.setprofile(None)
                if (clocks or again != first) and json.loads(json.dumps(first)) == first:
                    answers[name] = first
        return answers


def _reads_clock(caller: Any, function: Any) -> bool:
    """Whether this call reads the clock, other than to timestamp a log line."""
    is_for_log = caller.f_globals.get("__name__") == "logging"
    return not is_for_log and (function.__name__ in _CLOCKS or function is time.strftime)


def _when_hydra_is_ready(call: Any) -> None:
    """Call `call` once Hydra's search path is set up, before it composes.

    Hydra has no public hook for that.
    """
    from hydra._internal.hydra import Hydra

    Hydra.show_cfg = lambda self, config_name, **options: call(config_name)  # type: ignore[method-assign]


def _serve(config_name: str | None, settings: dict[str, Any]) -> None:
    from omegaconf import OmegaConf

    launched = datetime.fromtimestamp(settings["time"])
    OmegaConf.register_new_resolver("now", lambda form: f"{launched:{form}}", replace=True)
    opened: set[str] = set()
    reads = _Reads()

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and str(arguments[0]).endswith((".yaml", ".yml")):
            opened.add(os.path.abspath(arguments[0]))

    sys.addaudithook(note)
    with open(settings["replies"], "w") as replies, open(settings["requests"]) as requests:
        for request in map(json.loads, requests):
            opened.clear()
            reads.clear()
            try:
                reply = _answer(config_name, request)
                reply.update(answers=reads.unsteady_answers(), variables=reads.variables)
            except Exception as error:
                reply = {"error": _describe_error(error)}
            files = [name for name in opened if os.path.isfile(name) and "-packages/" not in name]
            print(json.dumps({**reply, "files": files}, default=str), file=replies, flush=True)
    os._exit(0)


def _answer(config_name: str | None, request: dict[str, Any]) -> dict[str, Any]:
    import hydra
    from hydra.core.global_hydra import GlobalHydra
    from omegaconf import OmegaConf

    if "group" in request:
        return {
            "options": GlobalHydra.instance().config_loader().get_group_options(request["group"])
        }
    config = hydra.compose(config_name, request["words"], return_hydra_config=True)
    raw: Any = OmegaConf.to_container(config, enum_to_str=True)
    settings = raw.pop("hydra")
    problems: dict[str, str] = {}
    return {
        "raw": raw,
        "written": [raw, settings],
        "resolved": _resolved(config, raw, "", problems),
        "problems": problems,
        "mode": settings.get("mode"),
        "sweeper": settings["sweeper"],
    }


def _resolved(node: Any, raw: Any, prefix: str, problems: dict[str, str]) -> Any:
    """Resolve a config. A value that fails stays as written, since the job may never read it."""
    from omegaconf import OmegaConf

    result = dict(raw) if isinstance(raw, dict) else list(raw)
    for key, written in raw.items() if isinstance(raw, dict) else enumerate(raw):
        try:
            value = node[key]
            if isinstance(written, (dict, list)):
                value = _resolved(value, written, f"{prefix}{key}.", problems)
            elif OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True, enum_to_str=True)
            elif "${" not in str(written):
                value = written
            result[key] = value
        except Exception as error:
            if not _MAY_RESOLVE_LATER.search(str(error)):
                problems[f"{prefix}{key}"] = str(error).partition("\n")[0]
    return result


def _describe_error(error: BaseException) -> str:
    text, cause = str(error).partition("Config search path:")[0].strip(), error.__cause__
    reason = str(cause).partition("\n")[0] if cause else ""
    return f"{text}\n{reason}" if reason and reason not in text else text or repr(error)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
