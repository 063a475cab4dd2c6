"""Whatever a loop passes to `record`, `phase`, `section` and `call` is kept or counted."""

import asyncio
import enum
import inspect
import json
import logging
import math
import threading
import time
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from recorders import Event, measurement
from recorders._encoding import NAME_CAPS, OVERFLOW_NAME
from recorders.events import PHASES
from tests.support.recording import entries, only, start, summary, train


class Hostile:
    def _raise(self, *args):
        raise RuntimeError("no")

    __getattr__ = __hash__ = __eq__ = __str__ = __float__ = __index__ = __bool__ = _raise


def test_nothing_happens_before_initialize_or_after_shutdown(tmp_path):
    def use():
        train([0], loss=1.0)
        with measurement.phase("a"), measurement.section("b"):
            with measurement.call(actor="c", endpoint="d"):
                measurement.record_at(0, Event.START_JOB)
            measurement.record_failure(ValueError())
            measurement.record_signal(15)
        measurement.shutdown()

    use()
    assert measurement.current() is None and not list(tmp_path.iterdir())
    start()
    train([7])
    before = entries()
    use()
    assert entries() == before and len(before) == 3


def test_every_event_comes_back_with_its_step_name_and_time():
    start(metadata={"team": "x"})
    began = time.time()
    plain = [Event.START_JOB, *(event for pair in PHASES.values() for event in pair)]
    for event in plain:
        measurement.record(event)
    measurement.record(Event.START_CUSTOM_BADPUT_EVENT, custom_badput_event_type="sdc")
    measurement.record(Event.END_CUSTOM_BADPUT_EVENT, name="sdc")
    measurement.record(Event.START_STEP, 7)
    measurement.record(Event.START_SECTION, name="forward")
    measurement.record(Event.END_SECTION, name="forward")
    measurement.record(Event.END_STEP, step=7, loss=2.5, tokens=8)
    measurement.record(Event.VALUES, 7, accuracy=0.5)
    measurement.record(Event.SECTION_TIME, 7, name="backward", seconds=0.25)
    measurement.record(Event.END_JOB)
    ended, found = time.time(), entries()

    assert [entry.event for entry in found[: len(plain)]] == plain
    assert [(e.event.name, e.step, e.name, e.values) for e in found[len(plain) :]] == [
        ("START_CUSTOM_BADPUT_EVENT", None, "sdc", {}),
        ("END_CUSTOM_BADPUT_EVENT", None, "sdc", {}),
        ("START_STEP", 7, None, {}),
        ("START_SECTION", None, "forward", {}),
        ("END_SECTION", None, "forward", {}),
        ("END_STEP", 7, None, {"loss": 2.5, "tokens": 8}),
        ("VALUES", 7, None, {"accuracy": 0.5}),
        ("SECTION_TIME", 7, "backward", {}),
        ("END_JOB", None, None, {}),
    ]
    assert found[-2].details == {"seconds": 0.25}
    assert all(began - 0.05 <= entry.time <= ended + 0.05 for entry in found)
    assert all(entry.metadata == {"team": "x"} for entry in found)
    assert not summary().counters


def test_another_enum_or_a_string_names_an_event():
    # The numbers are ours for other events, so only the names can have been used.
    foreign = enum.IntEnum("Event", {"START_STEP": 3, "END_STEP": 2, "START_LUNCH": 4})
    start()
    for event in (foreign.START_STEP, foreign.END_STEP, "start_step", "END_STEP"):
        measurement.record(event, 1)
    for event in (foreign.START_LUNCH, "lunch", 4, None, [], Hostile(), Event.FAILURE, Event.GAP):
        measurement.record(event, 1)
    assert [e.event.name for e in entries()] == [*["START_STEP", "END_STEP"] * 2, "END_JOB"]
    assert summary().counters["bad_events"] == 8


@pytest.mark.parametrize("warm", [False, True], ids=["first call", "later call"])
def test_odd_steps_are_converted_or_counted_and_the_event_stays(warm):
    good = [np.int32(5), np.uint64(5), np.array(5), np.float32(5), 5.0, Decimal(5), "5"]
    bad = [5.5, math.nan, math.inf, 10**30, -(10**30), "five", [5], np.arange(2), Hostile()]
    start()
    if warm:
        measurement.record(Event.VALUES)
    for step in [*bad, *good, -1]:
        measurement.record(Event.VALUES, step)
    steps = [entry.step for entry in only(Event.VALUES)][warm:]
    assert steps == [None] * len(bad) + [5] * len(good) + [-1]
    assert summary().counters["bad_events"] == len(bad)


def test_a_bad_value_is_dropped_alone_and_the_summary_is_strict_json():
    good = {"inf": math.inf, "low": -math.inf, "flag": True, "half": Fraction(1, 2)}
    good |= {"f32": np.float32(2), "zero_d": np.array(3.0), "one": np.ones(1), "dec": Decimal(4)}
    bad = {"none": None, "text": "1", "vector": np.ones(2), "list": [1], "huge": 10**400}
    bad |= {"complex": 1j, "hostile": Hostile(), "empty": np.ones(0)}
    start()
    train([1], nan=math.nan, **bad, **good)
    train([2], loss=1.0)
    first, second = (dict(entry.values) for entry in only(Event.END_STEP))
    assert math.isnan(first.pop("nan")) and first == good and second == {"loss": 1.0}
    assert summary().counters == {"dropped_values": len(bad)}
    assert json.loads(json.dumps(summary().to_dict(), allow_nan=False))["values"]["inf"] is None


