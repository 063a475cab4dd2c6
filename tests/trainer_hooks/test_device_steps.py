"""The logic for asynchronous devices, against a simulated one whose true times are known."""

from collections import Counter
from types import SimpleNamespace

import pytest

from recorders import Event
from trainer_hooks._common import device_clock, event_queue
from trainer_hooks._common import steps as steps_module
from trainer_hooks._common.device_clock import OpaqueClock, PolledClock, TimedClock
from trainer_hooks._common.steps import StepTracker

MS = 10**6


class Machine:
    """A host clock, a device that works through a queue, and the events that were recorded."""

    def __init__(self, drift=1.0):
        self.now = 1000 * MS
        self.free_at = self.now
        self.drift = drift
        self.capturing = False
        self.made = 0
        self.events = []
        self.sections = Counter()
        self.step = None
        self.section_began = None

    def current(self):
        return None

    def BackgroundThread(self, name, target):
        return SimpleNamespace(try_start=lambda: False)

    def launch(self, ms):
        self.free_at = max(self.free_at, self.now) + ms * MS

    def spend(self, ms):
        self.now += ms * MS

    def synchronise(self):
        self.now = max(self.now, self.free_at)

    def is_usable(self):
        return not self.capturing

    def record_event(self, spare):
        assert not self.capturing
        self.made += spare is None
        event = spare or DeviceEvent(self)
        event.at = max(self.free_at, self.now)
        return event

    def record(self, event, step=None, **values):
        self.record_at(self.now, event, step, **values)

    def record_at(self, ns, event, step=None, **values):
        if event is Event.START_STEP:
            self.step = step
        if event is Event.START_SECTION:
            self.section_began = ns
        elif event is Event.END_SECTION:
            self.sections[self.step, values["name"]] += round((ns - self.section_began) / MS)
        else:
            assert (self.events[-1][0] if self.events else 0) <= ns <= self.now
            self.events.append((ns, event.name, step))

    def total_ms(self, span):
        signs = {f"START_{span}": -1, f"END_{span}": 1}
        return round(sum(signs.get(name, 0) * ns for ns, name, _ in self.events) / MS)


class DeviceEvent:
    def __init__(self, machine):
        self.machine = machine

    def query(self):
        assert not self.machine.capturing
        return self.at <= self.machine.now

    def elapsed_time(self, later):
        assert self.query() and later.query(), "this would wait for the device"
        return (later.at - self.at) / MS * self.machine.drift


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    for module in (steps_module, event_queue):
        monkeypatch.setattr(module, "measurement", machine)
    for module in (steps_module, event_queue, device_clock):
        monkeypatch.setattr(module, "monotonic_ns", lambda: machine.now)
    return machine


def train(machine, count, *, loading, reads_loss, unlabelled=0, steps=None):
    """Steps that take the device 50 ms and the host nothing."""
    steps = steps or StepTracker(TimedClock(machine))
    for _ in range(count):
        steps.fetching()
        machine.spend(loading)
        steps.fetched(begin=True)
        for name, ms in (("forward", 10), ("backward", 25), ("sync", 10), (None, 5)):
            steps.section(name)
            machine.launch(ms)
        steps.finish()
        if reads_loss:
            machine.synchronise()
        machine.spend(unlabelled)
    machine.synchronise()
    steps.settle()


@pytest.mark.parametrize("reads_loss", [False, True])
def test_sections_have_the_device_s_times_and_their_own_steps(machine, reads_loss):
    train(machine, 5, loading=1, reads_loss=reads_loss)

    truth = {"forward": 10, "backward": 25, "sync": 10}
    assert machine.sections == {(n, name): ms for n in range(1, 6) for name, ms in truth.items()}


def test_a_step_ends_when_the_device_is_done_and_not_with_what_follows(machine):
    train(machine, 5, loading=20, reads_loss=True, unlabelled=300)

    assert (machine.total_ms("STEP"), machine.total_ms("DATA_LOADING")) == (250, 100)


@pytest.mark.parametrize(("loading", "lost"), [(20, 20), (80, 80 + 9 * 30)])
def test_only_the_wait_that_left_the_device_idle_is_data_loading(machine, loading, lost):
    start = machine.now
    train(machine, 10, loading=loading, reads_loss=False)

    assert machine.total_ms("DATA_LOADING") == lost == (machine.now - start) / MS - 500
    assert machine.events[-1] == (pytest.approx(machine.now, abs=MS), "END_STEP", 10)


@pytest.mark.slow
@pytest.mark.parametrize("drift", [0.9999, 1.0001])
def test_drift_between_the_clocks_does_not_add_up(machine, drift):
    machine.drift = drift
    train(machine, 5000, loading=80, reads_loss=False)

    assert machine.total_ms("DATA_LOADING") == pytest.approx(5000 * 30, rel=0.003)
    assert machine.made < 10


def test_a_step_is_closed_before_a_save_can_outlive_it(machine):
    steps = StepTracker(TimedClock(machine))
    train(machine, 1, loading=0, reads_loss=True, steps=steps)
    steps.fetching()

    assert [name for _, name, _ in machine.events[-2:]] == ["END_STEP", "START_DATA_LOADING"]


def test_no_device_event_is_touched_while_a_graph_is_captured(machine, caplog):
    steps = StepTracker(TimedClock(machine))
    steps.begin()
    machine.capturing = True
    train(machine, 2, loading=1, reads_loss=False, steps=steps)

    assert not caplog.records
    machine.capturing = False
    steps.settle()
    assert [step for _, name, step in machine.events if name == "END_STEP"] == [1, 2]
    assert not machine.sections


def test_a_broken_device_raises_nothing_and_steps_are_still_counted(machine):
    machine.record_event = None
    train(machine, 3, loading=1, reads_loss=True)

    assert [step for _, name, step in machine.events if name == "END_STEP"] == [1, 2, 3]
    assert (machine.total_ms("STEP"), machine.total_ms("DATA_LOADING")) == (150, 3)


def test_on_a_device_without_events_a_step_runs_until_the_next_fetch(machine):
    train(machine, 5, loading=20, reads_loss=True, steps=StepTracker(OpaqueClock()))

    assert (machine.total_ms("STEP"), machine.total_ms("DATA_LOADING")) == (250, 100)
    assert not machine.sections


@pytest.mark.parametrize("is_timed", [True, False])
def test_on_every_clock_work_that_is_queued_before_a_save_belongs_to_the_steps(machine, is_timed):
    steps = StepTracker(TimedClock(machine) if is_timed else PolledClock())
    for _ in range(4):
        steps.begin()
        machine.launch(50)
        steps.finish(lambda done_at=machine.free_at: machine.now >= done_at)
    assert steps.span_event(Event.START_CHECKPOINT_SAVE, None, is_block=True)
    for _ in range(230):
        machine.spend(1)
        steps.settle()
    steps.span_event(Event.END_CHECKPOINT_SAVE, None, is_block=True)

    assert (machine.total_ms("STEP"), machine.total_ms("CHECKPOINT_SAVE")) == (200, 30)
    ends = [round(ns / MS) for ns, name, _ in machine.events if name == "END_STEP"]
    assert ends == [1050, 1100, 1150, 1200]
