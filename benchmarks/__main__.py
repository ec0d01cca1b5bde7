"""`make bench`: snaplaunch beside its peers, as a Markdown table. Name cases to run only those."""

import sys
import tempfile
from pathlib import Path

from benchmarks import (
    chains,
    comparing,
    launching,
    packages,
    remote,
    resuming,
    scaling,
    sharding,
    sweeps,
    training,
)
from benchmarks.measuring import Bench
from tests.cluster import Cluster, obstacle

_MODULES = (launching, packages, remote, training, resuming, chains, sharding, scaling)
CASES = {case.__name__: case for module in (*_MODULES, sweeps, comparing) for case in module.CASES}


def main(names: list[str]) -> None:
    if unknown := set(names) - CASES.keys():
        sys.exit(f"There is no case {unknown.pop()}. The cases are: {', '.join(CASES)}.")
    if problem := obstacle():
        sys.exit(problem)
    print("| Work | snaplaunch | Beside it | Ratio | Target | Met |\n|---|---|---|---|---|---|")
    with Cluster(MaxArraySize=1001) as cluster:
        for name in names or CASES:
            with tempfile.TemporaryDirectory(prefix="bench-") as folder:
                for row in CASES[name](Bench(Path(folder), cluster)):
                    print(row, flush=True)
                cluster.clear()


if __name__ == "__main__":
    main(sys.argv[1:])
