import io
import os
import pty
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
from rich.console import Console
from rich.text import Text

import recorders
from recorders import Event, measurement
from recorders.cli import _io
from recorders.journal import format
from recorders.report.terminal import print_report
from recorders.summary.findings import ACTIONS, FINDING_KINDS, ROOT_CAUSES, Finding
from tests.support import cli, eventually, python
from tests.support.jsonl_runs import (
    NASTY,
    T0,
    imported,
    invoke,
    line,
    pretraining,
    restarted,
    sectioned,
    steps,
    summary,
)


def screen(run_dir="runs/job", **rates):
    console = Console(file=io.StringIO(), force_terminal=True, width=80, height=24)
    print_report(recorders.summarize(run_dir, **rates), console)
    return console.file.getvalue()


def test_the_answer_comes_first_and_a_pipe_gets_plain_text():
    imported(restarted())
    text = invoke("report", "runs/job").stdout
    assert text.startswith("job: goodput 70.6% of 2 min 50 s, completed at step 120\n")
    assert text.isascii() and "\x1b" not in text
    (incident,) = [row.split() for row in text.splitlines() if row.startswith("killed")]
    assert incident == ["killed", "100", "-", "30.0s", "-", "-", "20.0s", "50.0s"]


@pytest.mark.slow
def test_an_eventful_run_fits_one_screen_and_says_what_it_left_out():
    imported(pretraining(8, 240))
    rows = Text.from_ansi(screen(price_per_hour=40)).plain.splitlines()
    assert len(rows) < 24 and max(map(len, rows)) <= 80
    assert all(
        any(word in row for row in rows) for word in ("█", "loss: Crash", "Advice:", "--all")
    )
    everything = invoke("report", "runs/job", "--all").stdout
    assert all(found["message"] in everything for found in summary()["findings"])


def printed(summary, **options):
    console = Console(file=io.StringIO())
    print_report(summary, console, **options)
    return console.file.getvalue()


@pytest.mark.parametrize("kind", FINDING_KINDS)
def test_a_costly_finding_of_any_kind_leads_with_its_cause_evidence_and_action(kind):
    imported([*steps(0, 1, 100), line(100, "END_JOB")])
    finding = Finding(
        kind,
        "id",
        "It happened.",
        seconds=19,
        root_cause="network",
        evidence=("One fact.", "Another."),
        action="exclude_host",
    )
    text = printed(replace(recorders.summarize("runs/job"), findings=(finding,)))
    assert text.splitlines()[3:8] == [
        f"Biggest loss: {FINDING_KINDS[kind].title}, 19.0 s, 19.0% of the time",
        "  It happened.",
        f"  Cause: {ROOT_CAUSES['network']}.",
        "  Evidence: One fact. Another.",
        f"  Action: {ACTIONS['exclude_host']} Have the network checked.",
    ]
    assert text.count("It happened.") == 1


def test_a_straggler_of_unknown_cause_leads_with_where_to_look():
    imported([*steps(0, 1, 100), line(100, "END_JOB")])
    finding = Finding("straggler", "id", "It is slow.", rank=3, host="n1", seconds=19)
    text = printed(replace(recorders.summarize("runs/job"), findings=(finding,)))
    assert "Cause: unknown.\n  Action: Look at what sets rank 3 on n1 apart" in text


def test_a_category_leads_when_it_cost_the_most_and_its_advice_is_given_once():
    imported([*sectioned(50, loading=0.5, forward=0.4), line(50, "END_JOB")])
    text = invoke("report", "runs/job").stdout
    assert "Biggest loss: Waiting for data, 25.0 s, 50.0% of the time" in text
    assert text.count("Prefetch") == 1
    assert "Mean step: 500 ms = forward 400 ms (80%) + rest of step 100 ms (20%)." in text


def test_a_healthy_run_gets_no_lead_and_no_empty_advice():
    imported([*steps(0, 1, 100), line(100, "END_JOB")])
    text = invoke("report", "runs/job", "--all").stdout
    assert "Biggest loss" not in text and "dvice" not in text and "Unsaved" not in text


