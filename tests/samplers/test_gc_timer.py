import gc
import sys
import time

import pytest

from recorders.samplers.gc_timer import GcTimer


@pytest.fixture
def timer():
    timer = GcTimer()
    yield timer
    timer.close()


class SlowGarbage:
    def __init__(self, when_collected):
        self.cycle = self
        self.when_collected = when_collected

    def __del__(self):
        self.when_collected()


@pytest.mark.slow
def test_the_gc_timer_counts_the_time_of_collections_and_no_other(timer):
    SlowGarbage(lambda: time.sleep(0.05))
    before = timer.total_ns()
    time.sleep(0.05)
    start = time.monotonic_ns()
    gc.collect()
    elapsed = time.monotonic_ns() - start
    assert 50_000_000 <= timer.total_ns() - before <= elapsed


@pytest.mark.slow
def test_a_collection_that_is_under_way_is_not_counted_yet(timer):
    gc.collect()
    seen = []
    SlowGarbage(lambda: seen.append(timer.total_ns()))
    before = timer.total_ns()
    gc.collect()
    assert seen == [before]


@pytest.mark.slow
def test_no_python_code_runs_in_a_collection_so_no_signal_is_lost(timer):
    gc.collect()
    others = [callback for callback in gc.callbacks if callback is not timer._callback]
    gc.callbacks[:] = [timer._callback]
    calls = []
    sys.setprofile(lambda frame, event, argument: calls.append(event))
    try:
        gc.collect()
    finally:
        sys.setprofile(None)
        gc.callbacks[:0] = others
    assert "call" not in calls


def test_closing_leaves_the_callbacks_as_they_were():
    before = gc.callbacks.copy()
    GcTimer().close()
    assert gc.callbacks == before
