"""The loss and the metrics are those of the whole batch or set, however it is split."""

from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset
from torchmetrics.classification import BinaryAUROC
from torchmetrics.functional.classification import binary_auroc

from snaplaunch.training.session import Stopped
from tests.training.sessions import built_in, on_ranks, stop, target

CLASS_WEIGHTS = [0.0, 2.0, 0.5]
SIZE = 6


class Tagger(nn.Embedding):
    def __init__(self):
        super().__init__(5, 3)
        self.weight.data = torch.arange(15.0).view(5, 3).sin()

    def forward(self, tokens):
        return super().forward(tokens).transpose(1, 2)


def sentences(padding=-100, soft=False, lengths=(7, 0, 1, 0, 3, 6)):
    tokens = torch.arange(SIZE * 7).view(SIZE, 7) % 5
    tags = tokens % 3
    if soft:
        tags = torch.arange(SIZE * 21.0).view(SIZE, 3, 7).cos().softmax(1)
    else:
        tags[torch.arange(7) >= torch.tensor(lengths)[:, None]] = padding
        tags[2, 0] = 0 if lengths[2] else padding  # a class of no weight, alone in its sample
    return TensorDataset(tokens, tags), TensorDataset(tokens, tags)


CASES = {
    "padded": (nn.CrossEntropyLoss, {}, {}),
    "own index": (nn.NLLLoss, {"ignore_index": 9}, {"padding": 9}),
    "function": (functional.cross_entropy, {"label_smoothing": 0.1}, {}),
    "weighted function": (functional.nll_loss, {"weight": CLASS_WEIGHTS}, {}),
    "weighted": (nn.CrossEntropyLoss, {"weight": CLASS_WEIGHTS, "label_smoothing": 0.2}, {}),
    "soft": (nn.CrossEntropyLoss, {"weight": CLASS_WEIGHTS}, {"soft": True}),
    "sum": (nn.CrossEntropyLoss, {"reduction": "sum"}, {}),
}


def check_case(folder, name, micro_batch, clip=None, precision="fp32"):
    loss, options, data = CASES[name]
    node = target(loss, **options)
    if "weight" in options:
        node["weight"] = {"_target_": "torch.tensor", "data": options["weight"]}
        options = options | {"weight": torch.tensor(options["weight"])}
    weights, rows = built_in(
        folder,
        target(Tagger),
        target(sentences, **data),
        loss=node,
        metrics={"again": node},
        batch_size=SIZE,
        micro_batch_size=micro_batch,
        clip_grad_norm=clip,
        precision=precision,
    )

    model, (tokens, tags) = Tagger(), sentences(**data)[0].tensors
    whole = loss(**options) if isinstance(loss, type) else lambda *both: loss(*both, **options)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for row in rows:
        value = whole(model(tokens), tags)
        assert row["train/loss"] == pytest.approx(value.item(), abs=1e-5)
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), clip or 1e9)
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(weights["weight"], model.weight.data)
    expected = pytest.approx(whole(model(tokens), tags).item(), abs=1e-5)
    assert (rows[-1]["val/loss"], rows[-1]["val/again"]) == (expected, expected)


@pytest.mark.parametrize("micro_batch", [1, 3])
@pytest.mark.parametrize("name", CASES)
def test_the_step_and_the_losses_are_those_of_the_whole_batch(name, micro_batch, tmp_path):
    check_case(tmp_path, name, micro_batch)


def test_the_scaler_and_clipping_see_the_whole_batch(tmp_path):
    check_case(tmp_path, "padded", 1, clip=0.1, precision="fp16")


def test_a_batch_with_no_target_changes_nothing(tmp_path):
    data = target(sentences, lengths=[0] * SIZE)
    weights, rows = built_in(tmp_path, target(Tagger), data, batch_size=SIZE)
    assert torch.equal(weights["weight"], Tagger().weight)
    assert (rows[-1]["train/loss"], rows[-1]["val/loss"]) == (0, None)


