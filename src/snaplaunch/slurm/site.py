"""Ask the cluster whether a request could ever run, before anything is queued.

Slurm decides. A request that it accepts is refused only if it would surely wait for ever.
"""

import functools
import math
import re
from collections.abc import Mapping

from snaplaunch.common.errors import Refusal, Warn, did_you_mean
from snaplaunch.slurm.commands import NO_SUCH_NODES, Slurm, SlurmError, flags
from snaplaunch.slurm.options import seconds

_OUT_OF_SERVICE = re.compile(r"down|drain|fail|future|inval|maint|unknown|\*")


class Site:
    """Checks requests and caches the answers, since the trials of a sweep mostly ask the same."""

    def __init__(self, warn: Warn) -> None:
        self._warn = warn
        self._partitions = functools.cache(Slurm.partitions)
        self._limits: dict[tuple[str, ...], int | None] = {}

    def time_limit(self, options: Mapping[str, str]) -> int | None:
        """Check a request, and return the time limit that its job will have, if that is known."""
        asked = {name: value for name, value in options.items() if name != "job-name"}
        request = tuple(flags(asked))
        if request not in self._limits:
            self._limits[request] = self._limit(asked, self._partitions_for(asked))
        return self._limits[request]

    def _partitions_for(self, options: Mapping[str, str]) -> list[str]:
        """The partitions in which the job may run."""
        slurm, named = Slurm(options.get("clusters")), options.get("partition", "").split(",")
        try:
            chosen = slurm.try_out(options)
        except SlurmError as error:
            self._take_refusal(options, str(error), slurm)
            return named
        return named if chosen is None or chosen in named else [chosen]

    def _take_refusal(self, options: Mapping[str, str], said: str, slurm: Slurm) -> None:
        unknown = re.search(r"invalid partition specified: (\S+)", said)
        if unknown and (shown := self._partitions(slurm)):
            raise Refusal(
                f"This cluster has no partition {unknown[1]}. It has: {', '.join(shown)}.",
                did_you_mean(unknown[1], shown),
            )
        request = " ".join(flags(options))
        if NO_SUCH_NODES.search(said):  # unlike a real job, the test counts only nodes in service
            states = slurm.node_states().values()
            if not states or any(map(_OUT_OF_SERVICE.search, states)):
                self._warn(
                    f"no nodes in service fit {request}. The job may wait long, or for ever."
                )
                return
        hint = "" if "option" in said else "See the nodes with: sinfo -o '%P %D %c %m %G %f'"
        raise Refusal(f"Slurm will not run a job with {request}:", said, hint)

    def _limit(self, options: Mapping[str, str], names: list[str]) -> int | None:
        slurm, asked = Slurm(options.get("clusters")), seconds(options.get("time", "0"))
        partitions = self._partitions(slurm)
        if not partitions.keys() >= set(names):
            return asked
        name = max(names, key=lambda known: seconds(partitions[known]["MaxTime"]) or math.inf)
        longest = seconds(partitions[name]["MaxTime"])
        if "time" not in options:
            return seconds(partitions[name]["DefaultTime"]) or longest
        # A reservation can lift the partition's limit, and --time-min lets Slurm lower ours.
        exempt = options.keys() & {"time-min", "reservation"}
        if longest and (asked or math.inf) > longest and not exempt:
            problem = (
                f"sbatch_args.time={options['time']} is over the limit of partition {name}, "
                f"{partitions[name]['MaxTime']}."
            )
            is_allowed = _may_exceed_partition(slurm, options.get("qos"))
            if is_allowed is None:
                self._warn(f"{problem} Unless the site makes an exception, it waits for ever.")
            elif not is_allowed:
                way_out = "Ask for less, and cover the run with a longer job_sequence_length."
                raise Refusal(problem, way_out)
        return asked


def _may_exceed_partition(slurm: Slurm, qos: str | None) -> bool | None:
    """Whether a job's QOS lifts the time limit. None if a default or a plugin may have a say."""
    known = slurm.qos_flags()
    if known is None:
        return None
    lifting = {name for name, set_flags in known.items() if "PartitionTimeLimit" in set_flags}
    if qos in lifting:
        return True
    has_plugin = slurm.settings().get("JobSubmitPlugins") != "(null)"
    return None if has_plugin or (lifting and qos not in known) else False
