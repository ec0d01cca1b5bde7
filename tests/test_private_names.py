"""The private names of other libraries that we use are still there, and still do the same."""

import inspect
import warnings

import omegaconf
import pytest
import torch
import torch.distributed as dist
from omegaconf import OmegaConf
from submitit import SlurmExecutor
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

from snaplaunch.config import overrides, resolve
from snaplaunch.ranks import torch_private


@pytest.fixture
def optimizer():
    return torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=0.1)


def test_the_clock_counts_only_differentiable_operations():
    start = torch_private.work_clock()
    torch.ones(1).sum()
    assert torch_private.work_clock() == start
    torch.ones(1, requires_grad=True).sum()
    assert torch_private.work_clock() > start


def test_fixed_buckets_are_not_regrouped():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(nn.Linear(1, 1), static_graph=True)
        torch_private.fix_buckets(wrapped)
        wrapped(torch.ones(1)).backward()
        assert not wrapped.reducer._rebuild_buckets()
        del wrapped  # as the group's last owner, it would hold the GIL that gloo's threads need
    finally:
        dist.destroy_process_group()


def test_a_compiled_module_holds_its_original_under_the_known_name():
    model = nn.Linear(1, 1)
    compiled = torch.compile(model, backend="eager")
    assert torch_private.uncompiled(compiled) is model
    assert "_orig_mod.weight" in compiled.state_dict()


def test_compiled_graphs_are_counted_and_the_oldest_that_fits_is_run():
    numbers = iter(range(9))

    def backend(graph, inputs):
        number = next(numbers)
        return lambda *_: [torch.tensor(number)]

    before = torch_private.graphs_compiled()
    # Dynamo remembers shapes for each piece of code, so this one must be the test's own.
    compiled = torch.compile(lambda x: -x, backend=backend)
    torch_private.prefer_oldest_graph()
    assert [compiled(torch.ones(size)).item() for size in (2, 3, 4, 2)] == [0, 1, 1, 0]
    assert torch_private.graphs_compiled() == before + 2


def test_batch_norm_is_told_from_other_norms():
    layers = [nn.BatchNorm2d(1), nn.InstanceNorm1d(1)]
    assert list(map(torch_private.is_batch_norm, layers)) == [True, False]


def test_a_scheduler_may_step_first_and_a_chain_shows_its_members(optimizer):
    schedulers = torch.optim.lr_scheduler
    chain = schedulers.ChainedScheduler([schedulers.StepLR(optimizer, 1)])
    torch_private.allow_scheduler_first(optimizer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        chain.step()
    assert torch_private.chained_schedulers(chain.state_dict())[0]["last_epoch"] == 1


@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_a_loaders_iterator_tells_its_batches_and_gives_up_its_workers():
    loader = StatefulDataLoader(range(9), num_workers=1)
    next(iter(loader))
    iterator = torch_private.iterator_of(loader)
    assert torch_private.batches_given(iterator) == 1
    torch_private.uncount_batch(iterator)
    assert torch_private.batches_given(iterator) == 0
    torch_private.forget_workers(loader)
    assert torch_private.iterator_of(loader) is None
    (worker,) = iterator._workers
    torch_private.end_workers(iterator)
    worker.join(10)
    assert not worker.is_alive()


def test_writes_in_place_are_counted():
    tensor = torch.zeros(1)
    before = torch_private.writes_to(tensor)
    assert torch_private.writes_to(tensor.add_(1)) > before


def test_tensors_are_found_and_changed_in_nested_containers():
    changed = torch_private.map_tensors(torch.neg, {"a": [torch.ones(()), "text"]})
    assert torch_private.tensors_in(changed) == [-1]


@pytest.mark.parametrize(
    ("method", "parameters"),
    [
        ("_make_submission_file_text", ["self", "command", "uid"]),
        ("_make_submission_command", ["self", "submission_file_path"]),
    ],
)
def test_submitit_has_the_methods_that_we_override(method, parameters):
    assert list(inspect.signature(getattr(SlurmExecutor, method)).parameters) == parameters


def test_hydra_applies_a_parsed_override_to_a_config_that_exists():
    config = OmegaConf.create({"width": 1})
    overrides.apply(config, [overrides.Override("width", 2), overrides.Override("depth", 3, "+")])
    assert config == {"width": 2, "depth": 3}


def test_views_are_told_from_copies():
    tensor = torch.zeros(2)
    assert [torch_private.is_view(each) for each in (tensor[:1], tensor.clone())] == [True, False]


def test_attention_and_transformers_have_their_initializers():
    from transformers import PreTrainedModel

    assert len(torch_private.own_initializers(nn.MultiheadAttention(2, 1))) == 1
    assert torch_private.layer_initializer(PreTrainedModel) is PreTrainedModel._init_weights


def test_omegaconf_parses_interpolations_through_the_function_that_we_cache():
    resolve._remember_parsed_interpolations()
    config, before = OmegaConf.create({"a": 1, "b": "${a}"}), omegaconf.base.parse.cache_info()
    assert config.b + config.b == 2
    assert omegaconf.base.parse.cache_info().hits > before.hits
