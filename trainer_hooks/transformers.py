"""Measures Hugging Face's trainer: `Trainer(..., callbacks=[MeasurementCallback()])`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer_hooks._callbacks.transformers import MeasurementCallback

__all__ = ["MeasurementCallback"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from trainer_hooks._callbacks import transformers

    return getattr(transformers, name)
