"""Writes timelines by hand, and summarises them without a directory."""

import contextlib

from recorders.analysis.summarize import build_summary, leader_of
from recorders.analysis.timeline.timeline import Timeline
from recorders.events import Event
from recorders.job.model import Job
from tests.support.scripted import (
    EPOCH_NS,
    SECOND,
    Script,
    build_timeline,
    make_header,
    phase_events,
)


class Process(Script):
    """One process, with `now` in nanoseconds. `at` is in true seconds since `EPOCH_NS`."""

    def __init__(self, at=0, *, wall_error=0, end_step=True, start=True, job=None, **fields):
        start_ns = round((at + 1000) * SECOND)
        offset_ns = EPOCH_NS + round((wall_error - 1000) * SECOND)
        job = Job("run", **(job or {}))
        super().__init__(
            make_header(job, start_ns=start_ns, offset_ns=offset_ns, **fields), start_ns
        )
        self.end_step = end_step
        if start:
            self.record(Event.START_JOB)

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
        start, end, label = phase_events(name)
        self.record(start, name=label, thread=thread)
        yield
        self.record(end, name=label, thread=thread)

    def phase(self, name, seconds):
        with self.inside(name):
            return self.wait(seconds)

    def beat(self, **status):
        return self.record(Event.HEARTBEAT, details=status)

    def fail(self):
        return self.record(Event.FAILURE, details={"type": "RuntimeError"})


def timeline(process, *, bounded=False, size=1024):
    """Return its timeline once it is over."""
    return build_timeline(process, bounded=bounded, size=size)


def running(process):
    """Return its timeline while it still runs, as the process itself sees it."""
    return build_timeline(process, bounded=True, size=1024, now_ns=process.now, is_current=True)


def summarize(*processes, since=None, until=None, **rates):
    """Takes processes or timelines. `since` and `until` are seconds since `EPOCH_NS`."""
    timelines = [p if isinstance(p, Timeline) else timeline(p) for p in processes]
    since, until = (t if t is None else EPOCH_NS + round(t * SECOND) for t in (since, until))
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
