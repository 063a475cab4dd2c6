"""One run on one screen."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from recorders._text import duration
from recorders.report import content, formatting
from recorders.report.content import Lead
from recorders.report.formatting import money, percent
from recorders.report.lead import find_lead
from recorders.report.screen import Cell, Column, Screen, joined
from recorders.summary import Finding, Incident, Summary
from recorders.summary.categories import category

if TYPE_CHECKING:
    from recorders.analysis.step_profile import StepProfile

OUTCOME_STYLES = {
    "completed": "green",
    "running": "cyan",
    "terminated": "yellow",
    "failed": "red",
    "killed": "red",
}
_PIPED_HEIGHT = 40
_LEAST_HEIGHT = 24
_ALL = sys.maxsize


@dataclass(frozen=True, kw_only=True)
class _Limits:
    """How many of each thing to show."""

    bars: int = _ALL
    sections: int = _ALL
    attempts: int = _ALL
    incidents: int = _ALL
    findings: int = _ALL
    evidence: int = _ALL
    advice: int = _ALL
    warnings: int = _ALL
    #: Whether each finding has its cause, evidence and action, as the lead always does.
    explains_findings: bool = True
    explains_terms: bool = True
    spaced: bool = True


def _ever_tighter_limits() -> list[_Limits]:
    """Return limits to try in order. The lead, warnings and findings give way last."""
    steps: list[dict[str, int]] = [
        {"bars": 16, "sections": 8, "attempts": 8, "incidents": 8, "findings": 8, "warnings": 8},
        {"explains_findings": False, "evidence": 4, "advice": 4},
        {"bars": 10, "attempts": 4, "incidents": 4, "findings": 5, "advice": 3, "warnings": 5},
        {"bars": 8, "sections": 5, "attempts": 3, "incidents": 3, "findings": 3, "advice": 2},
        {"spaced": False, "warnings": 4},
        {"bars": 6, "evidence": 3, "findings": 2, "warnings": 3},
        {"bars": 5, "attempts": 2, "incidents": 2, "evidence": 2, "advice": 1},
        {"bars": 4, "attempts": 0, "explains_terms": False},
        {"sections": 3, "incidents": 1, "findings": 1, "evidence": 1, "warnings": 2},
        {"bars": 3, "incidents": 0},
        {"bars": 2, "sections": 2, "warnings": 1},
        {"advice": 0},
        {"findings": 0},
    ]
    limits = [_Limits()]
    for changes in steps:
        limits.append(replace(limits[-1], **changes))  # type: ignore[arg-type]
    return limits


def print_report(
    summary: Summary,
    console: Console,
    *,
    everything: bool = False,
    profile: StepProfile | None = None,
    is_window: bool = False,
) -> None:
    """Print a run, shortening its lists until it fits the console's height.

    Args:
        summary: The run.
        console: Where to print.
        everything: Shorten nothing.
        profile: What its steps are made of.
        is_window: Whether the summary covers only a part of the run.
    """
    screen = Screen(console)
    report = _Report(screen, summary, profile, is_window)
    # One line is left for the prompt.
    height = max(_LEAST_HEIGHT, console.height) - 1 if console.is_terminal else _PIPED_HEIGHT
    for limits in _ever_tighter_limits():
        # Laying out thousands of rows only to find them too many would take seconds.
        if not everything and min(limits.incidents, report.longest_list) > height:
            continue
        lines = report.lines(limits)
        if everything or len(lines) <= height:
            break
    screen.show(lines)


class _Report:
    """Lays out one run within given limits."""

    def __init__(
        self, screen: Screen, summary: Summary, profile: StepProfile | None, is_window: bool
    ) -> None:
        self._screen = screen
        self._summary = summary
        self._profile = profile
        self._is_window = is_window
        self._lead = find_lead(summary, is_window=is_window)
        lead_finding = self._lead.finding if self._lead else None
        self._findings = [f for f in content.most_urgent(summary.findings) if f is not lead_finding]
        self._advice = content.useful_advice(summary, self._lead)
        self.longest_list = max(map(len, (summary.attempts, summary.incidents, summary.findings)))

    def lines(self, limits: _Limits) -> list[Text]:
        blocks = [
            self._headline(),
            self._lead_lines(self._lead, limits) if self._lead else [],
            self._categories(limits.bars),
            self._step(limits.sections),
            self._attempts(limits.attempts),
            self._incidents(limits),
            self._sentences(limits),
            self._left_out(limits),
        ]
        return joined(blocks, spaced=limits.spaced)

    def _headline(self) -> list[Text]:
        screen = self._screen
        summary = self._summary
        name = screen.text(summary.run, "bold")
        if not summary.elapsed_seconds:
            return screen.sentence(name, ": no time was recorded in this period.")
        style = "red" if summary.stalled else OUTCOME_STYLES[summary.outcome]
        lines = screen.sentence(
            name,
            ": ",
            Text(f"goodput {percent(summary.goodput)}", "bold"),
            f" of {duration(summary.elapsed_seconds)}, ",
            screen.text(content.state(summary), style),
        )
        if self._is_window or summary.excluded_seconds:
            lines += screen.labelled("Window", "cyan", f"only {content.period(summary)}")
        lines += screen.listing(content.figure_words(summary))
        if unsaved := content.unsaved_work(summary):
            lines += screen.labelled("Unsaved", "red", unsaved)
        return lines

    def _lead_lines(self, lead: Lead, limits: _Limits) -> list[Text]:
        screen = self._screen
        title = f"{lead.title}, {lead.cost}" if lead.cost else lead.title
        label = Text(f"{lead.label}: ", "bold red")
        return [
            *screen.sentence(label, screen.text(title, "bold"), indent=2),
            *screen.sentence("  ", lead.message, indent=2),
            *self._explanation(lead.cause, lead.evidence[: limits.evidence], lead.action),
        ]

    def _explanation(
        self, cause: str | None, evidence: Sequence[str], action: str | None
    ) -> list[Text]:
        rows = {"Cause": cause and f"{cause}.", "Evidence": " ".join(evidence), "Action": action}
        lines = []
        for label, words in rows.items():
            if words:
                lines += self._screen.sentence(Text(f"  {label}: ", "bold"), words, indent=4)
        return lines

    def _categories(self, limit: int) -> list[Text]:
        summary = self._summary
        if not summary.elapsed_seconds:
            return []
        shown, rest = _split(content.categories(summary), limit)
        bars = [(name, seconds, summary.cost.get(name, 0.0)) for name, seconds in shown]
        if rest:
            rest_seconds = sum(seconds for _, seconds in rest)
            rest_cost = sum(summary.cost.get(name, 0.0) for name, _ in rest)
            bars.append((f"({len(rest)} smaller)", rest_seconds, rest_cost))
        name_width = min(32, max(len(name) for name, _, _ in bars))
        number_width = 35 if summary.cost else 24
        bar_width = max(8, min(50, self._screen.width - name_width - number_width))
        rows: list[list[Cell]] = []
        for name, seconds, cost in bars:
            share = seconds / summary.elapsed_seconds
            bar = self._screen.bar(share, bar_width, _category_style(name))
            price = money(cost) if summary.cost else ""
            rows.append([name, bar, percent(share), duration(seconds), price])
        columns = [Column(flexible=True), Column(), *[Column(justify="right")] * 3]
        return self._screen.table(columns, rows)

    def _step(self, limit: int) -> list[Text]:
        profile = self._profile
        if profile is None or not profile.sections:
            return []
        shown, rest = _split(list(profile.sections.items()), limit)
        if rest:
            shown.append((f"{len(rest)} more", sum(seconds for _, seconds in rest)))
        parts = [
            f"{formatting.shortened(name, 40)} {formatting.step_time(seconds)} "
            f"({seconds / (profile.step_seconds or 1):.0%})"
            for name, seconds in shown
            if seconds
        ]
        words = f"{formatting.step_time(profile.step_seconds)} = {' + '.join(parts)}."
        if profile.sections_overlap:
            words = f"{formatting.step_time(profile.step_seconds)}, with {', '.join(parts)}."
        return self._screen.labelled(
            "Mean step", "", " ".join([words, *content.step_notes(profile)])
        )

    def _attempts(self, limit: int) -> list[Text]:
        columns = [
            Column("Attempt"),
            Column("started (UTC)"),
            Column("lasted", "right"),
            Column("steps", "right"),
            Column("outcome", flexible=True),
        ]
        attempts = self._summary.attempts
        rows: list[list[Cell]] = [
            [
                str(attempt.number),
                formatting.moment(attempt.start),
                duration(attempt.end - attempt.start),
                formatting.attempt_steps(attempt),
                self._screen.text(
                    formatting.attempt_outcome(attempt), OUTCOME_STYLES[attempt.outcome]
                ),
            ]
            for attempt in attempts[max(0, len(attempts) - limit) :]
        ]
        return self._screen.table(columns, rows)

    def _incidents(self, limits: _Limits) -> list[Text]:
        incidents = content.costliest(self._summary.incidents, limits.incidents)
        headings = ["step", *(part.heading for part in content.INCIDENT_PARTS), "total", "cost"]
        columns = [Column("Incident", flexible=True), *(Column(h, "right") for h in headings)]
        lines = self._screen.table(columns, [_incident_row(incident) for incident in incidents])
        terms = [
            f"{part.heading}: {part.meaning}"
            for part in content.INCIDENT_PARTS
            if any(getattr(incident, part.field) for incident in incidents)
        ]
        if terms and limits.explains_terms:
            lines += self._screen.sentence(Text(f"({'; '.join(terms)})", "dim"), indent=1)
        return lines

    def _sentences(self, limits: _Limits) -> list[Text]:
        lines = []
        for finding in sorted(self._findings[: limits.findings], key=lambda f: f.time or 0):
            lines += self._finding(finding, limits)
        for advice in self._advice[: limits.advice]:
            lines += self._screen.labelled("Advice", "cyan", advice.message)
        for warning in self._summary.warnings[: limits.warnings]:
            lines += self._screen.labelled("Warning", "yellow", warning)
        return lines

    def _finding(self, finding: Finding, limits: _Limits) -> list[Text]:
        style = "red" if finding.fatal else "yellow"
        lines = self._screen.labelled(finding.title, style, finding.message)
        if limits.explains_findings:
            lines += self._explanation(
                content.finding_cause(finding),
                finding.evidence,
                content.finding_action(finding, self._summary),
            )
        return lines

    def _left_out(self, limits: _Limits) -> list[Text]:
        summary = self._summary
        hidden = {
            "attempt": len(summary.attempts) - limits.attempts,
            "incident": len(summary.incidents) - limits.incidents,
            "finding": len(self._findings) - limits.findings,
            "tip": len(self._advice) - limits.advice,
            "warning": len(summary.warnings) - limits.warnings,
        }
        items = [formatting.count(number, noun) for noun, number in hidden.items() if number > 0]
        words = [f"{', '.join(items)} more"] if items else []
        if self._findings and not limits.explains_findings:
            words.append("all causes")
        elif self._lead and len(self._lead.evidence) > limits.evidence:
            words.append("all evidence")
        if not words:
            return []
        return self._screen.sentence(Text(f"With --all: {', and '.join(words)}.", "dim"))


def _split(
    items: list[tuple[str, float]], limit: int
) -> tuple[list[tuple[str, float]], list[tuple[str, float]]]:
    """Return the items to show and those to add up. A single item is never added up."""
    if len(items) <= limit + 1:
        return items, []
    return items[:limit], items[limit:]


def _category_style(name: str) -> str:
    if name == "productive":
        return "green"
    if name == "other":
        return "bright_black"
    return "red" if category(name).is_failure else "yellow"


def _short_duration(seconds: float) -> str:
    """Format a duration without spaces, as `3m05s`, since six of them share a row."""
    return duration(seconds).replace("min", "m").replace(" ", "") if seconds else "-"


def _incident_row(incident: Incident) -> list[Cell]:
    return [
        formatting.incident_title(incident),
        "-" if incident.step is None else str(incident.step),
        *(_short_duration(getattr(incident, part.field)) for part in content.INCIDENT_PARTS),
        Text(_short_duration(incident.seconds), "bold"),
        "" if incident.cost is None else money(incident.cost),
    ]
