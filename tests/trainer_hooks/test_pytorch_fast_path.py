"""The ways in which the PyTorch hook saves time on short steps change none of its results."""

import contextlib
import copy
import pickle
import random
import time

import pytest

from recorders import Event, measurement
from tests.trainer_hooks import harness
from tests.trainer_hooks.fake_time import fake_time
from trainer_hooks._common.device_clock import OpaqueClock, TimedClock
from trainer_hooks.pytorch import measure

torch = pytest.importorskip("torch")
from tests.trainer_hooks.test_pytorch_habits import (  # noqa: E402
    BATCH,
    Batches,
    GeneratedJob,
    finished,
    parts,
    seconds_of,
)
from trainer_hooks._torch import sections, step_rules  # noqa: E402
from trainer_hooks._torch.fast_path import FastPath  # noqa: E402
from trainer_hooks._torch.loop_observer import LoopObserver  # noqa: E402

STEP_SECONDS = 0.01


@pytest.fixture
def clock():
    with fake_time() as clock:
        yield clock
        measurement.shutdown()


@pytest.fixture
def early_savings(monkeypatch):
    """Makes the savings start after 17 steps, where they otherwise wait for over 100."""
    monkeypatch.setattr(sections, "_ALWAYS_TIMED_STEPS", 2)
    monkeypatch.setattr(sections, "_SHORT_STEP_NS", 10**18)
    monkeypatch.setattr(step_rules, "_STEPS_TO_RELY_ON_FETCHES", 2)


def short_step(clock, optimizer, model, seconds=STEP_SECONDS):
    model(BATCH).sum().backward()
    clock.spend("step", seconds)
    optimizer.step()
    optimizer.zero_grad()


def has_hooks(model):
    return bool(model._forward_pre_hooks or model._forward_hooks)


class IdleStream:
    """A device that passes each event as it is placed."""

    def is_usable(self):
        return True

    def prepare_thread(self):
        pass

    def record_event(self, spare):
        return PassedEvent()


class PassedEvent:
    def __init__(self):
        self.at_ns = time.monotonic_ns()

    def query(self):
        return True

    def elapsed_time(self, later):
        return (later.at_ns - self.at_ns) / 1e6


def records_of(seed, run):
    with fake_time() as clock:
        GeneratedJob(clock, random.Random(seed), run).run_to_the_end()
    kinds = ("step", "phase", "section")
    entries = [entry for entry in harness.entries(run=run) if entry.event.span_kind in kinds]
    return [(entry.event, entry.step, entry.time_ns - entries[0].time_ns) for entry in entries]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device_clock", "seeds"),
    [
        (None, range(6)),
        (OpaqueClock, range(6, 8)),
        (lambda: TimedClock(IdleStream()), range(8, 11)),
    ],
    ids=["cpu", "opaque", "timed"],
)
def test_generated_loops_have_the_same_records_without_the_savings(
    early_savings, monkeypatch, request, device_clock, seeds
):
    if request.config.getoption("--long"):
        seeds = range(seeds.start * 10, seeds.stop * 10)
    monkeypatch.setattr(step_rules, "clock_for", lambda _: device_clock and device_clock())
    for seed in seeds:
        fast = records_of(seed, f"fast{seed}")
        with monkeypatch.context() as patch:
            patch.setattr(FastPath, "enter", FastPath.leave)
            patch.setattr(step_rules, "_STEPS_TO_RELY_ON_FETCHES", 10**6)
            assert fast == records_of(seed, f"general{seed}"), seed


def test_a_short_regular_step_reaches_neither_the_observer_nor_a_hook(clock, monkeypatch):
    calls = []
    for name in ("fetching", "_forward_started", "_optimizer_stepped"):

        def counted(*args, method=getattr(LoopObserver, name)):  # noqa: B008
            calls.append(method)
            return method(*args)

        monkeypatch.setattr(LoopObserver, name, counted)
    optimizer, model = parts(torch.optim.SGD)
    loader = measure(Batches(clock, 118, seconds=0), optimizer, model, run="job")
    for _ in loader:
        if loader.step == 103:
            calls.clear()
        assert has_hooks(model) == (loader.step <= 102)
        short_step(clock, optimizer, model)
        if loader.step == 118:
            assert not calls

    assert finished().kept_steps == 118


@pytest.mark.parametrize("switch", [lambda model: model.eval(), lambda model: model.train(False)])
def test_an_unmarked_evaluation_is_seen_while_the_model_has_no_hook(clock, early_savings, switch):
    optimizer, model = parts()
    original = torch.nn.Module.train
    for index, _ in enumerate(measure(Batches(clock, 25, seconds=0), optimizer, model, run="job")):
        if index == 20:
            assert not has_hooks(model)
            with torch.no_grad():
                switch(model)(BATCH)
            clock.spend("other", 100)
            model.train()
        short_step(clock, optimizer, model)

    assert seconds_of(finished()) == {"productive": 25 * STEP_SECONDS, "other": 100}
    assert torch.nn.Module.train is getattr(original, "__wrapped__", original)


