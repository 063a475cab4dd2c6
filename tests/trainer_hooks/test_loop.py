import contextlib
import copy
import itertools
import logging
import pickle
import signal
import threading
from pathlib import Path

import pytest

from recorders import ConfigError, measurement
from tests.support import python
from tests.trainer_hooks import checks, harness
from trainer_hooks.loop import measure


def finished():
    measurement.shutdown()
    return harness.summary()


def script(source):
    Path("job.py").write_text(source)
    return "job.py"


@pytest.mark.slow
def test_a_killed_and_resumed_loop_has_the_injected_breakdown():
    job = script("""
from pathlib import Path
from recorders import measurement
from tests.trainer_hooks.harness import delay, die_at
from trainer_hooks.loop import measure

def batches(count):
    for _ in range(count):
        yield delay("data_loading", 0.1)

measurement.initialize()
done, saved = 0, Path("saved")
if saved.exists():
    with measurement.phase("checkpoint_restore"):
        delay("checkpoint_restore", 0.5)
        done = int(saved.read_text())
loop = measure(batches(12 - done), first_step=done + 1)
for _ in loop:
    die_at(loop.step)
    delay("step", 0.05)
    if loop.step % 4 == 0:
        with measurement.phase("evaluation"):
            delay("evaluation", 0.3)
        with measurement.phase("checkpoint_save"):
            delay("checkpoint_save", 0.3)
        saved.write_text(str(loop.step))
""")
    checks.killed_and_resumed(job)


def test_items_pass_through_and_steps_count_on_over_epochs():
    seen = [item for _ in range(2) for item in measure("abc", run="job")]

    assert seen == list("abcabc")
    assert finished().kept_steps == 6
    checks.recorded_once(6)


def test_first_step_holds_for_the_first_epoch_only():
    batches = measure("ab", first_step=10, run="job")
    for _ in range(2):
        list(batches)

    finished()
    assert harness.steps() == [10, 11, 12, 13]


def test_a_range_gives_the_step_numbers_and_no_data_loading():
    assert list(measure(range(5, 8), run="job")) == [5, 6, 7]

    assert finished().seconds["data_loading"] == 0
    assert harness.steps() == [5, 6, 7]


def by_break(items):
    for item in items():
        if item == 3:
            break


def by_return(items):
    for item in items():
        if item == 3:
            return item


def by_islice(items):
    for _ in itertools.islice(items(), 3):
        pass


def by_next(items):
    iterator = iter(items())
    for _ in range(3):
        next(iterator)


def by_exception(items):
    with contextlib.suppress(ZeroDivisionError):
        for item in items():
            assert 1 / (item - 3)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda items: items, lambda items: (item for item in items)])
@pytest.mark.parametrize("leave", [by_break, by_return, by_islice, by_next, by_exception])
def test_leaving_the_loop_ends_the_step_unless_by_an_exception(leave, wrap):
    leave(lambda: wrap(measure(itertools.count(1), run="job")))

    finished()
    assert checks.counts()["END_STEP"] == (2 if leave is by_exception else 3)


def test_a_measured_loop_has_the_length_and_attributes_of_what_it_wraps():
    batches = measure([3, 4], run="job")

    assert (len(batches), batches.index(4), bool(measure(iter([])))) == (2, 1, True)


def test_values_belong_to_the_latest_step_whatever_they_are_called():
    loop = measure("ab", run="job")
    for _ in loop:
        loop.log(loss=1 / loop.step, step=7)

    assert finished().values == {"loss": 0.5, "step_": 7}
    assert [entry.step for entry in harness.entries() if entry.values] == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "status", "outcome"),
    [
        ("pass", 0, "completed"),
        ("raise RuntimeError('boom')", 1, "failed"),
        ("os.kill(os.getpid(), 15); time.sleep(60)", -signal.SIGTERM, "terminated"),
        ("os.kill(os.getpid(), 9)", -signal.SIGKILL, "killed"),
    ],
)
def test_the_outcome_is_the_process_s_own(body, status, outcome):
    job = script(f"""
import os, time
from trainer_hooks.loop import measure
for step in measure(range(1, 6), handle_sigterm=True):
    if step == 3:
        {body}
""")
    harness.run(job, status=status)

    assert checks.outcomes() == [outcome]
    assert harness.summary().last_step == (5 if outcome == "completed" else 3)
    assert harness.summary().kept_steps == (5 if outcome == "completed" else 2)


def test_a_block_records_an_exception_that_is_caught_further_up():
    error = RuntimeError("boom")
    with pytest.raises(RuntimeError) as raised, measure(range(1, 6), run="job") as steps:
        for step in steps:
            if step == 3:
                raise error

    assert raised.value is error
    assert measurement.current() is None
    assert checks.outcomes() == ["failed"]
    assert (checks.counts()["END_JOB"], harness.summary().kept_steps) == (1, 2)


def test_an_error_in_the_iterable_arrives_unchanged():
    def batches():
        yield 1
        raise OSError("no such shard")

    with pytest.raises(OSError, match="no such shard"), measure(batches(), run="job") as loop:
        list(loop)

    assert checks.outcomes() == ["failed"]


def test_a_measured_loop_joins_a_running_measurement_and_leaves_it_running(caplog):
    with measurement.initialize(run="job") as running:
        with measure("ab") as first:
            list(first)
        assert measurement.current() is running
        assert not caplog.records
        with caplog.at_level(logging.WARNING, "recorders"):
            list(measure("c", run="other"))

    assert "(run) are not used" in caplog.text
    checks.recorded_once(3)


@pytest.mark.parametrize(
    ("iterable", "keys", "message"),
    [
        (5, {}, "not iterable"),
        ([], {"first_step": 1.5}, "first_step"),
        ([], {"recorder_typ": "log"}, "recorder_type"),
    ],
)
def test_bad_arguments_are_refused_at_once(iterable, keys, message):
    with pytest.raises(ConfigError, match=message):
        measure(iterable, **keys)


def test_a_copy_opens_nothing_until_it_is_used():
    loop = measure("ab", run="job")
    list(loop)
    pickled, copied = pickle.dumps(loop), copy.deepcopy(loop)
    measurement.shutdown()
    threads = threading.active_count()

    restored = pickle.loads(pickled)

    assert measurement.current() is None
    assert threading.active_count() <= threads
    assert list(restored) == list(copied) == ["a", "b"]
    assert measurement.current().job.run == "job"


@pytest.mark.slow
def test_importing_a_hook_imports_no_framework():
    result = python("""
        import sys
        from trainer_hooks import lightning, loop, pytorch, transformers
        print([*{"torch", "transformers", "lightning", "pytorch_lightning"} & set(sys.modules)])
    """)

    assert result.stdout == "[]\n", result.stderr
