"""Asks the scheduler what it knows about a run. Only a reader outside the job does this."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from recorders.analysis.diagnosis.evidence import SchedulerFacts
from recorders.analysis.goodput.attempts import AttemptLedger, RankLedger
from recorders.job.model import Job


def ask_scheduler(leader: RankLedger) -> SchedulerFacts:
    """Return the scheduler's facts about the leader's attempts. Slurm is given a time limit."""
    reasons = {}
    for attempt, following in itertools.zip_longest(leader.attempts, leader.attempts[1:]):
        reason = _end_reason(attempt, following)
        if reason:
            reasons[attempt] = reason
    return SchedulerFacts(end_reasons=reasons, expected_hosts=_expected_hosts)


def _is_on_slurm(job: Job) -> bool:
    return job.job_id.startswith("slurm://")


def _expected_hosts(job: Job) -> Sequence[str]:
    if not _is_on_slurm(job):
        return ()
    from recorders.job.slurm.lookup import expected_hosts

    return expected_hosts(job)


def _end_reason(attempt: AttemptLedger, following: AttemptLedger | None) -> str | None:
    timeline = attempt.timeline
    if not attempt.ended_badly or not _is_on_slurm(timeline.job):
        return None
    from recorders.job.slurm.lookup import end_reason

    next_start_s = following.timeline.epoch(following.start.time) if following else math.inf
    start_s = timeline.epoch(attempt.start.time)
    return end_reason(timeline.job, start_s, timeline.epoch(attempt.until), next_start_s)
