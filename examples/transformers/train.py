"""An ordinary script for transformers' Trainer. It has no checkpoint code, and resumes exactly.

snaplaunch launch script=train.py procs_per_node=2
"""

from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

set_seed(0)
text = torch.tensor(list(Path(__file__).read_bytes()))
samples = [{"input_ids": each, "labels": each} for each in text.unfold(0, 32, 2)]
size = {"n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 2}
model = GPT2LMHeadModel(GPT2Config(vocab_size=128, bos_token_id=0, eos_token_id=0, **size))

arguments = TrainingArguments(
    "output",
    num_train_epochs=2,
    learning_rate=3e-3,
    logging_steps=10,
    eval_strategy="epoch",
    save_strategy="no",
    use_cpu=not torch.cuda.is_available(),
    disable_tqdm=True,
)
trainer = Trainer(model, arguments, train_dataset=samples[:-48], eval_dataset=samples[-32:])
trainer.train()
trainer.save_model()
