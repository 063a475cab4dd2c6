"""A comparison in the terminal."""

from __future__ import annotations

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from recorders.analysis.compare import Comparison
from recorders.report import comparison as wording
from recorders.report import content, formatting
from recorders.report.formatting import shortened
from recorders.report.screen import Cell, Column, Screen, joined

_TONE_STYLES = {"better": "green", "worse": "red", "same": "dim"}
_MAX_ROWS = 8
_MAX_FINDINGS = 2
_MAX_VALUE_LENGTH = 28
_BAR_WIDTH = 12


def print_comparison(comparison: Comparison, console: Console, *, everything: bool = False) -> None:
    """Print why B is slower or faster than A.

    Args:
        comparison: The two sides and their differences.
        console: Where to print.
        everything: Shorten no list.
    """
    screen = Screen(console)
    row_limit = None if everything else _MAX_ROWS
    finding_limit = None if everything else _MAX_FINDINGS
    steps = wording.step_rows(comparison)
    categories = wording.category_rows(comparison)
    metadata = wording.metadata_rows(comparison)
    hidden = sum(len(rows) - len(rows[:row_limit]) for rows in (steps, categories, metadata))

    answer = screen.sentence(screen.text(wording.headline(comparison), "bold"))
    for reason in wording.reasons(comparison):
        answer += screen.sentence(reason)
    sides = []
    remarks = []
    for letter, side in (("A", comparison.a), ("B", comparison.b)):
        sides += screen.labelled(letter, "", wording.describe_side(side))
        findings = content.most_urgent(side.summary.findings)
        hidden += len(findings) - len(findings[:finding_limit])
        for finding in findings[:finding_limit]:
            remarks += screen.labelled(f"{finding.title} in {letter}", "red", finding.message)
    for note in wording.notes(comparison):
        remarks += screen.labelled("Note", "yellow", note)
    if hidden:
        remarks.append(Text(f"With --all: {formatting.count(hidden, 'row')} more.", "dim"))

    if not everything:
        metadata = [
            (key, shortened(a, _MAX_VALUE_LENGTH), shortened(b, _MAX_VALUE_LENGTH))
            for key, a, b in metadata
        ]
    blocks = [
        answer,
        sides,
        _table(screen, "Overall", wording.overall_rows(comparison)),
        _table(screen, "Part of a step", steps[:row_limit]),
        _table(screen, "Share of the time", categories[:row_limit]),
        screen.table(
            [Column("Differs", flexible=True), Column("A"), Column("B")], metadata[:row_limit]
        ),
        remarks,
    ]
    screen.show(joined(blocks))


def _table(screen: Screen, title: str, rows: Sequence[wording.Row]) -> list[Text]:
    columns = [
        Column(title, flexible=True),
        Column("A", "right"),
        Column("B", "right"),
        Column("change", "right"),
        Column("", "right"),
        Column(),
    ]
    cells: list[list[Cell]] = []
    for row in rows:
        style = _TONE_STYLES[row.tone]
        bar = screen.bar(row.size, _BAR_WIDTH, style) if row.size and row.tone != "same" else ""
        change = [Text(row.difference, style), Text(row.relative, style)]
        cells.append([row.name, row.a, row.b, *change, bar])
    return screen.table(columns, cells)
