"""Finding a model's blocks, recomputing them, and filling them from the meta device."""

import json
from functools import partial

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

from snaplaunch import Session, SetupError
from snaplaunch.checkpoints.shards import whole
from snaplaunch.tasks.gpt import GPT
from snaplaunch.tasks.text import characters
from snaplaunch.training.parallel import blocks, meta, recomputing
from tests.training.sessions import on_ranks
from tests.training.shapes import WIDTH, Block, Speller


def found(model, names=()):
    paths = {module: path for path, module in model.named_modules()}
    return [paths[each] for each in blocks.find(model, names)]


def sharing():
    model = Speller()
    model.blocks.append(Block())
    model.blocks[1].up.weight = model.blocks[0].up.weight
    return model


@pytest.mark.parametrize(
    ("build", "names", "expected"),
    [
        (Speller, (), ["blocks.1", "blocks.0"]),
        (Speller, "Block", ["blocks.1", "blocks.0"]),
        (Speller, "blocks.*", ["blocks.1", "blocks.0"]),
        (Speller, ["blocks.0", "blocks.0.up"], ["blocks.0.up", "blocks.0"]),
        (Speller, [nn.LayerNorm, "head"], ["blocks.1.norm", "blocks.0.norm"]),  # the head is tied
        (sharing, (), ["blocks.2"]),
        (Block, (), []),
        (lambda: nn.Sequential(nn.Linear(1, 1), nn.ReLU(), nn.Linear(1, 1)), (), ["2", "0"]),
        (lambda: nn.Sequential(nn.Linear(1, 1), Block(), Block(), nn.Linear(1, 1)), (), ["2", "1"]),
        (
            lambda: nn.ModuleList(nn.ModuleList([Block(), Block()]) for _ in range(2)),
            (),
            ["1.1", "1.0", "0.1", "0.0"],
        ),
    ],
)
def test_blocks_are_the_named_or_the_repeated_parts(build, names, expected):
    assert found(build(), names) == expected


def test_a_name_that_fits_nothing_lists_those_that_do():
    with pytest.raises(SetupError, match=r"no block Blok\..* are Embedding, Linear, Block, Layer"):
        found(Speller(), "Blok")


def test_recomputing_keeps_fewer_tensors_and_changes_no_number():
    results, kept = [], []
    for recomputes in (False, True):
        torch.manual_seed(0)
        model, saved = Speller(0.3, batch_norm=True), []
        if recomputes:
            recomputing.enable(model, blocks.find(model))
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, s=saved: s.append(x) or x, lambda x: x
        ):
            output = model(torch.arange(10).view(2, 5))
        output.square().sum().backward()
        results.append([model.state_dict(), [each.grad for each in model.blocks.parameters()]])
        kept.append(len(saved))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert kept[1] < kept[0] / 2


def test_recomputing_needs_blocks():
    with pytest.raises(SetupError, match=r"Name them with training\.blocks"):
        recomputing.enable(Block(), [])


def filled(folder, build, strategy=None, context=lambda: torch.device("meta"), **options):
    with Session(output_dir=folder) as session:
        with context():
            model = build()
        model = session.parallel(model, strategy=strategy, **options)
        session.register(model=model)
        session.end_set_up()
        return getattr(model, "module", model)


def test_an_empty_model_gets_the_values_of_its_own_initializers(tmp_path, capsys):
    gpt = partial(GPT, characters(8, 0.1)[0], layers=2, heads=2, width=64, dropout=0)
    attention = partial(nn.Transformer, 64, 2, 2, 2, 64, batch_first=True)
    for build in (gpt, attention, partial(Speller, batch_norm=True)):
        ours, theirs = filled(tmp_path, build).state_dict(), build().state_dict()
        for name, tensor in theirs.items():
            if tensor.numel() > 1000:
                assert ours[name].std().item() == pytest.approx(tensor.std().item(), rel=0.1), name
            elif len(tensor.unique()) == 1 and tensor.numel() != 2:
                assert torch.equal(ours[name], tensor), name
    assert not torch.equal(ours["blocks.0.up.weight"], ours["blocks.1.up.weight"])
    assert ours["head.weight"].data_ptr() == ours["words.weight"].data_ptr()
    assert "warning" not in capsys.readouterr().err


