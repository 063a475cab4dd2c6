"""Groups the ranks that went down together, and marks those that only lost a peer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from recorders.analysis.diagnosis.exit_cause import GAVE_UP, ExitCause, ExitKind
from recorders.analysis.diagnosis.ranks import GRACE, SECOND, RankAttempt, RankKey, tolerance_ns

#: Processes that one signal ends do not all stop at the same instant.
AT_ONCE_NS = SECOND // 20
#: How many of the latest groups a failure may still join.
_OPEN_GROUPS = 8


@dataclass(frozen=True, eq=False)
class Failure:
    """An attempt that has failed."""

    attempt: RankAttempt
    cause: ExitCause

    @property
    def aligned_ns(self) -> int:
        return self.attempt.last_seen_ns

    @property
    def was_killed(self) -> bool:
        """Whether something outside ended it without warning."""
        return self.cause.kind == "no_trace" or self.cause.signal == "SIGKILL"


def failure_groups(attempts: Sequence[RankAttempt]) -> list[list[Failure]]:
    """Return the failures in groups that went down together, each in order of time."""
    failures = [
        Failure(attempt, attempt.exit_cause)
        for attempt in attempts
        if attempt.exit_cause and not attempt.is_running
    ]
    groups: list[tuple[list[Failure], set[RankKey]]] = []
    for failure in sorted(failures, key=lambda failure: failure.aligned_ns):
        for group, keys in reversed(groups[-_OPEN_GROUPS:]):
            if failure.attempt.key not in keys and _follows(failure, group[0]):
                group.append(failure)
                keys.add(failure.attempt.key)
                break
        else:
            groups.append(([failure], {failure.attempt.key}))
    return [group for group, _ in groups]


def _follows(failure: Failure, first: Failure) -> bool:
    """Return whether a rank got no further after an earlier failure, and ended before a restart."""
    attempt = failure.attempt
    restart = first.attempt.successor
    if restart:
        # Its own start may be skewed, so ask which of the two attempts began nearer to it.
        to_restart = abs(attempt.start_ns - restart.start_ns)
        to_first = abs(attempt.start_ns - first.attempt.start_ns)
        if to_restart < to_first and attempt.start_ns > first.aligned_ns:
            return False
        if failure.aligned_ns > restart.start_ns + GRACE:
            return False
    if failure.cause.kind == "error" and not failure.cause.signal:
        return failure.aligned_ns <= first.aligned_ns + GRACE
    return attempt.progress_ns <= first.aligned_ns + GRACE


def margin_ns(failures: Sequence[Failure]) -> int:
    """Return how long after it was last seen a rank that left no trace may have died."""
    attempts = [failure.attempt for failure in failures]
    flush_ns = max(attempt.flush_ns for attempt in attempts)
    return 3 * flush_ns // 2 + tolerance_ns(attempts) + AT_ONCE_NS


def mark_launcher_signals(attempts: Sequence[RankAttempt]) -> None:
    """Give a signal that was sent to a launcher to the ranks that lost a peer before it came.

    A launcher ends its ranks one by one. On a busy host, the last ones have time to raise.
    """
    if not any(attempt.exit_cause and attempt.exit_cause.is_from_launcher for attempt in attempts):
        return
    for group in failure_groups(attempts):
        signalled = {f.attempt.job.host: f for f in reversed(group) if f.cause.is_from_launcher}
        margin = margin_ns(group)
        for failure in group:
            first = signalled.get(failure.attempt.job.host)
            has_lost_peer = failure.cause.kind == "peer_lost" or failure.cause.is_unanswered
            if first and has_lost_peer and failure.aligned_ns >= first.aligned_ns - margin:
                failure.attempt.exit_cause = replace(
                    first.cause,
                    mono_ns=failure.cause.mono_ns,
                    phase=failure.cause.phase,
                    actor=failure.cause.actor,
                    endpoint=failure.cause.endpoint,
                )


def mark_victims(attempts: Sequence[RankAttempt]) -> None:
    """Mark as `peer_lost` or `timeout` the errors that mean a lost rank but name no collective.

    One rank's broken connection may be any server's. When most ranks have one, and some do not,
    it is those that they lost.
    """
    for group in failure_groups(attempts):
        for world in {failure.attempt.world for failure in group if failure.cause.is_unanswered}:
            victims = [
                failure
                for failure in group
                if failure.attempt.world == world
                and (failure.cause.is_unanswered or failure.cause.kind in GAVE_UP)
            ]
            if not _are_most_ranks(victims):
                continue
            was_alive = _outlived_the_wait(victims, attempts)
            for victim in victims:
                if victim.cause.is_unanswered:
                    timed_out = was_alive and victim.cause.is_timeout
                    kind: ExitKind = "timeout" if timed_out else "peer_lost"
                    victim.attempt.exit_cause = replace(victim.cause, kind=kind)


def _are_most_ranks(victims: Sequence[Failure]) -> bool:
    job = victims[0].attempt.job
    # Of two ranks, torchrun would have ended the other without a trace either way.
    is_pair = job.world_size == 2 and "torchrun" not in job.launchers
    return len(victims) < job.world_size and (is_pair or 2 * len(victims) > job.world_size)


def _outlived_the_wait(victims: Sequence[Failure], attempts: Sequence[RankAttempt]) -> bool:
    """Return whether a rank that they waited for was still alive well after they began to."""
    first = victims[0]
    waiting = {victim.attempt for victim in victims}
    since_ns = first.attempt.progress_ns + margin_ns(victims)
    return any(
        attempt.world == first.attempt.world
        and attempt not in waiting
        and attempt.start_ns <= first.aligned_ns
        and attempt.last_seen_ns > since_ns
        and not attempt.ended_by("error")
        for attempt in attempts
    )
