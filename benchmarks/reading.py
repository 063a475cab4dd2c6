"""Reports on long and on wide runs, and a refresh of `watch`."""

from __future__ import annotations

import json
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import histories, shared
from benchmarks.harness import Row, Usage, isolated

MILLION = 1_000_000
RANKS, RANK_STEPS, SLOW_RANK = 1024, 10_000, 77


def refreshes(run_dir: str) -> list[float]:
    """The bytes of the first reading and of the next, after 200 more in one file, and its time."""
    from recorders.runs.run import Run

    run, read = Run(run_dir), [0, 0]
    grown = min(Path(run_dir).iterdir())
    data = grown.read_bytes()
    grown.write_bytes(data[:-200])
    run.refresh(lambda done, total: read.__setitem__(0, done))
    grown.write_bytes(data)
    started = time.perf_counter()
    run.refresh(lambda done, total: read.__setitem__(1, done))
    return [*read, time.perf_counter() - started]


def _report(run_dir: Path, tries: int = 3) -> Usage:
    """The whole command, from starting Python."""
    return sorted((shared.report(run_dir) for _ in range(tries)), key=lambda u: u.seconds)[
        tries // 2
    ]


def _growth(measure: str, small: Usage, large: Usage) -> Row:
    times, memory = large.seconds / small.seconds, large.peak_mb / small.peak_mb
    result = f"{times:.1f} times the time, {memory:.1f} times the memory"
    return Row(measure, result, "10 or less", times <= 10 and memory <= 10)


def _size(run_dir: Path) -> int:
    return sum(path.stat().st_size for path in run_dir.iterdir())


def run() -> Iterator[Row]:
    long, longer, wide, narrow = (Path(name) for name in ("long", "longer", "wide", "narrow"))
    histories.long_run(long, MILLION)
    ours = _report(long, 5)
    seconds, peak, goodput = shared.peer_result()
    summary = json.loads(ours.output)
    assert summary["disruptions"] == histories.RESTARTS and abs(summary["goodput"] - goodput) < 0.01
    yield Row("GoodputCalculator, a million steps", f"{seconds:.1f} s, {peak:.0f} MB")
    speed, memory = seconds / ours.seconds, ours.peak_mb / peak
    yield Row(
        "`report`, a million steps with ten restarts",
        f"{ours.seconds:.2f} s, {ours.peak_mb:.0f} MB: {speed:.0f} times faster, "
        f"{memory:.0%} of the memory",
        "20 times, 25%",
        speed >= 20 and memory <= 0.25,
    )
    histories.long_run(longer, 10 * MILLION)
    yield _growth("`report`, ten million steps against one", ours, _report(longer))
    shutil.rmtree(longer)

    histories.wide_run(wide, RANKS, RANK_STEPS, SLOW_RANK)
    ours = _report(wide)
    findings = json.loads(ours.output)["findings"]
    assert [(f["kind"], f["rank"]) for f in findings] == [("straggler", SLOW_RANK)], findings
    yield Row(
        "`report`, 1,024 ranks of 10,000 steps, straggler found",
        f"{ours.seconds:.1f} s, {ours.peak_mb:.0f} MB",
        f"under the peer's {seconds:.1f} s, and 1 GB",
        ours.seconds < seconds and ours.peak_mb < 1000,
    )
    histories.wide_run(narrow, RANKS // 10 + 1, RANK_STEPS, SLOW_RANK)
    yield _growth("`report`, 1,024 ranks against 103", _report(narrow), ours)
    first, again, seconds = isolated(refreshes, str(wide))
    yield Row(
        "a refresh of those 1,024 ranks after 200 new bytes",
        f"{again:,} of {first:,} bytes read, in {seconds * 1000:.0f} ms",
        "only the last frames",
        again < 65536,
    )
    each = _size(wide) / RANKS / RANK_STEPS
    yield Row("journal for one second of one rank, with a step of six events", f"{each:.0f} bytes")
    shutil.rmtree(wide)
