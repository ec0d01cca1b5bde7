"""A script for the Trainer of transformers, with no checkpoint code."""

import task  # noqa: F401 (first, since it makes the other imports faster)

# isort: split
import transformers
from task import RANKS, Net, Points, Stream, after_training, option
from transformers import EarlyStoppingCallback, Trainer, TrainingArguments

if not option("unseeded"):
    transformers.set_seed(0)
model = Net()
arguments = TrainingArguments(
    "theirs",
    use_cpu=True,
    num_train_epochs=option("epochs", 3),
    max_steps=option("steps", -1),
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    learning_rate=0.01,
    logging_steps=2,
    eval_strategy="steps",
    eval_steps=2,
    eval_on_start=True,
    save_strategy="steps" if option("best") else "no",
    save_steps=2,
    load_best_model_at_end=bool(option("best")),
    metric_for_best_model="eval_loss",
    greater_is_better=True,
    dataloader_num_workers=option("workers"),
    dataloader_persistent_workers=bool(option("persistent")),
    dataloader_pin_memory=False,
    ddp_find_unused_parameters=False,
    auto_find_batch_size=bool(option("search")),
    disable_tqdm=True,
    report_to=[],
)
for _ in range(option("fits", 1)):
    trainer = Trainer(
        model,
        arguments,
        train_dataset=Stream() if option("stream") else Points(option("size", 20) * RANKS),
        eval_dataset=Points(8 * RANKS, augments=False),
        callbacks=[EarlyStoppingCallback(3)] if option("best") else [],
    )
    trainer.train()
after_training(model)
