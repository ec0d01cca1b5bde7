"""torch's ordinary forms of data sets, schedulers, weights files and layers."""

import copy
import threading
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import ConcatDataset, Dataset, Subset, random_split

from snaplaunch import DataError
from snaplaunch.checkpoints.team import Team
from snaplaunch.ranks.group import Group
from snaplaunch.training.builtin import parts
from snaplaunch.training.builtin.loop import Trainer
from snaplaunch.training.origin import Origin
from snaplaunch.training.registry import Registry
from snaplaunch.training.session import Stopped
from tests.training import sessions
from tests.training.sessions import built_in, stop, target


class Ragged(Dataset):
    deterministic = True

    def __init__(self, width=4):
        self.width = width

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.ones(1 + index % self.width), index % 2

    def collate(self, samples):
        rows = [nn.functional.pad(row, (0, self.width - len(row))) for row, _ in samples]
        return torch.stack(rows), torch.tensor([label for _, label in samples])


def wrapped(form):
    joined = ConcatDataset([Ragged(), Subset(Ragged(), [1, 2])])
    return {
        "split": random_split(Ragged(), [8, 4]),
        "nested": random_split(joined, [10, 4]),
        "pair": (joined, Subset(Ragged(), [0, 1, 2])),
        "three": random_split(Ragged(), [4, 4, 4]),
        "unlike": ConcatDataset([Ragged(3), Ragged(4)]),
        "samples": [(torch.ones(4), 0), (torch.ones(4), 1)],
    }[form]


def sized(dataset):
    assert dataset.deterministic
    return nn.Linear(dataset.width, 2)


LINEAR = target(nn.Linear, in_features=4, out_features=2)


@pytest.mark.parametrize("form", ["split", "nested", "pair"])
def test_a_data_set_is_seen_through_torchs_wrappers(form, tmp_path):
    _, rows = built_in(tmp_path, target(sized), target(wrapped, form=form), num_workers=1)
    assert rows[-1]["val/loss"] > 0


def test_a_list_of_two_samples_is_one_data_set(tmp_path):
    _, rows = built_in(tmp_path, LINEAR, target(wrapped, form="samples"))
    assert rows[-1].keys() == {"step", "train/loss", "train/lr"}


def test_three_data_sets_are_refused(tmp_path):
    with pytest.raises(DataError, match="gave 3 data sets"):
        built_in(tmp_path, LINEAR, target(wrapped, form="three"))


def test_an_attribute_in_which_the_parts_differ_is_not_guessed(tmp_path):
    with pytest.raises(Exception, match="differ in `width`"):
        built_in(tmp_path, target(sized), target(wrapped, form="unlike"))


CHAIN = target(
    schedulers.ChainedScheduler,
    schedulers=[
        target(
            schedulers.SequentialLR,
            milestones=[3],
            schedulers=[
                target(schedulers.LinearLR, start_factor=0.25, total_iters=3, _partial_=True),
                target(schedulers.MultiStepLR, milestones=[2]),
            ],
        ),
        target(schedulers.ExponentialLR, gamma=0.9),
    ],
)


def chain_by_hand():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.5)
    inner = [
        schedulers.LinearLR(optimizer, 0.25, total_iters=3),
        schedulers.MultiStepLR(optimizer, [2]),
    ]
    both = [
        schedulers.SequentialLR(optimizer, inner, [3]),
        schedulers.ExponentialLR(optimizer, 0.9),
    ]
    chain, rates = schedulers.ChainedScheduler(both), []
    for _ in range(8):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        chain.step()
    return rates


class Stopping(nn.Linear):
    def __init__(self, after):
        super().__init__(4, 2)
        self.here = threading.local()  # which no checkpoint holds
        self.here.after = after

    def forward(self, x):
        self.here.after -= 1
        if self.here.after == 0:
            stop()
        return super().forward(x)


def test_nested_schedulers_run_and_resume(tmp_path):
    options = {"schedule": CHAIN, "max_steps": 8}
    for after in (2, 1, 2):
        with pytest.raises(Stopped):
            built_in(tmp_path, target(Stopping, after=after), target(Ragged), **options)
    weights, rows = built_in(tmp_path, LINEAR, target(Ragged), **options)
    assert [row["train/lr"] for row in rows] == chain_by_hand()
    unbroken, _ = built_in(tmp_path / "unbroken", LINEAR, target(Ragged), **options)
    assert torch.equal(weights["weight"], unbroken["weight"])


def take_over(origin, **things):
    registry = Registry(origin, Group("cpu", 1), pytest.fail)
    try:
        for name, thing in things.items():
            registry.add(name, thing, per_rank=False)
    finally:
        registry.close()


