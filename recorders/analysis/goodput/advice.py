"""What to change, from a summary."""

from __future__ import annotations

import math
import statistics
from typing import Any

from recorders._text import duration, printable
from recorders.summary import Advice, Incident, Summary, category
from recorders.summary.findings import Finding, RootCause

#: With fewer failures than this, their rate is too uncertain to act on.
ENOUGH_FAILURES = 3
#: The range covers the failure rates that are plausible at 90% confidence.
_Z = 1.645
#: Shares of the elapsed time: the least gain worth a change, and the least loss worth a sentence.
_WORTH_CHANGING = 0.002
_WORTH_SAYING = 0.005
_CAUSES = 3
#: A job that is usually back within this time is restarted by a program, not by a person.
_AUTOMATIC_RESTART_SECONDS = 300
#: What helps against the failures of each root cause.
REMEDIES: dict[RootCause, str] = {
    "gpu_out_of_memory": "Use a smaller batch, or recompute activations.",
    "host_out_of_memory": "Look for a leak, use fewer loader workers, or ask for more memory.",
    "gpu_hardware": "Keep the faulty host out of the job.",
    "storage": "Check the free space and the health of the storage.",
    "network": "Have the network checked.",
    "data": "Mend or skip the data that fails.",
    "numerical": "Lower the learning rate, or clip the gradients.",
    "user_code": "Fix the error in the program.",
    "environment": "Fix the software on the hosts.",
}


def advise(summary: Summary) -> list[Advice]:
    """Return what to change, the most useful first. It is cheap enough for every export."""
    causes = _causes(summary)
    if not summary.kept_steps + summary.redone_steps:
        return causes
    interval = _checkpoint_interval(summary)
    if interval.figures.get("goodput_gain", 0) >= _WORTH_CHANGING:
        return [interval, *causes]
    return [*causes, interval]


def _causes(summary: Summary) -> list[Advice]:
    found = []
    for name, seconds in summary.largest_losses()[:_CAUSES]:
        share = seconds / (summary.elapsed_seconds or math.inf)
        if share < _WORTH_SAYING:
            break
        figures: dict[str, Any] = {"category": name, "seconds": seconds, "share": share}
        if name in summary.cost:
            figures["cost"] = summary.cost[name]
        subject, remedy = _cause(summary, name)
        message = f"{subject} took {duration(seconds)}, {share:.1%} of the time. {remedy}"
        found.append(Advice("lost_time", message, figures))
    return found


def _cause(summary: Summary, name: str) -> tuple[str, str]:
    """Return what to call a category of badput, and what would reduce it in this run."""
    subject = category(name).title
    remedy = None
    if name == "wasted_progress" and summary.checkpoints:
        subject = f"Doing {_steps(summary.redone_steps)} again"
    if category(name).is_failure and _unresolved_loop(summary):
        remedy = "Fix the cause of the crash loop first."
    elif name == "stall":
        remedy = _stall_remedy(summary)
    elif name == "restart":
        remedy = _restart_remedy(summary)
    elif name == "wasted_progress":
        remedy = _root_cause_remedy(summary)
        if not remedy and summary.checkpoints:
            # Whether saving more often would pay is for the checkpoint advice to say.
            remedy = "Fewer failures or cheaper saves would cut it."
    elif name == "other" and summary.counters.get("lost_events"):
        remedy = "Some of it is gaps where events were lost."
    return subject, remedy or category(name).advice


def _unresolved_loop(summary: Summary) -> Finding | None:
    loops = (finding for finding in summary.findings if finding.kind == "crash_loop")
    return next((loop for loop in loops if loop.action == "stop"), None)


def _stall_remedy(summary: Summary) -> str | None:
    recovered = [incident for incident in summary.incidents if incident.kind == "stall"]
    if 2 * sum(incident.seconds for incident in recovered) > summary.seconds["stall"]:
        worst = max(recovered, key=lambda incident: incident.seconds)
        where = "a step" if worst.cause == "step" else printable(worst.cause)[:40]
        return f"The longest, {duration(worst.seconds)}, was in {where}: start there."
    if any(finding.details.get("aborted") for finding in summary.findings):
        return "abort_after_seconds ended the hang. Look at where the finding says that it was."
    return None


def _restart_remedy(summary: Summary) -> str | None:
    downtimes = [
        incident.downtime_seconds
        for incident in summary.incidents
        if incident.kind == "restart" and incident.attempt + 1 < len(summary.attempts)
    ]
    if not downtimes or statistics.median(downtimes) > _AUTOMATIC_RESTART_SECONDS:
        return None
    remedy = _root_cause_remedy(summary) or "Fewer failures would cut it."
    return f"The job already restarts promptly. {remedy}"


def _root_cause_remedy(summary: Summary) -> str | None:
    """Return the remedy for the root cause behind most of what failures cost, if there is one."""
    failures = [incident for incident in summary.incidents if incident.kind == "restart"]
    total = sum(incident.seconds for incident in failures)
    for root_cause, remedy in REMEDIES.items():
        seconds = sum(failure.seconds for failure in failures if failure.root_cause == root_cause)
        if 2 * seconds > total:
            return remedy
    return None