def test_a_step_with_no_fetch_brings_the_forward_hook_back_for_good(clock, early_savings):
    optimizer, model = parts()
    for index, _ in enumerate(measure(Batches(clock, 60, seconds=0), optimizer, model, run="job")):
        if index >= 20:
            assert has_hooks(model) == (index > 20)
        short_step(clock, optimizer, model)
        if index in (20, 50):
            clock.spend("other", 3)
            short_step(clock, optimizer, model)

    summary = finished()
    assert summary.kept_steps == 62
    assert seconds_of(summary) == {"productive": 62 * STEP_SECONDS, "other": 6}


@pytest.mark.parametrize(("seconds", "category"), [(5, "productive"), (900, "stall")])
def test_the_first_step_with_no_fetch_has_its_own_length(clock, early_savings, seconds, category):
    optimizer, model = parts()
    for index, _ in enumerate(measure(Batches(clock, 25, seconds=0), optimizer, model, run="job")):
        short_step(clock, optimizer, model)
        if index == 20:
            clock.spend("other", 3)
            short_step(clock, optimizer, model, seconds)

    spent = seconds_of(finished())
    assert spent["other"] == 3
    assert spent[category] == pytest.approx(seconds, abs=26 * STEP_SECONDS)


def test_a_crash_in_the_first_step_with_no_fetch_is_in_that_step(clock, early_savings):
    optimizer, model = parts()
    loader = measure(Batches(clock, 25, seconds=0), optimizer, model, run="job")
    with contextlib.suppress(MemoryError), loader:
        for index, _ in enumerate(loader):
            short_step(clock, optimizer, model)
            if index == 20:
                model(BATCH)
                raise MemoryError

    (finding,) = harness.summary().findings
    assert (finding.phase, finding.step) == ("step", 22)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_model_can_be_pickled_and_scripted_between_short_steps(clock, early_savings):
    optimizer, model = parts()
    for index, _ in enumerate(measure(Batches(clock, 22), optimizer, model, run="job")):
        short_step(clock, optimizer, model)
        if index == 19:
            assert b"trainer_hooks" not in pickle.dumps(model)
            assert torch.equal(torch.jit.script(model).eval()(BATCH), model.forward(BATCH))

    assert finished().kept_steps == 22


def test_a_copy_made_while_the_hooks_are_off_has_nothing_of_ours(clock, early_savings):
    optimizer, model = parts()
    for index, _ in enumerate(measure(Batches(clock, 20), optimizer, model, run="job")):
        if index == 19:
            assert not has_hooks(model) and b"trainer_hooks" not in pickle.dumps(model)
            assert not vars(copy.deepcopy(model)._forward_pre_hooks)
        short_step(clock, optimizer, model)

    assert not vars(model._forward_pre_hooks) and not vars(model._forward_hooks)


def test_an_error_of_the_loader_on_the_fast_path_is_a_crash_in_data_loading(clock):
    def batches():
        yield from [BATCH] * 5
        raise OSError("the shard is gone")

    optimizer, model = parts()
    with contextlib.suppress(OSError), measure(batches(), optimizer, model, run="job") as loader:
        for _ in loader:
            short_step(clock, optimizer, model)

    (finding,) = harness.summary().findings
    assert (finding.kind, finding.phase) == ("crash", "data_loading")


@pytest.mark.slow
def test_a_slowdown_of_short_steps_is_sampled_more_often_than_the_usual_pace(clock):
    optimizer, model = parts(torch.optim.SGD)
    loader = measure(Batches(clock, 1904, seconds=0), optimizer, model, run="job")
    for _ in loader:
        short_step(clock, optimizer, model, STEP_SECONDS * (1.5 if loader.step >= 1547 else 1))

    finished()
    timed = set()
    for entry in harness.entries():
        if entry.event is Event.START_STEP:
            step = entry.step
        elif entry.event is Event.START_SECTION:
            timed.add(step)
    rarely = range(1071, 1666, 119)
    assert timed == {*range(1, 103), *range(17, 1021, 17), *rarely, *range(1666, 1905, 17)}


@pytest.mark.parametrize("wait_count", [0, 1])
def test_ranks_that_are_compared_keep_one_sample_in_17(clock, wait_count):
    schedule = sections._Schedule(wait_count)
    timed = []
    for step in range(1, 3000):
        clock.spend("step", STEP_SECONDS)
        if schedule.is_timed(step) and step > 2000:
            timed.append(step)

    interval = 17 if wait_count else 119
    assert timed == [step for step in range(2001, 3000) if step % interval == 0]


@pytest.mark.slow
def test_taking_the_forward_hook_off_compiles_nothing_anew(early_savings):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    optimizer, model = parts()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for _ in measure([BATCH] * 40, optimizer, compiled, run="job"):
        compiled(BATCH).sum().backward()
        had_hooks = has_hooks(compiled)
        optimizer.step()

    assert (len(graphs), had_hooks, finished().kept_steps) == (1, False, 40)
