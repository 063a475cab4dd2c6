"""The recorder and the calculator."""

from trainer_hooks.ml_goodput._calculator import GoodputCalculator
from trainer_hooks.ml_goodput._recorder import GoodputRecorder
from trainer_hooks.ml_goodput.goodput_utils import (
    BadputType,
    GoodputType,
    IntervalMetricType,
    MetricType,
)

__all__ = [
    "BadputType",
    "GoodputCalculator",
    "GoodputRecorder",
    "GoodputType",
    "IntervalMetricType",
    "MetricType",
]
