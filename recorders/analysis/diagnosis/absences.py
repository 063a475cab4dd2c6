"""Finds the ranks and hosts that left no journal, and ties them to the failures they explain."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from recorders._text import printable
from recorders.analysis.diagnosis.evidence import Absence, Detection, RunView, SchedulerFacts
from recorders.analysis.diagnosis.phrases import common, name_ranks, plural
from recorders.analysis.diagnosis.ranks import RankAttempt

_LISTED_HOSTS = 8
#: A world size beyond this is a mistake, and listing its absent ranks would take all memory.
_MOST_RANKS = 1 << 20


def find_absences(run: RunView, facts: SchedulerFacts) -> list[Absence]:
    """Return who is missing from the latest attempt of each world."""
    worlds: defaultdict[int, list[RankAttempt]] = defaultdict(list)
    for attempt in run.attempts:
        worlds[attempt.world].append(attempt)
    latest = [_latest_attempts(world) for world in worlds.values()]
    known_hosts = {attempt.job.host for present in latest for attempt in present}
    absences = []
    for present in latest:
        job = present[0].job
        hosts = [host for host in facts.expected_hosts(job) if host not in known_hosts]
        known_hosts.update(hosts)
        expected = set(range(min(job.world_size, _MOST_RANKS)))
        ranks = sorted(expected - {attempt.job.rank for attempt in present})
        if ranks or hosts:
            absences.append(_absence(present, ranks, hosts, roles=run.has_roles))
    return absences


def _latest_attempts(world: Sequence[RankAttempt]) -> list[RankAttempt]:
    """Return the ranks that took part in the world's latest attempt."""
    last = [attempt for attempt in world if not attempt.successor]
    newest = max(last, key=lambda attempt: attempt.start_ns)
    previous_end_ns = max(
        (attempt.last_seen_ns for attempt in world if attempt.successor is newest),
        default=-math.inf,
    )
    return [
        attempt
        for attempt in last
        if attempt.start_ns > previous_end_ns
        or attempt.last_seen_ns >= newest.start_ns
        or attempt.is_running
    ]


def _absence(
    present: list[RankAttempt], ranks: list[int], hosts: list[str], *, roles: bool
) -> Absence:
    role = common(attempt.job.role for attempt in present)
    names = []
    if ranks:
        names.append(name_ranks(((role or "", rank) for rank in ranks), roles=roles and bool(role)))
    if hosts:
        listed = ", ".join(map(printable, hosts[:_LISTED_HOSTS]))
        if len(hosts) > _LISTED_HOSTS:
            listed += f" and {len(hosts) - _LISTED_HOSTS} more"
        names.append(f"{plural('host', len(hosts))} {listed}")
    is_running = any(attempt.is_running for attempt in present)
    sentence = f"{'Not reported yet' if is_running else 'Never reported'}: {' and '.join(names)}."
    return Absence(present=present, role=role, ranks=ranks, hosts=hosts, sentence=sentence)


def attach_absence(detection: Detection, absence: Absence) -> None:
    """Add an absence to a failure in the same attempt, and blame it if no rank stands out."""
    finding = detection.finding
    roles = {None, *(attempt.job.role for attempt in absence.present)}
    began_s = min(attempt.start_ns for attempt in absence.present) / 1e9
    if not finding.fatal or finding.role not in roles or (finding.time or 0) < began_s:
        return
    details = {**finding.details, "never_reported": {absence.role or "": list(absence.ranks)}}
    finding = replace(finding, details=details)
    # Had the others taken steps, the absent rank would have been there, only not recording.
    first_step = absence.present[0].ledger.state.first_step
    if details.get("suspects") == {} and finding.step in (None, first_step):
        finding = replace(finding, rank=common(absence.ranks), host=common(absence.hosts))
    detection.finding = finding
    detection.absence = absence
