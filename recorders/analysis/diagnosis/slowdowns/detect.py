"""Turns the leader's slowdowns into findings. The other ranks keep pace with it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from recorders._text import duration, printable
from recorders.analysis.diagnosis.evidence import Clue, Detection, RunView, Strength
from recorders.analysis.diagnosis.ranks import RankAttempt
from recorders.analysis.diagnosis.slowdowns.measure import Slowdown, slowdowns_of
from recorders.analysis.diagnosis.slowdowns.restarts import slower_restarts
from recorders.analysis.diagnosis.slowdowns.straggler_cost import straggler_steps
from recorders.analysis.goodput.slow_steps import SlowSteps, lost_ns_within
from recorders.analysis.timeline.pace import CYCLE
from recorders.analysis.timeline.rollup import SECTION
from recorders.analysis.timeline.state import STEP
from recorders.summary import CUSTOM, Finding

#: A slowdown is a straggler's doing if the straggler's own growth is this share of it.
_EXPLAINED_SHARE = 0.6
#: A section or phase is the place of a slowdown from the first share, and evidence from the second.
_PLACE_SHARE = 0.5
_EVIDENCE_SHARE = 0.15
#: A smaller change in the work of a step is not worth a sentence.
_NOTABLE_WORK_SHARE = 0.05


def find_slowdowns(run: RunView) -> list[Detection]:
    """Return one detection for each of the leader's attempts that became slower."""
    unexplained: dict[RankAttempt, list[Slowdown]] = {}
    for attempt, slowdown, rest in _slowdowns(run, straggler_steps(run)):
        if rest.seconds > (1 - _EXPLAINED_SHARE) * slowdown.seconds:
            unexplained.setdefault(attempt, []).append(slowdown)
    return [_detection(attempt, slowdowns) for attempt, slowdowns in unexplained.items()]


def find_slow_steps(run: RunView) -> list[SlowSteps]:
    """Return the self time that stragglers cost the leader's steps, and slowdowns beyond that."""
    stragglers = straggler_steps(run)
    slow = list(stragglers)
    for attempt, slowdown, rest in _slowdowns(run, stragglers):
        # What a phase lost is already in that phase's category.
        share = slowdown.share_of(STEP)
        slow += [SlowSteps(attempt.ledger.state, rows, ns * share) for rows, ns in rest.losses]
    return slow


def _slowdowns(
    run: RunView, stragglers: Sequence[SlowSteps]
) -> Iterator[tuple[RankAttempt, Slowdown, Slowdown]]:
    """Yield each slowdown with its attempt, and with the part that stragglers do not explain."""
    attempts = [attempt for attempt in run.leader_attempts if attempt.job.leader]
    since_restart = dict(slower_restarts(attempts))
    for attempt in attempts:
        own = [steps for steps in stragglers if steps.attempt is attempt.ledger.state]
        first = [since_restart[attempt]] if attempt in since_restart else []
        may_defer = run.is_routine and attempt.is_running
        for slowdown in (*first, *slowdowns_of(attempt.ledger, may_defer=may_defer)):
            yield attempt, slowdown, _without_stragglers(slowdown, own)


def _without_stragglers(slowdown: Slowdown, stragglers: Sequence[SlowSteps]) -> Slowdown:
    """Take off what stragglers added. One that was slow all along is in the healthy pace."""
    if not stragglers:
        return slowdown
    healthy_rows = slowdown.healthy_rows
    before_ns = lost_ns_within(stragglers, healthy_rows) / max(1, len(healthy_rows))
    losses = []
    for rows, lost_ns in slowdown.losses:
        added_ns = max(0.0, lost_ns_within(stragglers, rows) / len(rows) - before_ns)
        losses.append((rows, max(0.0, lost_ns - added_ns)))
    return replace(slowdown, losses=losses)


def _detection(attempt: RankAttempt, slowdowns: Sequence[Slowdown]) -> Detection:
    """Return a finding that describes the costliest slowdown, and has the cost of all."""
    ledger = attempt.ledger
    worst = max(slowdowns, key=lambda slowdown: slowdown.seconds)
    place = _place(worst)
    cycle = worst.growths[CYCLE]
    finding = Finding(
        kind="slowdown",
        id=f"slowdown/{attempt.id}",
        message="",
        step=ledger.step_at(worst.rows.start),
        phase=_plain(place),
        seconds=sum(slowdown.seconds for slowdown in slowdowns),
        time=ledger.timeline.epoch(_time_of(attempt, worst.rows.start)),
        ongoing=attempt.is_running and any(s.rows.stop == ledger.end.rows for s in slowdowns),
        details={
            "first_step": ledger.step_at(worst.rows.start),
            "last_step": ledger.step_at(worst.rows.stop - 1),
            "gradual": worst.is_gradual,
            "since_restart": worst.is_since_restart,
            "ratio": worst.ratio,
            "judged_by": worst.amount or "steps",
            "healthy_step_seconds": cycle.before_ns / 1e9,
            "slowed_step_seconds": cycle.before_ns * worst.ratio / 1e9,
            "stretches": [_stretch(attempt, slowdown) for slowdown in slowdowns],
        },
    )
    message = _message(finding, worst)
    return Detection(
        finding=finding,
        describe=lambda _: message,
        end_aligned_ns=_time_of(attempt, worst.rows.stop) + attempt.shift_ns,
        clues=list(_clues(worst, place)),
    )


