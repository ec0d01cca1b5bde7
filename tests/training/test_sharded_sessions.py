"""A loop of one's own on a sharded model. Each test is one start of its ranks."""

import copy
import errno
import io
import json
from contextlib import redirect_stderr
from functools import partial
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from snaplaunch import DivergedError, Session, SetupError
from snaplaunch.checkpoints import sharded
from snaplaunch.checkpoints.manifest import damage
from snaplaunch.checkpoints.shards import local, whole
from tests.harness import flip_a_bit
from tests.training.sessions import assert_resumes_exactly, attempts, on_ranks
from tests.training.shapes import Block, Sentences, Speller, loss_of

pytestmark = pytest.mark.slow


def by_hand(session, model):
    for part in (*model.blocks, model):
        fully_shard(part)
    return model


def by_us(session, model):
    return session.parallel(model, strategy="fsdp")


def by_ddp(session, model):
    return session.parallel(model, find_unused_parameters=True)


class Average:
    """Has sharded tensors, in a container of its own, and only after the first step."""

    def __init__(self):
        self.kept = ()

    def update(self, model):
        new = [each.detach() for each in model.parameters()]
        self.kept = tuple(0.5 * (a + b) for a, b in zip(self.kept or new, new, strict=True))

    def state_dict(self):
        return {1: self.kept, "1": [torch.ones(2)]}

    def load_state_dict(self, state):
        self.kept = state[1]


