"""Writes timelines by hand, and summarises them without a directory."""

import contextlib
import itertools

from recorders import _encoding
from recorders.analysis.summarize import build_summary, leader_of
from recorders.analysis.timeline.header import Header
from recorders.analysis.timeline.settings import Rates, StallLimits
from recorders.analysis.timeline.timeline import Liveness, Timeline
from recorders.events import PHASES, Entry, Event
from recorders.job.model import Job
from recorders.journal.file_names import new_id
from tests.support.simulator import EPOCH, SECOND

_ids = itertools.count()


class Process:
    """Records on a clock that moves only when told. `at` is in true seconds since `EPOCH`."""

    def __init__(self, at=0, *, wall_error=0, end_step=True, start=True, job=None, **header):
        self.now, self.entries, self.end_step = round((at + 1000) * SECOND), [], end_step
        offset = EPOCH + round((wall_error - 1000) * SECOND)
        header.setdefault("limits", StallLimits())
        header.setdefault("rates", Rates())
        name = new_id(offset, f"{next(_ids):012x}")
        self.header = Header(name, Job("run", **(job or {})), self.now, offset, **header)
        if start:
            self.record(Event.START_JOB)

    def __iter__(self):
        return iter((self.header, self.entries))

    def record(self, event, step=None, **more):
        self.entries.append(Entry(event, self.now, step, **more))
        return self

    def wait(self, seconds):
        self.now += round(seconds * SECOND)
        return self

    def steps(self, first, last, seconds=1, **values):
        """From `first` to `last`, inclusive."""
        for step in range(first, last + 1):
            self.step(step, seconds, **values)
        return self

    def step(self, step, seconds=1, **values):
        self.record(Event.START_STEP, step).wait(seconds)
        return self.record(Event.END_STEP, step, values=values) if self.end_step else self

    @contextlib.contextmanager
    def inside(self, name, thread=0):
        custom = (Event.START_CUSTOM_BADPUT_EVENT, Event.END_CUSTOM_BADPUT_EVENT)
        start, end = PHASES.get(name, custom)
        self.record(start, name=None if name in PHASES else name, thread=thread)
        yield
        self.record(end, name=None if name in PHASES else name, thread=thread)

    def phase(self, name, seconds):
        with self.inside(name):
            return self.wait(seconds)

    def beat(self, **status):
        return self.record(Event.HEARTBEAT, details=status)

    def fail(self):
        return self.record(Event.FAILURE, details={"type": "RuntimeError"})

    def end(self):
        return self.record(Event.END_JOB)


def timeline(process, *, bounded=False, size=1024):
    header, entries = process
    result = Timeline(header, bounded=bounded)
    for batch in _encoding.encode(entries, size):
        result.feed(batch)
        if result.due:
            result.roll_up()
    result.observe(Liveness())
    return result


def running(process):
    """Its timeline while it still runs, as the process itself sees it."""
    result = timeline(process, bounded=True)
    result.observe(Liveness(now_ns=process.now, is_current=True))
    return result


def summarize(*processes, since=None, until=None, **rates):
    """Takes processes or timelines. `since` and `until` are seconds since `EPOCH`."""
    timelines = [p if isinstance(p, Timeline) else timeline(p) for p in processes]
    since, until = (t if t is None else EPOCH + round(t * SECOND) for t in (since, until))
    summary = build_summary(timelines, leader_of(timelines), since=since, until=until, rates=rates)
    check(summary)
    return summary


def check(summary):
    """What holds for every summary."""
    assert min(summary.nanoseconds.values()) >= 0, summary.nanoseconds
    assert sum(summary.nanoseconds.values()) / 1e9 == summary.elapsed_seconds
    assert 0 <= summary.goodput <= 1
    for window in summary.windows:
        assert min(window.seconds.values()) >= 0
        assert abs(sum(window.seconds.values()) - window.elapsed_seconds) < 1e-6


def spent(summary):
    """The categories that are not empty."""
    return {name: seconds for name, seconds in summary.seconds.items() if seconds}


def parts_of(incident):
    """Notice, downtime, start-up, restore and redone."""
    parts = ("notice", "downtime", "startup", "restore", "redone")
    return tuple(getattr(incident, f"{part}_seconds") for part in parts)
