"""The built-in loop's entry point. Under torchrun or srun, pass it experiment_config.yaml."""

import gc
import os
import sys
from pathlib import Path

from snaplaunch.runs import variables


def main() -> int:
    if len(sys.argv) > 1:
        config = Path(sys.argv[1]).resolve()
        os.environ[variables.CONFIG] = str(config)
        os.environ.setdefault(variables.OUTPUT_DIR, str(config.with_name("output")))
    elif variables.CONFIG not in os.environ:
        sys.exit("usage: python -m snaplaunch.training RUN/experiment_config.yaml")

    gc.disable()  # importing torch makes no garbage, and looking for it takes a third of the time
    from snaplaunch.client import Stopped
    from snaplaunch.training.builtin.loop import train
    from snaplaunch.training.session import Session

    gc.freeze()
    gc.enable()
    session = Session()
    try:
        with session:
            train(session)
    except Stopped as stop:
        return stop.status
    except Exception:
        if not session.failure_recorded:
            raise
        return 1  # the runner shows the first cause, which spares the log every peer's echo of it
    return 0


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # all is saved, and tearing down a broken process group can hang