def test_nested_schedulers_go_on_from_the_step_of_init_from(tmp_path):
    built_in(tmp_path, LINEAR, target(Ragged), schedule=CHAIN, max_steps=5)
    optimizer = torch.optim.SGD(nn.Linear(4, 2).parameters(), 0.5)
    schedule = parts.build_scheduler(CHAIN, optimizer)
    origin = Origin.initial(tmp_path / "checkpoints/step_5", Team(), weights_only=False)
    take_over(origin, optimizer=optimizer, schedule=schedule)
    assert optimizer.param_groups[0]["lr"] == chain_by_hand()[5]


def tied():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "_orig_mod.module."])
@pytest.mark.parametrize("left_out", ["0.weight", "1.weight"])
def test_init_from_takes_wrapped_names_and_tied_weights_stored_once(prefix, left_out, tmp_path):
    source, model = tied(), tied()
    tensors = {
        prefix + name: each for name, each in source.state_dict().items() if name != left_out
    }
    safetensors.torch.save_file(tensors, tmp_path / "weights.safetensors")
    take_over(Origin.initial(tmp_path, Team(), weights_only=False), model=model)
    torch.testing.assert_close(model.state_dict(), source.state_dict())


def test_init_from_keeps_a_layer_that_is_really_called_module(tmp_path):
    source, model = (nn.ModuleDict({"module": nn.Linear(2, 2)}) for _ in range(2))
    torch.save(source.state_dict(prefix="module."), tmp_path / "weights.pt")
    take_over(Origin.initial(tmp_path, Team(), weights_only=False), model=model)
    torch.testing.assert_close(model.state_dict(), source.state_dict())


def test_init_from_fails_on_a_weight_that_is_missing(tmp_path):
    tensors = tied().state_dict(prefix="module.")
    del tensors["module.1.bias"]
    torch.save(tensors, tmp_path / "weights.pt")
    with pytest.raises(RuntimeError, match=r'Missing key\(s\) in state_dict: "1.bias"'):
        take_over(Origin.initial(tmp_path, Team(), weights_only=False), model=tied())


class NormThenRelu(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


def norms():
    shared, frozen = nn.BatchNorm1d(4), nn.BatchNorm1d(4).eval().requires_grad_(False)
    shared.register_forward_hook(lambda layer, inputs, output: output + 1)
    return nn.Sequential(shared, nn.Sequential(shared), frozen, NormThenRelu(4))


class Wrapped(BaseException):
    """Carries the model as the loop hands it to DDP."""


def model_for_two_gpus(folder):
    """The conversion itself needs no GPU, so the loop is only told that it has two."""

    def hand_over(model, **options):
        raise Wrapped(model)

    def train(session):
        session.device, session.world_size, session.parallel = torch.device("cuda"), 2, hand_over
        Trainer(session)

    with mock.patch.object(sessions, "train", train), pytest.raises(Wrapped) as caught:
        built_in(folder, target(norms), target(Ragged))
    return caught.value.args[0]


def test_only_torchs_own_batch_norms_are_synchronized(tmp_path, capsys):
    model = model_for_two_gpus(tmp_path)
    shared, (again,), frozen, own = model
    forwards = [layer.forward.__func__ for layer in (shared, frozen, own)]
    assert forwards == [*[nn.SyncBatchNorm.forward] * 2, NormThenRelu.forward]
    assert again is shared
    assert (shared.training, frozen.training, frozen.weight.requires_grad) == (True, False, False)
    assert "NormThenRelu (3)" in capsys.readouterr().err
    inputs = torch.randn(5, 4)
    torch.testing.assert_close(model(inputs), norms()(inputs))


def test_an_optimizer_finds_the_same_batch_norms_on_two_gpus(tmp_path):
    def classes(model):
        return [(name, type(layer)) for name, layer in model.named_modules()]

    assert classes(model_for_two_gpus(tmp_path)) == classes(norms())


def test_a_synchronized_layer_asks_the_other_ranks_also_when_copied(tmp_path):
    layer, *_ = model_for_two_gpus(tmp_path)
    twin = copy.deepcopy(layer)
    twin(torch.randn(5, 4))
    assert (layer.num_batches_tracked, twin.num_batches_tracked) == (0, 1)
    with mock.patch.object(torch.distributed, "is_initialized", return_value=True):
        for each in (layer, twin):
            with pytest.raises(
                ValueError, match="SyncBatchNorm expected input tensor to be on GPU"
            ):
                each(torch.randn(5, 4))


@pytest.mark.slow
def test_a_synchronized_layer_compiles(tmp_path):
    model, inputs = model_for_two_gpus(tmp_path), torch.randn(5, 4)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(inputs), norms()(inputs))
