"""Jobs on Hugging Face's trainer for test_transformers.py. The first argument names one."""

import os
import sys
import time

import torch
from transformers import Trainer, TrainingArguments

from tests.trainer_hooks import harness
from tests.trainer_hooks.jobs import tiny_torch
from trainer_hooks.transformers import MeasurementCallback


def trainer(callbacks, model=None, data=None, held_out=None, kind=Trainer, **arguments):
    defaults = {
        "output_dir": "out",
        "per_device_train_batch_size": 1,
        "max_steps": 6,
        "save_strategy": "no",
        "report_to": [],
        "use_cpu": True,
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return kind(
        model=model or tiny_torch.Net(),
        args=TrainingArguments(**{**defaults, **arguments}),
        train_dataset=data or tiny_torch.Data(8),
        eval_dataset=held_out or tiny_torch.Data(2),
        callbacks=callbacks,
    )


class Stream(torch.utils.data.IterableDataset):
    """Has no length, so a resumed trainer must read what it skips."""

    def __init__(self, seconds):
        self.seconds = seconds

    def __iter__(self):
        while True:
            time.sleep(self.seconds)
            yield {"x": torch.ones(4), "labels": torch.ones(())}


class Slow(Trainer):
    """Times the trainer's own work along with each delay: under load it is not small."""

    def training_step(self, *args, **kwargs):
        harness.die_at(self.state.global_step + 1)
        harness.delay("step", 0.05)
        return super().training_step(*args, **kwargs)

    def evaluate(self, *args, **kwargs):
        with harness.timed("evaluation"):
            time.sleep(0.4)
            return super().evaluate(*args, **kwargs)

    def _save_checkpoint(self, *args, **kwargs):
        with harness.timed("checkpoint_save"):
            time.sleep(0.4)
            super()._save_checkpoint(*args, **kwargs)

    def _load_from_checkpoint(self, *args, **kwargs):
        with harness.timed("checkpoint_restore"):
            time.sleep(1.0)
            super()._load_from_checkpoint(*args, **kwargs)

    def _load_optimizer_and_scheduler(self, *args, **kwargs):
        with harness.timed("checkpoint_restore"):
            super()._load_optimizer_and_scheduler(*args, **kwargs)


def delays():
    """Twelve steps of two batches, five to an epoch, with a checkpoint after every fourth."""
    trainer(
        [MeasurementCallback()],
        data=tiny_torch.Data(10, "data_loading", 0.15),
        kind=Slow,
        max_steps=12,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=4,
        save_strategy="steps",
        save_steps=4,
        logging_steps=2,
    ).train(resume_from_checkpoint=os.path.exists("out/checkpoint-4"))


def features():
    """What depends on the trainer's version, each as a run of its own."""
    data = tiny_torch.Data(10, "data_loading", 0.1)
    saving = {"save_strategy": "steps", "save_steps": 4}
    evaluating = {"eval_strategy": "steps", "eval_steps": 3}
    trainer(
        [MeasurementCallback(run="transformers")],
        data=data,
        gradient_accumulation_steps=2,
        **saving,
        **evaluating,
    ).train()
    for dispatch in (True, False):
        options = {"accelerator_config": {"dispatch_batches": dispatch}, "output_dir": "stream"}
        trainer([], data=Stream(0), max_steps=10, save_strategy="steps", **options).train()
        callback = MeasurementCallback(run=f"skipping-{dispatch}")
        trainer([callback], data=Stream(0.05), max_steps=12, **options).train(True)


def workers():
    for method in ("fork", "spawn"):
        trainer(
            [MeasurementCallback(run=method)],
            dataloader_num_workers=1,
            dataloader_multiprocessing_context=method,
        ).train()


def ranks():
    model = tiny_torch.Net(tiny_torch.straggle)
    trainer([MeasurementCallback()], model, max_steps=40, ddp_backend="gloo").train()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
