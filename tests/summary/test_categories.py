"""The table of categories covers what the ledger gives, and its consumers cover the table."""

import re

import pytest

from recorders.events import PHASES
from recorders.summary import CATEGORIES, CATEGORY_TABLE, category
from tests.support import ROOT
from tests.support.timelines import Process, spent, summarize


@pytest.mark.parametrize("name", [*CATEGORIES, "custom:mine", "custom:elastic_wait"])
def test_every_category_can_be_explained_and_drawn(name):
    row = category(name)
    assert row.name == name and row.title and row.description.endswith(".")
    assert bool(row.advice) == (name != "productive")
    assert re.fullmatch("#[0-9a-f]{6}", row.color)


def test_no_two_categories_share_a_color_or_a_name_of_googles():
    google_names = [row.google_name for row in CATEGORY_TABLE.values() if row.google_name]
    assert len(set(google_names)) == len(google_names)
    assert len({row.color for row in CATEGORY_TABLE.values()}) == len(CATEGORIES)


@pytest.mark.parametrize("phase", PHASES)
def test_a_phase_goes_to_the_category_that_lists_its_events(phase):
    summary = summarize(Process().phase(phase, 5).end())
    (name,) = spent(summary)
    assert category(name).events == PHASES[phase]
    assert summary.largest_losses() == [(name, 5)]
    assert category(name).advice in " ".join(advice.message for advice in summary.advice)


def test_every_category_is_in_a_summary_and_in_the_manual():
    assert tuple(summarize(Process().step(1).end()).seconds) == CATEGORIES
    manual = (ROOT / "docs/accounting.md").read_text()
    assert [name for name in CATEGORIES if f"`{name}`" not in manual] == []


def test_only_the_table_lists_the_categories():
    def lists_them(path):
        text = path.read_text()
        return sum(f'"{name}":' in text for name in CATEGORIES) > len(CATEGORIES) // 2

    assert [path.name for path in (ROOT / "recorders").rglob("*.py") if lists_them(path)] == []
