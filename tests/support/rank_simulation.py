"""Synchronous jobs with known slow ranks, as the records that their processes would write."""

import numpy as np

from recorders import Event, _encoding
from recorders.analysis.diagnosis.detectors import diagnose
from recorders.analysis.summarize import build_rank_ledgers
from recorders.analysis.timeline.timeline import Timeline
from recorders.job.model import Job
from tests.support.scripted import make_header

NAMES = {1: "forward", 2: "sync"}


def noisy(rng, shape, sigma, tail=0.0):
    """Factors around one. With the chance `tail`, a step draws a Pareto delay too."""
    # Beyond the cap, a step would be a stall, and rightly a finding.
    delay = np.minimum(rng.pareto(1.5, shape) / 2, 8)
    return rng.lognormal(0, sigma, shape) + (rng.random(shape) < tail) * delay


def timelines(
    loading, forward, rest, *, roles=None, marks=("data_loading", "forward", "sync"), per_host=8
):
    """Each argument is seconds by rank and step. All ranks leave a step when the last is done."""
    ranks, steps = forward.shape
    loading, forward, rest = ((part * 1e9).astype(np.int64) for part in (loading, forward, rest))
    ends = np.cumsum((loading + forward + rest).max(0) + 10**6)
    starts = np.append(0, ends[:-1])
    section = {name: number << _encoding.NAME_SHIFT for number, name in NAMES.items()}
    found = []
    for rank in range(ranks):
        loaded = starts + loading[rank]
        events = [
            ("data_loading", starts, Event.START_DATA_LOADING.value),
            ("data_loading", loaded, Event.END_DATA_LOADING.value),
            (None, loaded, Event.START_STEP.value),
            ("forward", loaded, Event.START_SECTION.value | section["forward"]),
            ("forward", loaded + forward[rank], Event.END_SECTION.value | section["forward"]),
            (
                "sync",
                loaded + forward[rank] + rest[rank],
                Event.START_SECTION.value | section["sync"],
            ),
            ("sync", ends, Event.END_SECTION.value | section["sync"]),
            (None, ends, Event.END_STEP.value),
        ]
        events = [event for event in events if event[0] is None or event[0] in marks]
        data = np.empty((steps, len(events), 3), "<i8")
        for column, (_, times, tag) in enumerate(events):
            data[:, column] = np.stack([times, np.arange(steps), np.full(steps, tag)], 1)
        first = _encoding.RECORD.pack(0, _encoding.NO_STEP, Event.START_JOB.value)
        last = _encoding.RECORD.pack(ends[-1], _encoding.NO_STEP, Event.END_JOB.value)
        role = roles[rank] if roles else "trainer"
        job = Job("sim", rank, ranks, role=role, leader=rank == 0, host=f"n{rank // per_host}")
        timeline = Timeline(make_header(job, serial=rank))
        timeline.feed(_encoding.Batch(0, first + data.tobytes() + last, NAMES))
        timeline.roll_up(None if rank == 0 else lambda: (b"", []))
        found.append(timeline)
    return found


def ranks_of(found):
    return build_rank_ledgers(found, found[0].job)


def verdict(*parts, **options):
    """The findings and notes."""
    ranks = ranks_of(timelines(*parts, **options))
    diagnosis = diagnose(ranks, min(ranks, key=lambda key: key[1]))
    return diagnosis.findings, diagnosis.warnings


def job(seed, ranks, steps, *, sigma=0.05, tail=0.02):
    """Loading, forward and the rest of a healthy job with steps of about a second."""
    rng = np.random.default_rng(seed)
    return [share * noisy(rng, (ranks, steps), sigma, tail) for share in (0.05, 0.35, 0.6)]


