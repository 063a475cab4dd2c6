"""The logic for asynchronous devices, against a simulated one whose true times are known."""

from collections import Counter

import pytest

from trainer_hooks._common import steps as _steps

MS = 10**6


class Machine:
    """A host clock, a device that works through a queue, and the events that were recorded."""

    def __init__(self, drift=1.0):
        self.now = self.free_at = 1000 * MS
        self.drift, self.capturing, self.made = drift, False, 0
        self.events, self.sections = [], Counter()

    def launch(self, ms):
        self.free_at = max(self.free_at, self.now) + ms * MS

    def spend(self, ms):
        self.now += ms * MS

    def synchronise(self):
        self.now = max(self.now, self.free_at)

    def usable(self):
        return not self.capturing

    def mark(self, spare):
        assert not self.capturing
        self.made += spare is None
        mark = spare or Mark(self)
        mark.at = max(self.free_at, self.now)
        return mark

    def record(self, event, step=None, **values):
        self.record_at(self.now, event, step, **values)

    def record_at(self, ns, event, step=None, **values):
        if event.name == "SECTION_TIME":
            self.sections[step, values["name"]] += round(values["seconds"] * 1000)
        else:
            assert (self.events[-1][0] if self.events else 0) <= ns <= self.now
            self.events.append((ns, event.name, step))

    def total_ms(self, span):
        signs = {f"START_{span}": -1, f"END_{span}": 1}
        return round(sum(signs.get(name, 0) * ns for ns, name, _ in self.events) / MS)


class Mark:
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
    monkeypatch.setattr(_steps, "measurement", machine)
    monkeypatch.setattr(_steps, "monotonic_ns", lambda: machine.now)
    return machine


def train(machine, count, *, loading, reads_loss, unlabelled=0, steps=None):
    """Steps that take the device 50 ms and the host nothing."""
    steps = steps or _steps.DeviceSteps(machine)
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


@pytest.mark.parametrize("drift", [0.9999, 1.0001])
def test_drift_between_the_clocks_does_not_add_up(machine, drift):
    machine.drift = drift
    train(machine, 5000, loading=80, reads_loss=False)

    assert machine.total_ms("DATA_LOADING") == pytest.approx(5000 * 30, rel=0.003)
    assert machine.made < 10


def test_a_step_is_closed_before_a_save_can_outlive_it(machine):
    steps = _steps.DeviceSteps(machine)
    train(machine, 1, loading=0, reads_loss=True, steps=steps)
    steps.fetching()

    assert [name for _, name, _ in machine.events[-2:]] == ["END_STEP", "START_DATA_LOADING"]


def test_no_mark_is_touched_while_a_graph_is_captured(machine, caplog):
    steps = _steps.DeviceSteps(machine)
    steps.begin()
    machine.capturing = True
    train(machine, 2, loading=1, reads_loss=False, steps=steps)

    assert not caplog.records
    assert not machine.sections


def test_a_broken_device_raises_nothing_and_steps_are_still_counted(machine):
    machine.mark = None
    train(machine, 3, loading=1, reads_loss=True)

    assert [step for _, name, step in machine.events if name == "END_STEP"] == [1, 2, 3]
    assert (machine.total_ms("STEP"), machine.total_ms("DATA_LOADING")) == (150, 3)


def test_on_a_device_without_marks_a_step_runs_until_the_next_fetch(machine):
    train(machine, 5, loading=20, reads_loss=True, steps=_steps.DeferredSteps())

    assert (machine.total_ms("STEP"), machine.total_ms("DATA_LOADING")) == (250, 100)
    assert not machine.sections
