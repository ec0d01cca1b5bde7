"""The built-in loop on a sharded model. Each test is one start of its ranks."""

import json
import os
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

from snaplaunch.training.builtin.loop import Trainer
from snaplaunch.training.session import Stopped
from tests.training.sessions import built_in, on_ranks, stop, target
from tests.training.shapes import Speller, sentences

pytestmark = pytest.mark.slow

OPTIONS = {"batch_size": 12, "max_steps": 4, "lr": 0.1, "val_every": 2}
ADAM = {"optimizer": {"_target_": "torch.optim.AdamW"}, "lr": 0.01}


def train(folder, strategy, model=None, held_out=7, **options):
    options = OPTIONS | {"find_unused_parameters": strategy == "ddp"} | options
    data = target(sentences, held_out=held_out)
    return built_in(folder, target(Speller, **model or {}), data, strategy=strategy, **options)


def stop_at(step, folder, *arguments, **options):
    take_step = Trainer.take_step

    def stopping(trainer):
        if trainer.session.step == step:
            stop()
        return take_step(trainer)

    with mock.patch.object(Trainer, "take_step", stopping), pytest.raises(Stopped):
        train(folder, *arguments, **options)


def assert_close(one, other, **tolerance):
    torch.testing.assert_close(one[0], other[0], **tolerance)
    for ours, theirs in zip(one[1], other[1], strict=True):
        assert ours == pytest.approx(theirs, rel=tolerance.get("rtol", 1e-5))


def assert_same(one, other):
    torch.testing.assert_close(one[0], other[0], rtol=0, atol=0)
    assert one[1] == other[1]


def like_ddp(folder):
    cases = {
        "plain": {},
        "passes": {"micro_batch_size": 1, "clip_grad_norm": 0.1, "activation_checkpointing": True},
        "few": {"held_out": 2, "micro_batch_size": 2},  # a rank has no sample to validate
        "patience": {"lr": 0.0, "patience": 1, "val_every": 1},
    }
    for name, options in cases.items():
        ddp, fsdp = (train(folder / name / each, each, **options) for each in ("ddp", "fsdp"))
        assert_close(fsdp, ddp)
        best = (
            safetensors.torch.load_file(folder / name / each / "best.safetensors")
            for each in ("ddp", "fsdp")
        )
        torch.testing.assert_close(*best)
        assert fsdp[1][-1]["step"] == (2 if name == "patience" else 4)
    assert torch.equal(fsdp[0]["head.weight"], fsdp[0]["words.weight"])
    assert fsdp[0].keys() == Speller().state_dict().keys()
    for precision in ("bf16", "fp16"):
        options = {"precision": precision, "model": {"batch_norm": True}, "clip_grad_norm": 1.0}
        ddp, fsdp = (train(folder / precision / each, each, **options) for each in ("ddp", "fsdp"))
        assert {each.dtype for each in fsdp[0].values()} == {torch.float32, torch.int64}
        assert_close(fsdp, ddp, rtol=0.05, atol=0.05)


def test_fsdp_trains_and_validates_as_ddp_does(tmp_path):
    on_ranks(3, like_ddp, tmp_path)


def exactly(folder):
    os.environ["LOCAL_RANK"] = str(dist.get_rank() % 2)  # two nodes
    hard = {"model": {"dropout": 0.2, "batch_norm": True}, "micro_batch_size": 1, **ADAM}
    for strategy, more in (("fsdp", {"precision": "bf16"}), ("hsdp", {"clip_grad_norm": 0.5})):
        unbroken = train(folder / strategy, strategy, **hard, **more)
        for step in (1, 2):
            stop_at(step, folder / f"broken_{strategy}", strategy, **hard, **more)
        resumed = train(
            folder / f"broken_{strategy}", strategy, **hard, **more, activation_checkpointing=True
        )
        assert_same(resumed, unbroken)
    manifest = json.loads((folder / "hsdp/checkpoints/step_4/manifest.json").read_text())
    assert (manifest["format"], manifest["mesh"]) == (2, [2, 2])

    stop_at(2, folder / "moved", "fsdp", **ADAM)
    stop_at(3, folder / "moved", "hsdp", **ADAM)


def to_ddp_and_back(folder):
    for step, strategy in ((4, "fsdp"), (5, "ddp")):
        stop_at(step, folder / "moved", strategy, **ADAM, max_steps=7)
    stop_at(6, folder / "moved", "fsdp", **ADAM, max_steps=7)


@pytest.mark.lengthy
def test_a_run_resumes_exactly_and_moves_between_layouts(tmp_path, capfd):
    on_ranks(4, exactly, tmp_path)
    (tmp_path / "meeting").unlink(missing_ok=True)
    on_ranks(3, to_ddp_and_back, tmp_path)
    moved = train(tmp_path / "moved", "ddp", **ADAM, max_steps=7)
    assert_close(moved, train(tmp_path / "alone", "ddp", **ADAM, max_steps=7), rtol=1e-4, atol=1e-5)
    shown = capfd.readouterr().err
    changes = ["FSDP to HSDP on 2 x 2 ranks", "4 ranks to 3", "FSDP to DDP", "DDP to FSDP"]
    assert [each for each in changes if f"the layout changed from {each}." not in shown] == []
    assert shown.count("the layout changed") == 5


def compiled(folder):
    compile_ = torch.compile
    options = {"model": {"batch_norm": True}, "activation_checkpointing": True}
    with mock.patch.object(torch, "compile", lambda model: compile_(model, backend="aot_eager")):
        stop_at(2, folder / "compiled", "fsdp", compile=True, **options)
        resumed = train(folder / "compiled", "fsdp", compile=True, **options)
    assert_close(resumed, train(folder / "eager", "fsdp", **options))


def test_a_sharded_model_can_be_compiled(tmp_path):
    on_ranks(2, compiled, tmp_path)
