"""Weights as Hugging Face publishes them, into models of transformers."""

import pytest
import safetensors.torch
import torch
import transformers

from snaplaunch import SetupError
from snaplaunch.checkpoints import weights
from snaplaunch.checkpoints.weight_files import published_in
from snaplaunch.common.errors import Refusal
from tests.training.test_blocks import filled

SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 20}
BERT = transformers.BertConfig(intermediate_size=8, **SIZES)
LLAMA = transformers.LlamaConfig(intermediate_size=8, **SIZES)


def test_a_folder_of_parts_fills_an_empty_model_whose_buffers_are_computed(tmp_path, capsys):
    source = transformers.LlamaForCausalLM(LLAMA)
    source.save_pretrained(tmp_path / "llama", max_shard_size="2kB")
    index, *parts = published_in(tmp_path / "llama")
    assert len(parts) > 1
    model = filled(tmp_path, lambda: transformers.LlamaForCausalLM(LLAMA), weights=index.parent)
    words = torch.arange(10)[None]
    assert torch.equal(model(words).logits, source(words).logits)
    assert "snaplaunch: warning" not in capsys.readouterr().err

    parts[0].unlink()
    with pytest.raises(Refusal, match=f"names {parts[0].name}, which is missing"):
        published_in(index.parent)


def test_another_head_starts_afresh_and_old_names_are_understood(tmp_path):
    source = transformers.BertModel(BERT)
    old = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma"): each.normal_()
        for name, each in source.state_dict().items()
    }
    torch.save(old | {"cls.bias": torch.ones(1)}, tmp_path / "pytorch_model.bin")
    model, said = transformers.BertForSequenceClassification(BERT), []
    weights.take(model, weights.read(tmp_path), {}, said.append)
    torch.testing.assert_close(model.bert.state_dict(), source.state_dict())
    assert said == [
        "the given weights lack classifier.weight, classifier.bias, which start afresh.",
        "the model has no place for cls.bias of the given weights.",
    ]


def test_a_head_for_another_number_of_classes_starts_afresh():
    source, said = transformers.BertForSequenceClassification(BERT), []
    config = transformers.BertConfig(intermediate_size=8, num_labels=3, **SIZES)
    model = transformers.BertForSequenceClassification(config)
    weights.take(model, source.state_dict(), {}, said.append)
    torch.testing.assert_close(model.bert.state_dict(), source.bert.state_dict())
    assert said == [
        "the given weights lack classifier.weight, classifier.bias, which start afresh."
    ]


def test_a_tie_does_not_choose_between_two_saved_values():
    saved = transformers.LlamaForCausalLM(LLAMA).state_dict()
    config = transformers.LlamaConfig(intermediate_size=8, tie_word_embeddings=True, **SIZES)
    with pytest.raises(SetupError, match=r"ties lm_head\.weight to model\.embed_tokens\.weight"):
        weights.take(transformers.LlamaForCausalLM(config), saved, {}, pytest.fail)


def test_weights_of_another_architecture_are_refused(tmp_path):
    safetensors.torch.save_model(transformers.BertModel(BERT), tmp_path / "model.safetensors")
    with pytest.raises(SetupError, match=r"lack model\.embed_tokens\.weight, .*from_pretrained"):
        weights.take(transformers.LlamaForCausalLM(LLAMA), weights.read(tmp_path), {}, pytest.fail)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.bool, torch.int16])
def test_weights_are_written_as_safetensors_itself_would(tmp_path, dtype):
    model = torch.nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    for name, shape in {"größe": (), "empty": (0, 2), "a": (3,)}.items():
        model.register_buffer(name, torch.ones(shape, dtype=dtype))
    weights.write(model, tmp_path / "ours", lambda file: None, is_first=True)
    state = {name: each.contiguous() for name, each in model.state_dict().items()}
    assert (tmp_path / "ours").read_bytes() == safetensors.torch.save(state)
