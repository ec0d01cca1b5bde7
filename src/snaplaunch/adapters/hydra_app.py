"""The hooks in a Hydra application. This file must stay valid for Python 3.8."""

from __future__ import annotations

import functools
import json
import os
from datetime import datetime
from typing import Any

from snaplaunch.runs import variables

ANSWERS = ".snaplaunch/app_answers.json"  # in the run folder of a Hydra application


def keep_result(module: Any) -> None:
    """Keep what the application's function returns, for a sweeper that is waiting for it."""
    theirs, path = module.run_job, os.environ.get(variables.RETURN_VALUE)

    @functools.wraps(theirs)
    def run_job(*args: Any, **options: Any) -> Any:
        result = theirs(*args, **options)
        if path and os.environ.get("RANK", "0") == "0" and result.status.name == "COMPLETED":
            with open(path, "w") as file:
                json.dump(result.return_value, file, default=_plain, skipkeys=True)
        return result

    if path:
        module.run_job = run_job


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def replay_resolvers(module: Any) -> None:
    """Give the time and the resolver results that were recorded at the launch.

    This patches a private method, since OmegaConf has no public hook.
    """
    try:
        with open(os.path.join(os.environ[variables.RUN_DIR], ANSWERS)) as file:
            kept = json.load(file)
    except (KeyError, FileNotFoundError):
        return
    theirs = module.Container._evaluate_custom_resolver
    launched = datetime.fromisoformat(kept["time"])

    @functools.wraps(theirs)
    def evaluate(self: Any, **call: Any) -> Any:
        if call["inter_type"] == "now" and len(call["inter_args"]) == 1:
            return launched.strftime(call["inter_args"][0])
        # The same key as in launcher/programs/app_composer.py, which cannot import this.
        place = call["node"]._get_full_key(None)
        name = json.dumps([place, call["inter_type"], call["inter_args_str"]])
        return kept["answers"][name] if name in kept["answers"] else theirs(self, **call)

    module.Container._evaluate_custom_resolver = evaluate
