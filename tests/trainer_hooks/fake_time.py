"""Lets a test spend seconds of the measurement's time without waiting for them."""

import sys
import time
from collections import Counter
from contextlib import contextmanager

import pytest

from recorders.capture import ring_writer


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
    epoch_offset_ns = time.time_ns() - clock.now_ns
    fakes = {"monotonic_ns": clock, "time_ns": lambda: clock.now_ns + epoch_offset_ns}
    ours = [
        module
        for name, module in list(sys.modules.items())
        if name.startswith(("recorders", "trainer_hooks"))
    ]
    patch = pytest.MonkeyPatch()
    try:
        for name, fake in fakes.items():
            real = getattr(time, name)
            for module in [*ours, time]:
                if vars(module).get(name) is real:
                    patch.setattr(module, name, fake)
        # The C writer looks at which clock is in use when it is attached.
        ring_writer.attach(ring_writer.current())
        yield clock
    finally:
        patch.undo()
        ring_writer.attach(ring_writer.current())
