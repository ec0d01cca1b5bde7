"""A stream has no index to resume from, so its loader keeps the position.

snaplaunch launch script=train.py procs_per_node=2    # needs torchdata
"""

from collections.abc import Iterator

import torch
from torch.utils.data import IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import snaplaunch


class Readings(IterableDataset[torch.Tensor]):
    """Stands for a shard that is read from start to end. Each rank has its own."""

    def __init__(self, shard: int) -> None:
        self.shard, self.position = shard, 0

    def __iter__(self) -> Iterator[torch.Tensor]:
        while True:
            self.position += 1
            yield torch.sin(torch.arange(1, 5) * (self.position + self.shard / 7))

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = state["position"]


if __name__ == "__main__":
    with snaplaunch.Session() as session:
        loader = StatefulDataLoader(Readings(session.rank), batch_size=16, num_workers=1)
        model = session.parallel(torch.nn.Linear(4, 1))
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        session.register(model=model, optimizer=optimizer, loader=loader)

        batches = iter(loader)  # after `register`, which restores the loader
        for _ in session.steps():
            inputs = next(batches).to(session.device)
            loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            session.log({"train/loss": loss})
        session.save_weights(model)