def _random_failures(summary: Summary) -> int:
    """Return how many failures lost work and might have come at any moment."""
    in_loops = {
        name
        for finding in summary.findings
        if finding.kind == "crash_loop"
        for name in finding.details["findings"]
    }
    return sum(
        _lost_work(summary, incident)
        for incident in summary.incidents
        if incident.finding_id not in in_loops
    )


def _lost_work(summary: Summary, incident: Incident) -> bool:
    """Return whether the interval mattered. It does not to a job that saves when told to stop."""
    if incident.kind != "restart":
        return incident.kind == "rollback"
    attempt = summary.attempts[incident.attempt]
    warned = attempt.outcome == "terminated" and incident.redone_steps <= 1
    return attempt.first_step is not None and not warned


def _checkpoint_interval(summary: Summary) -> Advice:
    failures = _random_failures(summary)
    saves = summary.checkpoints
    saving = summary.seconds.get("checkpoint_save", 0.0)
    # Downtime and start-up are left out: a failure then has no work to lose.
    exposed = sum(s for name, s in summary.seconds.items() if category(name).is_in_training_loop)
    if _unresolved_loop(summary):
        why = "the job is in a crash loop, which no interval mends"
    elif failures < ENOUGH_FAILURES:
        why = f"too few failures to tell their rate ({failures}; it takes {ENOUGH_FAILURES})"
    elif not saves and summary.background_seconds.get("checkpoint_save"):
        why = "no save was seen to block training, so save as often as your storage allows"
    elif not saves or not 0 < saving < exposed:
        why = 'no save was measured. Put saves inside measurement.phase("checkpoint_save")'
    else:
        return _recommend(summary, failures, saving / saves, exposed)
    figures = {"declined": True, "failures": failures, "checkpoints": saves}
    return Advice("checkpoint_interval", f"No advice on the checkpoint interval: {why}.", figures)


def _recommend(summary: Summary, failures: int, save: float, exposed: float) -> Advice:
    saves = summary.checkpoints
    between = exposed / failures
    step = (exposed - save * saves) / (summary.kept_steps + summary.redone_steps)
    best = max(step, _daly(save, between))
    low, high = (max(step, _daly(save, exposed / count)) for count in _plausible(failures))
    # A failure cuts an interval short, so the time for each save overstates the one in use.
    current = max(step, between * math.log1p(failures / saves) - save)
    speedup = _slowdown(current, save, between) / _slowdown(best, save, between)
    # No interval can win back more than saving and redoing really took.
    at_stake = save * saves + summary.seconds.get("wasted_progress", 0.0)
    speedup = min(speedup, exposed / max(exposed - at_stake, step))
    gain = max(0.0, min(1.0, summary.goodput * speedup) - summary.goodput)
    steps = max(1, round(best / step))
    span = f"range {_roughly(low)} to {_roughly(high)}"
    if gain >= _WORTH_CHANGING:
        message = (
            f"Save a checkpoint every {_roughly(best)} ({_steps(steps)}; {span}), not every "
            f"{_roughly(current)}, to gain about {100 * gain:.1f} points of goodput."
        )
    else:
        message = (
            f"Saving a checkpoint every {_roughly(current)} is about right: the best interval, "
            f"{_roughly(best)} ({span}), would gain little."
        )
    figures = {
        "declined": False,
        "failures": failures,
        "checkpoints": saves,
        "save_seconds": save,
        "seconds_between_failures": between,
        "current_interval_seconds": current,
        "interval_seconds": best,
        "interval_steps": steps,
        "low_seconds": low,
        "high_seconds": high,
        "goodput_gain": gain,
    }
    return Advice("checkpoint_interval", message, figures)


def _daly(save: float, between: float) -> float:
    """The training time between saves that loses least: Young's root with Daly's corrections."""
    ratio = save / (2 * between)
    if ratio >= 1:
        return between
    return math.sqrt(2 * save * between) * (1 + math.sqrt(ratio) / 3 + ratio / 9) - save


def _slowdown(interval: float, save: float, between: float) -> float:
    """The expected time for each second of training that is kept, if failures come at random."""
    return between * math.expm1(min(50.0, (interval + save) / between)) / interval


def _plausible(failures: int) -> tuple[float, float]:
    """The highest and lowest mean of a Poisson count, by Wilson and Hilferty's approximation."""

    def bound(count: int, z: float) -> float:
        return count * (1 - 1 / (9 * count) + z / (3 * math.sqrt(count))) ** 3

    return bound(failures + 1, _Z), bound(failures, -_Z)


def _steps(count: int) -> str:
    return "1 step" if count == 1 else f"{count:,} steps"


def _roughly(seconds: float) -> str:
    """In one unit: an estimate does not deserve two."""
    if seconds < 9.5:
        return duration(seconds)
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