class ByRows(torch.optim.SGD):
    """Its state is sharded too, but has another shape than the parameter."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None and parameter.ndim == 2:
                rows = parameter.grad.square().sum(1, keepdim=True)
                rows = self.state[parameter]["rows"] = self.state[parameter].get("rows", 1) + rows
                parameter.sub_(0.1 * parameter.grad / rows)


def script(session, steps, shard=by_us, optimize=torch.optim.AdamW):
    """Two steps make an update, so a checkpoint can fall between them."""
    model, average = shard(session, Speller(0.2, batch_norm=True)), Average()
    optimizer = optimize(model.parameters(), lr=0.01)
    session.register(average=average, optimizer=optimizer, model=model)
    nn.init.constant_(model.head.bias, 0.1)  # a resume must undo this
    batches = session.batches(Sentences(40), 12)
    for step in steps(6):
        loss_of(model, next(batches)).backward()
        if step % 2 == 0:
            session.log({"norm": nn.utils.clip_grad_norm_(model.parameters(), 1)})
            optimizer.step()
            optimizer.zero_grad()
            average.update(model)
    with torch.no_grad():
        for parameter, kept in zip(model.parameters(), average.kept, strict=True):
            parameter.add_(kept)
        for buffer in model.buffers():  # so that every rank's own count
            dist.all_reduce(buffer)
    return model


def resuming(folder):
    assert_resumes_exactly(script, folder / "ours", (1, 3, 4))
    assert_resumes_exactly(partial(script, shard=by_hand), folder / "by_hand", (3,))
    assert_resumes_exactly(partial(script, optimize=ByRows), folder / "rows", (2,))


def test_a_sharded_model_resumes_exactly_with_all_that_is_around_it(tmp_path):
    on_ranks(3, resuming, tmp_path)


def plain(session, steps, shard=by_us, length=3, during=lambda step, model: None):
    model = shard(session, Speller())
    optimizer = torch.optim.AdamW(model.parameters())
    session.register(model=model, optimizer=optimizer)
    start = session.step, state_of(model, optimizer)
    batches = session.batches(Sentences(40), 12)
    for step in steps(length):
        loss_of(model, next(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()
        during(step, model)
    session.save_weights(model)
    session.group.barrier()
    return start, state_of(model, optimizer)


def state_of(model, optimizer):
    moments = [x for state in optimizer.state_dict()["state"].values() for x in state.values()]
    return [whole(each).clone() for each in (*model.state_dict().values(), *moments)]


def every_step(folder, **options):
    with Session(output_dir=folder, checkpoint_every=1) as session:
        return plain(session, session.steps, **options)


def on_disk(folder):
    _, end = every_step(folder)
    checkpoint, is_first = folder / "checkpoints/step_3", dist.get_rank() == 0
    final = (folder / "final.safetensors").read_bytes()
    weights = safetensors.torch.load(final)
    assert final == safetensors.torch.save(weights)
    torch.testing.assert_close(list(map(weights.get, Speller().state_dict())), end[: len(weights)])

    theirs = by_hand(None, Speller()).state_dict()
    dcp.load({"model": theirs}, checkpoint_id=checkpoint)
    torch.testing.assert_close({name: whole(each) for name, each in theirs.items()}, weights)
    if is_first:
        dcp_to_torch_save(checkpoint, folder / "converted.pt")
        torch.testing.assert_close(torch.load(folder / "converted.pt")["model"], weights)

    opened, open_file = set(), sharded.FileSystem.create_stream

    def noting(files, path, mode):
        opened.add(path.name)
        return open_file(files, path, mode)

    with (
        mock.patch.object(sharded.FileSystem, "create_stream", noting),
        Session(output_dir=folder) as session,
    ):
        session.register(model=by_us(session, Speller()))
    assert opened == {".metadata", f"__{dist.get_rank()}_0.distcp"}

    for shard, length in ((by_ddp, 4), (by_us, 5)):
        (_, start), next_end = every_step(folder, shard=shard, length=length)
        torch.testing.assert_close(start, end, rtol=0, atol=0)
        end = next_end
    assert sorted(each.name for each in folder.glob("checkpoints/step_4/*")) == [
        ".snaplaunch-checkpoint",
        "manifest.json",
        "state.pt",
    ]


def test_torchs_tools_read_the_shards_and_a_rank_reads_only_its_own(tmp_path):
    on_ranks(2, on_disk, tmp_path)


def troubles(folder):
    is_last = dist.get_rank() == 1
    _, end = every_step(folder / "damaged")
    checkpoint = folder / "damaged/checkpoints/step_3"
    for name in ("__0_0.distcp", "__1_0.distcp", ".metadata", "rest.pt"):
        if is_last:
            flip_a_bit(checkpoint / name)
            assert damage(checkpoint) == f"{name} does not match its checksum"
        dist.barrier()
        with redirect_stderr(io.StringIO()) as shown:
            (step, _), again = every_step(folder / "damaged")
        assert is_last or f"damaged ({name} does not match its checksum). Fall" in shown.getvalue()
        assert step == 2
        torch.testing.assert_close(again, end, rtol=0, atol=0)

    def spoil(step, model):
        if step == 3 and is_last:
            local(model.unused.weight).detach().fill_(torch.nan)

    with pytest.raises(DivergedError, match="not finite at step 3"):
        every_step(folder / "diverged", during=spoil)
    assert sorted(x.name for x in folder.glob("diverged/checkpoints/*")) == ["step_1", "step_2"]

    save, failures = torch.save, [OSError(errno.EIO, "Input/output error")] * (2 * is_last)

    def flaky(state, file, **options):
        if failures and not isinstance(file, io.BytesIO):  # into which ranks pickle for each other
            raise failures.pop()
        save(state, file, **options)

    with mock.patch.object(torch, "save", flaky):
        every_step(folder / "flaky")
        assert [damage(each) for each in folder.glob("flaky/checkpoints/*")] == [None] * 3
        assert not failures
        failures += [OSError(errno.ENOSPC, "No space left on device")] * is_last
        with pytest.raises(OSError, match="No space"):
            every_step(folder / "flaky", length=4)
    dist.barrier()
    assert len(list(folder.glob("flaky/checkpoints/*"))) == 3


def test_no_damaged_diverged_or_partial_shards_are_trusted(tmp_path):
    on_ranks(2, troubles, tmp_path)


def between_passes(folder):
    """Forward passes that have no backward pass, around each way of changing the weights."""
    words, outputs = torch.arange(10).view(2, 5), {}
    for strategy in ("ddp", "fsdp"):
        with Session(output_dir=folder / strategy) as session:
            model = Speller()
            average = copy.deepcopy(model).requires_grad_(False)
            if strategy == "fsdp":
                model, average = by_us(session, model), by_us(session, average)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            model(words).square().mean().backward()
            model(words)
            optimizer.step()
            average(words)
            with torch.no_grad():
                outputs[strategy] = [model(words)]
                for old, new in zip(average.parameters(), model.parameters(), strict=True):
                    new.copy_(old.lerp_(new, 0.5))
                outputs[strategy] += [model(words), average(words)]
    torch.testing.assert_close(outputs["fsdp"], outputs["ddp"])
    dist.barrier()


def test_a_forward_pass_sees_every_change_of_the_weights(tmp_path):
    on_ranks(2, between_passes, tmp_path)


class OnOwnNumbers(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                numbers, state = local(parameter).detach(), self.state[parameter]
                state["sum"] = state.get("sum", 0) + local(parameter.grad)
                numbers -= 0.01 * state["sum"]


def refusals(folder):
    def too_early(session, steps):
        model = Speller()
        optimizer = torch.optim.SGD(model.parameters())
        session.register(model=by_us(session, model), optimizer=optimizer)
        next(steps(1))

    def with_scalar(session, steps):
        model = Speller()
        model.blocks[0].scale = nn.Parameter(torch.ones(()))
        by_us(session, model)

    def on_own_numbers(session, steps, per_rank=False):
        model = by_us(session, Speller())
        optimizer = OnOwnNumbers(model.parameters(), 0.1)
        session.register(model=model)
        session.register(optimizer=optimizer, per_rank=per_rank)
        batches = session.batches(Sentences(40), 12)
        for _ in steps(3):
            model.zero_grad()
            loss_of(model, next(batches)).backward()
            optimizer.step()
        return model

    def with_sum(session, steps):
        model, average = by_us(session, Speller()), Average()
        average.kept = model.head.bias.detach().sum()
        session.register(model=model, average=average)
        next(steps(1))

    def older(session, steps):
        session.register(model=FullyShardedDataParallel(Speller(), device_id=torch.device("cpu")))

    def on_each_rank(session, steps):
        session.register(model=by_us(session, Speller()), per_rank=True)
        next(steps(1))

    cases = {
        on_each_rank: "model is sharded, so register it without per_rank",
        too_early: "optimizer holds 18 parameters that no registered model has",
        with_scalar: "cannot shard blocks.0.scale, which has no dimension",
        on_own_numbers: "Register it with per_rank=True",
        older: "wrapped in FullyShardedDataParallel",
    }
    for case, message in cases.items():
        with pytest.raises(SetupError, match=message):
            attempts(case, folder / case.__name__)
    with pytest.raises(TypeError, match=r"average\.1, which .* yet to add up"):
        attempts(with_sum, folder / "sum")
    assert_resumes_exactly(partial(on_own_numbers, per_rank=True), folder / "advice", (2,))

    with Session(output_dir=folder / "half") as session, redirect_stderr(io.StringIO()) as shown:
        model = Speller()
        fully_shard(model.blocks[0])
        session.register(model=model)
        session.end_set_up()
    assert session.rank or "Call fully_shard on the whole model too" in shown.getvalue()

    with Session(output_dir=folder / "options") as session:
        with pytest.raises(TypeError, match="Neither DDP nor fully_shard has an option reshard"):
            session.parallel(Speller(), strategy="fsdp", reshard=True)
        with pytest.raises(ValueError, match="ddp, fsdp or hsdp, not 'zero'"):
            session.parallel(Speller(), strategy="zero")
        both = {"reshard_after_forward": False, "broadcast_buffers": False}
        model = session.parallel(Speller(), strategy="fsdp", blocks=[Block, "unused"], **both)
        assert [name for name, x in model.named_modules() if hasattr(x, "reshard")] == [
            *("", "blocks.0", "blocks.1", "unused")
        ]

        torch.manual_seed(dist.get_rank())  # and yet the ranks start from one model
        model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 1))
        twin = session.parallel(copy.deepcopy(model))
        by_us(session, model)
        for each in (model, twin):
            each(torch.ones(2, 3, 4)).sum().backward()
        session.log({"sum": model[0].bias.grad.sum()})
        gradients = [[whole(x.grad) for x in each.parameters()] for each in (model, twin)]
        torch.testing.assert_close(*gradients)
    dist.barrier()
    logged = json.loads((folder / "options/metrics.jsonl").read_text())
    assert logged["sum"] == pytest.approx(gradients[1][1].sum().item())


def test_what_could_not_train_or_resume_is_refused(tmp_path):
    on_ranks(2, refusals, tmp_path)
