"""A fleet report as one page."""

from __future__ import annotations

from collections.abc import Iterable

from recorders.analysis.fleet.totals import Fleet
from recorders.report import fleet as wording
from recorders.report.html.document import render_template


def render(fleet: Fleet, unreadable: Iterable[str]) -> str:
    """Returns the page for a fleet, with a sentence on each run that could not be read."""
    return render_template(
        "fleet.html",
        headline=wording.headline(fleet),
        period=wording.period(fleet),
        conclusions=list(wording.conclusions(fleet)),
        suspects=wording.suspects(fleet),
        tables=list(wording.tables(fleet)),
        unreadable=list(unreadable),
    )
