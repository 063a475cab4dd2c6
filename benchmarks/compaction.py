"""How much smaller `recorders compact` makes the journals of real jobs, and what it costs."""

from __future__ import annotations

import hashlib
import math
import random
import shutil
import struct
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import histories, shared
from benchmarks.harness import Row, isolated, python

SECONDS = 20
RANKS = 128
STEPS = 1000
#: By name: the seconds that a step takes, the seconds between drains, and what the job records.
#: The slow job drains ten times a step, as one with steps of ten seconds does by default. Its times
#: are real, so it cannot take any longer than that.
SHAPES = {
    "steps only": (0.002, 1.0, ()),
    "a loss in double precision": (0.002, 1.0, ("double",)),
    "data loading, three sections and four values": (0.01, 1.0, ("sections", "floats")),
    "two tensors a step, which are read later": (0.01, 1.0, ("tensors",)),
    "slow steps among heartbeats": (0.1, 0.01, ("sections", "floats")),
}
_COMMAND = "import recorders.__main__"


def summary_seconds(run_dir: str, as_large_run: bool) -> float:
    """Return the CPU time of a summary. A large run is read from its journals' ends."""
    from recorders.analysis.diagnosis.stragglers import screening
    from recorders.journal import processes
    from recorders.runs.run import Run

    if as_large_run:
        processes.LARGE_RUN_BYTES = 0
        screening.LARGE_STEPS = 0
    seconds = []
    for _ in range(2):
        started = time.process_time()
        assert Run(run_dir).refresh().summary().findings
        seconds.append(time.process_time() - started)
    return min(seconds)


def _single(value: float) -> float:
    """Return the value as a float32 holds it."""
    return float(struct.unpack("f", struct.pack("f", value))[0])


class _Tensor:
    """Is read on another thread and stored later, as a tensor on a device is."""

    shape = ()

    def __init__(self, value: float) -> None:
        self._value = _single(value)

    def __float__(self) -> float:
        return self._value


def job(run_name: str, step_seconds: float, drain_seconds: float, marks: list[str]) -> None:
    """Train for `SECONDS`, with the clock's own jitter and noisy values."""
    from recorders import Event, measurement

    rng = random.Random(0)
    with measurement.initialize(dir="compaction", run=run_name, drain_seconds=drain_seconds):
        for step in range(1, round(SECONDS / step_seconds)):
            parts = ("forward", "backward", "optimizer") if "sections" in marks else ()
            if parts:
                measurement.record(Event.START_DATA_LOADING)
                time.sleep(step_seconds * rng.uniform(0, 0.1))
                measurement.record(Event.END_DATA_LOADING)
            measurement.record(Event.START_STEP, step)
            for part in parts:
                with measurement.section(part):
                    time.sleep(step_seconds * rng.gauss(0.3, 0.02))
            if not parts:
                time.sleep(step_seconds * rng.gauss(0.9, 0.05))
            loss = 2 + 8 / step**0.3 + rng.gauss(0, 0.1)
            norm = rng.lognormvariate(0, 0.3)
            values: dict[str, object] = {}
            if "double" in marks:
                values = {"loss": loss}
            elif "floats" in marks:
                values = {"loss": _single(loss), "grad_norm": _single(norm), "tokens": 4096}
                values["lr"] = 3e-4 * math.cos(step / 1e5)
            elif "tensors" in marks:
                values = {"loss": _Tensor(loss), "grad_norm": _Tensor(norm)}
            measurement.record(Event.END_STEP, step, **values)


def _stored_bytes(run_dir: Path) -> int:
    return sum(path.stat().st_size for path in run_dir.iterdir())


def _export_digest(run_dir: Path) -> str:
    return hashlib.sha256(python(_COMMAND, "export", run_dir).output.encode()).hexdigest()


def run() -> Iterator[Row]:
    with ThreadPoolExecutor(len(SHAPES)) as pool:
        jobs = [pool.submit(isolated, job, f"job{n}", *s) for n, s in enumerate(SHAPES.values())]
    for started in jobs:
        started.result()
    run_dirs = [Path("compaction", f"job{number}") for number in range(len(SHAPES))]
    sizes = list(map(_stored_bytes, run_dirs))
    exports = list(map(_export_digest, run_dirs))
    assert b'"late"' in next(run_dirs[3].glob("*.journal")).read_bytes()
    python(_COMMAND, "compact", "compaction")
    for shape, run_dir, size, export in zip(SHAPES, run_dirs, sizes, exports, strict=True):
        ratio = size / _stored_bytes(run_dir)
        is_same = _export_digest(run_dir) == export
        yield Row(
            f"`compact`: {shape}",
            f"{ratio:.1f} times smaller; the export {'is the same' if is_same else 'DIFFERS'}",
            "at least 5, and the same",
            ratio >= 5 and is_same,
        )
    yield from _wide_run(Path("compaction/wide"))
    shutil.rmtree("compaction")


def _wide_run(run_dir: Path) -> Iterator[Row]:
    histories.wide_run(run_dir, RANKS, STEPS, shared.SLOW_RANK)
    size = _stored_bytes(run_dir)
    before = [isolated(summary_seconds, str(run_dir), is_large) for is_large in (True, False)]
    seconds = python(_COMMAND, "compact", run_dir).seconds
    after = [isolated(summary_seconds, str(run_dir), is_large) for is_large in (True, False)]
    yield Row(f"`compact` on {RANKS} ranks of {STEPS:,} steps", f"{size / 1e6 / seconds:.1f} MB/s")
    for way, *spent in zip(("from its journals' ends", "whole"), before, after, strict=True):
        yield Row(
            f"a summary of that run, read {way}, before and after",
            " and ".join(f"{spent_s * 1000 / RANKS:.1f} ms" for spent_s in spent) + " a rank",
        )
