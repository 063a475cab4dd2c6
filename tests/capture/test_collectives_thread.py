"""When snapshots of collectives are taken, against a stand-in for PyTorch and on a fake clock."""

import json
import pickle
import sys
import threading
from types import SimpleNamespace

import pytest

from recorders import Event, measurement
from recorders.analysis.diagnosis.hangs import snapshots
from recorders.capture import collectives_thread, flight_recorder
from recorders.capture.collectives_thread import CollectivesThread
from tests.support import eventually, python
from tests.support.flight_dumps import entry

SECOND = 10**9


class FakeTorch:
    """One process group, with the two functions that dump one backend's flight recorder."""

    def __init__(self, monkeypatch, backend):
        self.entries = []
        self.dumps = []
        self.on_dump = lambda: None
        name = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}[backend]
        bindings = SimpleNamespace(**{name: self.dump, f"{name}_json": self.status})
        world = SimpleNamespace(
            pg_map={"pg": (backend, None)},
            pg_names={"pg": "0"},
            pg_group_ranks={"pg": {0: 0, 1: 1}},
        )
        monkeypatch.setitem(sys.modules, "torch._C._distributed_c10d", bindings)
        monkeypatch.setitem(
            sys.modules, "torch.distributed.distributed_c10d", SimpleNamespace(_world=world)
        )

    def status(self, with_collectives, only_active):
        assert not with_collectives
        counts = {
            "last_enqueued_collective": str(len(self.entries)),
            "last_completed_collective": str(sum(found["retired"] for found in self.entries) or -1),
        }
        return json.dumps({"pg_status": {"0": counts}})

    def dump(self, with_collectives, with_stacks, only_active):
        self.dumps.append(with_stacks)
        self.on_dump()
        return pickle.dumps({"entries": self.entries})


class Driver:
    """Polls a thread that is never started, and keeps the status that it writes."""

    def __init__(self):
        self.status = {}
        self.now_ns = 100 * SECOND
        self.thread = CollectivesThread(self, stall_after_seconds=60)
        self.thread.try_start = lambda: True

    def note(self, event, details):
        self.status.update(details)

    def wake(self, reason):
        pass

    def stand_still(self, seconds):
        timeline = SimpleNamespace(
            open_attempt=SimpleNamespace(verdict=None),
            state=SimpleNamespace(last=self.now_ns),
            position=lambda now_ns: SimpleNamespace(since=0),
        )
        for _ in range(round(2 * seconds)):
            self.now_ns += SECOND // 2
            self.thread.observe(timeline, self.now_ns)
            self.thread.poll(self.now_ns)

    @property
    def snapshot(self):
        return snapshots.snapshot_in(self.status, snapshots.SNAPSHOT)


def test_a_wait_is_saved_once_and_without_stacks_and_its_end_is_noted(monkeypatch):
    torch = FakeTorch(monkeypatch, "gloo")
    torch.entries = [entry(1)]
    driver = Driver()
    driver.stand_still(2)
    assert driver.snapshot.waits_in.name == "all_reduce"
    driver.stand_still(100)
    assert (torch.dumps, driver.status[snapshots.UNTIL_NS]) == ([False], None)
    torch.entries[0]["retired"] = True
    driver.stand_still(0.5)
    assert driver.status[snapshots.UNTIL_NS] == driver.now_ns
    assert driver.snapshot.is_waiting


def test_long_steps_pay_for_one_snapshot_and_a_real_wait_is_saved_before_its_timeout(monkeypatch):
    torch = FakeTorch(monkeypatch, "gloo")
    driver = Driver()
    for number in range(1, 50):
        torch.entries.append(entry(number, retired=True, timeout=20))
        driver.stand_still(8)
    assert len(torch.dumps) == 1
    torch.entries.append(entry(50, timeout=20))
    driver.stand_still(11)
    assert driver.snapshot.waits_in.number == 50


def test_the_status_is_saved_before_nccls_entries_are_asked_for(monkeypatch):
    torch = FakeTorch(monkeypatch, "nccl")
    torch.entries = [entry(1, backend="nccl")]
    driver = Driver()
    seen = []
    torch.on_dump = lambda: seen.append(driver.snapshot)
    driver.stand_still(6)
    assert [(snapshot.is_waiting, snapshot.operations) for snapshot in seen] == [(True, ())]
    assert driver.status[snapshots.USES_NCCL]


@pytest.mark.parametrize(("share", "is_idle"), [(0, True), (0.5, False)])
def test_a_rank_is_idle_only_while_it_uses_no_cpu(monkeypatch, share, is_idle):
    FakeTorch(monkeypatch, "gloo").entries = [entry(1, retired=True)]
    monkeypatch.setattr(collectives_thread, "_read_cpu", lambda ns: (ns, 0, share * ns / SECOND))
    driver = Driver()
    driver.stand_still(40)
    assert (driver.status[snapshots.IDLE_SINCE_NS] is not None) == is_idle


@pytest.mark.slow
def test_a_dump_that_never_returns_holds_up_neither_training_nor_the_end(monkeypatch):
    torch = FakeTorch(monkeypatch, "gloo")
    torch.entries = [entry(1)]
    release = threading.Event()
    torch.on_dump = release.wait
    try:
        with measurement.initialize(run="stuck", drain_seconds=0.1) as running:
            measurement.record(Event.START_STEP, 0)
            eventually(lambda: torch.dumps)
            measurement.record(Event.END_STEP, 0)
            assert running.summary().last_step == 0
    finally:
        release.set()


def test_a_dump_that_names_a_class_is_refused():
    with pytest.raises(pickle.UnpicklingError, match="plain values"):
        flight_recorder.load_dump(pickle.dumps({"entries": SimpleNamespace()}))


@pytest.mark.slow
def test_a_program_without_pytorch_imports_none_and_gets_no_thread():
    source = """
import sys, threading, time
from recorders import measurement
with measurement.initialize(run="plain", drain_seconds=0.05):
    time.sleep(0.3)
    print("torch" in sys.modules, any("collectives" in t.name for t in threading.enumerate()))
"""
    assert python(source).stdout.split() == ["False", "False"]
