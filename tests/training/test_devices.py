"""What only a GPU would notice, shown on the meta device or with stand-ins."""

from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType, SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_sequence
from torch.utils._python_dispatch import TorchDispatchMode

from snaplaunch.checkpoints.encoding import as_stored
from snaplaunch.checkpoints.manifest import Manifest
from snaplaunch.checkpoints.snapshot import Snapshotter
from snaplaunch.ranks import group, seeding
from snaplaunch.runs.failures import SetupError
from snaplaunch.tasks.gpt import GPT
from snaplaunch.training import diagnosis
from snaplaunch.training.builtin import evaluation
from snaplaunch.training.builtin.reduction import Reduced
from snaplaunch.training.data.batches import BatchMaker, load, to_device
from snaplaunch.training.origin import Origin
from snaplaunch.training.registry import Registry
from tests.harness import PLAIN
from tests.training import shapes
from tests.training.sessions import built_in, on_ranks, target

META = torch.device("meta")
Pair = namedtuple("Pair", "x to")


@dataclass(frozen=True, slots=True)
class Frozen:
    x: object
    to: str = "a field"


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Picky(dict):
    def to(self, device):
        return Picky(self, x=self["x"].to(device))


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: OrderedDict(x=x), lambda batch: batch["x"]),
        (lambda x: defaultdict(list, x=x), lambda batch: batch["x"]),
        (lambda x: UserDict(x=x), lambda batch: batch["x"]),
        (lambda x: MappingProxyType({"x": x}), lambda batch: batch["x"]),
        (lambda x: Attributes(x=x, to="a key"), lambda batch: batch.x),
        (lambda x: SimpleNamespace(x=x), lambda batch: batch.x),
        (lambda x: Pair(x, "a field"), lambda batch: batch.x),
        (lambda x: deque([x]), lambda batch: batch[0]),
        (lambda x: [("text", Frozen({"x": x}))], lambda batch: batch[0][1].x["x"]),
        (Frozen, lambda batch: batch.x),
    ],
)
def test_a_batch_is_moved_and_keeps_its_type(wrap, unwrap):
    batch = wrap(torch.ones(2))
    moved = to_device(batch, META)
    assert (type(moved), unwrap(moved).is_meta, unwrap(batch).is_cpu) == (type(batch), True, True)


def test_an_object_that_can_move_itself_chooses_what_stays():
    packed = pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False)
    packed, picky = to_device([packed, Picky(x=torch.ones(1), lengths=torch.ones(1))], META)
    assert [each.is_meta for each in packed] == [True, False, True, True]
    assert [each.is_meta for each in picky.values()] == [True, False]


class LikeDeterministicCuda(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if "nll_loss2d" in str(operation):
            raise RuntimeError(
                "nll_loss2d_forward_out_cuda_template does not have a deterministic implementation"
            )
        return operation(*arguments, **(options or {}))


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def from_gpt():
    model = GPT(SimpleNamespace(alphabet="abc", context=5), layers=1, heads=1, width=4, dropout=0)
    return model(torch.randint(3, (2, 5)))


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("make", [from_gpt, lambda: torch.randn(2, 3, 4, 5, requires_grad=True)])
@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(),
        nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]), ignore_index=1, label_smoothing=0.1),
        nn.NLLLoss(reduction="sum"),
        partial(functional.cross_entropy, reduction="sum"),
    ],
)
def test_a_loss_over_positions_needs_no_kernel_that_is_not_deterministic(make, loss):
    logits = make()
    target = torch.arange(logits[:, 0].numel()).view(logits[:, 0].shape) % 3
    with LikeDeterministicCuda():
        ours = Reduced(loss)(logits, target, 1)
        gradient = torch.autograd.grad(ours, logits)
    theirs = loss(logits, target)
    torch.testing.assert_close((ours, gradient), (theirs, torch.autograd.grad(theirs, logits)))


@pytest.mark.usefixtures("deterministic")
def test_targets_of_the_wrong_shape_are_still_refused():
    with pytest.raises(ValueError, match="batch_size"):
        Reduced(nn.CrossEntropyLoss())(torch.ones(2, 3, 4), torch.zeros(4, 2).long(), 1)


