"""Asks the scheduler what it knows about a run. Only a reader outside the job does this."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Literal

from recorders.analysis.diagnosis.evidence import SchedulerFacts
from recorders.analysis.goodput.attempts import AttemptLedger, RankLedger
from recorders.job.model import Job

#: The functions of `job.slurm.lookup`.
_Topic = Literal["end_reason", "expected_hosts", "queue_period"]


@dataclass(frozen=True, kw_only=True)
class SchedulerReply:
    """What the scheduler said about one attempt. It may know more later."""

    topic: _Topic
    job: Job
    #: The arguments that follow the job, in epoch seconds.
    times: tuple[float, ...]
    value: Any
    #: Whether the scheduler will always say the same.
    is_final: bool

    def is_unchanged(self) -> bool:
        """Ask again, and return whether the scheduler says the same."""
        return bool(_ask(self.topic, self.job, *self.times) == self.value)


#: By their own text, since each summary of a run asks the same again.
_replies: ContextVar[dict[str, SchedulerReply] | None] = ContextVar("replies", default=None)


@contextlib.contextmanager
def collect_replies() -> Iterator[Collection[SchedulerReply]]:
    """Yield a collection that gains everything that the scheduler tells this thread."""
    replies: dict[str, SchedulerReply] = {}
    token = _replies.set(replies)
    try:
        yield replies.values()
    finally:
        _replies.reset(token)


def ask_scheduler(leader: RankLedger) -> SchedulerFacts:
    """Return the scheduler's facts about the leader's attempts. Slurm is given a time limit."""
    reasons = {}
    for attempt, following in itertools.zip_longest(leader.attempts, leader.attempts[1:]):
        reason = _end_reason(attempt, following)
        if reason:
            reasons[attempt] = reason
    return SchedulerFacts(end_reasons=reasons, expected_hosts=_expected_hosts)


def queue_period(job: Job, start: float, end: float) -> tuple[float, float] | None:
    """Return when the attempt between those epoch seconds began and ceased to be queued."""
    period: tuple[float, float] | None = _ask("queue_period", job, start, end)
    return period


def _expected_hosts(job: Job) -> Sequence[str]:
    return _ask("expected_hosts", job) or ()


def _end_reason(attempt: AttemptLedger, following: AttemptLedger | None) -> str | None:
    if not attempt.ended_badly:
        return None
    timeline = attempt.timeline
    start_s = timeline.epoch(attempt.start.time)
    end_s = timeline.epoch(attempt.until)
    next_start_s = following.timeline.epoch(following.start.time) if following else math.inf
    reason: str | None = _ask("end_reason", timeline.job, start_s, end_s, next_start_s)
    return reason


def _ask(topic: _Topic, job: Job, *times: float) -> Any:
    """Return what Slurm says, or None for a job that is not Slurm's."""
    if not job.job_id.startswith("slurm://"):
        return None
    from recorders.job.slurm import lookup

    value = getattr(lookup, topic)(job, *times)
    replies = _replies.get()
    if replies is not None:
        # The hosts of an attempt never change, but an empty list may mean that Slurm was down.
        is_final = lookup.has_ended(job, *times[:2]) if times else bool(value)
        reply = SchedulerReply(
            topic=topic, job=replace(job, metadata={}), times=times, value=value, is_final=is_final
        )
        replies[repr(reply)] = reply
    return value
