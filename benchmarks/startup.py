"""What starting costs: the import, `initialize`, and resuming on top of a long history."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks import histories
from benchmarks.harness import Row, python

_ROUNDS = 21
_TIMED = "import time\nstarted = time.perf_counter()\n{}\nprint(time.perf_counter() - started)"
_OURS = "from recorders import measurement\nmeasurement.initialize(run='start')"
_OTEL = "import opentelemetry.sdk.metrics, opentelemetry.sdk.trace"
_RESUME = """
import time
from recorders import Event, measurement
started = time.perf_counter()
running = measurement.initialize(dir=".", run=sys.argv[1])
measurement.record(Event.START_JOB)
measurement.record(Event.START_STEP, 10**6)
first = time.perf_counter() - started
while not running.summary().whole_run:
    time.sleep(0.01)
print(first, time.perf_counter() - started)
"""


def run() -> Iterator[Row]:
    pairs = []
    for _ in range(_ROUNDS):
        pairs.append([float(python(_TIMED.format(source)).output) for source in (_OURS, _OTEL)])
        shutil.rmtree("runs/start")
    ours, otel = (median(column) * 1000 for column in zip(*pairs, strict=True))
    # Neighbours in time share the machine's speed, so each pair is compared first.
    ratio = median(one / other for one, other in pairs)
    yield Row(
        "importing `measurement` and `initialize()`, journal only",
        f"{ours:.0f} ms, against {otel:.0f} ms to import the OTel SDK ({ratio:.2f} times)",
        "no slower",
        ratio <= 1,
    )

    histories.long_run(Path("resumed"), 1_000_000)
    history, trials = set(Path("resumed").iterdir()), []
    for trial in range(_ROUNDS):
        runs = (f"fresh-{trial}", "resumed")
        trials.append([float(x) for run in runs for x in python(_RESUME, run).output.split()])
        for path in set(Path("resumed").iterdir()) - history:
            path.unlink()
    fresh, _, resumed, loaded = (median(column) * 1000 for column in zip(*trials, strict=True))
    yield Row(
        "`initialize()` to the first step, on a million steps of history",
        f"{resumed:.1f} ms, against {fresh:.1f} ms on none; history is in after {loaded:.0f} ms",
        "not delayed (within one 5 ms switch of the GIL)",
        median(trial[2] - trial[0] for trial in trials) <= 0.005,
    )
