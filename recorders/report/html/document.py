"""Renders a template as one self-contained page. Every page of ours goes through here.

A page's template extends `base.html` and takes its parts from `macros.html`. Whatever a template
prints is escaped, made printable and bounded in length, so users' text always stays text.
"""

from __future__ import annotations

import functools
import json
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from recorders._text import duration, printable
from recorders.analysis.metadata import value_text
from recorders.report import formatting
from recorders.summary import strict_json
from recorders.summary.categories import category

_MAX_TEXT_LENGTH = 1000
#: Goodput from the first on is shown as good, and below the second as bad.
_GOOD_SHARE = 0.85
_FAIR_SHARE = 0.6


def render_template(name: str, *, plotly_url: str | None = None, **context: Any) -> str:
    """Return the page that a template under `templates/` makes.

    Args:
        name: The template's file name.
        plotly_url: Where pages that are served together share `plotly_source()`. By default
            each page holds a copy.
        **context: Its variables.
    """
    return _environment().get_template(name).render(charts=[], plotly_url=plotly_url, **context)


def preformatted(text: object) -> Markup:
    """Escape a text such as a traceback, keeping its lines and its whole length."""
    return Markup.escape(printable(text, multiline=True))


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("recorders.report.html"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_bounded,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        amount=formatting.amount,
        attempt_outcome=formatting.attempt_outcome,
        attempt_steps=formatting.attempt_steps,
        category=category,
        counted=formatting.count,
        duration=duration,
        grade=_grade,
        incident_title=formatting.incident_title,
        moment=formatting.moment,
        money=formatting.money,
        percent=formatting.percent,
        script_json=_script_json,
        shortened=formatting.shortened,
        step_time=formatting.step_time,
        value_text=value_text,
    )
    environment.globals.update(static_file=_static_file, plotly_js=plotly_source)
    return environment


def _bounded(value: object) -> object:
    if isinstance(value, Markup):
        return value
    if value is None:
        return ""
    return formatting.shortened(printable(value), _MAX_TEXT_LENGTH)


def _grade(goodput: float) -> str:
    """Return the CSS class that colors a goodput."""
    if goodput >= _GOOD_SHARE:
        return "good"
    return "fair" if goodput >= _FAIR_SHARE else "bad"


def _script_json(value: object) -> Markup:
    text = json.dumps(strict_json(value), separators=(",", ":"))
    # No `<` may be left in a script, because `</script>` would end it.
    return Markup(text.replace("<", "\\u003c"))


def _static_file(name: str) -> Markup:
    return Markup((resources.files("recorders.report.html") / "static" / name).read_text("utf-8"))


def plotly_source() -> Markup:
    """Return the script that draws the charts."""
    from plotly.offline import get_plotlyjs  # type: ignore[import-untyped, unused-ignore]

    return Markup(get_plotlyjs())
