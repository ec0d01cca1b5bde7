"""Runs a Hydra application up to where it would show its config, and composes for the launcher.

The launcher gives this file to the application's interpreter as text. So it must stay valid for
Python 3.8, and cannot import snaplaunch.
"""

from __future__ import annotations

import json
import os
import re
import runpy
import sys
from datetime import datetime
from typing import Any

_LATER = re.compile(
    "HydraConfig|Unsupported interpolation|Environment variable"
)  # may work in the job


def main(settings: dict[str, Any]) -> None:
    _when_hydra_is_ready(lambda config_name: _serve(config_name, settings))
    first, *rest = settings["program"]
    sys.argv = [first, *settings["flags"], "--cfg", "job"]
    sys.path += settings["roots"]
    if first == "-m":
        sys.path[0] = os.getcwd()
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.abspath(first))
        runpy.run_path(os.path.abspath(first), run_name="__main__")


def _when_hydra_is_ready(call: Any) -> None:
    """Hydra has no public hook for after its search path is set up, and before any composing."""
    from hydra._internal.hydra import Hydra

    Hydra.show_cfg = lambda self, config_name, **options: call(config_name)  # type: ignore[method-assign]


def _serve(config_name: str | None, settings: dict[str, Any]) -> None:
    from omegaconf import OmegaConf

    launched = datetime.fromtimestamp(settings["time"])
    OmegaConf.register_new_resolver("now", lambda form: f"{launched:{form}}", replace=True)
    opened: set[str] = set()

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and str(arguments[0]).endswith((".yaml", ".yml")):
            opened.add(os.path.abspath(arguments[0]))

    sys.addaudithook(note)
    with open(settings["replies"], "w") as replies, open(settings["requests"]) as requests:
        for request in map(json.loads, requests):
            opened.clear()
            try:
                reply = _answer(config_name, request)
            except Exception as error:
                reply = {"error": _account_of(error)}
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
        "resolved": _resolved(config, raw, "", problems),
        "problems": problems,
        "mode": settings.get("mode"),
        "sweeper": settings["sweeper"],
    }


def _resolved(node: Any, raw: Any, prefix: str, problems: dict[str, str]) -> Any:
    """Hydra resolves a value only when it is read, so one that fails stays as it was written."""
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
            if not _LATER.search(str(error)):
                problems[f"{prefix}{key}"] = str(error).partition("\n")[0]
    return result


def _account_of(error: BaseException) -> str:
    text, cause = str(error).partition("Config search path:")[0].strip(), error.__cause__
    reason = str(cause).partition("\n")[0] if cause else ""
    return f"{text}\n{reason}" if reason and reason not in text else text or repr(error)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
