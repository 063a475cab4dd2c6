"""Threads, signal handlers, forks, repeated starts, rivals for a rank and backends that hang."""

import json
import os
import signal
import socket
import sys
import textwrap
import threading
import time
from collections import defaultdict
from pathlib import Path

import pytest

import recorders
from recorders import Event, measurement
from recorders.capture import ring_writer
from tests.faults.jobs import rings, started_steps
from tests.support import eventually, python, report

RUN = "runs/job"
PRELUDE = """
import os, signal, sys, threading, time
from recorders import Event, Recorder, measurement, register_recorder
"""


def run(source, *args):
    return python(PRELUDE + textwrap.dedent(source), *args)


def entries(run_dir=RUN):
    return [entry for _, entry in recorders.read_entries(run_dir)]


@pytest.mark.slow
@pytest.mark.parametrize("traced", [False, True], ids=["plain", "under a tracer"])
def test_many_threads_lose_and_mix_nothing(traced, long):
    count = 20_000 if long else 1500

    def trace(*args):
        return trace

    def work(number):
        if traced:
            sys.settrace(trace)
        gate.wait()
        for index in range(number * count, (number + 1) * count):
            measurement.record(Event.VALUES, index, a=float(index), b=-float(index))
            with measurement.section(f"s{index % 50}"):
                measurement.record(Event.VALUES, index)

    measurement.initialize(
        run="job", drain_seconds=0.01, ring_events=128 * count, shutdown_seconds=100
    )
    gate, interval = threading.Barrier(16), sys.getswitchinterval()
    threads = [threading.Thread(target=work, args=[number]) for number in range(16)]
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    measurement.shutdown()
    by_thread = defaultdict(list)
    for entry in entries():
        if entry.event not in (Event.HEARTBEAT, Event.END_JOB):
            by_thread[entry.thread].append((entry.step, entry.name, entry.values))
    assert len(by_thread) == 16 and not recorders.summarize(RUN).counters
    for found in by_thread.values():
        assert found == [
            item
            for index in range(found[0][0], found[0][0] + count)
            for section in [(None, f"s{index % 50}", {})]
            for item in [
                (index, None, {"a": index, "b": -index}),
                section,
                (index, None, {}),
                section,
            ]
        ]


@pytest.mark.slow
def test_threads_may_record_while_the_measurement_is_replaced():
    errors, stop = [], threading.Event()

    def work():
        try:
            while not stop.is_set():
                with measurement.phase("a"), measurement.call(actor="b", endpoint="c"):
                    measurement.record(Event.VALUES, 1, loss=1.0)
                    measurement.record(Event.VALUES, 2)
                time.sleep(0.0002)
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(10):
            measurement.initialize(run="job")
            time.sleep(0.01)
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    measurement.shutdown()
    assert not errors and not rings() and "internal_errors" not in report(RUN)["counters"]


@pytest.mark.slow
def test_a_write_that_never_finishes_holds_up_no_other_for_long():
    running = measurement.initialize(run="job", drain_seconds=0.05)
    measurement.record(Event.START_STEP, 0)
    # As when a debugger raises between the claim of a slot and the write.
    ring_writer.current().cursor.claim()
    measurement.record(Event.START_STEP, 1)
    eventually(lambda: running.summary().last_step == 1)
    measurement.shutdown()
    assert started_steps(RUN) == [0, 1] and report(RUN)["counters"] == {"lost_events": 1}


@pytest.mark.slow
def test_a_signal_handler_may_interrupt_any_call():
    result = run("""
        running, calls, busy = measurement.initialize(run="job", ring_events=1 << 19), 0, False

        def handler(number, frame):
            global calls, busy
            if not busy:
                busy, calls = True, calls + 1
                with measurement.section("handler"):
                    measurement.record(Event.VALUES, calls, **{f"n{calls % 300}": float(calls)})
                if calls % 50 == 0:
                    running.summary()
                busy = False

        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.0003, 0.0003)
        step = 0
        while step < 30_000 or calls <= 50:
            measurement.record(Event.START_STEP, step)
            measurement.record(Event.END_STEP, step, loss=float(step))
            if step % 1000 == 0:
                running.summary()
            step += 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(calls, step)
    """)
    assert (result.returncode, result.stderr) == (0, "")
    found = entries()
    calls, steps = map(int, result.stdout.split())
    ends = [(e.step, e.values) for e in found if e.event is Event.END_STEP]
    assert ends == [(step, {"loss": step}) for step in range(steps)]
    handled = [(e.step, e.values) for e in found if e.event is Event.VALUES]
    assert handled == [(n, {f"n{n % 300}": n}) for n in range(1, calls + 1)] and calls > 50


