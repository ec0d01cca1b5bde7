"""Ask the cluster whether a request could ever run, before anything is queued."""

import functools
from collections.abc import Mapping

from snaplaunch.common.errors import Refusal, did_you_mean
from snaplaunch.slurm.commands import Slurm, SlurmError, flags
from snaplaunch.slurm.options import seconds


class Site:
    """Remembers its answers, since the trials of a sweep mostly ask the same."""

    def __init__(self) -> None:
        self.partitions = functools.cache(lambda cluster: Slurm(cluster).partitions())
        self._accepted: set[tuple[str, ...]] = set()

    def time_limit(self, options: Mapping[str, str], default_partition: str | None) -> int | None:
        """The limit that the job will have. Slurm would let one that is too long wait for ever."""
        partitions = self.partitions(options.get("clusters"))
        wanted = options.get("partition", default_partition)
        names = (
            wanted.split(",")
            if wanted
            else [n for n, p in partitions.items() if p["Default"] == "YES"]
        )
        for name in set(names) - partitions.keys():
            raise Refusal(
                f"This cluster has no partition {name}. It has: {', '.join(partitions)}.",
                did_you_mean(name, partitions),
            )
        if not names:
            return seconds(options.get("time", "0"))
        name = max(names, key=lambda each: seconds(partitions[each]["MaxTime"]) or float("inf"))
        longest = seconds(partitions[name]["MaxTime"])
        if "time" not in options:
            return seconds(partitions[name]["DefaultTime"]) or longest
        asked = seconds(options["time"])
        # A reservation can lift the partition's limit, and --time-min lets Slurm lower ours.
        exempt = options.keys() & {"time-min", "reservation"}
        if longest and (asked or float("inf")) > longest and not exempt:
            raise Refusal(
                f"sbatch_args.time={options['time']} is over the limit of partition {name}, "
                f"{partitions[name]['MaxTime']}.",
                "Ask for less, and cover the run with a longer job_sequence_length.",
            )
        return asked

    def check_request(self, options: Mapping[str, str]) -> None:
        request = tuple(
            flags({name: value for name, value in options.items() if name != "job-name"})
        )
        if request not in self._accepted:
            try:
                Slurm().call(["sbatch", "--test-only", *request, "--wrap=true"])
            except SlurmError as error:
                raise Refusal(
                    f"Slurm will not run a job with {' '.join(request)}:",
                    str(error),
                    ""
                    if "option" in str(error)
                    else "See the nodes with: sinfo -o '%P %D %c %m %G %f'",
                ) from error
            self._accepted.add(request)