def test_a_dead_run_says_how_much_work_was_never_saved():
    save = [line(60, "START_CHECKPOINT_SAVE"), line(62, "END_CHECKPOINT_SAVE")]
    imported([*steps(0, 1, 60), *save, *steps(62, 61, 100)])
    text = invoke("report", "runs/job").stdout
    assert "Unsaved: 40.0 s of training was never saved since the last checkpoint" in text
    assert "Biggest loss: Crash, 40.0 s" in text


def test_a_window_says_so_and_keeps_the_attempts_numbers():
    imported(restarted())
    text = invoke("report", "runs/job", "--since", T0 + 135, "--until", T0 + 150).stdout
    assert "Window: only 2026-01-01 00:02:15 to 2026-01-01 00:02:30 UTC" in text
    assert "\n2  " in text and "completed" not in text


def test_a_long_name_is_cut_to_the_screen_and_the_numbers_are_not():
    name = "x" * 90
    imported([line(0, "START_CUSTOM_BADPUT_EVENT", name=name), *steps(70, 1, 30)])
    (row,) = [r for r in Text.from_ansi(screen()).plain.splitlines() if r.startswith("custom:")]
    assert len(row) <= 80 and "…" in row and row.endswith("70.0%  1 min 10 s")


@pytest.mark.slow
def test_users_text_stays_text_also_in_an_ascii_locale():
    imported(
        [
            line(0, "START_JOB", host=NASTY, run=NASTY, metadata={"team": NASTY}),
            line(1, "START_CUSTOM_BADPUT_EVENT", name="[red]\x1b[2J"),
            line(9, "FAILURE", details={"type": "[/bold]", "message": NASTY}),
        ]
    )
    assert "\x1b[2J" not in screen() and "custom:[red]\\x1b[2J" in screen()
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for args in (["runs/job"], ["runs"], ["runs", "--group-by", "team"]):
        result = cli("report", *args, env=env)
        assert "[red]\\x1b[2J \\xe9" in result.stdout, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("args", [["report"], ["report", "--json"], ["export"]], ids=str)
def test_a_closed_pipe_is_no_traceback(args):
    imported(restarted())
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "recorders", *args, "runs/job"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert result.stderr == b""


@pytest.mark.slow
def test_json_is_the_python_summary_and_loads_no_heavy_library():
    imported(restarted())
    assert summary() == recorders.summarize("runs/job").to_dict()
    result = python(
        """
        import sys
        from recorders.cli import main
        main(["report", "runs/job", "--json"], standalone_mode=False)
        sys.exit(" ".join({"rich", "jinja2", "plotly", "numpy", "pyarrow"} & set(sys.modules)) or 0)
        """
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_a_training_process_imports_no_library_that_draws():
    result = python(
        """
        import sys
        from recorders import Event, measurement
        with measurement.initialize(run="job", recorder_type="log"):
            measurement.record(Event.START_STEP, 1)
        sys.exit(" ".join({"jinja2", "rich", "plotly"} & set(sys.modules)) or 0)
        """
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_a_running_job_is_reported():
    run_dir = measurement.initialize(run="live").run_dir
    measurement.record(Event.START_STEP, 7)
    eventually(lambda: "running at step 7" in cli("report", run_dir).stdout)


@pytest.mark.parametrize("since", [T0 + 130, "2026-01-01T00:02:10Z", "2026-01-01 01:02:10+01:00"])
def test_since_and_until_cut_the_run(since):
    imported(restarted())
    report = summary("runs/job", "--since", since, "--until", T0 + 150)
    assert (report["elapsed_seconds"], report["goodput"]) == (20, 1)


def test_an_age_counts_back_from_now(monkeypatch):
    imported(restarted())
    monkeypatch.setattr(time, "time", lambda: T0 + 5400 + 160)
    assert summary("runs/job", "--since", "1h30m")["elapsed_seconds"] == 10
    assert "no time was recorded" in invoke("report", "runs/job", "--since", "1m").stdout


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["runs/absent"], "no journal"),
        (["runs/job", "--since", "soon"], "24h"),
        (["runs/job", "--since", "1h", "--until", "2h"], "before"),
        (["runs/job", "--price-per-hour", "nan"], "not an amount"),
        (["runs/job", "--earlier", "1"], "fewer than 1"),
        (["runs", "--group-by", "tema"], "'team'"),
        (["runs", "--html", "page.html"], "one run"),
        (["runs/job", "--html", "runs"], "Cannot write"),
    ],
)
def test_a_mistake_gets_a_message(args, words):
    imported(restarted(metadata={"team": "a"}))
    assert words in invoke("report", *args, status=2).output


