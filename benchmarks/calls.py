"""The cost of one event: to the calling thread, and to the whole process."""

from __future__ import annotations

import gc
import itertools
import os
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import harness
from benchmarks.harness import Row, floor, isolated
from benchmarks.peers import PEERS, Peer
from recorders import Event, measurement

ROUNDS = 25
OURS, THEIRS, FLOORS = 20_000, 1_000, 5_000
START_STEP = Event.START_STEP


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

    def floor_seconds() -> float:
        started = time.thread_time()
        _repeat(floor, range(FLOORS))
        seconds = time.thread_time() - started
        harness.buf.clear()
        return seconds / FLOORS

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
            base = min(floor_seconds() for _ in range(3))
            ratios[name].append([cost / base for cost in timed(name, *contender)])
            ratios["floor"].append([base * 1e9])
            gc.collect(1)
    assert "lost_events" not in running.summary().counters
    return {name: [median(c) for c in zip(*rows, strict=True)] for name, rows in ratios.items()}


def marked_records(count: int) -> None:
    measurement.initialize(run="syscalls", drain_seconds=60)
    _repeat(measurement.record, range(1))
    time.sleep(0.5)
    os.access("/begin", os.F_OK)
    _repeat(measurement.record, range(1, count))
    os.access("/end", os.F_OK)


def run() -> Iterator[Row]:
    with harness.gcp_config() as config:
        found = isolated(costs, config)
    yield Row("the floor", f"{found['floor'][0]:.0f} ns")
    yield Row("the floor, timed as a contender", f"{found['control'][0]:.2f} times the floor")
    for column, scope in enumerate(("calling thread", "whole process")):
        peers = ", ".join(f"{name} {found[name][column]:.1f}" for name in PEERS)
        yield Row(f"peers, {scope}, times the floor", peers)
    for name, column, measure, target in (
        ("record", 0, "`record(START_STEP, n)`, calling thread", 2.5),
        ("phase", 0, "entering and leaving a `phase`", 8),
        ("record", 1, "whole-process CPU for `START_STEP`, with journal, ledger and `gcp`", 10),
        ("steps", 1, "the same for each event of a step with a phase and `END_STEP`", 10),
    ):
        ratio = found[name][column]
        yield Row(measure, f"{ratio:.2f} times the floor", f"{target} or less", ratio <= target)
    yield Row("`record(END_STEP, n, loss=x)`, calling thread", f"{found['value'][0]:.1f} times")
    if not shutil.which("strace"):
        yield Row("system calls", "not measured: install strace")
        return
    isolated(marked_records, 16_000, wrapper=("strace", "-o", "calls.txt"))
    between = re.findall(
        r"/begin[^\n]*\n(.*)^[^\n]*/end", Path("calls.txt").read_text(), re.S | re.M
    )[0]
    calls = len(between.splitlines())
    yield Row("system calls in 16,000 `record` calls", str(calls), "0", calls == 0)
