"""`recorders fleet`, on imported runs whose figures are known."""

import json
import shutil
from pathlib import Path

import duckdb
import pytest

from tests.support.jsonl_runs import NASTY, T0, imported, invoke, line, steps

DAY = 86400
ECC = {"type": "RuntimeError", "message": "CUDA error: uncorrectable ECC error encountered"}
BUG = {"type": "KeyError", "message": "'label'"}
RATE = ("--accelerators-per-rank", 3600)


def add_run(name, day, host, error=None, **metadata):
    """Sixty seconds of steps. With an error, 30 s of downtime and 10 s of redone steps more."""
    start = day * DAY
    lines = [line(start, "START_JOB", host=host, metadata=metadata), *steps(start, 1, 40)]
    if error:
        lines += [
            line(start + 40, "FAILURE", details=error),
            line(start + 70, "START_JOB", host="spare"),
            *steps(start + 70, 31, 60),
            line(start + 100, "END_JOB"),
        ]
    else:
        lines += [*steps(start + 40, 41, 60), line(start + 60, "END_JOB")]
    imported(lines, f"runs/{name}")


@pytest.fixture
def runs():
    """Each second is one accelerator-hour at `RATE`. `T0` is a Thursday."""
    add_run("ecc-1", 0, "bad", ECC, team="vision")
    add_run("ecc-2", 2, "bad", ECC, team="vision")
    add_run("bug-1", 4, "good", BUG, team=NASTY)
    add_run("bug-2", 5, "good", BUG, team=NASTY)
    add_run("healthy", 6, "good")


def fleet(*args):
    return json.loads(invoke("fleet", "runs", "--json", *RATE, *args).stdout)


def test_totals_causes_and_failure_rates(runs):
    found = fleet()
    assert (found["runs"], found["accelerator_hours"]) == (5, pytest.approx(460))
    assert found["goodput"] == found["effective_goodput"] == pytest.approx(300 / 460)
    causes = {c["root_cause"]: (c["incidents"], c["accelerator_hours"]) for c in found["causes"]}
    assert causes == {"gpu_hardware": (2, 80), "user_code": (2, 80)}
    assert found["failures"] == {"hardware": 2, "bugs": 2, "preemptions": 0, "other": 0}
    assert found["failures_per_1000_accelerator_hours"]["bugs"] == pytest.approx(2 / 0.46)
    assert (found["downtime_accelerator_hours"], found["queue_accelerator_hours"]) == (120, None)


def test_a_host_is_a_suspect_for_its_own_faults_and_not_for_bugs(runs):
    hosts = {h["host"]: (h["failures"], h["suspect"], h["hours"]) for h in fleet()["hosts"]}
    assert hosts == {
        "bad": (2, True, pytest.approx(80 / 3600)),
        "good": (0, False, pytest.approx(140 / 3600)),
        "spare": (0, False, pytest.approx(120 / 3600)),
    }
    assert invoke("fleet", "runs", "--suspects").stdout == "bad\n"


def test_runs_in_folders_count_once_and_hidden_ones_do_not():
    for name in ("base", "vision/base", "speech/2026/base", ".trash/base", ".old"):
        add_run(name, 0, "good")
    Path("runs/latest").symlink_to("vision/base")
    Path("runs/vision/loop").symlink_to("..")
    assert fleet("--parquet", "tables")["accelerator_hours"] == pytest.approx(180)
    names = duckdb.sql("SELECT run FROM 'tables/runs.parquet' ORDER BY run").fetchall()
    assert names == [("base",), ("speech/2026/base",), ("vision/base",)]


def test_a_report_on_a_directory_has_the_runs_in_its_folders_too():
    for name in ("base", "vision/base", "speech/2026/base", ".trash/base", ".old", "a/.old"):
        add_run(name, 0, "good")
    Path("runs/latest").symlink_to("vision/base")
    Path("runs/vision/loop").symlink_to("..")
    runs = json.loads(invoke("report", "runs", "--json").stdout)["runs"]
    assert sorted(run["run"] for run in runs) == [".old", "base", "speech/2026/base", "vision/base"]


@pytest.mark.parametrize("command", ["report", "fleet", "compact"])
def test_a_link_that_loops_hides_no_run(command):
    add_run("vision/base", 0, "good")
    for folder in ("runs", "runs/vision", "runs/vision/base"):
        Path(folder, "self").symlink_to("self")
    result = invoke(command, "runs")
    assert ("1 run" if command == "fleet" else "vision/base") in result.stdout
    assert "Left out" not in result.stderr


def test_one_run_is_a_fleet_too_and_is_not_searched():
    add_run("base", 0, "good")
    add_run("base/copy", 1, "other")
    hosts = json.loads(invoke("fleet", "runs/base", "--json").stdout)["hosts"]
    assert [host["host"] for host in hosts] == ["good"]


def test_a_report_on_a_directory_gives_no_figure_for_a_journal_of_garbage():
    add_run("base", 0, "good")
    (journal,) = Path("runs/base").glob("*.journal")
    journal.write_text("garbage" * 50)
    result = invoke("report", "runs")
    assert result.stdout.splitlines()[1].split() == ["base", "-", "0", "s", "0", "unknown", "-"]
    assert result.stderr.startswith("Warning: base: ") and "damaged" in result.stderr


