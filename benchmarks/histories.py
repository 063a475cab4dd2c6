"""Long histories, written as a job would write them: a batch and a heartbeat each second."""

from __future__ import annotations

import random
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from recorders import Event, Job
from recorders._encoding import NAME_SHIFT, NO_STEP, RECORD, Batch
from recorders.analysis.timeline.header import Header
from recorders.config.schema import Config
from recorders.journal import file_names, format
from recorders.journal.writer import FrameWriter

SECOND = 10**9
RESTARTS, REDONE, DOWNTIME = 10, 500, 120
_SYNC = 1 << NAME_SHIFT
_Record = tuple[int, int, int]


def attempts(steps: int) -> Iterator[tuple[int, list[tuple[int, int]]]]:
    """For each attempt of a run with ten restarts: its start, and when each step began."""
    noise = random.Random(0)
    now, step = (int(time.time()) - 2 * steps - 86400) * SECOND, 0
    for attempt in range(1, RESTARTS + 2):
        start, begun = now, []
        now += 30 * SECOND
        for number in range(step, steps * attempt // (RESTARTS + 1)):
            begun.append((now, number))
            now += int(noise.gauss(1.2, 0.02) * SECOND)
        yield start, begun
        now, step = now + DOWNTIME * SECOND, begun[-1][1] - REDONE


def peer_log(steps: int) -> Iterator[tuple[float, dict[str, Any]]]:
    """That run as ml-goodput-measurement logs it."""
    for start, begun in attempts(steps):
        yield start / 1e9, {"job_start_time": start / 1e9}
        for now, step in begun:
            yield now / 1e9, {"step_count": step, "step_start_time": now / 1e9}
    yield now / 1e9 + 1, {"job_end_time": now / 1e9 + 1}


def _frames(seconds: Iterable[list[_Record]]) -> bytes:
    writer, frames, first = FrameWriter(Header("", Job(""))), [], 0
    for records in seconds:
        records.append((records[-1][0], NO_STEP, Event.HEARTBEAT.value))
        data = b"".join(RECORD.pack(*record) for record in records)
        frames.append(writer.add(Batch(first, data, {} if first else {1: "sync"})))
        first += len(records)
    return b"".join(frames)


def _write(run_dir: Path, job: Job, start: int, frames: bytes) -> None:
    header = Header(file_names.new_id(0), job, start, window_seconds=Config.window_seconds)
    run_dir.mkdir(parents=True, exist_ok=True)
    path = run_dir / f"{file_names.stem_of(header)}.journal"
    path.write_bytes(format.encode_header(header) + frames)


def long_run(run_dir: Path, steps: int) -> None:
    for start, begun in attempts(steps):
        seconds = [[(start, NO_STEP, Event.START_JOB.value)]]
        seconds += [[(now, step, Event.START_STEP.value)] for now, step in begun]
        if begun[-1][1] == steps - 1:
            seconds.append([(begun[-1][0] + SECOND, NO_STEP, Event.END_JOB.value)])
        _write(run_dir, Job(run_dir.name), start, _frames(seconds))


def rank_seconds(start: int, steps: int, seed: int, slowdown: float) -> Iterator[list[_Record]]:
    """Steps of one second, each with data loading and a `sync` section: six events."""
    noise = random.Random(seed)
    yield [(start, NO_STEP, Event.START_JOB.value)]
    for step in range(steps):
        now = start + step * SECOND
        loaded = now + int(noise.uniform(0.02, 0.04) * SECOND)
        computed = loaded + int(noise.gauss(0.7, 0.01) * slowdown * SECOND)
        yield [
            (now, NO_STEP, Event.START_DATA_LOADING.value),
            (loaded, NO_STEP, Event.END_DATA_LOADING.value),
            (loaded, step, Event.START_STEP.value),
            (computed, NO_STEP, Event.START_SECTION.value | _SYNC),
            (now + SECOND, NO_STEP, Event.END_SECTION.value | _SYNC),
            (now + SECOND, step, Event.END_STEP.value),
        ]
    yield [(now + SECOND, NO_STEP, Event.END_JOB.value)]


def wide_run(run_dir: Path, ranks: int, steps: int, slow_rank: int) -> None:
    """To save time in writing, the healthy ranks share sixteen series of noise."""
    start = (int(time.time()) - steps - 86400) * SECOND
    healthy = [_frames(rank_seconds(start, steps, seed, 1.0)) for seed in range(16)]
    slow = _frames(rank_seconds(start, steps, 16, 1.15))
    for rank in range(ranks):
        job = Job(run_dir.name, rank, ranks, rank % 8, leader=not rank, host=f"n{rank // 8}")
        _write(run_dir, job, start, slow if rank == slow_rank else healthy[rank % 16])
