"""To accelerate and transformers, a run of one rank looks like `python train.py`."""

import os
from types import SimpleNamespace

import pytest

from snaplaunch.adapters import single_rank
from tests.harness import FRAMEWORK_SCRIPTS

ALONE = {
    "SNAPLAUNCH_RUN_DIR": "/runs/one",
    "TORCHELASTIC_RUN_ID": "one",
    "WORLD_SIZE": "1",
    "LOCAL_RANK": "0",
}


def train(project, *arguments):
    project.write("train.py", (FRAMEWORK_SCRIPTS / "one_rank.py").read_text())
    project.commit()
    return project.launch("script=train.py", *arguments).out


@pytest.mark.slow
def test_reentrant_checkpointing_and_a_device_map_train_and_the_script_keeps_its_rank(project):
    assert "trained: NO 0" in train(project)


@pytest.mark.slow
def test_a_script_that_starts_a_process_group_stays_distributed(project):
    assert "trained: MULTI_CPU 0" in train(project, "--", "own_group", "ddp")


@pytest.mark.parametrize(
    ("variables", "fsdp", "options", "seen"),
    [
        ({}, "", {}, None),
        ({"WORLD_SIZE": "2"}, "", {}, "2"),
        ({"TORCHELASTIC_RUN_ID": "of another torchrun"}, "", {}, "1"),
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, "", {}, "1"),
        ({}, "full_shard", {}, "1"),
        ({}, "", {"tp_plan": "auto"}, "1"),
    ],
)
def test_the_variables_are_hidden_unless_a_group_is_wanted(
    monkeypatch, variables, fsdp, options, seen
):
    class Library:
        def __post_init__(self):
            pass

        @classmethod
        def from_pretrained(cls, **options):
            return os.environ.get("WORLD_SIZE")

    monkeypatch.setattr(os, "environ", ALONE | variables)
    monkeypatch.setattr(single_rank, "_trainer_shards", False)
    module = SimpleNamespace(PreTrainedModel=Library, TrainingArguments=Library)
    single_rank.adapt_models(module)
    single_rank.adapt_training_arguments(module)
    Library.__post_init__(SimpleNamespace(fsdp=fsdp))
    assert Library.from_pretrained(device_map="auto", **options) == seen
    assert os.environ == ALONE | variables
