"""The environment variables through which an agent speaks to its ranks."""

import os
from collections.abc import Mapping

# Public: unchanged scripts read these.
RUN_DIR = "SNAPLAUNCH_RUN_DIR"
CONFIG = "SNAPLAUNCH_CONFIG"
OUTPUT_DIR = "SNAPLAUNCH_OUTPUT_DIR"
DATASET_PATH = "SNAPLAUNCH_DATASET_PATH"
INIT_FROM = "SNAPLAUNCH_INIT_FROM"

# Private.
ATTEMPT = "_SNAPLAUNCH_ATTEMPT"
CLAIM = "_SNAPLAUNCH_CLAIM"
MICRO_BATCH = "_SNAPLAUNCH_MICRO_BATCH"
CORES = "_SNAPLAUNCH_CORES"  # a trial's share of this machine
THREADS = "_SNAPLAUNCH_THREADS"  # of each rank in the attempt before
KEYBOARD = "_SNAPLAUNCH_KEYBOARD"  # a descriptor of the user's terminal
SEAL = "_SNAPLAUNCH_SEAL"
ADDED = "_SNAPLAUNCH_ADDED"  # the names of all variables that the agent set


def callers_own(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment without what an agent added, for a launch from inside a run."""
    added = {ADDED, *environment.get(ADDED, "").split()}
    kept = {name: value for name, value in environment.items() if name not in added}
    if "PYTHONPATH" in added:
        entries = environment.get("PYTHONPATH", "").split(os.pathsep)
        if own := [entry for entry in entries if "/.snaplaunch/code" not in entry]:
            kept["PYTHONPATH"] = os.pathsep.join(own)
    return kept