class Careless(Speller):
    """Sets values in `__init__` alone."""

    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.ones(1, 1, WIDTH))
        self.register_buffer("positions", torch.arange(3), persistent=False)
        nn.init.zeros_(self.unused.weight)


class Careful(Careless):
    def reset_parameters(self):
        nn.init.ones_(self.token)
        nn.init.zeros_(self.unused.weight)
        self.positions = torch.arange(3)


def test_values_that_only_init_gives_are_never_lost_in_silence(tmp_path, capsys):
    with pytest.raises(SetupError, match=r"nothing has set token, positions\..*reset_parameters"):
        filled(tmp_path, Careless)
    warned = filled(tmp_path, Careless, context=meta.matrices_on_meta)
    assert "what its __init__ did to unused.weight is lost" in capsys.readouterr().err
    careful = filled(tmp_path, Careful)
    assert not careful.unused.weight.any()
    safetensors.torch.save_model(careful, tmp_path / "model.safetensors")
    loaded = filled(tmp_path, Careless, context=meta.matrices_on_meta, weights=tmp_path)
    torch.testing.assert_close(loaded.state_dict(), careful.state_dict())
    assert "warning" not in capsys.readouterr().err
    for model in (warned, careful):
        assert (model.positions.tolist(), model.token.sum()) == ([0, 1, 2], WIDTH)


def test_what_cannot_be_filled_is_refused_at_once(tmp_path):
    def having(**attributes):
        model = Speller()
        vars(model.blocks[0]).update(attributes)
        return model

    with pytest.raises(SetupError, match=r"blocks\.0\.angles is on the meta device"):
        filled(tmp_path, lambda: having(angles=torch.ones(3)))
    mended = filled(tmp_path, lambda: having(angles=torch.ones(3, device="cpu")))
    assert mended.blocks[0].angles.sum() == 3
    with pytest.raises(SetupError, match="PEFT sets its adapters"):
        filled(tmp_path, lambda: having(peft_config={}))


def on_any_layout(folder):
    alone = safetensors.torch.load_file(folder / "alone.safetensors")
    for strategy in ("ddp", "fsdp"):
        model = filled(folder, Careful, strategy)
        state = {name: whole(each) for name, each in model.state_dict().items()}
        torch.testing.assert_close(state, alone, rtol=0, atol=0)
    assert model.head.weight is model.words.weight
    words = torch.arange(10).view(2, 5)
    twin = Careful()
    twin.load_state_dict(alone)
    torch.testing.assert_close(model(words), twin(words))

    model = filled(folder, Speller, "fsdp", weights=folder / "parts")
    state = {name: whole(each) for name, each in model.state_dict().items()}
    torch.testing.assert_close(state, {name: (alone[name] + 1).half().float() for name in state})
    dist.barrier()


@pytest.mark.slow
def test_an_empty_model_is_filled_alike_on_any_layout_or_from_a_folder(tmp_path):
    alone = {name: each.clone() for name, each in filled(tmp_path, Careful).state_dict().items()}
    safetensors.torch.save_file(alone, tmp_path / "alone.safetensors")
    (tmp_path / "parts").mkdir()
    names = [name for name in alone if name not in ("token", "head.weight")]
    files = {name: f"model-{at % 2}.safetensors" for at, name in enumerate(names)}
    for file in {*files.values()}:
        part = {name: (alone[name] + 1).half() for name in names if files[name] == file}
        safetensors.torch.save_file(part, tmp_path / "parts" / file)
    (tmp_path / "parts/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    on_ranks(3, on_any_layout, tmp_path)
