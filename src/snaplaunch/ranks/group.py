"""The process group, and a gloo group beside it over which ranks agree on the CPU."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from snaplaunch.checkpoints.team import Team
from snaplaunch.client import Client
from snaplaunch.common import machine
from snaplaunch.common.network import route_to
from snaplaunch.common.processes import hostname
from snaplaunch.runs import variables
from snaplaunch.runs.failures import NO_CONTACT, FailureKind, SetupError, gpu_fault, kind_from_text
from snaplaunch.slurm.commands import Slurm


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    local_rank: int = 0
    size: int = 1


def place_from(environment: Mapping[str, str]) -> RankInfo:
    """Read the rank and world size from torchrun's variables, which our agent sets, or srun's."""
    for names in (
        ("RANK", "LOCAL_RANK", "WORLD_SIZE"),
        ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS"),  # the last is set by srun alone
    ):
        if all(name in environment for name in names):
            return RankInfo(*(int(environment[name]) for name in names))
    return RankInfo()


class Peers(Team):
    """The ranks of an existing process group, with a gloo group of their own as `gloo`."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timedelta(seconds=timeout)
        is_shared = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        super().__init__(self.new_gloo_group() if is_shared else None)

    def new_gloo_group(self) -> Any:
        return dist.new_group(backend="gloo", timeout=self.timeout)

    def highest(self, *values: int) -> list[int]:
        """Return the maximum of each value over all ranks, without waiting for the GPU."""
        if self.size == 1:
            return list(values)
        numbers = torch.tensor(values, dtype=torch.int32, device="cpu")
        dist.all_reduce(numbers, dist.ReduceOp.MAX, group=self.gloo)
        return numbers.tolist()

    def mean(self, value: float) -> float:
        if self.size == 1:
            return value
        total = torch.tensor(value, dtype=torch.float64, device="cpu")
        dist.all_reduce(total, group=self.gloo)
        return total.item() / self.size

    def start_exchange(self, *values: float) -> Callable[[], list[list[float]]]:
        """Send these to all ranks in the background. Call the result for every rank's values.

        It is one hop to each rank, where all_reduce would go twice around a ring.
        """
        mine = torch.tensor([values] * self.size, dtype=torch.float64, device="cpu")
        theirs = torch.empty_like(mine)
        work = dist.all_to_all_single(theirs, mine, group=self.gloo, async_op=True)

        def wait() -> list[list[float]]:
            work.wait()
            return theirs.tolist()

        return wait

    def barrier(self) -> None:
        self.highest(0)


class Group(Peers):
    """Chooses this rank's device, and starts the process group if nobody has."""

    def __init__(self, device: str | None, timeout: float) -> None:
        place = place_from(os.environ)
        self.device = _device(device, place.local_rank)
        self._started = place.size > 1 and not dist.is_initialized()
        if self._started:
            _find_rank_zero()
            backend = "nccl" if self.device.type == "cuda" else "gloo"
            limit = timedelta(seconds=timeout)
            dist.init_process_group(backend, rank=place.rank, world_size=place.size, timeout=limit)
        super().__init__(timeout)
        self._has_nccl = (
            self.size > 1 and self.device.type == "cuda" and "nccl" in dist.get_backend()
        )
        if self._has_nccl:
            check_own_gpu(self, self.device)

    def make_first_contact(self, client: Client) -> None:
        """Run one tiny collective under the limit for a step, and not the long one for start-up.

        NCCL connects in its first collective, and waits forever on a wrong network. The verdict
        on such a hang finds this method's name in the stacks.
        """
        if not (self._has_nccl or self._started):
            return
        one = torch.ones(1, device=self.device)
        self.barrier()
        client.beat(busy=False)
        try:
            dist.all_reduce(one)
            one.item()
        except RuntimeError as error:
            if kind_from_text(str(error)) != FailureKind.NODE or gpu_fault(str(error)):
                raise
            raise RuntimeError(f"{NO_CONTACT}: {error}") from error
        client.beat(busy=True)

    def close(self) -> None:
        if self._started:
            dist.destroy_process_group()


def _device(wanted: str | None, local_rank: int) -> torch.device:
    if wanted == "cpu" or (wanted is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    torch.cuda.init()  # its error tells a missing GPU from an old driver or a build for the CPU
    device = torch.device("cuda", first_gpu(local_rank, torch.cuda.device_count(), os.environ))
    torch.cuda.set_device(device)
    return device


def first_gpu(local_rank: int, visible: int, environment: Mapping[str, str]) -> int:
    """Return the index of a rank's GPU, or of its first one if each rank has several."""
    booked = int(environment.get(variables.GPUS_PER_RANK, "1"))
    share = max(1, min(booked, visible // int(environment.get("LOCAL_WORLD_SIZE", "1"))))
    return local_rank * share % visible  # srun may show each task only its own


def check_own_gpu(peers: Peers, device: torch.device) -> None:
    """Refuse to share a GPU with another rank, which NCCL cannot do. All ranks call this."""
    uuid = torch.cuda.get_device_properties(device).uuid
    places = peers.gather((hostname(), device.index, str(uuid)))
    sharing = [rank for rank, place in enumerate(places) if place == places[peers.rank]]
    if len(sharing) == 1:
        return
    working = torch.cuda.device_count()
    given = [name for name in machine.visible_gpus() if not name.startswith("MIG-")]
    if working < len(given):
        raise RuntimeError(f"{hostname()} shows only {working} of its {len(given)} GPUs.")
    raise SetupError(
        f"Duplicate GPU detected: ranks {sharing[0]} and {sharing[1]} would both use {device}."
    )


def _find_rank_zero() -> None:
    """Derive MASTER_ADDR and MASTER_PORT, which srun does not set, alike on every task."""
    environment = os.environ
    if "SLURM_STEP_NODELIST" in environment and "MASTER_ADDR" not in environment:
        hosts = Slurm().hosts(environment["SLURM_STEP_NODELIST"])
        environment["MASTER_ADDR"] = hosts[0]
        if len(hosts) > 1 and (interface := route_to(hosts[:2]).interface):
            environment.setdefault("GLOO_SOCKET_IFNAME", interface)
        step = int(environment["SLURM_JOB_ID"]) * 16 + int(environment["SLURM_STEP_ID"])
        environment.setdefault("MASTER_PORT", str(10000 + step % 10000))
