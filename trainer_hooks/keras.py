"""Measures Keras: `model.fit(..., callbacks=[MeasurementCallback()])`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer_hooks._callbacks.keras import MeasurementCallback

__all__ = ["MeasurementCallback"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from trainer_hooks._callbacks import keras

    return getattr(keras, name)
