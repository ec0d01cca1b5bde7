"""A script for either framework, whose options are FSDP2 (`sharded`) and a `precision`.

With `busy`, the framework validates before it trains, and writes checkpoints of its own.
"""

import random
from types import SimpleNamespace

import task  # noqa: F401 (first, since it makes the other imports faster)

# isort: split
import numpy as np
import torch
from task import RANKS, Net, Points, after_training, in_batch, option
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

DEVICE, PRECISION = option("device", "cpu"), option("precision", "fp32")
TRAIN, HELD_OUT = Points(48), Points(8, augments=False)


class Tied(Net):
    """It has a tied weight, and two that leave every rank but the first with an empty shard."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, 1)
        if option("sharded") and PRECISION != "fp32":  # FSDP would not cast the buffers
            self.middle[0] = nn.LayerNorm(32)
        self.middle.append(nn.Linear(32, 32))
        self.middle[3].weight = self.middle[2].weight

    def forward(self, inputs, labels):
        return super().forward(inputs * self.gate(inputs).sigmoid(), labels)


class Average:
    """An EMA that no state_dict holds. A part is made in set-up, and the rest in training."""

    def begin(self, net):
        weights, names = net.state_dict(), ("gate.weight", "last.weight", "model.norm.weight")
        self.weights = {name: weights[name].clone() for name in names if name in weights}

    def update(self, net):
        for name, weight in net.named_parameters():
            if name in self.weights or not option("fixed_average"):
                self.weights.setdefault(name, weight.detach().clone()).lerp_(weight.detach(), 0.1)

    def state(self):
        return {f"average.{name}": value for name, value in self.weights.items()}


def new_scaler():
    """Its scale grows until the gradients overflow, and then goes up and down."""
    return torch.amp.GradScaler(DEVICE, 2.0**12, growth_factor=4.0, growth_interval=3)


def with_lightning(net, average, scaler):
    import lightning
    from lightning.pytorch.plugins import MixedPrecision
    from lightning.pytorch.strategies import ModelParallelStrategy

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def configure_model(self):
            if option("by_tensor"):
                plan = {"first": ColwiseParallel(output_layouts=Replicate())}
                plan["last"] = RowwiseParallel(input_layouts=Replicate())
                parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)
            elif option("sharded"):
                mesh = self.device_mesh["data_parallel"]
                policy = MixedPrecisionPolicy(torch.bfloat16 if PRECISION == "bf16" else None)
                for part in (self.net.first, self.net):
                    fully_shard(part, mesh=mesh, mp_policy=policy)

        def training_step(self, batch):
            loss = self.net(**batch)["loss"]
            self.log("train/loss", loss, on_epoch=True, batch_size=4, sync_dist=True)
            return loss

        def validation_step(self, batch):
            self.log("val/loss", self.net(**batch)["loss"], batch_size=4, sync_dist=True)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), option("lr", 0.01))
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    class Follow(lightning.Callback):
        def on_train_start(self, trainer, model):
            average.begin(net)

        def on_train_batch_end(self, *_):
            average.update(net)

    mesh = (1, RANKS) if option("by_tensor") else (RANKS, 1)
    names = {"bf16": "bf16-mixed", "fp16": "16-mixed"}
    lightning.Trainer(
        accelerator=DEVICE,
        devices=RANKS,
        strategy=ModelParallelStrategy(*mesh) if option("sharded") else "auto",
        plugins=[MixedPrecision(names[PRECISION], DEVICE, scaler)] if PRECISION in names else [],
        max_epochs=2,
        val_check_interval=2,
        num_sanity_val_steps=option("busy"),
        callbacks=[Follow()],
        logger=False,
        enable_checkpointing=bool(option("busy")),
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Model(), DataLoader(TRAIN, 4, shuffle=True), DataLoader(HELD_OUT, 4))


def with_transformers(net, average, scaler):
    import accelerate
    import transformers

    class Follow(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            average.begin(net)

        def on_step_end(self, *_, **__):
            average.update(net)

    if option("peft"):  # which is how the adapter knows of a base model that it need not save
        net.peft_config = {}
        net.first.requires_grad_(False)
    if option("sharded") and DEVICE == "cpu":
        allow_fsdp_on_cpu(accelerate)
    sharding = {"version": 2, "auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": 1100}
    sharding = ({} if option("llama") else sharding) | {"state_dict_type": "SHARDED_STATE_DICT"}
    arguments = transformers.TrainingArguments(
        "theirs",
        use_cpu=DEVICE == "cpu",
        bf16=PRECISION == "bf16",
        fp16=PRECISION == "fp16" and DEVICE != "cpu",
        **({"fsdp": True, "fsdp_config": sharding} if option("sharded") else {}),
        num_train_epochs=2,
        per_device_train_batch_size=4,
        learning_rate=option("lr", 0.01),
        eval_strategy="steps",
        eval_steps=2,
        eval_on_start=bool(option("busy")),
        save_strategy="epoch" if option("busy") else "no",
        dataloader_pin_memory=False,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = transformers.Trainer(
        net, arguments, train_dataset=TRAIN, eval_dataset=HELD_OUT, callbacks=[Follow()]
    )
    if scaler:  # by itself, accelerate uses fp16 only on a GPU
        trainer.accelerator.scaler, trainer.accelerator.native_amp = scaler, True
        trainer.accelerator.state._mixed_precision = "fp16"
    trainer.train()


def llama():
    """Return a real model with tied embeddings, and make the data sets hold words."""
    import transformers

    for data in (TRAIN, HELD_OUT):
        data.inputs = (data.inputs.abs() * 3).long().clamp(max=10)
    Points.__getitem__ = lambda data, at: dict.fromkeys(("input_ids", "labels"), data.inputs[at])
    config = transformers.LlamaConfig(
        vocab_size=11,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        attention_dropout=0.1,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config)
    model.register_forward_hook(lambda model, *_: in_batch() if model.training else None)
    return model


def allow_fsdp_on_cpu(accelerate):
    """Do for CPU ranks what accelerate's state does for GPUs, when it gets an FSDP plugin."""
    original = accelerate.state.AcceleratorState.__init__

    def start(state, *args, fsdp_plugin=None, **options):
        original(state, *args, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin:
            state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin
            fsdp_plugin.set_mixed_precision(state.mixed_precision.replace("no", "fp32"))

    accelerate.state.AcceleratorState.__init__ = start


def main():
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(option("seed"))
    net, average = llama() if option("llama") else Tied(), Average()
    scaler = new_scaler() if PRECISION == "fp16" else None
    (with_lightning if option("lightning") else with_transformers)(net, average, scaler)
    assert any(isinstance(weight, DTensor) for weight in net.state_dict().values()) == bool(
        option("sharded")
    )
    result = {
        name: (value.full_tensor() if isinstance(value, DTensor) else value).to("cpu", copy=True)
        for name, value in (net.state_dict() | average.state()).items()
    }
    if scaler:
        result["scale"] = torch.tensor(scaler.get_scale())
    after_training(SimpleNamespace(state_dict=lambda: result))


main()
