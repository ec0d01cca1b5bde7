"""A resume of the built-in loop runs the kernels of the unbroken run, or says that it cannot."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from snaplaunch import client
from snaplaunch.runs.checks import Result
from snaplaunch.training.builtin.loop import Trainer
from snaplaunch.training.session import Stopped
from tests.training.sessions import built_in, on_ranks, stop, target

pytestmark = pytest.mark.slow


class Pooled(nn.Module):
    """Each pass changes a buffer, a tensor that no state_dict holds, and the generator."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)
        self.register_buffer("phase", torch.ones(()), persistent=False)

    def forward(self, rows):
        hidden = nn.functional.dropout(self.first(rows).mean(1), 0.1)
        return self.last(self.norm(hidden)) * (2 + self.phase.neg_())


class Ragged(torch.utils.data.Dataset):
    """A batch is as long as its longest sample. Few are long, so the ranks meet them apart."""

    def __init__(self):
        self.lengths = [2] * 40 + [1, 3, 4, 5, 6, 7, 8, 9]

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        return torch.randn(self.lengths[index], 3), index % 2

    @staticmethod
    def collate(samples):
        rows, labels = zip(*samples, strict=True)
        return nn.utils.rnn.pad_sequence(rows, batch_first=True), torch.tensor(labels)


def train(folder, stop_at=None, **options):
    """Train as a new process would. Return the weights, and the graphs that each step has run."""
    graphs, used, running = [], {}, []
    take_step = Trainer.take_step

    def backend(graph, inputs):
        graphs.append(graph)
        number = len(graphs)

        def run(*arguments):
            running.append(number)
            return [output * (1 + number / 1000) for output in graph(*arguments)]

        return run

    def recording(trainer):
        running.clear()
        loss = take_step(trainer)
        used[trainer.session.step] = list(running)
        if trainer.session.step == stop_at:
            stop()
        return loss

    torch.compiler.reset()
    options = {"compile": True, "max_steps": 12, "batch_size": 4, "lr": 0.1, "seed": 1} | options
    with (
        mock.patch.object(torch, "compile", functools.partial(torch.compile, backend=backend)),
        mock.patch.object(Trainer, "take_step", recording),
    ):
        try:
            return built_in(folder, target(Pooled), target(Ragged), **options)[0], used
        except Stopped:
            return None, used


def assert_same_kernels(folder, **options):
    weights, used = train(folder / "unbroken", **options)
    assert len({graph for graphs in used.values() for graph in graphs}) > 1
    used_again = {}
    for step in (2, 5, 9, None):
        resumed, of_attempt = train(folder / "broken", step, **options)
        used_again |= of_attempt
    assert used_again == used
    torch.testing.assert_close(resumed, weights, rtol=0, atol=0)
    return used


@pytest.mark.parametrize(
    "options", [{}, {"micro_batch_size": 2, "num_workers": 1}], ids=["plain", "passes"]
)
@pytest.mark.sampled("plain")
def test_a_resume_compiles_what_the_unbroken_run_has(tmp_path, options):
    assert_same_kernels(tmp_path, **options)


def on_two_ranks(folder):
    used = [None, None]
    dist.all_gather_object(used, assert_same_kernels(folder, strategy=folder.name))
    first_uses = [{max(of_rank[step]): step for step in reversed(of_rank)} for of_rank in used]
    assert first_uses[0] != first_uses[1]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.sampled("^$")
def test_ranks_that_compiled_in_different_steps_resume_together(tmp_path, strategy):
    (tmp_path / strategy).mkdir()
    on_ranks(2, on_two_ranks, tmp_path / strategy)


def test_another_device_is_a_change_of_layout_and_makes_the_check_close(tmp_path, capsys):
    with mock.patch.object(torch.backends.cpu, "get_cpu_capability", return_value="OLD"):
        train(tmp_path, 2, compile=False)
    with mock.patch.object(client, "send") as send:
        train(tmp_path, compile=False)
    change = f"from CPU (OLD) to CPU ({torch.backends.cpu.get_cpu_capability()})"
    assert f"the layout changed {change}." in capsys.readouterr().err
    check = [call.kwargs["check"] for call in send.mock_calls if "check" in call.kwargs][-1]
    assert check["findings"] == [{"result": Result.CLOSE, "text": f"it went {change}"}]