@pytest.mark.slow
def test_a_signal_handler_may_shut_down_in_the_middle_of_a_summary():
    result = run("""
        running = measurement.initialize(run="job", shutdown_seconds=1)
        def handler(number, frame):
            measurement.shutdown()
            sys.exit(9)
        signal.signal(signal.SIGUSR1, handler)
        measurement.record(Event.START_STEP, 5)
        with running._pipeline.parts.drain.lock:
            signal.raise_signal(signal.SIGUSR1)
    """)
    assert result.returncode == 9 and started_steps(RUN) == [5]


@pytest.mark.slow
def test_a_child_forked_while_every_lock_is_held_is_silent_and_exits():
    result = run("""
        @register_recorder("pids")
        class Pids(Recorder):
            def export(self, update):
                len(update.entries)
                with open("pids", "a") as file:
                    print(os.getpid(), file=file)

        running = measurement.initialize(run="job", recorder_type="pids", interval_seconds=0.02)
        measurement.record(Event.START_JOB)
        parts, held, forked = running._pipeline.parts, threading.Event(), threading.Event()

        def hold():
            with parts.drain.lock, parts.journal._lock, parts.recorders.threads[0]._lock:
                held.set()
                forked.wait()

        threading.Thread(target=hold).start()
        held.wait()
        with running, measurement.phase("data_loading"):
            if not (child := os.fork()):
                measurement.record(Event.START_STEP, 666, loss=1.0)
                assert measurement.current() is None and running.summary().last_step is None
                time.sleep(0.3)
                assert threading.active_count() == 1
                sys.exit(4)
            forked.set()
            print(os.getpid(), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            measurement.record(Event.VALUES, 1)
    """)
    parent, status = result.stdout.split()
    assert (result.returncode, status) == (0, "4"), result.stderr
    assert set(Path("pids").read_text().split()) == {parent} and len(os.listdir(RUN)) == 1
    assert [e.event.name for e in entries() if e.event is not Event.HEARTBEAT] == [
        *("START_JOB", "START_DATA_LOADING", "VALUES", "END_DATA_LOADING", "END_JOB")
    ]
    assert report(RUN)["outcome"] == "completed"


@pytest.mark.slow
def test_children_forked_at_any_moment_can_measure_for_themselves(long):
    children = 200 if long else 12
    result = run(
        """
        children = int(sys.argv[1])
        keys = dict(run="job", world_size=children + 1, recorder_type="capture")
        measurement.initialize(**keys, drain_seconds=0.001, interval_seconds=0.001)
        for rank in range(1, children + 1):
            for step in range(rank * 100, rank * 100 + 100):
                measurement.record(Event.START_STEP, step)
            time.sleep(rank % 4 / 1000)
            if not (child := os.fork()):
                measurement.initialize(**keys, rank=rank)
                measurement.record(Event.START_STEP, -rank)
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
        """,
        children,
    )
    assert result.returncode == 0 and "recorders" not in result.stderr, result.stderr
    expected = [*range(100, children * 100 + 100), *range(-1, -children - 1, -1)]
    assert started_steps(RUN) == expected and not rings()


@pytest.mark.slow
@pytest.mark.parametrize("fork", ["os.fork", "__import__('ctypes').PyDLL(None).fork"])
def test_a_child_that_outlives_a_killed_trainer_does_not_keep_it_running(launch, fork):
    job = launch()
    job("start(); train(5)")
    child = job(f"{fork}() or __import__('ctypes').PyDLL(None).pause()")
    try:
        job.kill()
        found = report(RUN)
        assert (found["outcome"], found["last_step"]) == ("killed", 4)
    finally:
        os.kill(child, signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="needs /proc")
