"""What went wrong in measuring, counted and put into words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from recorders._encoding import NAME_CAPS
from recorders._text import duration
from recorders.analysis.timeline.timeline import Timeline

_CAPS = ", ".join(f"{cap} for {kind}s" for kind, cap in NAME_CAPS.items())
_SENTENCES = {
    "step_resets": "The step number went back {} time(s) with no checkpoint restore. That is taken "
    "for a counter starting over, and nothing is wasted. Number steps across epochs and restarts.",
    "unnumbered_attempts": "{} attempt(s) gave no step numbers, so steps done again cannot be "
    "told. Pass the step to START_STEP.",
    "unpaired_events": "{} event(s) ended something that had not started, or nested without end.",
    "unclosed_phases": "{} phase(s) were still open at the next step, and were ended there.",
    "bad_events": "{} call(s) of record() had an unknown event or a step that is no whole number.",
    "dropped_values": "{} value(s) were dropped: not one number, or changed before it was read.",
    "dropped_names": "{} event(s) or value(s) had a name beyond the cap (" + _CAPS + "). "
    "Do not put a step or an id into a name.",
    "internal_errors": "recorders itself failed {} time(s); the log has the cause.",
    "journal_errors": "The journal could not be written {} time(s).",
    "sampler_errors": "A sampler failed {} time(s); the log has the cause.",
    "memory_ring": "{} process(es) had no ring on tmpfs, so a kill could lose their last second.",
}


def counters(timelines: Iterable[Timeline]) -> dict[str, int]:
    """Return the counters of those processes added up, without the ones that are zero."""
    total: Counter[str] = Counter()
    for timeline in timelines:
        state = timeline.state
        # Most processes have none, and a training process counts its whole history every export.
        if state.counters:
            total.update(state.counters)
        total["lost_events"] += state.lost
        total["unnumbered_attempts"] += sum(not attempt.numbered for attempt in state.attempts)
        carried = state.status.get("counters")
        if carried and isinstance(carried, dict):
            total.update({name: n for name, n in carried.items() if isinstance(n, int)})
    return dict(sorted((+total).items()))


def _gap_ns(timeline: Timeline) -> int:
    """Return the length of the process's gaps, in which events were lost."""
    state = timeline.state
    open_ns = 0 if state.gap_start is None else state.last - state.gap_start
    return state.unaccounted + open_ns


def warnings(counts: dict[str, int], leaders: Iterable[Timeline]) -> list[str]:
    """Return a sentence for each counter that a reader should know of.

    Args:
        counts: What `counters` gave.
        leaders: The processes that were the leader.
    """
    found = []
    if lost := counts.get("lost_events"):
        seconds = duration(sum(map(_gap_ns, leaders)) / 1e9)
        found.append(
            f"{lost} event(s) were lost: the ring overran, or the journal could not be written or "
            f"is damaged. The gaps ({seconds} on the leader) count as other, never as productive."
        )
    found += [text.format(counts[name]) for name, text in _SENTENCES.items() if name in counts]
    if failing := [f"{name} {count}" for name, count in counts.items() if "." in name]:
        found.append(f"Recorders counted problems: {', '.join(failing)}.")
    return found
