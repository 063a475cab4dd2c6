"""Lets a test spend seconds of the measurement's time without waiting for them."""

import sys
import time
from collections import Counter
from contextlib import contextmanager

import pytest


class FakeTime:
    """A monotonic clock that moves only when told to, and knows what each second was spent on."""

    def __init__(self):
        self.now_ns = time.monotonic_ns()
        self.spent = Counter()

    def __call__(self):
        return self.now_ns

    def spend(self, category, seconds):
        self.now_ns += round(seconds * 1e9)
        self.spent[category] += seconds


@contextmanager
def fake_time():
    """Gives the library and its hooks a `FakeTime`. Import the hooks first."""
    clock = FakeTime()
    real = time.monotonic_ns
    with pytest.MonkeyPatch.context() as patch:
        for name, module in list(sys.modules.items()):
            is_ours = name.startswith(("recorders", "trainer_hooks"))
            if is_ours and getattr(module, "__dict__", {}).get("monotonic_ns") is real:
                patch.setattr(module, "monotonic_ns", clock)
        patch.setattr(time, "monotonic_ns", clock)
        yield clock
