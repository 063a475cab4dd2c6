"""A comparison as one page."""

from __future__ import annotations

from recorders.analysis.compare import Comparison
from recorders.report import comparison as wording
from recorders.report import content
from recorders.report.html.document import render_template
from recorders.report.html.finding_cards import finding_cards

_MAX_FINDINGS_A_SIDE = 10


def render(comparison: Comparison) -> str:
    """Return the page for a comparison."""
    sides = [
        {
            "letter": letter,
            "description": wording.describe_side(side),
            "period": content.period(side.summary),
            "cards": finding_cards(side.summary, _MAX_FINDINGS_A_SIDE),
            "finding_count": len(side.summary.findings),
        }
        for letter, side in (("A", comparison.a), ("B", comparison.b))
    ]
    return render_template(
        "comparison.html",
        comparison=comparison,
        headline=wording.headline(comparison),
        reasons=wording.reasons(comparison),
        sides=sides,
        overall_rows=wording.overall_rows(comparison),
        step_rows=wording.step_rows(comparison),
        category_rows=wording.category_rows(comparison),
        metadata_rows=wording.metadata_rows(comparison),
        notes=wording.notes(comparison),
    )
