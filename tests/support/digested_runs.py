"""Random runs of several ranks, and limits so small that they are read like large ones."""

import random
from pathlib import Path
from types import SimpleNamespace

from recorders import Entry, Event, _encoding
from recorders.analysis.diagnosis.stragglers import screening
from recorders.analysis.timeline import block_sums, digested, pace, timeline
from recorders.journal import digest, file_names, format, history, processes
from recorders.journal.writer import FrameWriter
from tests.support.rank_histories import LOST, Rank
from tests.support.scripted import EPOCH_NS, SECOND

FAULTS = ("none", "steady", "intermittent", "short", "slowdown")
ENDINGS = ("completed", "killed", "raised", "live")


def shrink_limits(monkeypatch):
    monkeypatch.setattr(timeline, "ROLLUP_RECORDS", 100)
    monkeypatch.setattr(block_sums, "MAX_BLOCKS", 8)
    monkeypatch.setattr(pace, "_LATEST_SAMPLES", 4)
    monkeypatch.setattr(pace, "_MAX_SPREAD_SAMPLES", 24)
    monkeypatch.setattr(pace, "_KEPT_ROLLUPS", 3)
    monkeypatch.setattr(digested, "_KEPT_STEPS", 170)
    monkeypatch.setattr(digest, "LEAST_JOURNAL_BYTES", 2000)
    monkeypatch.setattr(digest, "_MAX_JUMPS", 20)
    monkeypatch.setattr(history, "_NEAR_BYTES", 6000)
    monkeypatch.setattr(history, "_END_BYTES", (3000, 20_000, 1 << 20))
    monkeypatch.setattr(processes, "LARGE_RUN_BYTES", 0)
    monkeypatch.setattr(screening, "LARGE_STEPS", 450)


def set_reader_clock(monkeypatch, seconds):
    """Stop the clock by which a reader tells whether a process on another host still runs."""
    clock = SimpleNamespace(
        time_ns=lambda: EPOCH_NS + round(seconds * SECOND), monotonic_ns=lambda: 0
    )
    monkeypatch.setattr(processes, "time", clock)


def frames_of(rank, *, is_closed=True):
    """Return the frames that the rank's process would have written."""
    writer = FrameWriter(rank.header)
    frames = [format.encode_header(rank.header)]
    frames += [writer.add(batch) for batch in _encoding.encode(rank.entries, 50)]
    return [*frames, writer.rollup()] if is_closed else frames


def write(run_dir, rank, frames):
    path = Path(run_dir, file_names.journal_name(rank.header))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(frames))
    return path


def random_run(run_dir, seed):
    """Write attempts with stragglers, hangs, crashes, redone steps, readings and late sections.

    Twenty seeds in a row have every fault with every ending. Returns a time for the reader.
    """
    rng = random.Random(seed)
    size = rng.randint(2, 4)
    stride = rng.choice([1, 1, 4])
    fault = FAULTS[seed % len(FAULTS)]
    endings = [rng.choice(["killed", "raised"])] * (rng.random() < 0.4)
    start = 0.0
    first = 0
    for ending in [*endings, ENDINGS[seed % len(ENDINGS)]]:
        ranks = [Rank(number, size, start=start) for number in range(size)]
        for rank in ranks if first else ():
            rank.spend("checkpoint_restore", 3)
        steps = range(first, first + rng.randint(140, 220))
        culprit = rng.randrange(size)
        _take_steps(rng, ranks, steps, stride, fault, culprit)
        if rng.random() < 0.3:
            steps = range(steps.stop - 20, steps.stop + 20)
            _start_again_in_place(ranks, is_new_attempt=rng.random() < 0.5)
            _take_steps(rng, ranks, steps, stride, fault, culprit)
        for number, rank in enumerate(ranks):
            if ending == "completed":
                rank.end()
            elif ending == "raised":
                rank.into(steps.stop * stride, "sync").wait(number != culprit)
                rank.raises("boom" if number == culprit else LOST, "sync")
            write(run_dir, rank, frames_of(rank, is_closed=ending in ("completed", "raised")))
        start = ranks[0].now + 60
        first = steps.stop - rng.randint(0, 100)
    return ranks[0].now + (1 if ending == "live" else 1000)


def _take_steps(rng, ranks, steps, stride, fault, culprit):
    hang = rng.choice([None, None, rng.choice(steps)])
    for place, step in enumerate(steps):
        slowdown = 0.3 * (fault == "slowdown" and place > 70)
        forward = [rng.gauss(0.5, 0.01) + slowdown for _ in ranks]
        is_slow = fault == "steady" or (fault == "short" and 60 < place < 110)
        forward[culprit] += 0.2 * is_slow + 100 * (step == hang)
        forward[culprit] += 2 * (fault == "intermittent" and rng.random() < 0.12)
        for rank, own in zip(ranks, forward, strict=True):
            rank.step(step * stride, forward=own, sync=max(forward) - own + 0.1)
            _add_extras(rank, step, stride, gc_ratio=max(0, own - 0.5) / own)


def _start_again_in_place(ranks, *, is_new_attempt):
    for rank in ranks:
        if is_new_attempt:
            rank.raises("boom", "other").wait(2).add(Event.START_JOB)
        rank.spend("checkpoint_restore", 3)


def _add_extras(rank, step, stride, gc_ratio):
    rank.record(Event.VALUES, step * stride, values={"tokens": 4096.0})
    if step % 10 == 0:
        rank.add(Event.HEARTBEAT, readings={"": {"gc_ratio": gc_ratio}}, seconds=10.0)
    if step % 7 == 6:
        details = {"seconds": 0.001}
        late = Entry(Event.SECTION_TIME, rank.now_ns, (step - 3) * stride, "log", details=details)
        rank.entries.append(late)
    if step % 50 == 49:
        rank.spend("checkpoint_save", 2)
