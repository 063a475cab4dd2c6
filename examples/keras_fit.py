"""Keras with one more callback. Interrupt it and run it again: it resumes, and so does the report.

KERAS_BACKEND=jax python examples/keras_fit.py && recorders report runs/keras-example
"""

import keras
import numpy as np

from trainer_hooks.keras import MeasurementCallback

x = np.random.normal(size=(1000, 16))
model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(1)])
model.compile(optimizer="adam", loss="mse")
model.fit(
    x,
    x.sum(axis=1),
    epochs=4,
    validation_split=0.2,
    callbacks=[
        keras.callbacks.BackupAndRestore("checkpoints/keras-example"),
        MeasurementCallback(run="keras-example"),
    ],
)
