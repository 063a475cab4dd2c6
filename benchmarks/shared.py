"""What several groups need, and is slow to make: the peer's time P, and large runs."""

from __future__ import annotations

import functools
import os
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import histories, peers
from benchmarks.harness import Usage, isolated, memory_mb, python

MILLION = 1_000_000
SLOW_RANK = 77


class PeerResult(NamedTuple):
    seconds: float
    peak_mb: float
    goodput: float


def calculate(steps: int) -> PeerResult:
    """Runs GoodputCalculator. Its imports and the making of its log are not counted."""
    peers.goodput_of(lambda: histories.peer_log(20_000))
    started = time.perf_counter()
    for _ in histories.peer_log(steps):
        pass
    making = time.perf_counter() - started
    started = time.perf_counter()
    goodput = peers.goodput_of(lambda: histories.peer_log(steps))
    return PeerResult(time.perf_counter() - started - making, memory_mb("VmHWM"), goodput)


@functools.cache
def peer_result() -> PeerResult:
    """Returns what GoodputCalculator takes for a million steps. It runs once."""
    return PeerResult(*isolated(calculate, MILLION))


def peer_seconds() -> float:
    """Returns P. While working on a benchmark, set `BENCH_P` to spare the wait for it."""
    return float(os.environ.get("BENCH_P") or peer_result().seconds)


def wide_run(ranks: int, steps: int) -> Path:
    """Returns a finished run in which `SLOW_RANK` is slow. It is shared, so do not change it."""
    run_dir = Path(f"shared/wide-{ranks}-{steps}").absolute()
    if not run_dir.exists():
        histories.wide_run(run_dir, ranks, steps, SLOW_RANK)
    return run_dir


def report(run_dir: Path, *flags: str, cache_dir: Path | None = None) -> Usage:
    """Times `report --json` from the start of Python, with an empty cache unless one is given."""
    with tempfile.TemporaryDirectory(dir=".") as empty:
        variable = f"XDG_CACHE_HOME={Path(cache_dir or empty).absolute()}"
        arguments = ("report", run_dir, "--json", *flags)
        return python("import recorders.__main__", *arguments, wrapper=("env", variable))
