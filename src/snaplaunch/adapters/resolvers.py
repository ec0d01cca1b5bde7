"""Replay in a Hydra application the time and the resolver results recorded at its launch.

This file must stay valid for Python 3.8.
"""

from __future__ import annotations

import functools
import json
import os
from datetime import datetime
from typing import Any

from snaplaunch.runs import variables

ANSWERS = ".snaplaunch/app_answers.json"  # in the run folder of a Hydra application


def adapt(module: Any) -> None:
    """Patch OmegaConf's private resolver call, since it has no public hook."""
    try:
        with open(os.path.join(os.environ[variables.RUN_DIR], ANSWERS)) as file:
            kept = json.load(file)
    except (KeyError, FileNotFoundError):
        return
    theirs, launched = (
        module.Container._evaluate_custom_resolver,
        datetime.fromisoformat(kept["time"]),
    )

    @functools.wraps(theirs)
    def evaluate(self: Any, **call: Any) -> Any:
        if call["inter_type"] == "now" and len(call["inter_args"]) == 1:
            return launched.strftime(call["inter_args"][0])
        # The same key as in launcher/programs/app_composer.py, which cannot import this.
        place = call["node"]._get_full_key(None)
        name = json.dumps([place, call["inter_type"], call["inter_args_str"]])
        return kept["answers"][name] if name in kept["answers"] else theirs(self, **call)

    module.Container._evaluate_custom_resolver = evaluate
