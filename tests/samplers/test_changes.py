"""Which readings are stored, and what a reader makes of them."""

import json
import random

import pytest

from recorders import Entry, Event, Job, _encoding
from recorders.analysis.timeline import readings
from recorders.analysis.timeline.header import Header
from recorders.analysis.timeline.timeline import Timeline
from recorders.journal import file_names
from recorders.journal.reader import ProcessReader
from recorders.journal.stores import open_store
from recorders.journal.writer import journal_bytes, write_journal
from recorders.samplers.changes import Budget, ChangeFilter, Priority

SECOND = 10**9
HEADER = Header("0-1", Job("run"), 0, 0)


def values(**named):
    return {(name, ""): float(value) for name, value in named.items()}


def spent():
    """A budget with nothing left for routine changes."""
    budget = Budget()
    budget.spend({"padding": "x" * 2500})
    return budget


def heartbeat(seconds, details):
    return Entry(Event.HEARTBEAT, round(seconds * SECOND), details=details)


def timeline_of(entries):
    timeline = Timeline(HEADER)
    for batch in _encoding.encode(entries):
        timeline.feed(batch)
    return timeline


def test_only_what_has_changed_enough_is_stored():
    changes = ChangeFilter(Budget())
    changes.add(values(a=1000, b=1000, gc_ratio=0.1), 0)
    assert changes.add(values(a=1005, b=1000, gc_ratio=0.11), 10) is None
    assert changes.add(values(a=1011, b=1001, gc_ratio=0.11), 20) == {"readings": {"": {"a": 1011}}}


def test_the_last_sample_stores_every_difference():
    changes = ChangeFilter(spent())
    changes.add(values(a=1000), 0)
    assert changes.add(values(a=1001), 1, Priority.REQUIRED) == {"readings": {"": {"a": 1001}}}


@pytest.mark.parametrize(
    ("before", "after", "is_stored"),
    [
        (values(gpu_power_watts=300), values(gpu_power_watts=600), False),
        (values(gpu_uncorrected_ecc_errors=0), values(gpu_uncorrected_ecc_errors=1), True),
        (values(gpu_lost=0), values(gpu_xid_79=1), True),
        (values(memory_used_bytes=10), values(memory_used_bytes=500), False),
        (values(memory_used_bytes=990), values(memory_used_bytes=995), True),
        (values(disk_free_bytes=100), values(disk_free_bytes=0), True),
    ],
)
def test_with_the_budget_spent_only_faults_and_shortages_are_stored(before, after, is_stored):
    limits = values(memory_limit_bytes=1000, disk_size_bytes=1000)
    changes = ChangeFilter(spent())
    changes.add(before | limits, 0)
    assert bool(changes.add(after | limits, 10)) is is_stored


def test_a_fault_that_flaps_without_end_stops_at_the_reserve():
    changes = ChangeFilter(Budget())
    stored = [changes.add(values(gpu_thermal_throttled=n % 2), n) for n in range(5000)]
    assert 50 < sum(map(bool, stored)) < 150


def test_a_ratio_that_waited_for_the_budget_keeps_its_mean():
    budget = spent()
    changes = ChangeFilter(budget)
    entries = []
    for index in range(601):
        budget.earn(40)
        ratio = 0.5 if index >= 300 and index % 5 == 0 else 0.0
        if details := changes.add(values(gc_ratio=ratio), index * 10):
            entries.append(heartbeat(index * 10, details))
    series = timeline_of(entries).readings.get("gc_ratio")
    assert series.mean(0, 2900 * SECOND) == 0
    assert series.mean(3000 * SECOND, 5900 * SECOND) == pytest.approx(0.1, abs=0.02)


def test_a_long_series_stays_short_and_keeps_its_ends_and_its_mean():
    rng = random.Random(0)
    ratios = [round(rng.random(), 3) for _ in range(5000)]
    entries = [
        heartbeat(index, {"readings": {"": {"count": index, "gc_ratio": ratio}}})
        for index, ratio in enumerate(ratios)
    ]
    found = timeline_of(entries).readings
    counts = [point.value for point in found.get("count").points()]
    assert len(counts) <= readings.MAX_POINTS
    assert counts[0] == 0
    assert counts[-50:] == list(range(4950, 5000))
    assert found.get("count").at(2500 * SECOND) == pytest.approx(2500, abs=100)
    assert found.get("gc_ratio").mean(0, 5000 * SECOND) == pytest.approx(sum(ratios) / 5000)


@pytest.mark.parametrize(
    "malformed", [None, 3, [], {"": 3}, {"": {"a": "x"}}, {"": {"a": None}}, {"": {"": 1}}]
)
def test_malformed_readings_are_skipped(malformed):
    entries = [heartbeat(1, {"readings": malformed}), heartbeat(2, {"readings": {"d": {"b": 2}}})]
    assert timeline_of(entries).readings.latest() == {"b": {"d": 2}}


@pytest.mark.slow
def test_a_reader_gets_the_series_from_rollups_without_a_replay(tmp_path, monkeypatch):
    entries = [Entry(Event.START_JOB, 0)]
    for step in range(10_000):
        entries.append(Entry(Event.START_STEP, step * SECOND, step))
        if step % 100 == 0:
            entries.append(heartbeat(step, {"readings": {"": {"count": step}}}))
    store = open_store(str(tmp_path / "run"))
    write_journal(store, HEADER, entries)
    expected = timeline_of(entries).readings.get("count").points()
    name = file_names.journal_name(HEADER)
    size = sum(map(len, journal_bytes(HEADER, entries)))

    monkeypatch.setattr(Timeline, "feed", lambda *arguments: pytest.fail("replayed"))
    reader = ProcessReader(store, name, "run")
    reader.read({name: size}, lambda count: None)
    assert reader.timeline.readings.get("count").points() == expected
    assert len(expected) == 100
    assert reader.timeline.notes == []
    assert "count" not in json.dumps(reader.timeline.state.status)