@pytest.mark.parametrize("segments", [False, True])
def test_starting_again_and_again_leaves_no_thread_descriptor_or_mapping(launch, segments, long):
    job, lives = launch(), 300 if long else 20
    job("import gc, atexit")
    life = f"start(recorder_type='capture', segments={segments}); train(3, loss=1.0)"
    census = (
        "(gc.collect() * 0, len(os.listdir('/proc/self/task')), len(os.listdir('/proc/self/fd')),"
        " open('/proc/self/maps').read().count('.ring'), sys.exit.__class__.__name__,"
        " sum(type(o).__name__ == 'Pipeline' for o in gc.get_objects()))"
    )
    before = job(census)
    for number in range(lives):
        job(life + ("; measurement.shutdown()" * (number % 3)))
    job("measurement.shutdown(); del running")
    eventually(lambda: job(census) == before, seconds=20)
    assert job.end() == 0 and job.log == "" and not rings()
    found = report(RUN)
    assert (len(found["attempts"]), found["kept_steps"]) == (lives, 3 * lives)


@pytest.mark.slow
def test_two_processes_that_claim_one_rank_each_have_a_file_and_the_report_says_so(launch):
    jobs = [launch(), launch()]
    began = time.time()
    for line in ("start()", "train(20, 0.005)", "train(20, 0.005)"):
        for job in jobs:
            job(line)
    assert [job.end() for job in jobs] == [0, 0]
    found = report(RUN)
    assert len(os.listdir(RUN)) == 2 and started_steps(RUN) == [*range(40)] * 2
    (warning,) = [warning for warning in found["warnings"] if "claimed rank 0" in warning]
    assert all(f"pid {job.process.pid}" in warning for job in jobs)
    assert found["kept_steps"] == 40 and found["elapsed_seconds"] <= time.time() - began


@pytest.mark.slow
@pytest.mark.parametrize("hangs", ["always", "at the final export", "in close"])
@pytest.mark.parametrize(
    ("ending", "status", "outcome"),
    [
        ("pass", 0, "completed"),
        ("measurement.shutdown(); sys.exit(3)", 3, "completed"),
        ("1 / 0", 1, "failed"),
    ],
)
def test_hung_backends_keep_the_process_for_shutdown_seconds_at_most(
    hangs, ending, status, outcome
):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        result = run(
            f"""
            import atexit, socket

            class Hung(Recorder):
                def export(self, update):
                    if {hangs!r} == "always" or (update.final and "final" in {hangs!r}):
                        self.close()

                def close(self):
                    socket.create_connection({silent.getsockname()}).recv(1)

            for name in "abc":
                register_recorder(name)(type(name, (Hung,), {{}}))
            atexit.register(lambda: print(time.monotonic() - ended))
            measurement.initialize(run="job", recorder_type="a,b,c", shutdown_seconds=1)
            for step in range(10_000):
                measurement.record(Event.START_STEP, step)
            ended = time.monotonic()
            {ending}
            """
        )
    assert result.returncode == status and float(result.stdout) < 2.5, result.stderr
    summary = recorders.summarize(RUN)
    assert (summary.outcome, summary.last_step) == (outcome, 9999)
    assert summary.counters == {f"{name}.unfinished_at_exit": 1 for name in "abc"}
    assert "a.unfinished_at_exit" in json.dumps(summary.warnings)


@pytest.mark.slow
def test_a_signal_handler_may_ask_for_a_summary_while_the_first_one_loads_its_modules():
    result = run("""
        running = measurement.initialize(run="job")
        signal.signal(signal.SIGUSR1, lambda *_: print(running.summary().run))

        def trace(frame, event, argument):
            if frame.f_globals.get("__name__") == "recorders.summary.run":
                sys.settrace(None)
                signal.raise_signal(signal.SIGUSR1)

        sys.settrace(trace)
        print(running.summary().counters)
    """)
    assert (result.stdout, result.stderr) == ("job\n{}\n", "")
