"""Memory over a long run whose backends are down."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Iterator

from benchmarks import peers
from benchmarks.harness import Row, isolated, memory_mb
from recorders import Event, Recorder, Update, measurement, register_recorder

_BURST = 20_000


def ours() -> list[list[float]]:
    """Memory and CPU time after each million events."""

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
        readings, started = [], time.process_time()
        for step in range(5_000_000):
            measurement.record(Event.START_STEP, step)
            measurement.record(Event.END_STEP, step)
            if not (step + 1) % _BURST:
                time.sleep(0.04)
            if not (step + 1) % 500_000:
                readings.append([memory_mb("VmRSS"), time.process_time() - started])
        assert running.summary().kept_steps == step + 1
        return readings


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
    memory, seconds = zip(*isolated(ours), strict=True)
    # The first million fill the bounded backlogs.
    growth = memory[-1] - memory[1]
    yield Row(
        "memory at 1, 2, 5 and 10 million events, backends down",
        ", ".join(f"{memory[index]:.0f}" for index in (0, 1, 4, 9)) + " MB",
        "flat (under 5 MB from 2 million on)",
        growth < 5,
    )
    ratio = seconds[-1] / seconds[0]
    yield Row(
        "CPU time, ten million events against one", f"{ratio:.1f} times", "11 or less", ratio <= 11
    )
