"""A value on a device is read on another thread, once, and is not kept."""

import threading
import time
import weakref

import pytest

from recorders import Event, measurement
from tests.support import eventually
from tests.support.recording import DeviceArray, entries, start, summary, train


def losses():
    return [(entry.step, entry.values["loss"]) for entry in entries() if entry.values]


def test_each_tensor_is_read_once_off_the_training_thread_and_keeps_its_step():
    running, arrays = start(drain_seconds=0.01), [DeviceArray(step / 2) for step in range(300)]
    for step, array in enumerate(arrays):
        train([step], loss=array)
        if step == 100:
            running.summary()
    assert sorted(losses()) == [(step, step / 2) for step in range(300)]
    assert all(len(array.read_by) == 1 for array in arrays)
    assert threading.current_thread() not in {array.read_by[0] for array in arrays}
    assert summary().values == {"loss": 149.5} and not summary().counters


def test_no_tensor_is_kept_and_a_large_one_is_neither_held_nor_read():
    start(drain_seconds=0.05)
    small, large = DeviceArray(1.0), DeviceArray(1.0, shape=(8, 8))
    train([0], loss=small, logits=large)
    reads, small, large = large.read_by, weakref.ref(small), weakref.ref(large)
    assert large() is None
    eventually(lambda: small() is None)
    assert losses() == [(0, 1.0)] and not reads
    assert summary().counters == {"dropped_values": 1}


def test_a_tensor_that_raises_or_changed_in_place_is_dropped_alone():
    class Deleted(DeviceArray):
        def __float__(self):
            raise RuntimeError("Array has been deleted.")

    start(drain_seconds=60)
    gate, changed = threading.Event(), DeviceArray(1.0)
    changed._version = 0
    train([0], loss=DeviceArray(0.5, ready=gate), donated=Deleted(1.0), total=changed)
    changed._version = 1
    gate.set()
    assert summary().values == {"loss": 0.5} and summary().counters == {"dropped_values": 2}


@pytest.mark.slow
def test_a_slow_device_still_delivers_the_last_values():
    class Slow(DeviceArray):
        def __float__(self):
            time.sleep(0.3)
            return self.value

    start(shutdown_seconds=60)
    train([0, 1], loss=Slow(2.0))
    assert sorted(losses()) == [(0, 2.0), (1, 2.0)]


@pytest.mark.slow
def test_a_hung_device_costs_only_its_values_and_few_are_held():
    hung, held = threading.Event(), weakref.WeakSet()
    running = start(drain_seconds=0.05, shutdown_seconds=3)
    try:
        for step in range(10_000):
            held.add(array := DeviceArray(1.0, ready=hung))
            train([step], loss=array)
        del array
        assert running.summary().kept_steps == 10_000 and len(held) <= 8193
        stopped = time.time()
        measurement.shutdown()
        assert len(held) == 1
        assert summary().counters == {"dropped_values": 10_000}
        # The wait for the device is no part of the job.
        assert entries()[-1].event is Event.END_JOB and entries()[-1].time < stopped + 0.5
    finally:
        hung.set()
