"""Long histories, written as a job would write them: a batch and a heartbeat each second."""

from __future__ import annotations

import random
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from recorders import Event, Job
from recorders._encoding import NAME_SHIFT, NO_STEP, NOTED, RECORD, THREAD_SHIFT, Batch
from recorders.analysis.timeline.header import Header
from recorders.config.schema import Config
from recorders.journal import file_names, format
from recorders.journal.writer import FrameWriter

SECOND = 10**9
RESTARTS, REDONE, DOWNTIME = 10, 500, 120
_SYNC = 1 << NAME_SHIFT
#: The drain thread writes it.
_HEARTBEAT = Event.HEARTBEAT.value | 1 << THREAD_SHIFT
#: A reading is stored only when it has changed, which in a quiet process is about this often.
_READING_SECONDS = 60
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


def _readings(second: int) -> dict[str, Any]:
    """Returns what the `host` sampler stores of a quiet process."""
    values = {"gc_ratio": second % 7 / 100, "cpu_wait_ratio": second % 11 / 100}
    return {"readings": {"": {**values, "process_memory_bytes": 2**32 + second}}, "seconds": 10.0}


def frames_of(seconds: Iterable[list[_Record]], *, is_leader: bool) -> bytes:
    """Returns what follows the header in the journal of a process that recorded those seconds."""
    return b"".join(each_frame(seconds, is_leader=is_leader))


def each_frame(seconds: Iterable[list[_Record]], *, is_leader: bool) -> list[bytes]:
    """Returns what a process appends to its journal in each of those seconds."""
    writer = FrameWriter(Header("", Job("", leader=is_leader)))
    frames = []
    first = 0
    for second, records in enumerate(seconds):
        mono_ns, _, tag = records[-1]
        notes = {}
        if second % _READING_SECONDS == 1:
            notes[second] = _readings(second)
            records.append((mono_ns, second, _HEARTBEAT | NOTED))
        records.append((mono_ns, NO_STEP, _HEARTBEAT))
        data = b"".join(RECORD.pack(*record) for record in records)
        frames.append(writer.add(Batch(first, data, {} if first else {1: "sync"}, notes)))
        first += len(records)
    # A process that is killed writes no last rollup.
    return [*frames, writer.rollup()] if tag == Event.END_JOB.value else frames


def write(run_dir: Path, job: Job, start: int, frames: bytes) -> None:
    """Writes the journal of a process on another host."""
    header = Header(
        id=file_names.new_id(0),
        job=job,
        start_ns=start,
        clock=f"736f8540-3229-41f8-bfa2-be0b32f22eb2/4026531834/{job.host}",
        window_seconds=Config.window_seconds,
        silence_seconds=32.0,
        birth=f"4026531836/{1285703 + job.rank}",
        ring_dir=Config.ring_dir,
        flush_seconds=1.0,
    )
    run_dir.mkdir(parents=True, exist_ok=True)
    (run_dir / file_names.journal_name(header)).write_bytes(format.encode_header(header) + frames)


def long_run(run_dir: Path, steps: int) -> None:
    for start, begun in attempts(steps):
        seconds = [[(start, NO_STEP, Event.START_JOB.value)]]
        seconds += [[(now, step, Event.START_STEP.value)] for now, step in begun]
        if begun[-1][1] == steps - 1:
            seconds.append([(begun[-1][0] + SECOND, NO_STEP, Event.END_JOB.value)])
        write(run_dir, Job(run_dir.name), start, frames_of(seconds, is_leader=True))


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

    def frames(seed: int, slowdown: float = 1.0, *, is_leader: bool = False) -> bytes:
        return frames_of(rank_seconds(start, steps, seed, slowdown), is_leader=is_leader)

    healthy = [frames(seed) for seed in range(min(16, ranks))]
    own = {0: frames(0, is_leader=True), slow_rank: frames(16, 1.15)}
    for rank in range(ranks):
        job = Job(
            run=run_dir.name,
            rank=rank,
            world_size=ranks,
            local_rank=rank % 8,
            replica=rank // 8,
            leader=not rank,
            host=f"n{rank // 8}",
            pid=4000 + rank % 8,
            launchers=("torchrun",),
            variables={"TORCHELASTIC_RUN_ID": run_dir.name, "TORCHELASTIC_RESTART_COUNT": "0"},
        )
        write(run_dir, job, start, own.get(rank, healthy[rank % 16]))
