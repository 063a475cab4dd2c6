"""The C writer runs no Python for common calls, leaks nothing, and writes only where it may."""

import contextlib
import gc
import itertools
import mmap
import os
import sys
import threading
import time
import tracemalloc
import weakref

import numpy as np
import pytest

from recorders import Event, measurement
from recorders._encoding import RECORD
from recorders.capture import hot_path, ring_writer
from recorders.capture.ring_writer import RingWriter
from recorders.journal.ring import Ring, layout
from recorders.measurement import phase, record, record_at, section
from tests.support import python
from tests.support.arrays import Array, BrokenTensor, InferenceTensor, Tensor

#: From Python 3.12 on, such objects as None have a huge count that means nothing.
IMMORTAL_COUNT = 2**29
STEP = 10**6
LOSS = 0.123
NAME = "".join(["for", "ward"])
NUMPY = np.float32(1)
ARRAY = Array(1)
TENSOR = Tensor(1)
IDENT = threading.get_ident()
ODD_VALUES = [Tensor(1, requires_grad=True), InferenceTensor(1), Tensor(1, (2,)), 10**400, [1]]
ODD_VALUES += [BrokenTensor(1, requires_grad=True)]


def common_calls():
    record(Event.START_STEP, STEP)
    record(Event.END_DATA_LOADING, None)
    record(Event.START_EVALUATION)
    record(Event.END_STEP, step=STEP, loss=LOSS, tokens=STEP, lr=NUMPY, a=ARRAY, b=TENSOR)
    record_at(STEP, Event.END_STEP, STEP, on_thread=None, loss=LOSS)
    record_at(STEP, Event.START_SECTION, None, on_thread=IDENT, name=NAME)
    with phase("data_loading"), phase(NAME), section(NAME):
        pass


def other_calls(writer):
    for value in ODD_VALUES:
        record(Event.VALUES, STEP, loss=value)
    record(NAME, STEP, loss=LOSS)
    record(event=Event.VALUES)
    record_at(STEP, Event.VALUES, STEP, on_thread=STEP)
    record_at(LOSS, Event.VALUES, on_thread=ARRAY)
    record.__call__(Event.VALUES, STEP)
    with contextlib.suppress(TypeError):
        record(Event.VALUES, STEP, LOSS)
    with contextlib.suppress(KeyError), section(name=NAME), phase(STEP):
        raise KeyError(NAME)
    writer.cursor.write(STEP, STEP, STEP)
    with contextlib.suppress(TypeError):
        writer.cursor.write_together(STEP, [(STEP, STEP), (NAME, STEP)])
    hot_path.Marker((Event.START_SECTION, Event.END_SECTION), NAME)
    hot_path.Cursor(writer.ring, print)
    hot_path.cached_in({}, idle=print)(print)
    with contextlib.suppress(AttributeError):
        hot_path._extension.attach(ARRAY, None)
    ring_writer.attach(writer)


class Observer:
    def span_event(self, event, name, is_block):
        return ODD_VALUES if event.is_start else None


def mapped_writer():
    zeros, end = layout(64, b"")
    buffer = mmap.mmap(-1, zeros + len(end))
    buffer[zeros:] = end
    return RingWriter(Ring(buffer), lambda reason: None)


def test_common_calls_run_no_python_code(writer):
    common_calls()
    called = []
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
    try:
        common_calls()
    finally:
        sys.setprofile(None)
    assert called == ["common_calls"] and len(writer.tensors.waiting) == 4


@pytest.mark.parametrize("observer", [None, Observer()], ids=["alone", "observed"])
def test_no_call_leaks_memory_or_changes_a_reference_count(writer, observer):
    rounds = 150
    writer.observer = observer
    watched = [STEP, LOSS, NAME, NUMPY, ARRAY, TENSOR, IDENT, ODD_VALUES, *ODD_VALUES, *Event]
    watched += [None, True, False, Tensor._version, writer, writer.ring, writer.ring.buffer]
    watched += [writer.cursor, writer.tensors, writer.tensors.kinds, writer.tensors.waiting]
    watched += [writer.value_numbers, writer.fast_events, observer, section(NAME), print]
    watched += [hot_path.Cursor, hot_path.Marker, type(record), hot_path._extension]

    def measure():
        for _ in range(rounds):
            common_calls()
            other_calls(writer)
        writer.tensors.waiting.clear()
        # It keeps the names of attributes that were looked up lately.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        gc.collect()
        ours = [tracemalloc.Filter(True, path) for path in (__file__, "*/recorders/capture/*")]
        blocks = len(tracemalloc.take_snapshot().filter_traces(ours).traces)
        return [blocks, *map(sys.getrefcount, watched)]

    tracemalloc.start()
    try:
        counts = [measure() for _ in range(5)]
    finally:
        tracemalloc.stop()
    # A fault changes a count in every round. Caches and deferred frees do so only now and then.
    for what, *series in zip(["blocks", *watched], *counts, strict=True):
        if series[0] >= IMMORTAL_COUNT:
            continue
        changes = [after - before for before, after in itertools.pairwise(series)]
        assert min(changes) < rounds / 2 and max(changes) > -rounds / 2, (what, series)