def random_job(seed, *, slow):
    """Its parts, its roles, the rank that is 10% slow, if any, and the one that is often late."""
    rng = np.random.default_rng(seed)
    ranks = int(2 ** rng.uniform(3, 8.01))
    steps = int(rng.integers(100, 301))
    stages = int(rng.integers(1, 1 + min(4, ranks // 4)))
    sizes = 2 + rng.multinomial(ranks - 2 * stages, rng.dirichlet(np.full(stages, 2.0)))
    stage = np.repeat(np.arange(stages), sizes)
    # Stages differ, so do healthy machines a little, and some steps are harder for everyone.
    scale = (rng.uniform(0.5, 1.5, stages)[stage] * rng.normal(1, 0.007, ranks))[:, None]
    scale = scale * noisy(rng, steps, 0.05, 0.01) * 10 ** rng.uniform(-1, 0.5)
    shared = noisy(rng, (ranks, steps), rng.uniform(0.02, 0.1), rng.uniform(0, 0.05))
    loading = 0.05 * scale * noisy(rng, (ranks, steps), 0.3, 0.05)
    forward, rest = (s * scale * shared * noisy(rng, shared.shape, 0.02) for s in (0.35, 0.6))
    # One rank is unlucky: a tenth of its steps take twice as long, and so do ten in a row.
    unlucky, burst = rng.integers(ranks), rng.integers(steps - 10)
    rest[unlucky] *= 1 + (rng.random(steps) < 0.1)
    rest[unlucky, burst : burst + 10] *= 2
    culprit = int(rng.integers(ranks)) if slow else None
    for part in (loading, forward, rest) if slow else ():
        part[culprit] *= 1.1
    return (loading, forward, rest), [f"stage{number}" for number in stage], culprit, unlucky


def elapsed(parts):
    return float(sum(parts).max(0).sum())


def busy_job(seed):
    """A healthy job with noise, heavy tails, a warm-up, and work that recurs."""
    rng = np.random.default_rng(seed)
    ranks = int(2 ** rng.uniform(1, 6.01))
    steps = int(rng.integers(400, 1201))
    shape = (ranks, steps)
    period = 10 ** rng.uniform(-0.7, 0.5)
    scale = period * rng.normal(1, 0.007, (ranks, 1)) * noisy(rng, steps, 0.05, 0.01)
    shared = noisy(rng, shape, rng.uniform(0.02, 0.1), rng.uniform(0, 0.03))
    loading = 0.05 * scale * noisy(rng, shape, 0.3, 0.05)
    forward, rest = (s * scale * shared * noisy(rng, shape, 0.02) for s in (0.35, 0.6))
    # Each rank warms up at its own pace.
    warm_up = rng.uniform(0.5, 3, (ranks, 1)) * np.exp(-np.arange(steps) / rng.uniform(1, 6))
    forward += period * warm_up * noisy(rng, shape, 0.3)

    def add_work(rows, columns, low, high):
        length = period * rng.uniform(low, high)
        rest[rows, columns] += length * noisy(rng, rest[rows, columns].shape, 0.15)

    if rng.random() < 0.5:  # All ranks evaluate.
        add_work(slice(None), slice(49, None, int(rng.choice([50, 100, 200]))), 1, 6)
    if rng.random() < 0.7:  # The leader logs.
        add_work(0, slice(0, None, int(rng.choice([5, 10, 20, 25, 50]))), 0.05, 1)
    if rng.random() < 0.4:  # It saves every so many steps.
        add_work(0, slice(63, None, int(rng.choice([64, 100, 250]))), 2, 6)
    elif rng.random() < 0.5:  # It saves on a timer.
        ends = np.cumsum((loading + forward + rest).max(0))
        timer = period * rng.uniform(40, 150)
        add_work(0, np.flatnonzero(np.diff(ends // timer)), 2, 6)
    return loading, forward, rest


def add_pauses(seed, parts, share):
    """Make one rank pause so that the job takes that share longer. Return it and the seconds."""
    rng = np.random.default_rng([seed, 1])
    ranks, steps = parts[0].shape
    rank = int(rng.integers(ranks))
    rate = 10 ** rng.uniform(-1.6, -0.7)
    is_late = rng.random(steps) < rate
    # Pauses of the leader that come on a schedule cannot be told from its work.
    if rank and rng.random() < 0.3:
        is_late = np.arange(steps) % round(1 / rate) == 3
    pauses = is_late * noisy(rng, steps, rng.uniform(0.05, 0.3))
    busy = sum(parts)
    slack = busy.max(0) - busy[rank]
    cost = share * elapsed(parts)
    low, high = 0.0, cost + slack.max()
    for _ in range(40):
        size = (low + high) / 2
        is_enough = np.maximum(0, size * pauses - slack).sum() > cost
        low, high = (low, size) if is_enough else (size, high)
    parts[rng.integers(3)][rank] += size * pauses
    return rank, cost