def test_a_loss_of_the_users_own_gets_advice_that_works():
    logits, target = torch.randn(2, 3, 4), torch.randint(3, (2, 4))
    with LikeDeterministicCuda():
        with pytest.raises(RuntimeError) as caught:
            functional.cross_entropy(logits, target)
        advised = functional.cross_entropy(logits.movedim(1, -1).flatten(0, -2), target.flatten())
    advice = diagnosis.describe(caught.value, 0).advice
    assert "logits.movedim(1, -1).flatten(0, -2) and target.flatten()" in advice
    torch.testing.assert_close(advised, functional.cross_entropy(logits, target))


def share_buffers(folder):
    rank, broadcast = torch.distributed.get_rank(), torch.distributed.broadcast

    def like_nccl(tensor, src):
        assert tensor.is_contiguous()
        broadcast(tensor, src)

    model = nn.Module()
    model.register_buffer("turned", (torch.arange(6.0).view(2, 3) + rank).T)
    model.register_buffer("expanded", torch.ones(3).expand(2, 3))
    model.register_buffer("plain", torch.tensor(rank))
    with mock.patch.object(torch.distributed, "broadcast", like_nccl):
        evaluation.take_first_ranks_buffers(model)
    assert (model.turned.tolist(), model.plain) == ([[0, 3], [1, 4], [2, 5]], 0)


def test_validation_shares_buffers_that_are_not_contiguous(tmp_path):
    on_ranks(2, share_buffers, tmp_path)


@pytest.mark.parametrize("was_fused", [False, True])
@pytest.mark.parametrize("setting", ["fused", "capturable", "foreach"])
def test_init_from_puts_the_step_where_this_runs_optimizer_needs_it(was_fused, setting):
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    source = torch.optim.AdamW([weight], fused=was_fused)
    source.step()
    saved = {"optimizer": as_stored(source.state_dict(), (), {})}
    origin = Origin(saved, manifest=Manifest(1, 1, 1, 0, 0, False))
    ours = torch.optim.AdamW([nn.Parameter(torch.ones(2, device=META))], **{setting: True})
    Registry(origin, SimpleNamespace(device=META), pytest.fail).add(
        "optimizer", ours, per_rank=False
    )
    (state,) = ours.state.values()
    assert (state["exp_avg"].is_meta, state["step"].is_meta) == (True, setting != "foreach")


def test_a_snapshot_waits_for_each_gpu_that_it_copied_from():
    snapshotter, state = Snapshotter(), {"a": torch.ones(1), "b": torch.ones(2)}
    snapshotter.copy(state, (), {})  # its buffers could not be pinned here
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.object(torch.Tensor, "device", property(lambda each: f"cuda:{len(each)}")),
        mock.patch.object(torch.cuda, "synchronize") as synchronize,
    ):
        snapshotter.copy(state, (), {})
    assert sorted(call.args for call in synchronize.mock_calls) == [("cuda:1",), ("cuda:2",)]


