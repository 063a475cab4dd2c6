"""What `recorders watch` shows: where every rank is now. Users' text is never markup."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from recorders._text import duration, printable
from recorders.analysis.diagnosis import ranks as rank_attempts
from recorders.analysis.diagnosis.exit_cause import exit_cause_of, last_event_ns
from recorders.analysis.diagnosis.phrases import ranges
from recorders.analysis.goodput.attempts import AttemptLedger, RankLedger
from recorders.analysis.timeline.histogram import median
from recorders.report import content, formatting
from recorders.summary import Finding, Summary

#: The most urgent first.
_STYLES = {
    "suspended": "bold red",
    "failed": "red",
    "killed": "red",
    "silent": "red",
    "stalled": "red",
    "terminated": "yellow",
    "running": "cyan",
    "completed": "green",
}
_MAX_FINDINGS = 3
_MAX_WARNINGS = 2
#: A rank is silent once it has missed this many drains.
_SILENT_DRAINS = 5
#: A rank whose last step is more recent than this counts as making progress.
_MOVING_SECONDS = 5


@dataclass(frozen=True, kw_only=True)
class RankState:
    """One rank's latest attempt."""

    role: str
    rank: int
    host: str
    #: An outcome; or, while it runs, `stalled`, `suspended`, or `silent` with no heartbeats.
    state: str
    step: int | None
    phase: str
    #: Since a step last started or ended; None once it is over.
    seconds_since_step: float | None
    #: The median of its latest steps.
    step_seconds: float | None


def rank_states(ranks: Mapping[tuple[str, int], RankLedger]) -> list[RankState]:
    """Return the state of each rank that has an attempt."""
    return [_state(ledger.attempts[-1]) for ledger in ranks.values() if ledger.attempts]


def _state(attempt: AttemptLedger) -> RankState:
    timeline = attempt.timeline
    exit_cause = exit_cause_of(attempt)
    state: str = attempt.outcome
    running = state == "running"
    if running:
        if timeline.liveness.is_suspended:
            state = "suspended"
        elif any(not stall.recovered for stall in attempt.stalls):
            state = "stalled"
        elif attempt.until - last_event_ns(attempt) > _SILENT_DRAINS * (
            rank_attempts.flush_ns_of(attempt) or rank_attempts.SECOND
        ):
            state = "silent"
    job = timeline.job
    recent_ns = timeline.recent_step_ns()
    return RankState(
        role=job.role,
        rank=job.rank,
        host=job.host,
        state=state,
        step=attempt.position.step,
        phase=exit_cause.phase if exit_cause else attempt.position.phase,
        seconds_since_step=(attempt.until - attempt.progress) / 1e9 if running else None,
        step_seconds=median(recent_ns) / 1e9 if recent_ns else None,
    )


def _text(words: object, style: str = "") -> Text:
    return Text(printable(words), style)


def headline(summary: Summary, states: Sequence[RankState]) -> Text:
    """Return the run's state and goodput, and how many ranks are in each state."""
    counts = Counter(state.state for state in states)
    tally = ", ".join(f"{counts[name]:,} {name}" for name in _STYLES if counts[name])
    effective = formatting.percent(summary.effective_goodput)
    return Text.assemble(
        _text(summary.run, "bold"),
        ": ",
        _text(content.state(summary), _STYLES["stalled" if summary.stalled else summary.outcome]),
        f", goodput {formatting.percent(summary.goodput)} of {duration(summary.elapsed_seconds)}",
        f" (effective {effective})" if summary.slow_step_seconds else "",
        f"; ranks: {tally}" if len(states) > 1 else "",
    )


def finding_line(finding: Finding) -> Text:
    """Return a finding's kind and message."""
    return Text.assemble((f"{finding.title}: ", "bold red"), _text(finding.message))


def warning_line(warning: str) -> Text:
    """Return a warning with its label."""
    return Text.assemble(("Warning: ", "bold yellow"), _text(warning))


def screen(summary: Summary, states: Sequence[RankState], width: int, height: int) -> Group:
    """Return the whole view, in about that many lines however many ranks there are."""
    urgent = content.most_urgent(summary.findings)
    lines = [headline(summary, states), Text(", ".join(content.figure_words(summary)), "dim")]
    lines += map(finding_line, urgent[:_MAX_FINDINGS])
    lines += map(warning_line, summary.warnings[-_MAX_WARNINGS:])
    if left := len(urgent[_MAX_FINDINGS:]) + len(summary.warnings[:-_MAX_WARNINGS]):
        lines.append(Text(f"And {left} more: see `recorders report --all`.", "dim"))
    used = sum(line.cell_len // max(20, width - 8) + 1 for line in lines)
    return Group(*lines, Text(), rank_table(states, summary.findings, max(4, height - used - 4)))


def rank_table(
    states: Sequence[RankState], findings: Sequence[Finding], rows: int
) -> RenderableType:
    """Return a row for each rank if they fit. Otherwise ranks that are alike share one."""
    groups = [[state] for state in states]
    if len(groups) > rows:
        named = {(f.role, f.rank) for f in findings if f.ongoing or not f.fatal}
        alike: defaultdict[tuple[object, ...], list[RankState]] = defaultdict(list)
        for state in states:
            apart = state.rank if (state.role, state.rank) in named else None
            # Healthy ranks pass through the phases, and rows by phase would only flicker.
            moving = (
                state.state in ("running", "completed")
                and (state.seconds_since_step or 0) < _MOVING_SECONDS
            )
            alike[state.role, state.state, None if moving else state.phase, apart].append(state)
        order = list(_STYLES)
        groups = sorted(alike.values(), key=lambda group: (order.index(group[0].state), len(group)))
    roles = len({state.role for state in states}) > 1
    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading in ("rank", "host", "state", "step", "phase", "since a step", "step time"):
        numeric = heading.startswith(("step", "since"))
        table.add_column(
            heading, justify="right" if numeric else "left", no_wrap=True, max_width=26
        )
    for group in groups[:rows]:
        table.add_row(*_row(group, roles=roles))
    if hidden := sum(map(len, groups[rows:])):
        return Group(table, Text(f"And {formatting.count(hidden, 'more rank')}.", "dim"))
    return table


def _row(group: Sequence[RankState], *, roles: bool) -> list[Text]:
    first = group[0]
    ranks = ranges(state.rank for state in group)
    ranks = ranks if len(ranks) <= 16 else f"{len(group):,} ranks"
    hosts = {state.host for state in group}
    steps = sorted({state.step for state in group if state.step is not None})
    waits = [s.seconds_since_step for s in group if s.seconds_since_step is not None]
    times = [state.step_seconds for state in group if state.step_seconds is not None]
    phase = Counter(state.phase for state in group).most_common(1)[0][0]
    return [
        _text(f"{first.role} {ranks}" if roles else ranks),
        _text(first.host if len(hosts) == 1 else f"{len(hosts):,} hosts"),
        Text(first.state, _STYLES[first.state]),
        Text("-".join(map(str, sorted({*steps[:1], *steps[-1:]}))) or "-"),
        _text("-" if first.state == "completed" else phase),
        Text(duration(max(waits)) if waits else "-"),
        Text(formatting.step_time(max(times)) if times else "-"),
    ]
