"""A small model under Lightning's trainer. Afterwards: recorders report runs/lightning"""

import lightning
import torch
from torch.utils.data import DataLoader

from trainer_hooks.lightning import MeasurementCallback


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(64, 16), torch.nn.Linear(16, 64))

    def training_step(self, x):
        loss = torch.nn.functional.mse_loss(self.layers(x), x)
        self.log("loss", loss)
        return loss

    def validation_step(self, x):
        self.log("val_loss", torch.nn.functional.mse_loss(self.layers(x), x))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    data = torch.randn(2304, 64)
    trainer = lightning.Trainer(max_epochs=3, callbacks=[MeasurementCallback(run="lightning")])
    trainer.fit(Autoencoder(), DataLoader(data[256:], 32), DataLoader(data[:256], 32))
