"""Second reports and fleets, which come from the cache."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks import histories, shared
from benchmarks.harness import Row, Usage

RUNS = 1000


def _twice(*arguments: object) -> tuple[Usage, Usage]:
    """Runs a command with an empty cache, and again with what that left."""
    first = shared.command(*arguments, cache_dir="cache")
    second = shared.command(*arguments, cache_dir="cache")
    shutil.rmtree("cache")
    assert second.output == first.output
    return first, second


def _second_row(measure: str, usage: Usage) -> Row:
    share = usage.seconds / shared.peer_seconds()
    return Row(measure, f"{usage.seconds:.2f} s: {share:.3f} P", "under 0.1 P", share < 0.1)


def second_report(ranks: int, steps: int) -> Row:
    _, second = _twice("report", shared.wide_run(ranks, steps))
    findings = json.loads(second.output)["findings"]
    assert [(f["kind"], f["rank"]) for f in findings] == [("straggler", shared.SLOW_RANK)]
    return _second_row(f"a second `report` on {ranks:,} ranks of {steps:,} steps", second)


def fleets() -> Iterator[Row]:
    """Each run has 8 ranks of 200 steps, one of them slow. The copies share their files."""
    histories.wide_run(Path("fleet/0"), 8, 200, 5)
    for number in range(1, RUNS):
        shutil.copytree("fleet/0", f"fleet/{number}", copy_function=os.link)
    first, second = _twice("fleet", "fleet", "--since", "7d")
    shutil.rmtree("fleet")
    assert json.loads(second.output)["runs"] == RUNS
    result = f"{first.seconds:.1f} s, {first.peak_mb:.0f} MB with its workers"
    yield Row(f"a first `fleet --since 7d` on {RUNS:,} runs of 8 ranks", result)
    yield _second_row(f"a second `fleet --since 7d` on those {RUNS:,} runs", second)


def run() -> Iterator[Row]:
    yield second_report(1024, 10_000)
    yield second_report(16_384, 500)
    yield from fleets()