def _stretch(attempt: RankAttempt, slowdown: Slowdown) -> dict[str, float]:
    ledger = attempt.ledger
    return {
        "first_step": ledger.step_at(slowdown.rows.start),
        "last_step": ledger.step_at(slowdown.rows.stop - 1),
        "time": ledger.timeline.epoch(_time_of(attempt, slowdown.rows.start)),
        "end_time": ledger.timeline.epoch(_time_of(attempt, slowdown.rows.stop)),
        "seconds": slowdown.seconds,
    }


def _time_of(attempt: RankAttempt, row: int) -> int:
    """Return when the steps before that index had finished."""
    ledger = attempt.ledger
    return ledger.progress if row == ledger.end.rows else ledger.timeline.time_after(row)


def _parts(slowdown: Slowdown) -> list[str]:
    """Return its sections and phases, those that grew the most first."""
    names = sorted(slowdown.growths.keys() - {CYCLE, STEP})
    return sorted(names, key=lambda name: -slowdown.share_of(name))


def _place(slowdown: Slowdown) -> str:
    """Return the section or phase that has most of the lost time, or else `STEP`."""
    return next(
        (name for name in _parts(slowdown) if slowdown.share_of(name) >= _PLACE_SHARE), STEP
    )


def _plain(name: str) -> str:
    return name.removeprefix(SECTION if name.startswith(SECTION) else CUSTOM)


def _message(finding: Finding, worst: Slowdown) -> str:
    details = finding.details
    is_latest = worst.is_since_restart or details["stretches"][-1]["first_step"] == finding.step
    is_ongoing = finding.ongoing and is_latest
    by = f"{worst.ratio - 1:.0%} slower" if worst.ratio < 2 else f"{worst.ratio:.1f} times as slow"
    if worst.is_gradual:
        when = f"from about step {finding.step} to step {details['last_step']}"
        opening = f"The job gradually became {by} {when}"
    elif worst.is_since_restart:
        when = f"after its restart, from step {finding.step} on"
        opening = f"The job {'has been' if is_ongoing else 'was'} {by} {when}"
    elif is_ongoing:
        opening = f"The job has been {by} since step {finding.step}"
    else:
        opening = f"The job was {by} from step {finding.step} to step {details['last_step']}"
    where = "" if finding.phase == STEP else f", mostly in {printable(finding.phase)}"
    healthy_seconds = details["healthy_step_seconds"]
    slow_seconds = details["slowed_step_seconds"]
    change = f"a step went from {_precise(healthy_seconds)} to {_precise(slow_seconds)}"
    if worst.amount:
        before = _rate(worst.amount_during / healthy_seconds)
        during = _rate(worst.amount_during / slow_seconds)
        change = f"throughput fell from {before} to {during} {worst.amount}/s"
    cost = f"That {'has cost' if is_ongoing else 'cost'} {duration(worst.seconds)}"
    if others := len(details["stretches"]) - 1:
        stretches = "1 other slow stretch" if others == 1 else f"{others} other slow stretches"
        cost += f", and {stretches} cost {duration(finding.seconds - worst.seconds)}"
    return f"{opening}{where}: {change}. {cost}."


def _clues(slowdown: Slowdown, place: str) -> Iterator[Clue]:
    for name in [*_parts(slowdown), STEP]:
        share = slowdown.share_of(name)
        if share < _EVIDENCE_SHARE or (name == STEP and place != STEP):
            continue
        growth = slowdown.growths[name]
        subject = "The step itself" if name == STEP else f"Time in {printable(_plain(name))}"
        sentence = (
            f"{subject} went from {_precise(growth.before_ns / 1e9)} to "
            f"{_precise(growth.during_ns / 1e9)}"
        )
        if not _has_other_work(slowdown):
            sentence += "" if name == STEP else " a step"
        else:
            sentence += f" for {_rate(slowdown.amount_during)} {slowdown.amount}"
        sentence += "." if share > 1 - _EVIDENCE_SHARE else f", which is {share:.0%} of the loss."
        if name == place == "data_loading":
            yield Clue(sentence, "data", Strength.LIKELY)
        else:
            yield Clue(sentence)
    if _has_other_work(slowdown):
        before = _rate(slowdown.amount_before)
        yield Clue(
            f"A step went from {before} to {_rate(slowdown.amount_during)} {slowdown.amount}."
        )
    elif not slowdown.amount:
        yield Clue("No tokens or samples were logged, so a larger batch would look the same.")
    elif slowdown.amount != "flops" and place != "data_loading":
        yield Clue(f"More work for the same {slowdown.amount} would look the same.")


def _has_other_work(slowdown: Slowdown) -> bool:
    return abs(slowdown.amount_during / slowdown.amount_before - 1) > _NOTABLE_WORK_SHARE


def _precise(seconds: float) -> str:
    """Return a step's time with enough digits to show a change of a few percent."""
    return f"{seconds:.3g} s" if 0.9995 <= seconds < 600 else duration(seconds)


def _rate(amount: float) -> str:
    return f"{amount:,.0f}" if 100 <= amount < 1e9 else f"{amount:.3g}"
