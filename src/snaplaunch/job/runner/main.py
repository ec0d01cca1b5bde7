"""What training_cmd.sh starts: take the lock, and hand the run to its runner."""

import argparse
import signal
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from snaplaunch.common import retrying, wording
from snaplaunch.common.errors import Refusal
from snaplaunch.common.terminal import decoupled
from snaplaunch.job.runner.admission import NothingToDo, admit
from snaplaunch.job.runner.attempts import Runner
from snaplaunch.job.runner.rehearser import Rehearser
from snaplaunch.release import workdir
from snaplaunch.runs import advice
from snaplaunch.runs.folder import Run
from snaplaunch.runs.lock import LockLost


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("training_cmd.sh", description="Continue this run.")
    parser.add_argument("--quiet", action="store_true", help="write to the log alone")
    hidden = argparse.SUPPRESS
    parser.add_argument("run", type=Path, help=hidden)
    parser.add_argument("--link", type=int, help=hidden)  # the submission, under Slurm
    parser.add_argument("--local", type=int, help=hidden)  # the submission, from the launcher
    parser.add_argument("--signal", action="append", default=[], help=hidden)  # seen by the shell
    parser.add_argument("--setup-log", type=Path, help=hidden)
    parser.add_argument("--setup-failed", nargs=2, help=hidden)  # exit status and command
    return parser.parse_args(argv)


def main(argv: list[str], signals: list[int]) -> int:
    arguments = _parse(argv)
    signals[:0] = [signal.Signals[name] for name in arguments.signal]
    with decoupled() as terminal:
        status = _start(arguments, signals)
        # The run is free by now, so a pager may take its time over the last lines.
        while status < 128 and not signals and not terminal.drain():
            pass
    return status


def prepare(folder: str) -> int:
    """Prepare the folder for env.before_train_commands. The attempt retries, and reports."""
    with suppress(OSError, Refusal):
        workdir.prepare(Run(Path(folder)))
    return 0


def _start(arguments: argparse.Namespace, signals: list[int]) -> int:
    setup_output = b""
    if arguments.setup_log:
        setup_output = arguments.setup_log.read_bytes()
        arguments.setup_log.unlink()
    setup_failure = None
    if arguments.setup_failed:
        message = "`{1}` in env.before_train_commands exited with {0}".format(
            *arguments.setup_failed
        )
        setup_failure = Refusal(message, setup_output[-2000:].decode(errors="replace"))

    run, is_link = Run(arguments.run), arguments.link is not None
    # A link that gave up on a full disk would only leave it to the next, and so spend them all.
    errors = (*retrying.FAULTS, *retrying.NO_ROOM) if is_link else retrying.FAULTS
    with_retries = partial(
        retrying.with_retries, errors=errors, is_wanted=lambda: _may_wait(signals)
    )
    try:
        admission = admit(
            run, arguments.link if is_link else arguments.local, is_link, with_retries, signals
        )
        with admission.lock:
            kind = Rehearser if with_retries(run.spec).is_rehearsal else Runner
            runner = with_retries(
                lambda: kind(run, admission, signals, arguments.quiet, with_retries)
            )
            status = runner.serve(setup_output, setup_failure)
        runner.notify()
        return status
    except NothingToDo as reason:
        print(f"snaplaunch: {reason} There is nothing to do.")
        return reason.exit_status
    except (Refusal, LockLost) as error:
        print(f"snaplaunch: {error}", file=sys.stderr)
        return 2 if isinstance(error, Refusal) else 1
    except OSError as error:
        print(f"snaplaunch: {wording.os_error(error, run.path)}", file=sys.stderr)
        print(f"Fix that, then: {advice.resume(run)}", file=sys.stderr)
        return 1


def _may_wait(signals: list[int]) -> bool:
    """Whether retries may go on. The time limit's warning allows it, and no other signal does."""
    return set(signals) <= {signal.SIGUSR1}
