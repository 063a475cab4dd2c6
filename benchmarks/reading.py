"""First reports on long and on wide runs, and a refresh of `watch`."""

from __future__ import annotations

import json
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import histories, shared
from benchmarks.harness import Row, Usage, isolated
from benchmarks.shared import MILLION, SLOW_RANK

RANKS = 1024
RANK_STEPS = 10_000
MANY_RANKS = 16_384
FEW_STEPS = 500
_ROUNDS = 5
_MEGABYTES_IN_GB = 1000


def refreshes(run_dir: str) -> list[float]:
    """Returns the bytes of a refresh after 200 more in one file, and its time with the summary."""
    from recorders.runs.run import Run

    run = Run(run_dir)
    grown = max(Path(run_dir).iterdir())
    data = grown.read_bytes()
    grown.write_bytes(data[:-200])
    try:
        run.refresh().summary()
    finally:
        grown.write_bytes(data)
    before = _bytes_read()
    started = time.perf_counter()
    run.refresh().summary()
    return [_bytes_read() - before, time.perf_counter() - started]


def _bytes_read() -> int:
    """Returns how many bytes this process has had from the kernel's `read`."""
    return int(Path("/proc/self/io").read_text().split()[1])


def _reports(*run_dirs: Path) -> list[Usage]:
    """Returns each run's quickest report. They take turns, so that a busy spell hits all alike."""
    rounds = [[shared.report(run_dir) for run_dir in run_dirs] for _ in range(_ROUNDS)]
    return [min(own, key=lambda usage: usage.seconds) for own in zip(*rounds, strict=True)]


def _growth(measure: str, small: Usage, large: Usage, most: float) -> Row:
    times = large.seconds / small.seconds
    memory = large.peak_mb / small.peak_mb
    result = f"{times:.1f} times the time, {memory:.1f} times the memory"
    return Row(measure, result, f"{most:g} or less", times <= most and memory <= most)


def _found(measure: str, usage: Usage, most_share: float) -> Row:
    findings = json.loads(usage.output)["findings"]
    assert [(f["kind"], f["rank"]) for f in findings] == [("straggler", SLOW_RANK)], findings
    share = usage.seconds / shared.peer_seconds()
    return Row(
        f"a first `report` on {measure}, straggler found",
        f"{usage.seconds:.1f} s: {share:.2f} P, {usage.peak_mb:.0f} MB",
        f"{most_share:g} P, 1 GB",
        share <= most_share and usage.peak_mb <= _MEGABYTES_IN_GB,
    )


def long_runs() -> Iterator[Row]:
    long = Path("long")
    longer = Path("longer")
    histories.long_run(long, MILLION)
    histories.long_run(longer, 10 * MILLION)
    ours, tenfold = _reports(long, longer)
    shutil.rmtree(longer)
    peer = shared.peer_result()
    summary = json.loads(ours.output)
    assert summary["disruptions"] == histories.RESTARTS
    assert abs(summary["goodput"] - peer.goodput) < 0.01
    yield Row(
        "P: GoodputCalculator, a million steps", f"{peer.seconds:.1f} s, {peer.peak_mb:.0f} MB"
    )
    speed = peer.seconds / ours.seconds
    memory = ours.peak_mb / peer.peak_mb
    yield Row(
        "`report`, a million steps with ten restarts",
        f"{ours.seconds:.2f} s, {ours.peak_mb:.0f} MB: {speed:.0f} times faster, "
        f"{memory:.0%} of the memory",
        "20 times, 25%",
        speed >= 20 and memory <= 0.25,
    )
    yield _growth("`report`, ten million steps against one", ours, tenfold, 10)


def wide_runs() -> Iterator[Row]:
    wide = shared.wide_run(RANKS, RANK_STEPS)
    short = shared.wide_run(RANKS, RANK_STEPS // 10)
    narrow = shared.wide_run(RANKS // 10 + 1, RANK_STEPS)
    ours, fewer_steps, fewer_ranks = _reports(wide, short, narrow)
    yield _found("1,024 ranks of 10,000 steps", ours, 0.12)
    yield _growth("`report` on 1,024 ranks, 10,000 steps against 1,000", fewer_steps, ours, 1.5)
    yield _growth("`report` on 10,000 steps, 1,024 ranks against 103", fewer_ranks, ours, 10)
    whole = shared.report(wide, "--read-all")
    assert whole.output == ours.output
    result = f"{whole.seconds:.1f} s, {whole.peak_mb:.0f} MB"
    yield Row("`report --read-all` on 1,024 ranks of 10,000 steps, with the same result", result)
    size = sum(path.stat().st_size for path in wide.iterdir())
    again, seconds = isolated(refreshes, str(wide))
    yield Row(
        "a refresh and summary of those 1,024 ranks after 200 new bytes",
        f"{again:,} of {size:,} bytes read, in {seconds * 1000:.0f} ms",
        "only the last frames",
        again < 65536,
    )
    each = size / RANKS / RANK_STEPS
    yield Row("journal for one second of one rank, with a step of six events", f"{each:.0f} bytes")
    widest = shared.report(shared.wide_run(MANY_RANKS, FEW_STEPS))
    yield _found("16,384 ranks of 500 steps", widest, 1.5)


def run() -> Iterator[Row]:
    yield from long_runs()
    yield from wide_runs()
