"""Scripts what each rank of a job recorded, with times that a test chooses."""

from recorders import Event
from recorders.analysis.summarize import build_rank_ledgers, build_summary, leader_of
from recorders.analysis.timeline.settings import StallLimits
from recorders.events import PHASES
from recorders.job.model import Job
from recorders.runs.scheduler_facts import ask_scheduler
from tests.support.scripted import (
    EPOCH_SECONDS,
    SECOND,
    Script,
    build_timeline,
    make_header,
    write_run,
)

LOST = "[gloo/transport/tcp/pair.cc:544] Connection closed by peer [10.0.0.1]:123"
TIMED_OUT = "[gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 600000ms for recv"


class Rank(Script):
    """A step takes 1 s: 0.1 loading, then 0.5 in `forward` and 0.4 in `sync`."""

    #: `now` is in seconds.
    TICK_NS = SECOND

    def __init__(self, rank, size, *, start=0.0, skew=0.0, imported=False, marks=True, **job):
        limits = StallLimits(stall_limits=job.pop("stall_limits", {}))
        job = {"host": f"n{rank // 2}", "leader": rank == 0, **job}
        header = make_header(
            Job("run", rank, size, **job),
            start_ns=round(start * 1e9),
            offset_ns=round((EPOCH_SECONDS + skew) * 1e9),
            limits=limits,
            silence_seconds=0 if imported else 32,
        )
        super().__init__(header, start)
        self.marks = marks
        self.running = False
        self.stopped = False
        self.is_recovered = True
        self.stacks = ""
        self.add(Event.START_JOB)

    def add(self, event, step=None, name=None, **details):
        if self.marks or "SECTION" not in event.name:
            self.record(event, step, name=name, details=details)
        return self

    def wait(self, seconds):
        """With a heartbeat every second, unless it is imported."""
        end = self.now + seconds
        while self.header.silence_seconds and self.now + 1 <= end:
            self.now += 1
            self.add(Event.HEARTBEAT)
        self.now = end
        return self

    def enter(self, name):
        return self.add(PHASES[name][0]) if name in PHASES else self._section(name)

    def _section(self, name):
        return self.add(Event.START_SECTION, name=name)

    def leave(self, name):
        return (
            self.add(PHASES[name][1]) if name in PHASES else self.add(Event.END_SECTION, name=name)
        )

    def spend(self, name, seconds):
        return self.enter(name).wait(seconds).leave(name)

    def into(self, step, where, loading=0.1, forward=0.5):
        """Goes into that step as far as the start of a part."""
        if where == "data_loading":
            return self.enter(where)
        self.spend("data_loading", loading).add(Event.START_STEP, step)
        return (
            self.enter(where) if where == "forward" else self.spend("forward", forward).enter(where)
        )

    def step(self, step, sync=0.4, **seconds):
        return self.into(step, "sync", **seconds).wait(sync).leave("sync").add(Event.END_STEP, step)

    def steps(self, *numbers):
        for step in range(*numbers):
            self.step(step)
        return self

    def raises(self, message, phase, kind="RuntimeError", **details):
        if phase not in ("step", "other"):
            self.leave(phase)
        self.add(Event.FAILURE, type=kind, message=message, phase=phase, fatal=True, **details)
        return self.end()

    def timeline(self, bounded=False):
        return build_timeline(
            self,
            bounded=bounded,
            roll_up=False,
            now_ns=self.now_ns if self.running else None,
            is_current=self.stopped,
            is_suspended=self.stopped,
            is_recovered=self.is_recovered,
            stacks=self.stacks,
        )


def job(size=4, steps=10, first=0, skews=None, **options):
    """Ranks that have taken those steps together."""
    return [
        Rank(rank, size, skew=(skews or {}).get(rank // 2, 0), **options).steps(
            first, first + steps
        )
        for rank in range(size)
    ]


def but(ranks, *numbers):
    return [rank for rank in ranks if rank.header.job.rank not in numbers]


def summary(ranks, **window):
    timelines = [rank.timeline() for rank in ranks]
    leader = leader_of(timelines)
    ledgers = build_rank_ledgers(timelines, leader)
    facts = ask_scheduler(ledgers[leader.role, leader.rank])
    return build_summary(timelines, leader, ranks=ledgers, facts=facts, **window)


def only(ranks):
    (finding,) = summary(ranks).findings
    return finding


def live(rank, bounded=False):
    """The findings that the process itself has."""
    return build_summary([rank.timeline(bounded)], rank.header.job).findings


def write(ranks, run_dir):
    write_run(ranks, run_dir)
