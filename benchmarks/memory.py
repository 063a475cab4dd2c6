"""Memory over a long run whose backends are down."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Iterator
from statistics import median

from benchmarks import harness, peers
from benchmarks.harness import Row, isolated, memory_mb
from recorders import Event, Recorder, Update, measurement, register_recorder

_MILLIONS = 10
_STEPS_A_MILLION = 500_000
_BURST_STEPS = 20_000
#: One million is too short to time once, so this many more processes record only that.
_SHORT_ROUNDS = 4


def ours(millions: int) -> list[list[float]]:
    """Returns, for each million events, the memory after it and its cost."""

    @register_recorder("hung")
    class Hung(Recorder):
        def export(self, update: Update) -> None:
            threading.Event().wait()

    with socket.create_server(("127.0.0.1", 0)) as silent:
        running = measurement.initialize(
            run="memory",
            recorder_type="gcp:gcp,hung",
            recorder_spec={"gcp.emulator": f"127.0.0.1:{silent.getsockname()[1]}"},
            shutdown_seconds=1,
        )
        measurement.record(Event.START_JOB)
        time.sleep(3)  # The recorder's thread imports its SDK.
        harness.wait_until_idle(0.5)
        readings = []
        for million in range(millions):
            cost = _cost_of_million(running, million * _STEPS_A_MILLION)
            readings.append([memory_mb("VmRSS"), cost])
        assert running.summary().kept_steps == millions * _STEPS_A_MILLION
        return readings


def _cost_of_million(running: measurement.Measurement, first_step: int) -> float:
    """Records a million events, and returns the whole process's CPU time for one, in floors.

    The machine's speed drifts by more than the target allows, so the floor is timed at each burst.
    """
    floor_seconds = 0.0
    started = time.process_time()
    for first in range(first_step, first_step + _STEPS_A_MILLION, _BURST_STEPS):
        floor_seconds += harness.floor_seconds(2 * _BURST_STEPS)
        for step in range(first, first + _BURST_STEPS):
            measurement.record(Event.START_STEP, step)
            measurement.record(Event.END_STEP, step)
        harness.wait_until_idle()
    # What is still in the ring would be charged to the next million.
    running.summary()
    return (time.process_time() - started - floor_seconds) / floor_seconds


def peer() -> float:
    up = threading.Event()
    record = peers.goodput_recorder(up.wait).call
    before = memory_mb("VmRSS")
    for step in range(100_000):
        record(None, step)
    growth = memory_mb("VmRSS") - before
    up.set()  # It waits at exit for as long as the backend is down.
    return growth


def run() -> Iterator[Row]:
    yield Row(
        "ml-goodput-measurement, backend down", f"+{isolated(peer):.0f} MB each 100,000 events"
    )
    memory, costs = zip(*isolated(ours, _MILLIONS), strict=True)
    first_costs = [costs[0], *(isolated(ours, 1)[0][1] for _ in range(_SHORT_ROUNDS))]
    # The first million fill the bounded backlogs.
    growth = memory[-1] - memory[1]
    yield Row(
        "memory at 1, 2, 5 and 10 million events, backends down",
        ", ".join(f"{memory[index]:.0f}" for index in (0, 1, 4, 9)) + " MB",
        "flat (under 5 MB from 2 million on)",
        growth < 5,
    )
    ratio = sum(costs) / median(first_costs)
    yield Row(
        "CPU time, ten million events against one", f"{ratio:.1f} times", "11 or less", ratio <= 11
    )
