"""Whichever writer is in use, its functions behave as Python functions do."""

import copy
import inspect
import pickle
import pydoc
import sys
import time
import typing
import weakref
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest import mock

import pytest

from recorders import Event, measurement
from recorders._encoding import FILLER, RECORD
from recorders.capture import hot_path, python_writer
from recorders.capture.ring_writer import RingWriter
from recorders.journal.ring import Ring
from recorders.measurement import record
from tests.support import python
from tests.support.recording import entries, start

PARAMETERS = {
    "record": ["event", "step", "values"],
    "record_at": ["monotonic_ns", "event", "step", "on_thread", "values"],
    "phase": ["name"],
    "section": ["name"],
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_function_has_its_name_signature_and_docstring_and_pickles(name):
    function = getattr(measurement, name)
    assert function.__name__ == name and inspect.isroutine(function)
    assert list(inspect.signature(function).parameters) == PARAMETERS[name]
    assert list(typing.get_type_hints(function)) == [*PARAMETERS[name], "return"]
    assert "Args:" in pydoc.render_doc(function)
    assert pickle.loads(pickle.dumps(function)) is function is copy.deepcopy(function)
    assert weakref.ref(function)() is function
    with pytest.raises(TypeError, match=rf"{name}\(\) takes"):
        function(1, 2, 3, 4)


@pytest.mark.parametrize("autospec", [None, True])
def test_record_can_be_mocked(autospec):
    with mock.patch("recorders.measurement.record", autospec=autospec) as fake:
        measurement.record(Event.END_STEP, 1, loss=2.0)
    fake.assert_called_once_with(Event.END_STEP, 1, loss=2.0)
    assert measurement.record is record


def test_a_clock_that_is_no_longer_the_replacement_is_not_called():
    clock = mock.Mock(wraps=time.monotonic_ns)
    writer = RingWriter(Ring.in_memory(64), id)
    try:
        with mock.patch("time.monotonic_ns", clock):
            hot_path.attach(writer)
        clock.side_effect = IndexError
        record(Event.START_STEP, 7)
    finally:
        hot_path.attach(None)
    assert [step for _, step, _ in RECORD.iter_unpack(writer.ring.take(0, 64)[1])] == [7]


def test_a_function_imported_early_follows_each_new_measurement():
    for step in (1, 2):
        running = start(run=f"job-{step}")
        record(Event.START_STEP, step)
        assert running.summary().last_step == step


@pytest.mark.slow
def test_what_one_writer_pickles_the_other_loads():
    blocks = [measurement.phase("Evaluation"), measurement.phase("a"), measurement.section("a")]
    data = pickle.dumps([record, measurement.record_at, *blocks])
    source = """
        import pickle, sys
        from recorders import measurement
        from recorders.capture import hot_path
        record, record_at, *blocks = pickle.loads(bytes.fromhex(sys.argv[1]))
        assert (record, record_at) == (measurement.record, measurement.record_at)
        measurement.initialize(run="job")
        for block in blocks:
            with block:
                pass
        print(hot_path.python_reason)
    """
    result = python(source, data.hex(), env={"RECORDERS_PURE_PYTHON": "1"})
    assert result.stdout == "RECORDERS_PURE_PYTHON is set\n", result.stderr
    assert [(entry.event, entry.name) for entry in entries() if entry.event.is_start] == [
        (Event.START_EVALUATION, None),
        (Event.START_CUSTOM_BADPUT_EVENT, "a"),
        (Event.START_SECTION, "a"),
    ]


@pytest.mark.parametrize(
    ("file", "flags", "changes", "reason"),
    [
        (None, "", {}, "was not built when"),
        ("_c_writer.abi3.so", "t", {}, "not built for a free-threaded"),
        ("_c_writer.abi3.so", "", {"SOURCE_CHECKSUM": "crc32:older"}, "sources have changed"),
        ("_c_writer.abi3.so", "", {"monotonic_ns": lambda: 0}, "clock is not"),
    ],
)
def test_an_extension_that_does_not_fit_is_not_used(file, flags, changes, reason, monkeypatch):
    module = SimpleNamespace(**{"SOURCE_CHECKSUM": "crc32:present", **changes})
    spec = file and ModuleSpec("_c_writer", None, origin=file)
    importer = SimpleNamespace(
        util=SimpleNamespace(find_spec=lambda name: spec), import_module=lambda name: module
    )
    monkeypatch.setattr(hot_path, "importlib", importer)
    monkeypatch.setattr(hot_path, "source_checksum", lambda: "crc32:present")
    monkeypatch.setattr(sys, "abiflags", flags)
    with pytest.raises(ImportError, match=reason):
        hot_path.load_extension()


def test_the_drain_is_woken_only_when_half_the_ring_waits_for_it():
    wakes = []
    writer = RingWriter(Ring.in_memory(64), wakes.append)
    for _ in range(10):
        for _ in range(31):
            writer.cursor.write(1, 1, 1)
        writer.ring.take(writer.ring.taken, 64)
    assert not wakes
    for _ in range(40):
        writer.cursor.write(1, 1, 1)
    assert wakes


def test_a_burst_lets_go_of_the_gil_twice_at_most_while_the_drain_is_stuck(monkeypatch):
    writer = RingWriter(Ring.in_memory(4096), lambda reason: None)
    pauses = []
    monkeypatch.setattr("recorders.capture.ring_writer.time", SimpleNamespace(sleep=pauses.append))
    for _ in range(3 * 4096):
        writer.cursor.write(1, 1, 1)
    assert len(pauses) == 2


def test_the_python_writer_keeps_values_with_their_event_when_another_thread_comes_between():
    ring = Ring.in_memory(64)
    cursor = python_writer.Cursor(ring, id)
    cursor.positions = iter([32, 96, 128, 160, 64])
    cursor.write_together(5, [(1, 1), (2, 2)])
    cursor.write(6, 3, 3)
    records = list(RECORD.iter_unpack(ring.take(0, 64)[1]))
    assert records == [(0, 0, FILLER), (6, 3, 3), (0, 0, FILLER), (5, 1, 1), (5, 2, 2)]
