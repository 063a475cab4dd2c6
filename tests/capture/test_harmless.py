"""Recording changes nothing about the process: its signals, hooks, limits and exit."""

import gc
import os
import subprocess
import sys
import textwrap
import threading
import weakref
from pathlib import Path

import pytest

import recorders
from recorders import ConfigError, Event, measurement
from recorders.capture import ring_writer
from recorders.capture.stall_log import StallLog
from recorders.testing import CapturingRecorder
from tests.support import eventually, python
from tests.support.recording import DeviceArray, entries, only, start, summary, train

PRELUDE = """
import faulthandler, logging, os, signal, sys, threading, time
from recorders import Event, measurement

def start(**keys):
    running = measurement.initialize(run="job", drain_seconds=0.05, **keys)
    for step in range(8):
        measurement.record(Event.START_STEP, step)
    return running
"""


def run(source):
    return python(PRELUDE + textwrap.dedent(source))


def run_with_full_stderr(source):
    """Returns the status of a job whose stderr is a full pipe that nobody reads."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with pytest.raises(BlockingIOError):
        while True:
            os.write(writer, bytes(4096))
    os.set_blocking(writer, True)
    try:
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(source)]
        return subprocess.run(command, stderr=writer, timeout=90).returncode
    finally:
        os.close(reader)
        os.close(writer)


@pytest.mark.slow
def test_an_abort_ends_a_job_that_hangs_in_logging():
    source = """
        start(stall_after_seconds=0.2, abort_after_seconds=0.4)
        logging.warning("never written")
    """
    assert run_with_full_stderr(source) == 124
    assert only(Event.EXIT)[0].details["kind"] == "abort"


@pytest.mark.slow
def test_a_warning_of_ours_does_not_keep_a_job_with_a_full_stderr_from_exiting():
    assert run_with_full_stderr("start(); measurement.record('no such event'); sys.exit(3)") == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "progress", ["measurement.record_progress()", "with measurement.phase('data_loading'): pass"]
)
def test_an_abort_spares_a_long_step_that_shows_progress(progress):
    result = run(f"""
        start(stall_after_seconds=0.2, abort_after_seconds=1.5)
        for _ in range(100):
            time.sleep(0.025)
            {progress}
    """)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("work", "status"), [("sum(range(1000))", 0), ("time.sleep(60)", 124)])
def test_an_abort_spares_a_first_fetch_only_while_it_computes(work, status):
    result = run(f"""
        limits = dict(stall_limits=dict(data_loading=0.1), stall_after_seconds=1)
        measurement.initialize(run="job", abort_after_seconds=0.1, **limits)
        end = time.monotonic() + 2
        with measurement.phase("data_loading"):
            while time.monotonic() < end:
                {work}
    """)
    assert result.returncode == status, result.stderr


@pytest.mark.slow
def test_a_signal_that_the_job_blocks_reaches_none_of_our_threads():
    result = run("""
        start(recorder_type="capture")
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.3)
        assert signal.SIGTERM in signal.sigpending()
    """)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_faulthandler_and_its_timer_stay_as_the_user_last_set_them():
    result = run("""
        start(stall_after_seconds=0.1)
        faulthandler.enable()
        faulthandler.dump_traceback_later(0.7, file=sys.stdout)
        time.sleep(0.4)
        measurement.shutdown()
        time.sleep(1)
        assert faulthandler.is_enabled()
    """)
    assert result.returncode == 0 and "Timeout" in result.stdout, result.stderr


@pytest.mark.slow
def test_a_sigterm_handler_set_after_ours_is_seen_and_is_all_that_the_user_sees():
    result = run("""
        from signal import getsignal, signal as set_handler
        start(handle_sigterm=True)
        mine = lambda *_: print("mine")
        assert set_handler(signal.SIGTERM, mine) is signal.SIG_DFL
        assert getsignal(signal.SIGTERM) is mine
        signal.raise_signal(signal.SIGTERM)
        measurement.shutdown()
        assert getsignal(signal.SIGTERM) is mine
    """)
    assert (result.returncode, result.stdout) == (0, "mine\n"), result.stderr
    assert summary().outcome == "terminated"


@pytest.mark.slow
def test_a_failure_is_recorded_even_if_formatting_it_kills_the_process():
    run("""
        class Deadly(Exception):
            def __str__(self):
                os.kill(os.getpid(), signal.SIGKILL)
        start()
        raise Deadly("bad label")
    """)
    assert (summary().outcome, only(Event.FAILURE)[0].details["message"]) == ("failed", "bad label")


def test_a_failure_keeps_its_causes_the_end_of_its_message_and_the_users_line():
    start()
    try:
        raise RuntimeError("x" * 9000 + "the real error") from KeyError("label")
    except RuntimeError as error:
        measurement.record_failure(error)
    details = only(Event.FAILURE)[0].details
    assert details["message"].endswith("the real error") and __file__ in details["user_line"]
    assert details["chain"] == [{"type": "KeyError", "message": "'label'"}]


def test_a_pruned_trial_is_no_failure():
    class TrialPruned(Exception):
        pass

    with pytest.raises(TrialPruned), start():
        raise TrialPruned
    assert summary().outcome == "completed"


def test_an_exception_whose_cleanup_hangs_is_recorded_while_it_hangs():
    def failures():
        return [e for _, e in recorders.read_entries("runs/job") if e.event is Event.FAILURE]

    running = start(stall_after_seconds=0.1, drain_seconds=0.02)
    train(range(8))
    running.flush()
    with pytest.raises(ValueError):
        try:
            raise ValueError("label 7")
        finally:
            (failure,) = eventually(failures)
    assert (failure.details["message"], failure.details["unwinding"]) == ("label 7", True)


@pytest.mark.slow
def test_a_finalizer_may_record_while_python_exits():
    result = run("""
        def batches():
            try:
                with measurement.phase("evaluation"):
                    yield
            finally:
                with measurement.section("late"):
                    measurement.record(Event.END_STEP, 1, loss=1.0)
                print(measurement.current())
        start()
        kept = batches()
        next(kept)
    """)
    assert (result.returncode, result.stdout, result.stderr) == (0, "None\n", "")


def test_values_named_step_and_event_are_values_unless_they_are_the_arguments():
    start()
    measurement.record(Event.VALUES, 7, step=8, event=1)
    measurement.record(Event.VALUES, step=3)
    measurement.record(event=Event.VALUES, step=4, loss=2.0)
    measurement.record_at(monotonic_ns=1, event=Event.VALUES, step=5)
    found = [(entry.step, entry.values) for entry in only(Event.VALUES)]
    assert found == [(7, {"step": 8, "event": 1}), (3, {}), (4, {"loss": 2.0}), (5, {})]


def test_a_hook_can_record_a_warning_and_its_accelerators():
    start()
    for _ in range(3):
        measurement.record(Event.CAPACITY, accelerators=8)
        measurement.record(Event.WARNING, message="I cannot tell.")
        train([0])
    assert [entry.details for entry in only(Event.CAPACITY)] == [{"accelerators": 8}]
    assert summary().warnings.count("I cannot tell.") == 1


def test_flush_waits_for_the_journal_the_recorders_and_tensors():
    running = start(recorder_type="capture", drain_seconds=600, interval_seconds=600)
    train(range(3), loss=DeviceArray(2.0))
    running.flush()
    assert CapturingRecorder.latest().updates[-1].summary.last_step == 2
    (journal,) = Path(running.run_dir).glob("*.journal")
    assert b"loss" in journal.read_bytes() and measurement.current() is running


def test_an_observer_may_take_over_a_phase_and_is_told_of_the_end():
    seen = []

    class Observer:
        def span_event(self, event, name, is_block):
            seen.append((event, is_block))
            return is_block

        def attempt_ending(self, failed):
            seen.append(failed)

    start().observer = Observer()
    with measurement.phase("evaluation"):
        measurement.record(Event.START_COMPILATION)
    assert [entry.event for entry in entries()] == [Event.START_COMPILATION, Event.END_JOB]
    assert seen == [
        *((Event.START_EVALUATION, True), (Event.START_COMPILATION, False)),
        *((Event.END_EVALUATION, True), False),
    ]


@pytest.mark.slow
def test_finished_measurements_keep_their_summary_and_no_descriptor_or_timeline():
    def descriptors():
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    before = descriptors()
    trials = []
    for number in range(3):
        with start(run=f"trial-{number}") as running:
            train([number])
            trials.append((running, weakref.ref(running._pipeline.parts.drain.timeline)))
    eventually(lambda: descriptors() <= before)
    assert [running.summary().last_step for running, _ in trials] == [0, 1, 2]
    assert [timeline() for _, timeline in trials[:2]] == [None, None]


@pytest.mark.parametrize("allowed", [0, 1, 3, 4])
def test_at_a_thread_limit_the_steps_are_kept_and_the_report_says_what_is_missing(
    allowed, monkeypatch
):
    started, real_start = [], threading.Thread.start

    def limited_start(thread):
        if len(started) >= allowed:
            raise RuntimeError("can't start new thread")
        started.append(real_start(thread))

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", limited_start)
        with start(recorder_type="capture"):
            train(range(5))
    assert summary().last_step == 4 and "no more threads" in " ".join(summary().warnings)


@pytest.mark.parametrize(
    "key", ["stall_after", "abort_after", "drain", "shutdown", "interval", "upload"]
)
def test_a_huge_setting_leaves_the_journal_working(key):
    with start(recorder_type="capture", **{f"{key}_seconds": 1e10}) as running:
        train(range(3))
        running.flush()
    assert (summary().last_step, summary().outcome, summary().counters) == (2, "completed", {})


@pytest.mark.parametrize(
    "keys",
    [
        {"ring_events": 2**40},
        {"drain_seconds": 0},
        {"stall_after_seconds": float("inf")},
        {"world_size": 2**40},
        {"root_cause_rules": {"": "data"}},
        {"root_cause_rules": {"quota": "storge"}},
    ],
)
def test_a_setting_that_cannot_work_is_refused(keys):
    with pytest.raises(ConfigError, match=next(iter(keys))):
        start(**keys)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"drain_seconds": 1e-9},
        {"interval_seconds": 1e-9},
        {"upload_seconds": 1e-9, "segments": True},
        {"interval_seconds": sys.float_info.max},
        {"stall_after_seconds": 1e300},
        {"stall_limits": {"step": sys.float_info.max}},
        {"abort_after_seconds": sys.float_info.max},
        {"shutdown_seconds": sys.float_info.max},
    ],
)
def test_a_setting_that_means_always_or_never_works(keys):
    with start(recorder_type="capture", **keys):
        train(range(3))
    assert (summary().last_step, summary().outcome, summary().counters) == (2, "completed", {})


def test_many_stalls_keep_the_log_and_the_stored_stacks_small(caplog):
    running = start()
    log = StallLog(running.job, ring_writer.current(), running._pipeline.parts.log)
    for step in range(100):
        log.record_stall("step", step, 10**9, threading.get_ident())
        log.warn("step", step, 10**9)
    sizes = [len(entry.details["stacks"]) for entry in only(Event.STALL)]
    assert min(sizes[:20]) > 1000 >= max(sizes[20:]) > 0 and len(caplog.messages) == 20


@pytest.mark.slow
@pytest.mark.parametrize("handler", ["signal.SIG_DFL", "lambda *_: print('called')"])
def test_the_gil_timer_works_and_harms_nothing_after_every_signal_was_set_anew(handler):
    result = run(f"""
        import ctypes, glob
        start(stall_after_seconds=1).flush()
        time.sleep(0.3)
        for number in range(signal.SIGRTMIN, signal.SIGRTMAX + 1):
            signal.signal(number, {handler})
        (stacks,) = glob.glob("runs/job/*.stacks")
        def native():
            ctypes.PyDLL(None).sleep(2)
        while "in native" not in open(stacks).read():
            native()
    """)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