def test_unpaired_and_repeated_events_and_a_missing_start_are_counted():
    start()
    measurement.record(Event.END_EVALUATION)
    measurement.record(Event.END_STEP, 0)
    train([1, 1, 2])
    for _ in range(2):
        measurement.record(Event.END_JOB)
    found = summary()
    assert (found.outcome, len(found.attempts), found.last_step) == ("completed", 1, 2)
    assert found.counters["unpaired_events"] == 2 and found.counters["repeated_events"] >= 1


def test_a_repeated_start_is_not_written_and_one_after_the_end_is_an_attempt():
    with start():
        measurement.record(Event.START_JOB)
        train([1])
        measurement.record(Event.END_JOB)
        measurement.record(Event.START_JOB)
        train([2])
    assert len(only(Event.START_JOB)) == len(only(Event.END_JOB)) == len(summary().attempts) == 2


BLOCKS = {
    "EVALUATION": lambda: measurement.phase("Evaluation"),
    "CUSTOM_BADPUT_EVENT": lambda: measurement.phase("sdc"),
    "SECTION": lambda: measurement.section("forward"),
    "CALL": lambda: measurement.call(actor="learner", endpoint="fit"),
}


@pytest.mark.parametrize("kind", BLOCKS)
def test_a_block_is_a_decorator_and_records_its_end_on_an_exception(kind):
    error = KeyError("mine")

    @BLOCKS[kind]()
    def plain(depth):
        """Its own words."""
        return plain(depth - 1) if depth else "done"

    @BLOCKS[kind]()
    async def awaited():
        await asyncio.sleep(0)
        measurement.record(Event.VALUES)
        raise error

    start()
    assert plain(1) == "done" and plain.__doc__ == "Its own words."
    assert inspect.iscoroutinefunction(awaited)
    with pytest.raises(KeyError) as caught:
        asyncio.run(awaited())
    assert caught.value is error
    begin, end = f"START_{kind}", f"END_{kind}"
    names = [entry.event.name for entry in entries() if entry.event is not Event.FAILURE]
    assert names == [begin, begin, end, end, begin, "VALUES", end, "END_JOB"]
    assert summary().outcome == "completed"


def test_any_name_is_accepted():
    start()
    for name in ("", "é" * 1000, "a\n\x1b\0", "\ud800", 7, enum.Enum("E", "WARM").WARM, Hostile()):
        with measurement.phase(name), measurement.section(name):
            with measurement.call(actor=name, endpoint=name):
                pass
            train([], **{"\ud800": 1.0})
    names = [entry.name for entry in only(Event.START_SECTION)]
    assert names == ["", "é" * 120, "a\n\x1b\0", "?", "7", "WARM", "unnamed"]
    assert not summary().counters


def test_record_at_places_an_event_in_the_past_and_never_in_the_future():
    start()
    now = time.monotonic_ns()
    measurement.record_at(now - 10**9, Event.START_STEP, 1)
    measurement.record_at(now, Event.END_STEP, 1)
    measurement.record_at(now + 10**15, Event.START_STEP, 2)
    measurement.record_at("soon", Event.END_STEP, 2)
    first, second, third, _ = entries()
    assert second.time_ns - first.time_ns == 10**9 and third.time < time.time() + 1
    assert summary().counters == {"bad_events": 1}


def test_threads_are_told_apart_and_one_can_record_for_another():
    def helper(trainer):
        measurement.record(Event.VALUES, 1)
        measurement.record_at(time.monotonic_ns(), Event.VALUES, 2, on_thread=trainer)

    start()
    measurement.record(Event.VALUES, 0)
    thread = threading.Thread(target=helper, args=[threading.get_ident()])
    thread.start()
    thread.join()
    own, other, lent = (entry.thread for entry in only(Event.VALUES))
    assert own == lent != other


@pytest.mark.slow
@pytest.mark.parametrize("kind", NAME_CAPS)
def test_a_name_for_each_step_meets_a_cap_with_one_warning(kind, caplog):
    blocks = {
        "phase": measurement.phase,
        "section": measurement.section,
        "call": lambda name: measurement.call(actor="a", endpoint=name),
    }
    running = start(drain_seconds=0.01)
    for step in range(3000):
        measurement.record(Event.START_STEP, step)
        if kind == "value":
            measurement.record(Event.END_STEP, step, **{f"n{step}": 1.0})
        else:
            with blocks[kind](f"n{step}"):
                pass
        if step % 500 == 0:
            running.summary()
    names = {n for e in entries() for n in (e.name, e.details.get("endpoint"), *e.values) if n}
    assert names - {OVERFLOW_NAME} == {f"n{step}" for step in range(NAME_CAPS[kind])}
    (warning,) = [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]
    assert f"{NAME_CAPS[kind]} for {kind}s" in warning
    found = summary()
    assert found.kept_steps == 3000 and set(found.counters) == {"dropped_names"}
    assert len(found.warnings) == 1


ANYTHING = st.one_of(
    st.none(), st.integers(), st.integers(-2, 9), st.floats(), st.text(max_size=3), st.binary()
)
CALLS = st.tuples(
    st.sampled_from(Event) | ANYTHING,
    ANYTHING,
    st.dictionaries(st.sampled_from(["name", "seconds", "tokens", "flops", ""]), ANYTHING),
)


@pytest.mark.slow
@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=[*HealthCheck])
@given(calls=st.lists(CALLS, max_size=40))
def test_no_series_of_calls_raises_and_the_journal_agrees_with_the_process(tmp_path_factory, calls):
    running = start(dir=str(tmp_path_factory.mktemp("runs")))
    for event, step, values in calls:
        measurement.record(event, step, **values)
    found = summary(running.run_dir)
    assert "internal_errors" not in found.counters and 0 <= found.goodput <= 1
    assert not [warning for warning in found.warnings if "damaged" in warning]
    live = running.summary()
    assert not found.attempts or (live.nanoseconds, live.outcome) == (
        found.nanoseconds,
        found.outcome,
    )
