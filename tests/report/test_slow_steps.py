"""Effective goodput stands beside goodput wherever that is shown."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

import recorders
from recorders import metrics
from recorders.backends.log import LogRecorder
from recorders.base import Update
from recorders.cli import main
from recorders.job.model import Job
from tests.compatibility.frames import rollups_of
from tests.support.jsonl_runs import line


def output(*arguments):
    result = CliRunner().invoke(main, arguments, env={"COLUMNS": "160"})
    assert result.exit_code == 0, result.output
    return " ".join(result.stdout.split())


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    """The run `slow` loses 160 s of 800 s from step 321 on. The run `steady` loses nothing."""
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    for name, later_seconds in (("slow", 1.5), ("steady", 1)):
        events = [line(0, "START_JOB", metadata={"team": "a"})]
        now = 0
        for step in range(1, 641):
            events.append(line(now, "START_STEP", step))
            now += 1 if step <= 320 else later_seconds
        rollups_of([*events, line(now, "END_JOB")], tmp_path / "runs" / name)


@pytest.mark.slow
def test_the_report_leads_with_the_slowdown_and_gives_effective_goodput():
    text = output("report", "runs/slow")
    assert "effective goodput 80.0% (slow steps cost 2 min 40 s)" in text
    assert "Biggest loss: Slowdown, 2 min 40 s, 20.0% of the time" in text
    assert "effective" not in output("report", "runs/steady")


@pytest.mark.slow
def test_the_page_has_a_tile_for_effective_goodput():
    output("report", "runs/slow", "--html", "page.html")
    assert "<span>Effective goodput</span><b>80.0%</b>" in Path("page.html").read_text()


@pytest.mark.slow
def test_watch_gives_effective_goodput_and_does_not_fail_for_a_slowdown():
    assert "(effective 80.0%)" in output("watch", "runs/slow", "--once")


@pytest.mark.slow
def test_compare_gives_effective_goodput():
    assert "effective goodput 100.0% 80.0%" in output("compare", "runs/steady", "runs/slow")
    data = json.loads(output("compare", "runs/steady", "runs/slow", "--json"))
    assert data["slow_step_seconds"] == pytest.approx({"a": 0, "b": 160})


@pytest.mark.slow
def test_lists_and_groups_of_runs_give_effective_goodput():
    table = output("report", "runs")
    assert "80.0%" in table and "slow steps" in table
    text = output("report", "runs", "--group-by", "team", "--json")
    assert json.loads(text)["groups"][0]["effective_goodput"] == pytest.approx(1280 / 1440)


@pytest.mark.slow
def test_metrics_and_the_log_line_give_effective_goodput(capsys):
    summary = recorders.summarize("runs/slow")
    values = {sample.path: sample.value for sample in metrics.samples(summary, Job("slow"))}
    assert values["slow_step_seconds"] == pytest.approx(160)
    assert values["effective_goodput_ratio"] == pytest.approx(0.8)
    LogRecorder().export(Update(job=Job("slow"), summary=summary, entries=()))
    assert "effective goodput 80.0% (slow steps cost 2 min 40 s)" in capsys.readouterr().err
