"""The cost of one event: to the calling thread, and to the whole process."""

from __future__ import annotations

import ctypes
import gc
import itertools
import re
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import harness
from benchmarks.harness import Row, floor, isolated
from benchmarks.peers import PEERS, Peer
from recorders import Event, measurement
from recorders.capture import hot_path

ROUNDS = 25
OURS, THEIRS, FLOORS = 20_000, 1_000, 5_000
START_STEP = Event.START_STEP
RING_EVENTS = 131_072
#: Of each size, for the count of system calls. The smaller kind makes one and a half turns.
BURSTS = 4


def _repeat(call: Callable[[Any, int], object], steps: range) -> None:
    for step in steps:
        call(START_STEP, step)


def _phases(steps: range) -> None:
    phase = measurement.phase
    for _ in steps:
        with phase("data_loading"):
            pass


def _whole_steps(steps: range) -> None:
    """Four events each, so a quarter as many."""
    phase, record, end = measurement.phase, measurement.record, Event.END_STEP
    for step in range(steps.start // 4, steps.stop // 4):
        with phase("data_loading"):
            pass
        record(START_STEP, step)
        record(end, step, loss=1 / (step + 1))


def _values(steps: range) -> None:
    record, end = measurement.record, Event.END_STEP
    for step in steps:
        record(end, step, loss=0.5)


def _settle() -> None:
    """Waits until all other threads are idle, so that no work is charged to the next contender.

    tensorboardX's `flush` does not wait for its queue, nor our `summary` for the journal's write.
    """
    while True:
        others = harness.background_seconds()
        time.sleep(0.02)
        if harness.background_seconds() - others < 0.0002:
            return


def _floor_seconds() -> float:
    """Returns the least of three timings of the floor."""
    timings = []
    for _ in range(3):
        started = time.thread_time()
        _repeat(floor, range(FLOORS))
        timings.append(time.thread_time() - started)
        harness.buf.clear()
    return min(timings) / FLOORS


def costs(config: dict[str, Any]) -> dict[str, list[float]]:
    """By name: the median cost to the thread and to the process, over each round's floor."""
    peers = {name: make() for name, make in PEERS.items()}
    running = measurement.initialize(run="calls", **config)
    measurement.record(Event.START_JOB)
    time.sleep(3)  # The recorder's thread imports its SDK.
    # As `timeit` does. Collections would make the floor, which keeps its tuples, look dearer.
    gc.disable()
    numbers = defaultdict(lambda: itertools.count(0, OURS))

    def timed(name: str, work: Callable[[range], None], flush: Any, count: int) -> list[float]:
        first = next(numbers[name])
        process, thread = time.process_time(), time.thread_time()
        work(range(first, first + count))
        thread = time.thread_time() - thread
        flush()
        waiting = time.thread_time()
        _settle()
        waiting = time.thread_time() - waiting
        return [thread / count, (time.process_time() - process - waiting) / count]

    def calling(peer: Peer) -> Callable[[range], None]:
        return lambda steps: _repeat(peer.call, steps)

    # `summary` drains the ring through the ledger, as the drain thread would, and costs
    # more than an export.
    contenders = {
        "record": (calling(Peer(measurement.record)), running.summary, OURS),
        "steps": (_whole_steps, running.summary, OURS),
        "phase": (_phases, running.summary, OURS // 2),
        "value": (_values, running.summary, OURS // 2),
        "control": (calling(Peer(floor)), harness.buf.clear, OURS),
        **{name: (calling(peer), peer.flush, THEIRS) for name, peer in peers.items()},
    }
    ratios = defaultdict(list)
    for _ in range(ROUNDS):
        for name, contender in contenders.items():
            base = _floor_seconds()
            ratios[name].append([cost / base for cost in timed(name, *contender)])
            ratios["floor"].append([base * 1e9])
            gc.collect(1)
    assert "lost_events" not in running.summary().counters
    return {name: [median(c) for c in zip(*rows, strict=True)] for name, rows in ratios.items()}


def python_writer_costs() -> list[float]:
    """Returns the median costs of `record`, of one with a value and of a phase, in floors."""
    assert hot_path.python_reason
    running = measurement.initialize(run="python")
    gc.disable()
    rounds = []
    for first in range(0, ROUNDS * FLOORS, FLOORS):
        rounds.append([])
        for work in (partial(_repeat, measurement.record), _values, _phases):
            base = _floor_seconds()
            started = time.thread_time()
            work(range(first, first + FLOORS))
            rounds[-1].append((time.thread_time() - started) / FLOORS / base)
            running.summary()
    return [median(column) for column in zip(*rounds, strict=True)]


def marked_bursts() -> None:
    """Records bursts of whole steps between two marks that strace shows, and drains after each."""
    running = measurement.initialize(run="syscalls", ring_events=RING_EVENTS, drain_seconds=600)
    _whole_steps(range(8))
    running.flush()
    # Passing the GIL to another thread takes Python several futex calls, whatever code is running.
    # So it is told not to, and the marks keep the GIL, which `os.access` would not.
    sys.setswitchinterval(600)
    mark = ctypes.PyDLL(None).access
    first = 8
    for kind, eighths in [("small", 3), ("large", 5)] * BURSTS:
        # A step is four events and one value.
        events = RING_EVENTS * eighths // 8 // 5 * 4
        time.sleep(0.1)
        mark(f"/begin-{kind}".encode(), 0)
        _whole_steps(range(first, first + events))
        mark(b"/end", 0)
        first += events
        running.flush()
    assert "lost_events" not in running.summary().counters


def _system_calls() -> Iterator[Row]:
    if not shutil.which("strace"):
        yield Row("system calls", "not measured: install strace")
        return
    isolated(marked_bursts, wrapper=("strace", "-o", "calls.txt"))
    trace = Path("calls.txt").read_text()
    for kind, size, most_wakes in (("small", "3/8", 0), ("large", "5/8", BURSTS)):
        bursts = re.findall(rf"/begin-{kind}[^\n]*\n(.*?)^[^\n]*/end", trace, re.S | re.M)
        assert len(bursts) == BURSTS
        calls = "".join(bursts).splitlines()
        wakes = sum("FUTEX_WAKE" in call for call in calls)
        yield Row(
            f"system calls in {BURSTS} bursts of steps, each {size} of the ring",
            f"{wakes} to wake the drain, {len(calls) - wakes} others",
            "one wake a burst at most, no other" if most_wakes else "none",
            len(calls) == wakes <= most_wakes,
        )


def run() -> Iterator[Row]:
    reason = hot_path.python_reason
    yield Row("the writer", f"Python, since {reason}" if reason else "C", "C", not reason)
    with harness.gcp_config() as config:
        found = isolated(costs, config)
    yield Row("the floor", f"{found['floor'][0]:.0f} ns")
    yield Row("the floor, timed as a contender", f"{found['control'][0]:.2f} times the floor")
    for column, scope in enumerate(("calling thread", "whole process")):
        peers = ", ".join(f"{name} {found[name][column]:.1f}" for name in PEERS)
        yield Row(f"peers, {scope}, times the floor", peers)
    pure = isolated(python_writer_costs, wrapper=("env", f"{hot_path.PURE_PYTHON_VARIABLE}=1"))
    for measure, ratio, target in (
        ("`record(START_STEP, n)`, calling thread", found["record"][0], 0.6),
        ("`record(END_STEP, n, loss=x)`, calling thread", found["value"][0], 1.0),
        ("entering and leaving a `phase`", found["phase"][0], 2.0),
        ("whole process, for each `START_STEP`, with journal and `gcp`", found["record"][1], 10),
        ("whole process, for each event of a full step with a value", found["steps"][1], 6),
        ("the Python writer's `record(START_STEP, n)`", pure[0], 5),
    ):
        yield Row(measure, f"{ratio:.2f} times the floor", f"{target} or less", ratio <= target)
    yield Row("the Python writer's `record` with a value", f"{pure[1]:.1f} times the floor")
    yield Row("the Python writer's `phase`", f"{pure[2]:.1f} times the floor")
    yield from _system_calls()
