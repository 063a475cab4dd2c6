"""Prepares findings for the `findings` macro, with as many tracebacks and stacks as fit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from recorders.analysis.diagnosis.phrases import ranges
from recorders.report import content
from recorders.report.html.document import preformatted
from recorders.summary import Finding, Summary

_MAX_LISTING_BYTES = 800_000
_PLACE_FIELDS = ("role", "rank", "host", "step", "phase", "actor", "endpoint")
#: The keys of a finding's details that list ranks, with their labels.
_RANK_LISTS = {
    "suspects": "suspects",
    "waiting": "waited",
    "brought_down": "went down after it",
    "never_reported": "never reported",
}


@dataclass(frozen=True, kw_only=True)
class FindingCard:
    """What the page shows of one finding, whatever its kind."""

    finding: Finding
    cause: str
    action: str | None
    facts: Mapping[str, str]
    #: Tracebacks and stacks by title. None stands for one that was left out for its size.
    listings: Sequence[tuple[str, Markup | None]]


def finding_cards(summary: Summary, limit: int) -> list[FindingCard]:
    """Return a card for each of that many findings, the most urgent first."""
    cards = []
    bytes_left = _MAX_LISTING_BYTES
    for finding in content.most_urgent(summary.findings)[:limit]:
        listings: list[tuple[str, Markup | None]] = []
        for title, text in _listings(finding):
            listing = preformatted(text)
            size = len(listing.encode())
            if size > bytes_left:
                listings.append((title, None))
            else:
                listings.append((title, listing))
                bytes_left -= size
        card = FindingCard(
            finding=finding,
            cause=content.finding_cause(finding),
            action=content.finding_action(finding, summary),
            facts=_facts(finding),
            listings=listings,
        )
        cards.append(card)
    return cards


def _listings(finding: Finding) -> Iterator[tuple[str, str]]:
    details = finding.details
    if details.get("traceback"):
        yield "Traceback", details["traceback"]
    if details.get("collectives"):
        rows = (f"{_ranks(row['ranks'])}: {row['text']}" for row in details["collectives"])
        yield "What the ranks were waiting in", "\n".join(rows)
    for group in details.get("stack_groups", ()):
        if group["stacks"]:
            yield f"Stacks of {_ranks(group['ranks'])}", group["stacks"]
    if details.get("stacks") and "stack_groups" not in details:
        yield "Stacks", details["stacks"]


def _facts(finding: Finding) -> dict[str, str]:
    """Return where a finding happened, and which other ranks it touched."""
    place = {name: getattr(finding, name) for name in _PLACE_FIELDS}
    facts = {name: str(value) for name, value in place.items() if value not in (None, "")}
    for key, label in _RANK_LISTS.items():
        if finding.details.get(key):
            facts[label] = _ranks(finding.details[key])
    return facts


def _ranks(ranks_by_role: Mapping[str, Sequence[int]]) -> str:
    """Format ranks such as `trainer 0-2, 5`."""
    return "; ".join(f"{role} {ranges(ranks)}" for role, ranks in ranks_by_role.items())