def check_gpu(monkeypatch, *, given, peer):
    """As rank 1, which sees one GPU. `peer` gives rank 0's place from its own."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", given)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="a"))
    peers = SimpleNamespace(rank=1, gather=lambda place: [peer(*place), place])
    try:
        group.check_own_gpu(peers, torch.device("cuda", 0))
    except (SetupError, RuntimeError) as error:
        return diagnosis.describe(error, 1)
    return None


@pytest.mark.parametrize(
    ("given", "peer", "expected"),
    [
        ("0", lambda host, index, uuid: (host, index, "b"), None),  # srun gave each its own
        ("0", lambda host, index, uuid: ("other", index, uuid), None),
        ("0", lambda *place: place, ("setup", False)),
        ("MIG-a,MIG-b", lambda *place: place, ("setup", False)),
        ("0,1", lambda *place: place, ("node", True)),
    ],
)
def test_two_ranks_on_one_gpu_are_refused(monkeypatch, given, peer, expected):
    failure = check_gpu(monkeypatch, given=given, peer=peer)
    assert (failure and (failure.kind, failure.is_of_hardware)) == expected


@pytest.mark.slow
@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="needs a build for the CPU")
def test_a_build_for_the_cpu_is_a_matter_of_setup(project):
    output = project.launch("num_gpus=1", env={"CUDA_VISIBLE_DEVICES": "0"}, code=1).out
    assert [each["failure"]["kind"] for each in project.run().attempts] == ["setup"]
    assert "Install a build of torch" in output


@pytest.mark.slow
def test_a_broken_gpu_in_the_data_phase_is_the_nodes_fault(project):
    error = "raise RuntimeError('CUDA error: uncorrectable ECC error encountered')"
    project.fault("data", error, step=7, once=True)
    output = project.launch("recovery.enabled=false", code=1).out
    assert project.run().status["failure"]["kind"] == "node"
    assert "its administrator" in output


@pytest.mark.parametrize("tf32", [False, True])
def test_tf32_is_torchs_switch_for_matrix_products(tmp_path, request, tf32):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(lambda: setattr(matmul, "allow_tf32", False))
    built_in(tmp_path, target(shapes.Speller), target(shapes.sentences), tf32=tf32)
    assert matmul.allow_tf32 == tf32


def strict_pin(tensor):
    """As torch pins: into memory with the same strides."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)


def with_positions(samples):
    return {"x": torch.tensor(samples), "positions": torch.arange(3).expand(len(samples), 3)}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_with_an_expanded_tensor_is_pinned(monkeypatch, workers):
    monkeypatch.setattr(torch.Tensor, "pin_memory", strict_pin)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *_, **options: tensor)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
    source = BatchMaker([5, 6], 0, collate=with_positions)
    (batch,) = load(source, lambda: [([0, 1], [0, 0])], workers, torch.device("cuda"))
    assert (batch["x"].tolist(), batch["positions"].tolist()) == ([5, 6], [[0, 1, 2]] * 2)


@pytest.fixture
def runtime(monkeypatch):
    """CUDA's runtime, on a machine where every tensor claims to be on a GPU."""
    runtime = mock.Mock()
    runtime.cudaHostRegister.return_value = 0
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    return runtime


@pytest.mark.parametrize("error", [0, 2])
def test_a_snapshot_pins_the_size_of_the_state_or_does_without(runtime, tmp_path, error):
    runtime.cudaHostRegister.return_value = error
    state = {
        "turned": torch.randn(1025, 512).bfloat16().T,
        "plain": torch.randn((1 << 18) + 1),
        "small": torch.ones(3),
    }
    snapshotter = Snapshotter()
    assert len(list(snapshotter.reserve(state, (), is_first=True))) == 3
    torch.save(snapshotter.copy(state, (), {}), tmp_path / "state.pt")
    torch.testing.assert_close(torch.load(tmp_path / "state.pt"), state, check_stride=True)
    pinned = dict(call.args[:2] for call in runtime.cudaHostRegister.mock_calls)
    assert list(pinned.values()) == [state["turned"].nbytes, state["plain"].nbytes]
    runtime.cudaHostUnregister.assert_not_called()
    del snapshotter
    unpinned = {call.args[0] for call in runtime.cudaHostUnregister.mock_calls}
    assert unpinned == (set() if error else pinned.keys())


class Holder:
    """Takes its state as it is given, as most hand-written averages do."""

    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def resume(folder, **things):
    """Register these on a rank whose device is the meta device, with what `save` has left."""
    origin = Origin(torch.load(folder / "state.pt", weights_only=True, mmap=True), is_own=True)
    registry = Registry(origin, SimpleNamespace(device=META), pytest.fail)
    for name, thing in things.items():
        registry.add(name, thing, per_rank=False)


def save(folder, on_gpu=(), **states):
    addresses = {tensor.data_ptr() for tensor in on_gpu}
    with (
        mock.patch.object(torch.Tensor, "is_cuda", property(lambda x: x.data_ptr() in addresses)),
        mock.patch.object(torch.cuda, "synchronize"),
    ):
        torch.save(Snapshotter().copy(states, (), {}), folder / "state.pt")


