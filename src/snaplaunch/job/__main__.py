"""Where training_cmd.sh starts the runner, the runner its agents, and Slurm a packed job.

A release holds this file beside its zip of all the others.
"""

import os
import signal
import sys


def main() -> int:
    # Install handlers before any import. They only record, and a second signal forces nothing.
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, lambda number, frame: signals.append(number))
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])

    sys.path.insert(0, os.path.abspath(os.path.join(__file__, "../../../snaplaunch.zip")))
    if sys.argv[1] == "agent":
        from snaplaunch.job.agent import main as agent

        return agent.main(sys.argv[2:], signals)
    if sys.argv[1] == "pack":
        from snaplaunch.job.slots import packed_job

        return packed_job.main(sys.argv[2:], signals)
    from snaplaunch.job.runner import main as runner

    if sys.argv[1] == "prepare":
        return runner.prepare(sys.argv[2])
    return runner.main(sys.argv[2:], signals)


if __name__ == "__main__":
    sys.exit(main())
