"""Jobs on Lightning's trainer for test_lightning.py. The first argument names one."""

import os
import sys
import time

import lightning
import torch
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from torch.utils.data import DataLoader

from tests.trainer_hooks import harness
from tests.trainer_hooks.jobs import tiny_torch
from trainer_hooks.lightning import MeasurementCallback


class Module(lightning.LightningModule):
    def __init__(self, before_forward=None):
        super().__init__()
        self.net = tiny_torch.Net(before_forward)

    def training_step(self, batch):
        harness.die_at(self.global_step + 1)
        loss = self.net(**batch)["loss"]
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.net(**batch)["loss"], batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def trainer(callbacks, kind=lightning.Trainer, **arguments):
    defaults = {
        "accelerator": "cpu",
        "max_steps": 6,
        "logger": False,
        "enable_checkpointing": any(isinstance(c, Checkpoint) for c in callbacks),
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return kind(callbacks=callbacks, **{**defaults, **arguments})


def loader(size=8, **arguments):
    return DataLoader(tiny_torch.Data(size), **arguments)


class SlowModule(Module):
    """Times the trainer's own work along with the delay: under load it is not small."""

    def on_validation_start(self):
        self.evaluating = harness.timed("evaluation")
        self.evaluating.__enter__()
        time.sleep(0.4)

    def on_validation_epoch_end(self):
        self.evaluating.__exit__(None, None, None)


class SlowTrainer(lightning.Trainer):
    def save_checkpoint(self, *args, **kwargs):
        with harness.timed("checkpoint_save"):
            super().save_checkpoint(*args, **kwargs)


class SlowDisk(TorchCheckpointIO):
    def save_checkpoint(self, *args, **kwargs):
        time.sleep(0.4)
        super().save_checkpoint(*args, **kwargs)

    def load_checkpoint(self, *args, **kwargs):
        with harness.timed("checkpoint_restore"):
            time.sleep(1.5)
            return super().load_checkpoint(*args, **kwargs)


def delays():
    """Twelve steps of two batches, five to an epoch, with a checkpoint after every fourth."""
    saver = ModelCheckpoint("out", "{step}", every_n_train_steps=4, save_top_k=-1)
    trainer(
        [MeasurementCallback(), saver],
        kind=SlowTrainer,
        max_steps=12,
        accumulate_grad_batches=2,
        num_sanity_val_steps=1,
        log_every_n_steps=2,
        plugins=[SlowDisk()],
    ).fit(
        SlowModule(lambda: harness.delay("step", 0.05)),
        DataLoader(tiny_torch.Data(10, "data_loading", 0.15)),
        loader(2),
        ckpt_path="out/step=4.ckpt" if os.path.exists("out/step=4.ckpt") else None,
    )


def workers():
    for method in ("fork", "spawn"):
        data = loader(num_workers=1, multiprocessing_context=method)
        trainer([MeasurementCallback(run=method)]).fit(Module(), data)


def ranks():
    """Lightning starts the second rank itself, so no launcher says which rank is which."""
    fit = trainer([MeasurementCallback()], devices=2, strategy="ddp", max_steps=40).fit
    fit(Module(tiny_torch.straggle), loader(80))


def fail_on_rank_one():
    if torch.distributed.get_rank() == 1:
        raise RuntimeError("boom")


def spawned():
    fit = trainer([MeasurementCallback()], devices=2, strategy="ddp_spawn").fit
    fit(Module(fail_on_rank_one), loader())


if __name__ == "__main__":
    globals()[sys.argv[1]]()