def test_state_returns_to_the_device_of_its_present_counterpart(tmp_path):
    def state(device):
        return {"shadow": [torch.ones(2, device=device)], "count": torch.ones(())}

    save(tmp_path, average=state("cpu"))
    resume(tmp_path, average=(average := Holder(state(META))))
    assert (average.state["shadow"][0].is_meta, average.state["count"].is_cpu) == (True, True)


def test_state_that_a_step_had_put_on_a_gpu_returns_to_this_ranks(tmp_path):
    queue, generator = deque([torch.ones(2), torch.ones(3)]), torch.get_rng_state()
    save(tmp_path, on_gpu=queue, memory={"queue": queue, "generator": generator})
    resume(tmp_path, memory=(memory := Holder(None)))
    assert [tensor.is_meta for tensor in memory.state["queue"]] == [True, True]
    assert memory.state["generator"].is_cpu


def test_a_tensor_lr_returns_and_a_plain_optimizers_step_stays_on_the_cpu(tmp_path):
    def build(device):
        weight = nn.Parameter(torch.ones(2, device=device))
        weight.grad = torch.ones_like(weight)
        optimizer = torch.optim.AdamW([weight])
        optimizer.param_groups[0]["lr"] = torch.tensor(0.1, device=device)
        return optimizer

    (before := build("cpu")).step()
    (state,) = before.state.values()
    save(tmp_path, on_gpu=state.values(), optimizer=before.state_dict())
    resume(tmp_path, optimizer=(optimizer := build(META)))
    (state,) = optimizer.state.values()
    tensors = (optimizer.param_groups[0]["lr"], state["exp_avg"], state["step"])
    assert [tensor.is_meta for tensor in tensors] == [True, True, False]


def test_a_module_gets_its_extra_state_on_the_gpu_and_no_second_copy_of_its_weights(tmp_path):
    class Loading(nn.Linear):
        def get_extra_state(self):
            return self.bias.detach() + 1

        def load_state_dict(self, state):
            self.given = {key: tensor.device.type for key, tensor in state.items()}

    state = Loading(2, 2).state_dict()
    save(tmp_path, on_gpu=state.values(), model=state)
    resume(tmp_path, model=(model := Loading(2, 2, device=META)))
    assert model.given == {"weight": "cpu", "bias": "cpu", "_extra_state": "meta"}


@pytest.fixture
def draw(monkeypatch):
    """Draws a number on each of three GPUs, of which this rank's is the second."""
    generators = tuple(torch.Generator() for _ in range(3))
    monkeypatch.setattr(torch.cuda, "default_generators", generators)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    return lambda: [torch.rand((), generator=generator).item() for generator in generators]


def test_every_gpu_is_seeded_and_each_differently(draw):
    seeding.seed_all(7, torch.device("cuda", 1))
    first = draw()
    seeding.seed_all(7, torch.device("cuda", 1))
    assert (draw(), len(set(first))) == (first, 3)
    assert first[1] == torch.rand((), generator=torch.Generator().manual_seed(7))


def test_every_gpus_generator_is_saved(draw):
    with seeding.generators_restored(with_gpu=True):
        first = draw()
    assert draw() == first


@pytest.mark.parametrize(
    ("gpus", "ranks", "visible", "indices"),
    [(4, 2, 4, [0, 2]), (2, 2, 8, [0, 1]), (4, 2, 2, [0, 1]), (4, 2, 1, [0, 0]), (3, 2, 3, [0, 1])],
)
def test_each_rank_starts_at_its_own_share_of_the_gpus(project, gpus, ranks, visible, indices):
    lines = (PLAIN, f"num_gpus={gpus}", f"procs_per_node={ranks}")
    project.launch(*lines, env={"CUDA_VISIBLE_DEVICES": "0,1,2,3"})
    seen = [each["env"] for each in project.run().seen]
    assert sorted(group.first_gpu(int(x["LOCAL_RANK"]), visible, x) for x in seen) == indices
