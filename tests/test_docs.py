"""The examples in the README and the docs run, and their links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import recorders
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run_as_one_script(page):
    Path("example.py").write_text("\n".join(examples(page)))
    result = subprocess.run([sys.executable, "example.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    text = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(), flags=re.S | re.M)
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", text):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


@pytest.mark.slow
def test_the_tutorial_leads_to_the_crash_and_the_cost_that_it_shows():
    (script,) = examples(ROOT / "docs/tutorial.md")
    Path("train.py").write_text(script)
    for bad_data, status in (("1", 1), ("", 0)):
        environment = {**os.environ, "BAD_DATA": bad_data}
        assert subprocess.run([sys.executable, "train.py"], env=environment).returncode == status
    summary = recorders.summarize("runs/tutorial")
    crash = summary.findings[0]
    assert (crash.step, crash.root_cause) == (80, "user_code")
    assert "train.py:19 in train" in " ".join(crash.evidence)
    assert [(a.first_step, a.last_step) for a in summary.attempts] == [(1, 80), (51, 150)]


def test_every_file_that_the_architecture_names_exists():
    text = (ROOT / "docs/architecture.md").read_text()
    files = [
        str(path)
        for top in ("recorders", "trainer_hooks", "tests", "tools")
        for path in (ROOT / top).rglob("*.py")
    ]
    named = re.findall(r"`([\w/]+\.py)`", text)
    assert named and [n for n in named if not any(f.endswith(f"/{n}") for f in files)] == []
