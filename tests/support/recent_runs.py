"""Writes scripted runs that ended a moment ago, or are going on, for a watcher to find."""

import os
import time
from dataclasses import replace
from pathlib import Path

from tests.support import rank_histories
from tests.support.scripted import EPOCH_SECONDS

STEPS = 10


def ranks(size=2, *, ago=0.0, first=0, **job):
    """Ranks whose last step ended that many seconds ago."""
    skew = time.time() - EPOCH_SECONDS - STEPS - ago
    return [
        rank_histories.Rank(rank, size, skew=skew, **job).steps(first, first + STEPS)
        for rank in range(size)
    ]


def write(run_dir, scripts, *, ago=0.0):
    rank_histories.write(scripts, str(run_dir))
    if ago:
        for path in Path(run_dir).iterdir():
            os.utime(path, (time.time() - ago,) * 2)


def completed(run_dir, *, ago=0.0, **options):
    write(run_dir, [rank.end() for rank in ranks(ago=ago, **options)], ago=ago)


def crashed(run_dir, *, ago=0.0, **options):
    """Rank 3, on the host n1, raises. The others lose it."""
    scripts = ranks(4, ago=ago + 1, **options)
    scripts[3].into(STEPS, "forward").raises("CUDA out of memory", "forward")
    for rank in scripts[:3]:
        rank.into(STEPS, "sync").raises(rank_histories.LOST, "sync")
    write(run_dir, scripts, ago=ago)


def killed(run_dir, *, ago=60.0, **options):
    """All ranks fell silent that long ago."""
    write(run_dir, ranks(ago=ago, **options))


def running(run_dir, *, stalled_seconds=0, **options):
    """Ranks on other hosts, which count as alive for an hour."""
    scripts = ranks(ago=stalled_seconds, **options)
    for rank in scripts:
        rank.header = replace(rank.header, silence_seconds=3600, flush_seconds=1.0)
        if stalled_seconds:
            where = "data_loading" if rank.header.job.rank == 1 else "sync"
            rank.into(STEPS + options.get("first", 0), where).wait(stalled_seconds)
    write(run_dir, scripts)
    return scripts
