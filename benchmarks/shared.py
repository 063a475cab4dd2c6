"""What several groups need, and is slow to make: the peer's time P, and large runs."""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import histories, peers
from benchmarks.harness import Usage, isolated, memory_mb

MILLION = 1_000_000
SLOW_RANK = 77
_POLL_SECONDS = 0.01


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


def _peaks_kb(pid: int) -> dict[int, int]:
    """Returns the peak resident memory of a process and of each of its children, by pid."""
    peaks = {}
    with contextlib.suppress(OSError):
        own_command = Path(f"/proc/{pid}/cmdline").read_bytes()
        tasks = Path(f"/proc/{pid}/task").iterdir()
        children = [
            int(child) for task in tasks for child in (task / "children").read_text().split()
        ]
        for member in (pid, *children):
            # Until it has started its own program, a child shows its parent's memory.
            is_own = member == pid or Path(f"/proc/{member}/cmdline").read_bytes() != own_command
            status = Path(f"/proc/{member}/status").read_text()
            if is_own and "VmHWM:" in status:
                peaks[member] = int(status.partition("VmHWM:")[2].split()[0])
    return peaks


def command(*arguments: object, cache_dir: str | Path = os.devnull) -> Usage:
    """Times `recorders ... --json` from the start of Python, with no cache unless one is given.

    Its memory is the sum of the peaks of the command and its workers.
    """
    words = [sys.executable, "-m", "recorders", *map(str, arguments), "--json"]
    environ = {**os.environ, "RECORDERS_CACHE_DIR": os.path.abspath(cache_dir)}
    peaks: dict[int, int] = {}
    with tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        with subprocess.Popen(words, stdout=output, env=environ) as process:
            while process.poll() is None:
                peaks |= _peaks_kb(process.pid)
                time.sleep(_POLL_SECONDS)
        seconds = time.perf_counter() - started
        assert not process.returncode, words
        output.seek(0)
        return Usage(output.read(), seconds, sum(peaks.values()) / 1024)


def report(run_dir: Path, *flags: str, cache_dir: str | Path = os.devnull) -> Usage:
    """Times `recorders report`, as `command` does."""
    return command("report", run_dir, *flags, cache_dir=cache_dir)