def test_rates_give_money_and_throughput():
    imported(restarted())
    rates = "--price-per-hour 3600 --tokens-per-step 1000 --flops-per-token 2 --peak-flops 8000"
    text = invoke("report", "runs/job", *rates.split()).stdout
    assert all(x in text for x in ("1k tokens/s", "MFU 25.0%", "cost 170.00 (50.00 lost)"))


def test_an_earlier_run_under_the_same_name():
    imported([*restarted(), line(900, "START_JOB"), *steps(900, 1, 5), line(905, "END_JOB")])
    assert summary()["elapsed_seconds"] == 5
    assert summary("runs/job", "--earlier", 1)["elapsed_seconds"] == 170


@pytest.fixture
def fleet():
    imported(restarted(metadata={"team": "a", "mesh": {"dp": 2}}), "runs/one")
    imported(steps(0, 1, 30, metadata={"team": "a"}), "runs/two")
    imported(steps(0, 1, 10), "runs/three")
    Path("runs/not-a-run").mkdir()
    Path("runs/future").mkdir()
    Path("runs/future/trainer.0.0-a.journal").write_bytes(
        format.frame(format.HEADER, b'{"format": 999}')
    )


def test_a_parent_gives_a_row_a_run_and_names_one_that_is_unreadable(fleet):
    result = invoke("report", "runs")
    rows = [row.split()[:2] for row in result.stdout.splitlines()[1:]]
    assert rows == [["one", "70.6%"], ["three", "100.0%"], ["two", "100.0%"]]
    assert "future" in result.stderr
    listed = summary("runs")
    assert listed["runs"][0] == summary("runs/one") and len(listed["unreadable"]) == 1


def test_groups_weigh_runs_by_their_time(fleet):
    groups = summary("runs", "--group-by", "team")["groups"]
    assert [(g["value"], g["runs"], g["goodput"]) for g in groups] == [
        ("a", ["one", "two"], 150 / 200),
        (None, ["three"], 1),
    ]
    assert summary("runs", "--group-by", "mesh.dp")["groups"][0]["value"] == "2"
    assert "75.0%" in invoke("report", "runs", "--group-by", "team").stdout


def test_groups_also_weigh_runs_by_their_accelerator_hours():
    for name, size, idle in (("small", 1, 0), ("large", 9, 50)):
        start = line(0, "START_JOB", world_size=size, metadata={"team": "a"})
        imported([start, *steps(idle, 1, 100 - idle), line(100, "END_JOB")], f"runs/{name}")
    (group,) = summary("runs", "--group-by", "team")["groups"]
    assert (group["goodput"], group["accelerator_goodput"]) == (0.75, pytest.approx(0.55))
    row = invoke("report", "runs", "--group-by", "team").stdout.splitlines()[1]
    assert row.split()[:3] == ["a", "75.0%", "55.0%"]


def test_progress_shows_on_a_terminal_only(monkeypatch, capsys):
    monkeypatch.setattr(_io, "_BAR_DELAY_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    with _io.progress("Reading") as advance:
        advance(1, 2)
    assert capsys.readouterr() == ("", "")
    ours, theirs = pty.openpty()
    with open(theirs, "w") as terminal, open(ours, "rb", buffering=0) as shown:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", terminal)
            with _io.progress("Reading") as advance:
                advance(1, 2)
        eventually(lambda: b"50%" in shown.read(65536))