def test_every_run_that_used_a_name_counts_with_its_own_labels():
    for day, team in enumerate(("a", "b", "c")):
        start = day * DAY
        lines = [line(start, "START_JOB", metadata={"team": team}), *steps(start, 1, 60)]
        imported([*lines, line(start + 60, "END_JOB")], f"parts/{team}")
        shutil.copytree(f"parts/{team}", "runs/nightly", dirs_exist_ok=True)

    def hours(*options):
        groups = fleet("--group-by", "team", *options)["groups"]["team"]
        return {group["value"]: round(group["accelerator_hours"]) for group in groups}

    assert hours() == {"a": 60, "b": 60, "c": 60}
    assert hours("--since", T0 + 20) == {"a": 40, "b": 60, "c": 60}
    assert hours("--since", T0 + DAY + 30) == {"b": 30, "c": 60}
    assert hours("--until", T0 + DAY + 10) == {"a": 60, "b": 10}


def test_the_terminal_shows_the_latest_weeks():
    for week in range(13):
        imported([line(week * 7 * DAY, "START_JOB"), *steps(week * 7 * DAY, 1, 1)], f"runs/{week}")
    shown = invoke("fleet", "runs").stdout
    assert "2026-03-23" in shown and "2025-12-29" not in shown


def test_groups_by_a_metadata_key_and_by_week(runs):
    groups = fleet("--group-by", "team")["groups"]
    by_team = {group["value"]: group["goodput"] for group in groups["team"]}
    assert by_team == pytest.approx({"vision": 0.6, NASTY: 0.6, None: 1})
    weeks = [(group["value"], group["runs"]) for group in groups["week"]]
    assert weeks == [("2025-12-29", 2), ("2026-01-05", 3)]
    assert "Did you mean 'team'" in invoke("fleet", "runs", "--group-by", "taem", status=2).output


def test_a_run_that_crosses_a_week_is_shared_between_the_two():
    add_run("overnight", 4 - 15 / DAY, "n1")
    hours = [group["accelerator_hours"] for group in fleet()["groups"]["week"]]
    assert hours == pytest.approx([15, 45])


def test_a_large_run_weighs_more_than_a_small_one():
    add_run("small", 0, "n1")
    lines = [line(0, "START_JOB"), line(0, "CAPACITY", details={"accelerators": 9})]
    imported([*lines, *steps(30, 1, 30), line(60, "END_JOB")], "runs/large")
    found = json.loads(invoke("fleet", "runs", "--json").stdout)
    assert found["goodput"] == pytest.approx((60 + 9 * 30) / (60 + 9 * 60))


def test_a_window_and_an_excluded_interval_leave_time_out(runs):
    assert fleet("--since", T0 + 3 * DAY)["runs"] == 3
    assert fleet("--since", T0 + 30 * DAY)["runs"] == 0
    found = fleet("--exclude", T0 + 40, T0 + 70)
    assert found["accelerator_hours"] == pytest.approx(430)
    assert found["downtime_accelerator_hours"] == pytest.approx(90)
    # The incident that began in the excluded interval is left out with it.
    assert found["failures"]["hardware"] == found["causes"][1]["incidents"] == 1


def test_a_report_leaves_an_excluded_interval_out_and_says_so(runs):
    arguments = ("report", "runs/ecc-1", "--exclude", T0 + 40, T0 + 70)
    found = json.loads(invoke(*arguments, "--json").stdout)
    assert (found["elapsed_seconds"], found["excluded_seconds"]) == (70, 30)
    assert found["goodput"] == 60 / 70
    assert "less 30.0 s that were excluded" in invoke(*arguments).stdout
    assert "before END" in invoke("report", "runs/ecc-1", "--exclude", "1h", "2h", status=2).output


def test_the_terminal_and_the_page_lead_with_the_answer_and_keep_text_as_text(runs):
    printed = invoke("fleet", "runs", *RATE, "--group-by", "team", "--html", "fleet.html").stdout
    page = Path("fleet.html").read_text()
    for text in (printed, page):
        assert "5 runs used 460 accelerator-hours, and 65.2% of those were productive." in text
        assert "Drain and check bad." in text and "2 separate faults in 2 runs" in text
        assert "\x1b[2J" not in text
    assert "<img src=x" not in page and "&lt;img src=x" in page


def test_duckdb_joins_the_parquet_tables(runs):
    invoke("fleet", "runs", *RATE, "--parquet", "tables")
    query = """
        SELECT labels['team'], host, sum(incidents.accelerator_hours)
        FROM 'tables/incidents.parquet' incidents JOIN 'tables/runs.parquet' USING (run)
        WHERE root_cause = 'gpu_hardware' GROUP BY ALL
    """
    assert duckdb.sql(query).fetchall() == [("vision", "bad", 80)]
    counts = [
        duckdb.sql(f"SELECT count(*) FROM 'tables/{name}.parquet'").fetchall()[0][0]
        for name in ("runs", "attempts", "incidents", "host_hours")
    ]
    assert counts == [5, 9, 4, 9]


def test_queue_wait_is_apart_from_downtime_where_slurm_tells_it(monkeypatch):
    monkeypatch.setattr("recorders.runs.fleet.queue_period", lambda *_: (T0 + 45, T0 + 65))
    add_run("queued", 0, "n1", ECC)
    found = fleet()
    assert (found["queue_accelerator_hours"], found["downtime_accelerator_hours"]) == (20, 10)


def test_a_directory_without_runs_is_refused_with_the_fix():
    Path("empty").mkdir()
    assert "directory that holds the runs" in invoke("fleet", "empty", status=2).output
