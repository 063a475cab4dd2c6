"""A tiny GPT-2 under Hugging Face's trainer. Afterwards: recorders report runs/transformers"""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from trainer_hooks.transformers import MeasurementCallback

config = GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (256, 32))]

Trainer(
    model=GPT2LMHeadModel(config),
    args=TrainingArguments(
        "checkpoints", max_steps=40, logging_steps=10, eval_strategy="steps", save_steps=20
    ),
    train_dataset=texts[32:],
    eval_dataset=texts[:32],
    callbacks=[MeasurementCallback(run="transformers")],
).train()
