"""Record what a Hydra application's config read at launch, so that every attempt sees the same.

training_cmd.sh sets the variables again, so the run's setup commands and the application can still
change them. `adapters/hydra_app.py` replays the results of resolvers.
"""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from snaplaunch.config.masking import is_named_like_a_secret
from snaplaunch.config.resolve import variables_read
from snaplaunch.config.tree import Tree
from snaplaunch.runs import catalog
from snaplaunch.runs.folder import META, Run

VARIABLES = f"{META}/app_variables.sh"
KEY = "hydra"  # where a planned app_config keeps these values; no application has this key

Variables = dict[str, str | None]  # None means unset

_OF_THE_NODE = re.compile(
    r"(_?SNAPLAUNCH|SLURMD?|PBS|LSB|OMPI|PMIX?|CUDA|ROCR|HIP|NCCL|GLOO|MASTER|TORCHELASTIC|LOCAL"
    r"|OMP|MKL|LD|GIT|SSH|XDG|CONDA|BASH)_.*|PYTHON.*|.*(TMP|TEMP_?DIR|SCRATCH|WORLD_SIZE).*"
    r"|(NODE_|GROUP_|ROLE_)?RANK|HOST(NAME)?|PATH|(OLD)?PWD|HOME|USER|LOGNAME|E?UID|SHELL|TEMP"
    r"|VIRTUAL_ENV|LOCALDIR|DISPLAY|TERM"
)
_PASSWORD_IN_URL = re.compile(r"://[^/\s]*:[^/\s]+@")


def is_secret(name: str, value: str | None) -> bool:
    return is_named_like_a_secret(name) or bool(_PASSWORD_IN_URL.search(value or ""))


def to_keep(reply: dict[str, Any], environment: Mapping[str, str], time: float) -> Tree:
    """Choose the variables and resolver results to record. `environment` is the application's."""
    needed = variables_read(reply["written"])
    variables: Variables = {}
    for name in sorted({*needed, *reply["variables"]}):
        value = environment.get(name)
        is_left_to_the_job = _OF_THE_NODE.fullmatch(name) or (value is None and needed.get(name))
        if name.isidentifier() and not is_left_to_the_job and not is_secret(name, value):
            variables[name] = value
    secrets = secrets_in(reply)
    answers = {
        call: value
        for call, value in reply["answers"].items()
        if not any(is_secret(word, str(value)) for word in re.findall(r"\w+", call))
        and not any(secret in str(value) for secret in secrets)
    }
    return {
        "variables": variables,
        "time": datetime.fromtimestamp(time).isoformat(),
        "answers": answers,
    }


def secrets_in(reply: dict[str, Any]) -> list[str]:
    """Return the secrets that the application's resolvers read from the environment."""
    return [value for name, value in reply["variables"].items() if value and is_secret(name, value)]


def files(app_config: Tree, run: Run) -> tuple[Tree, dict[Path, str]]:
    """Split a planned app_config into the config itself and the texts of the private files."""
    config = dict(app_config)
    kept = dict(config.pop(KEY))
    lines = (
        f"unset {name}\n" if value is None else f"export {name}={shlex.quote(value)}\n"
        for name, value in kept.pop("variables").items()
    )
    return config, {run.path / VARIABLES: "".join(lines), run.app_answers: json.dumps(kept)}


def variables_of(entry: Run) -> Variables:
    """Return the variables recorded for a run, or for all the trials of a sweep."""
    return dict(pair for run in catalog.runs_in(entry) for pair in _read(run.path / VARIABLES))


def _read(path: Path) -> Iterator[tuple[str, str | None]]:
    with suppress(OSError, ValueError):
        for word in shlex.split(path.read_text(errors="surrogateescape"))[1::2]:
            name, is_set, value = word.partition("=")
            yield name, value if is_set else None
