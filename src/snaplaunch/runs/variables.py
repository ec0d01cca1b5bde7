"""The environment variables that an agent sets for its ranks."""

import os

# Public: unchanged scripts read these.
RUN_DIR = "SNAPLAUNCH_RUN_DIR"
CONFIG = "SNAPLAUNCH_CONFIG"
OUTPUT_DIR = "SNAPLAUNCH_OUTPUT_DIR"
DATASET_PATH = "SNAPLAUNCH_DATASET_PATH"
INIT_FROM = "SNAPLAUNCH_INIT_FROM"
ATTEMPT = "SNAPLAUNCH_ATTEMPT"
AFTER_DIR = "SNAPLAUNCH_AFTER_DIR"
PROFILE = "SNAPLAUNCH_ENV"  # the user sets this one

MESSAGE = "SNAPLAUNCH_MESSAGE"  # for env.notify_command

# Private.
MIRRORED = "_SNAPLAUNCH_MIRRORED"  # the digest of the files that `--on` has sent for this command
RANK = "_SNAPLAUNCH_RANK"  # which a process has even without torchrun's variables
RELAY = "_SNAPLAUNCH_RELAY"  # a shell script's place in the run
RELAY_LIBRARIES = "_SNAPLAUNCH_RELAY_LIBRARIES"  # its LD_LIBRARY_PATH, while the relay starts
STEP_MARK = "_SNAPLAUNCH_STEP_MARK"  # a file that shows that a launcher line has started Python
WANDB_ID = "_SNAPLAUNCH_WANDB_ID"  # the WANDB_RUN_ID that we chose
SUPERVISED = "_SNAPLAUNCH_ATTEMPT"  # the same number, which nobody but an agent sets
GUEST = "_SNAPLAUNCH_GUEST"  # set by `exec`, whose commands must leave the run as it is
LOCK = "_SNAPLAUNCH_CLAIM"
MICRO_BATCH = "_SNAPLAUNCH_MICRO_BATCH"
CORES = "_SNAPLAUNCH_CORES"  # a trial's share of this machine
SLOT = "_SNAPLAUNCH_SLOT"  # its place among packed trials
GPUS_PER_RANK = "_SNAPLAUNCH_GPUS_PER_RANK"
THREADS = "_SNAPLAUNCH_THREADS"  # of each rank in the attempt before
KEYBOARD = "_SNAPLAUNCH_KEYBOARD"  # a descriptor of the user's terminal
RESUME_FROM = "_SNAPLAUNCH_RESUME_FROM"  # a script's own checkpoint
RETURN_VALUE = "_SNAPLAUNCH_RETURN_VALUE"  # the file for a Hydra application's return value
REHEARSED_STEPS = "_SNAPLAUNCH_REHEARSED_STEPS"  # after which this attempt stops
SCRIPT = "_SNAPLAUNCH_SCRIPT"  # set for the ranks of a script
ADAPTED = "_SNAPLAUNCH_ADAPTED"  # and this too, unless `script_adapter` is null. It may be `loop`
SEED = "_SNAPLAUNCH_SEED"  # for the global generators of a script, the same in every attempt
PROGRAMS = "_SNAPLAUNCH_PROGRAMS"  # a folder in which a shell script's programs count themselves
IMPORT_GUARD = "_SNAPLAUNCH_SEAL"
IMPORT_GUARD_PATH = "_SNAPLAUNCH_SEAL_PATH"  # what PYTHONPATH must start with
WATCH = "_SNAPLAUNCH_WATCH"  # the attempt's rules for the import guard of each rank
HOSTS = "_SNAPLAUNCH_HOSTS"  # the job's nodes
OTHER = "_SNAPLAUNCH_OTHER_"  # and a name: its value after env.before_train_commands


def own_rank() -> str:
    """Return the rank of this process. Another launcher may have started it, or set no RANK."""
    return os.environ.get("RANK", os.environ.get(RANK, "0"))