def test_the_ring_stays_mapped_for_a_call_that_outlasts_its_measurement():
    class Ending(float):
        def __float__(self):
            ring_writer.current().ring.close()
            ring_writer.attach(None)
            gc.collect()
            seen.append(mapping() is not None)
            return 1.0

    seen = []
    ring_writer.attach(mapped_writer())
    mapping = weakref.ref(ring_writer.current().ring.buffer)
    record(Event.VALUES, 1, loss=1.0)
    record(Event.VALUES, 2, loss=Ending())
    gc.collect()
    assert seen == [True] and mapping() is None


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_cannot_write_through_its_parents_cursor():
    writer = mapped_writer()
    writer.cursor.write(1, 1, 1)
    if not (child := os.fork()):
        try:
            writer.cursor.write(2, 2, 2)
            ring_writer.attach(writer)
            record(Event.START_STEP, 2)
        finally:
            os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert writer.ring.take(0, 64) == (0, RECORD.pack(1, 1, 1))


def test_an_interrupt_inside_a_conversion_is_passed_on_and_leaves_no_unwritten_slot(writer):
    class Interrupted(Tensor):
        def detach(self):
            raise KeyboardInterrupt

    record(Event.VALUES, 1, a=1.0, b=Interrupted(1))
    with pytest.raises(KeyboardInterrupt):
        record(Event.VALUES, 2, a=1.0, b=Interrupted(1, requires_grad=True))
    record(Event.VALUES, 3)
    assert [step for _, step, _ in RECORD.iter_unpack(writer.ring.take(0, 64)[1])][1:] == [1, 3]


def test_a_ring_that_is_shorter_than_it_says_is_refused():
    ring = Ring.in_memory(64)
    cursor = hot_path.Cursor(ring, print)
    ring.buffer = bytearray(ring.size - 1)
    with pytest.raises(ValueError, match="too short"):
        cursor.write(1, 1, 1)


def test_events_have_the_time_of_pythons_monotonic_clock(writer):
    before_ns = time.monotonic_ns()
    record(Event.START_STEP, 1)
    after_ns = time.monotonic_ns()
    assert before_ns <= RECORD.unpack(writer.ring.take(0, 64)[1])[0] <= after_ns


def test_a_decorated_function_outlives_its_block_in_the_cache(writer):
    work = measurement.section("kept")(lambda: None)
    for number in range(3000):
        section(f"s{number}")
    gc.collect()
    work()
    assert len(writer.ring.take(0, 64)[1]) == 2 * RECORD.size


@pytest.mark.slow
def test_python_may_exit_while_daemon_threads_record_and_the_gil_stays_as_it_was():
    result = python("""
        import sys, threading, time
        had_gil = getattr(sys, "_is_gil_enabled", bool)()
        from recorders import Event, measurement
        from recorders.capture import hot_path, ring_writer
        from recorders.journal.ring import Ring

        def work(record=measurement.record, phase=measurement.phase, event=Event.VALUES):
            while True:
                with phase("a"):
                    record(event, 1, loss=1.0)

        class Late:
            def __del__(self, record=measurement.record, block=measurement.phase("a")):
                with block:
                    record("values", 1)

        assert not hot_path.python_reason and getattr(sys, "_is_gil_enabled", bool)() == had_gil
        for _ in range(3):
            threading.Thread(target=work, daemon=True).start()
        for _ in range(20):
            ring_writer.attach(ring_writer.RingWriter(Ring.in_memory(64), id))
            time.sleep(0.001)
        late = Late()
    """)
    assert (result.returncode, result.stderr) == (0, "")
