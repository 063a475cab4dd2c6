"""When a recorder is called, with what, and what its faults cost."""

import copy
import errno
import itertools
import logging
import threading
import time

import pytest

from recorders import Event, Recorder, measurement, register_recorder
from recorders.capture import recorder_threads
from recorders.testing import CapturingRecorder
from tests.support import eventually
from tests.support.recording import entries, start, summary, train


@register_recorder("scripted")
class Scripted(CapturingRecorder):
    """Calls `act` with each update before it keeps it."""

    latest = act = None

    def __init__(self) -> None:
        self.updates, self.threads, self.closed = [], set(), 0
        Scripted.latest = self

    def export(self, update):
        self.threads.add(threading.current_thread())
        Scripted.act(update)
        super().export(update)

    def close(self):
        self.threads.add(threading.current_thread())
        self.closed += 1
        Scripted.act(None)


@pytest.fixture(autouse=True)
def _script(monkeypatch):
    monkeypatch.setattr(Scripted, "act", lambda update: None)


def steps(recorder):
    return [entry.step for entry in recorder.entries if entry.event is Event.START_STEP]


def test_a_recorder_is_called_at_the_start_and_once_more_before_close_on_one_thread():
    start(recorder_type="scripted", interval_seconds=3600, metadata={"team": "x"})
    recorder = Scripted.latest
    measurement.record(Event.START_JOB)
    eventually(lambda: recorder.updates)
    train(range(5), loss=1.0)
    assert not recorder.closed
    measurement.shutdown()
    *earlier, last = recorder.updates
    assert earlier[0].summary.outcome == "running" and not any(u.final for u in earlier)
    assert last.final and last.deadline and last.summary.outcome == "completed"
    assert last.job.metadata == {"team": "x"} and last.summary.whole_run
    assert [e for e in recorder.entries if e.event is not Event.HEARTBEAT] == entries()
    assert last.summary.nanoseconds == summary().nanoseconds
    assert recorder.closed == 1 and len(recorder.threads - {threading.current_thread()}) == 1


@pytest.mark.slow
def test_a_recorder_is_called_every_interval_when_nothing_happens_and_no_oftener():
    start(recorder_type="scripted", interval_seconds=0.1, drain_seconds=60)
    began, updates = time.monotonic(), Scripted.latest.updates
    measurement.record(Event.START_JOB)
    eventually(lambda: len(updates) >= 8, seconds=30)
    assert len(updates) <= (time.monotonic() - began) / 0.1 + 3
    elapsed = [update.summary.elapsed_seconds for update in updates]
    assert all(before < after for before, after in itertools.pairwise(elapsed))


def test_entries_are_decoded_only_if_read_and_can_be_kept(monkeypatch):
    decoded, kept, decode = [], [], recorder_threads.Decoder.entries

    @register_recorder("keeper")
    class Keeper(Recorder):
        def export(self, update):
            kept.append(update.entries)

    monkeypatch.setattr(
        recorder_threads.Decoder, "entries", lambda *a: decoded.append(1) or decode(*a)
    )
    with start(recorder_type="keeper"):
        train(range(3), loss=2.0)
    assert not decoded
    values = [entry.values for entries in copy.deepcopy(kept) for entry in entries if entry.values]
    assert values == [{"loss": 2.0}] * 3


@pytest.mark.slow
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), SystemExit(1)])
@pytest.mark.parametrize("when", ["first", "middle", "last", "close"])
def test_a_recorder_that_raises_harms_neither_training_nor_another(when, error, caplog):
    calls = itertools.count()

    def act(update):
        moment = "close" if not update else "last" if update.final else "middle"
        if when == (moment if next(calls) else "first"):
            raise error

    Scripted.act, ticks = act, []
    with start(recorder_type="scripted,capture", interval_seconds=0.02):
        for step in range(100):
            train([step])
            if step % 50 == 0:
                seen = len(CapturingRecorder.latest().updates)
                eventually(lambda: len(CapturingRecorder.latest().updates) > seen + 5)  # noqa: B023
            ticks.append(step)
    assert steps(CapturingRecorder.latest()) == ticks == list(range(100))
    assert summary().counters["scripted.export_errors"] >= 1 and Scripted.latest.closed == 1
    assert summary().outcome == "completed" and "The recorder scripted failed" in caplog.text


@pytest.mark.slow
def test_a_stuck_recorder_has_a_bounded_backlog_and_is_told_of_its_gap():
    gate = threading.Event()
    Scripted.act = lambda update: gate.wait()
    # On a busy machine, decoding the backlog takes longer than the default.
    running = start(recorder_type="scripted", shutdown_seconds=300)
    measurement.record(Event.START_JOB)
    eventually(lambda: Scripted.latest.threads)
    for first in range(0, 300_000, 50_000):
        for step in range(first, first + 50_000):
            measurement.record(Event.START_STEP, step)
        running.summary()
    gate.set()
    dropped = summary().counters["scripted.dropped_entries"]
    (gap,) = [entry for entry in Scripted.latest.entries if entry.event is Event.GAP]
    seen = steps(Scripted.latest)
    assert gap.details["events"] == dropped and len(seen) <= recorder_threads.BACKLOG
    assert seen == list(range(seen[0], 300_000)) and summary().kept_steps == 300_000


@pytest.mark.slow
def test_a_slow_recorder_does_not_hold_the_loop_or_change_the_times():
    gate = threading.Event()
    Scripted.act = lambda update: gate.wait()
    with start(recorder_type="scripted"):
        eventually(lambda: Scripted.latest.threads)
        train(range(100))
        ended = time.time()
        time.sleep(0.5)
        gate.set()
    found = [entry for entry in Scripted.latest.entries if entry.step is not None]
    assert len(found) == 200 and all(entry.time < ended + 0.05 for entry in found)


@pytest.mark.slow
def test_a_thousand_failures_are_one_warning_and_one_recovery(caplog, capsys):
    calls = itertools.count(1)

    def act(update):
        if next(calls) <= 1000:
            raise ConnectionError("refused")

    Scripted.act = act
    with start(recorder_type="scripted", interval_seconds=0.0005):
        eventually(lambda: Scripted.latest.updates, seconds=120)
    failed, recovered = (r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING)
    assert "ConnectionError: refused" in failed and "1000 failure(s)" in recovered
    assert summary().counters == {"scripted.export_errors": 1000} and not capsys.readouterr().out


def test_a_recorder_may_record_ask_for_a_summary_and_shut_down():
    def act(update):
        if update and not update.final:
            measurement.record(Event.VALUES, seen=running.summary().last_step or 0)
            measurement.shutdown()

    Scripted.act, running = act, None
    running = start(recorder_type="scripted", shutdown_seconds=100)
    measurement.record(Event.START_JOB)
    eventually(lambda: Scripted.latest.closed, seconds=50)
    assert Scripted.latest.updates[-1].final and Scripted.latest.summary.values == {"seen": 0}


def test_a_fault_in_the_summary_costs_no_event_and_no_wait(monkeypatch):
    with monkeypatch.context() as patch, start(recorder_type="scripted", shutdown_seconds=100):
        patch.setattr("recorders.analysis.summarize.build_summary", lambda *args, **_: 1 / 0)
        train(range(100))
    assert steps(Scripted.latest) == list(range(100)) and Scripted.latest.closed
    assert not Scripted.latest.summary.whole_run
    assert summary().kept_steps == 100 and summary().counters["internal_errors"]
