"""A Keras fit with known delays. The argument is `steps_per_execution`."""

import sys

import keras
import numpy as np

from tests.trainer_hooks.harness import delay, die_at, timed
from trainer_hooks.keras import MeasurementCallback

BATCHES = 5
training = False


class Data(keras.utils.PyDataset):
    def __init__(self, slow):
        super().__init__()
        self.slow = slow

    def __len__(self):
        return BATCHES

    def __getitem__(self, index):
        if self.slow and training:  # Keras looks at a few batches before it calls any callback.
            delay("data_loading", 0.15)
        x = np.random.default_rng(index).normal(size=(8, 4)).astype(np.float32)
        return x, x.sum(axis=1, keepdims=True)


class Model(keras.Sequential):
    def evaluate(self, *args, **kwargs):
        if not training:
            return super().evaluate(*args, **kwargs)
        with timed("evaluation"):
            delay("-", 0.3)
            return super().evaluate(*args, **kwargs)

    def save_weights(self, *args, **kwargs):
        with timed("checkpoint_save"):
            delay("-", 0.2)
            return super().save_weights(*args, **kwargs)

    def load_weights(self, *args, **kwargs):
        with timed("checkpoint_restore"):
            delay("-", 0.5)
            return super().load_weights(*args, **kwargs)


class Killer(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        global training
        training, self.epoch = True, epoch

    def on_train_batch_end(self, batch, logs=None):
        die_at(self.epoch * BATCHES + batch + 1)


model = Model([keras.Input((4,)), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
model.compile(optimizer="adam", loss="mse", steps_per_execution=int(sys.argv[1]))
model.evaluate(Data(slow=False), verbose=0)  # Compiled now, so that later ones are all evaluation.
callbacks = [
    keras.callbacks.BackupAndRestore("backup"),
    keras.callbacks.ModelCheckpoint("best.weights.h5", save_weights_only=True),
    Killer(),
    MeasurementCallback(),
]
model.fit(
    Data(slow=True), validation_data=Data(slow=False), epochs=3, callbacks=callbacks, verbose=0
)