def own_loss(output, tags):
    return functional.cross_entropy(output, tags, reduction="none").mean()


def test_without_padding_the_rounding_is_that_of_a_plain_mean(tmp_path):
    data = target(sentences, lengths=[7] * SIZE)

    def trained(name, **loss):
        options = {"batch_size": SIZE, "micro_batch_size": 2, **loss}
        return built_in(tmp_path / name, target(Tagger), data, **options)[0]["weight"]

    assert torch.equal(trained("counted"), trained("unknown", loss=target(own_loss)))


@pytest.mark.parametrize("loss", [own_loss, nn.CrossEntropyLoss])
def test_padding_under_an_unknown_loss_gets_a_warning(loss, tmp_path, capsys):
    options = {"loss": target(loss), "batch_size": SIZE, "micro_batch_size": 2}
    built_in(tmp_path, target(Tagger), target(sentences), **options)
    assert ("the targets look padded" in capsys.readouterr().err) == (loss is own_loss)


class Scorer(nn.Linear):
    """Gives its input back, and can ask for a stop in a validation's second batch."""

    def __init__(self, stops_on=None):
        super().__init__(1, 1, bias=False)
        self.countdown = 2 if stops_on else -1
        self.rank = stops_on and stops_on[0]

    def forward(self, x):
        self.countdown -= not self.training
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        if self.countdown == 0 and rank == self.rank:
            stop()
        return x + 0 * self.weight[0]


def scored(count):
    points = torch.arange(12.0).mul(2.3).sin() / 2 + 0.5, torch.arange(12) % 2
    return TensorDataset(*points), TensorDataset(*(each[:count] for each in points))


def distance(output, labels):
    return (output - labels).abs().mean()


class Count:
    def __init__(self):
        self.seen = 0

    def update(self, output, labels):
        self.seen += len(labels)

    def compute(self):
        return self.seen


class Median:
    def reset(self):
        self.outputs = []

    def update(self, output, labels):
        self.outputs.append(output)

    def compute(self):
        return torch.cat(self.outputs).median()


def check_metrics(folder, count, stops_on=None):
    metrics = {
        "auc": target(BinaryAUROC),
        "sum": {"_target_": "torchmetrics.MeanAbsoluteError"},
        "count": target(Count),
        "median": target(Median),
    }
    options = {"loss": target(distance), "metrics": metrics, "val_every": 1, "micro_batch_size": 1}
    data = target(scored, count=count)
    if stops_on:
        with suppress(Stopped):
            built_in(folder, target(Scorer, stops_on=stops_on), data, batch_size=6, **options)
            raise AssertionError("it did not stop")
    _, rows = built_in(folder, target(Scorer), data, batch_size=6, **options)
    outputs, labels = scored(count)[1].tensors
    expected = [binary_auroc(outputs, labels), distance(outputs, labels), count, outputs.median()]
    assert len(rows) == 2
    for row in rows:
        assert [row[f"val/{name}"] for name in metrics] == pytest.approx(list(map(float, expected)))


@pytest.mark.parametrize("stops_on", [None, [0]])
def test_a_metric_with_update_and_compute_covers_each_validation_once(stops_on, tmp_path):
    check_metrics(tmp_path, 11, stops_on)


def check_losses_on_ranks(folder):
    for name in CASES:
        check_case(folder / name, name, 1)
    check_case(folder / "one pass", "padded", 2)
    check_case(folder / "scaled", "padded", 1, clip=0.1, precision="fp16")


def check_metrics_on_ranks(folder):
    check_metrics(folder / "uneven", 11)
    check_metrics(folder / "a rank with none", 2)
    check_metrics(folder / "stopped", 11, stops_on=[1])


@pytest.mark.slow
@pytest.mark.parametrize("check", [check_losses_on_ranks, check_metrics_on_ranks])
def test_on_three_ranks(check, tmp_path):
    on_ranks(3, check, tmp_path)
