"""`recorders compact --drop-before` keeps what a run came to, and is frank about the rest."""

import json
import shutil
from pathlib import Path

import pytest
from pytest import approx

import recorders
from recorders import Event, JournalError, measurement
from recorders.analysis.timeline import state, timeline
from recorders.analysis.timeline.dropped import ESTIMATED_WARNING
from recorders.journal import dropped, format
from recorders.journal.stores import open_store
from recorders.report.html.series import read_series
from recorders.runs import drop_events
from recorders.runs.run import Run
from tests.compatibility.frames import rewrite_rollups
from tests.support import digested_runs, eventually
from tests.support.compacted_runs import (
    attempt,
    compact,
    contents,
    journal,
    killed_at_each_step,
    stored,
    summary,
    write,
)
from tests.support.jsonl_runs import invoke
from tests.support.scripted import EPOCH_SECONDS

pytestmark = pytest.mark.slow

RUN = "runs/job"
#: It has a rollup about every 280 steps.
SCRIPT = attempt(range(1300), is_killed=True)
NAME, DATA = journal(SCRIPT)
ALL = ("--drop-before", EPOCH_SECONDS + 10**6)
#: From the middle of the third stretch between rollups.
WINDOW = (EPOCH_SECONDS + 750, None)


def events(run_dir=RUN):
    return [entry for _, entry in recorders.read_entries(run_dir)]


def test_only_events_before_the_time_go_and_a_gap_counts_them():
    before = events(write(RUN, SCRIPT))
    expected = summary(RUN)
    result = compact(RUN, "--drop-before", EPOCH_SECONDS + 1000)
    after = events()
    gaps = [entry for entry in after if entry.event is Event.GAP]
    assert summary(RUN) == expected
    assert sum(gap.details["events"] for gap in gaps) == result["dropped_events"] > 3000
    assert len(after) - len(gaps) + result["dropped_events"] == len(before)
    recent = [entry for entry in before if entry.time >= EPOCH_SECONDS + 1000]
    assert after[-len(recent) :] == recent


def test_it_says_what_will_go_and_a_dry_run_changes_nothing():
    write(RUN, SCRIPT)
    said = invoke("compact", RUN, *ALL, "--dry-run").stdout
    assert stored(RUN) == {NAME: len(DATA)}
    count = f"{compact(RUN, *ALL)['dropped_events']:,}"
    assert f"job: would drop {count} events from 1 journal, up to 2026-01-01 00:20" in said


def test_dropping_in_two_goes_keeps_as_much_as_in_one():
    compact(write("once/job", SCRIPT), *ALL)
    compact(write(RUN, SCRIPT), "--drop-before", EPOCH_SECONDS + 700)
    assert compact(RUN, *ALL)["dropped_events"]
    assert contents(RUN) == contents("once/job")
    assert "no event can be dropped" in invoke("compact", RUN, *ALL).stdout


@pytest.mark.parametrize("seed", [1, 2, 4, 8])
def test_runs_with_faults_keep_their_summaries_with_and_without_digests(seed, monkeypatch):
    digested_runs.shrink_limits(monkeypatch)
    digested_runs.set_reader_clock(monkeypatch, digested_runs.random_run(RUN, seed))
    expected = summary(RUN)
    assert expected["findings"] and compact(RUN, *ALL)["dropped_events"] > 1000
    assert summary(RUN) == recorders.summarize(RUN, read_all=True).to_dict() == expected


def test_a_drop_that_would_change_the_summary_is_refused(monkeypatch):
    write(RUN, SCRIPT)
    monkeypatch.setattr(drop_events, "_results", lambda _: object())
    result = compact(RUN, *ALL, status=1)
    assert "would have changed" in result["errors"][0] and contents(RUN) == {NAME: DATA}


def test_a_window_that_is_cut_among_dropped_events_says_that_it_is_estimated():
    write(RUN, SCRIPT)
    recent = (EPOCH_SECONDS + 1350, None)
    exact = recorders.summarize(RUN, *WINDOW)
    expected = summary(RUN, *recent)
    watched = Run(RUN).refresh()
    compact(RUN, *ALL)
    assert summary(RUN, *recent) == expected
    for estimate in (recorders.summarize(RUN, *WINDOW), watched.summary(*WINDOW)):
        assert estimate.warnings == (*exact.warnings, ESTIMATED_WARNING)
        assert estimate.elapsed_seconds == exact.elapsed_seconds
        assert estimate.goodput == approx(exact.goodput, abs=0.002)


def test_a_comparison_is_exact_by_attempt_and_says_where_it_is_not():
    write(RUN, SCRIPT, attempt(range(1300, 2200), start_s=2000))
    by_attempt = ("compare", RUN, "--attempts", 1, 2, "--json")
    expected = invoke(*by_attempt).stdout
    compact(RUN, *ALL)
    assert invoke(*by_attempt).stdout == expected
    split = json.loads(invoke("compare", RUN, "--split", WINDOW[0], "--json").stdout)
    assert sum("estimates" in note for note in split["notes"]) == 2


def test_a_fleet_report_is_exact_by_week_and_says_where_it_is_not():
    monday_s = 4 * 86400
    write(RUN, attempt(range(1300), start_s=monday_s - 750))
    expected = invoke("fleet", "runs", "--json")
    assert compact(RUN, *ALL)["dropped_events"]
    assert invoke("fleet", "runs", "--json").output == expected.output
    assert "2025-12-29" in expected.stdout and "2026-01-05" in expected.stdout
    assert "estimate" in invoke("fleet", "runs", "--since", EPOCH_SECONDS + monday_s - 300).stderr


def test_exports_warn_and_a_trace_has_no_span_across_the_gap():
    compact(write(RUN, SCRIPT), *ALL)
    for kind in ("jsonl", "trace"):
        result = invoke("export", RUN, "--format", kind)
        assert "has dropped" in result.stderr
    spans = [item for item in json.loads(result.stdout)["traceEvents"] if "dur" in item]
    assert max(item["dur"] for item in spans if not item["name"].startswith("attempt")) < 2e6


def test_an_import_does_not_overwrite_the_totals_of_dropped_events():
    invoke("export", write("first/job", SCRIPT), "-o", "all.jsonl")
    invoke("import", "all.jsonl", "--into", RUN)
    assert compact(RUN, *ALL)["dropped_events"]
    expected = contents(RUN)
    assert "cannot be merged" in invoke("import", "all.jsonl", "--into", RUN, status=2).output
    assert contents(RUN) == expected


def test_the_charts_keep_their_counts_and_extremes_and_every_later_step():
    write(RUN, attempt(range(1100), slow=[500]))

    def charts():
        run = Run(RUN).refresh()
        steps, values = read_series(run, run.summary(), lambda *_: None)
        return [series.lines[0] for series in (steps, values["loss"])]

    before = charts()
    assert compact(RUN, *ALL)["dropped_events"]
    for old, new in zip(before, charts(), strict=True):
        assert sum(point.samples for point in new) == len(old) == 1100
        assert min(point.low for point in new) == approx(min(point.low for point in old), 1e-5)
        assert max(point.high for point in new) == approx(max(point.high for point in old), 1e-5)
        assert new[-200:] == old[-200:] and len(new) < len(old)
    assert max(charts()[0], key=lambda point: point.high).step == 500


def test_a_run_that_resumes_from_a_dropped_step_is_accounted_exactly():
    later = attempt(range(700, 900), start_s=2000)
    expected = summary(write("whole/job", SCRIPT, later))
    compact(write(RUN, SCRIPT), *ALL)
    assert summary(write(RUN, later)) == expected and expected["redone_steps"]


def test_a_real_job_resumes_on_a_run_whose_events_were_dropped():
    compact(write(RUN, SCRIPT), *ALL)
    with measurement.initialize(run="job") as running:
        measurement.record(Event.START_STEP, 700)
        eventually(lambda: running.summary().whole_run)
    assert running.summary().kept_steps == recorders.summarize(RUN).kept_steps == 701


def test_stretches_with_damage_or_unknown_frames_stay_and_those_after_them_go():
    rollups = [frame.end for frame in format.frames(DATA) if frame.kind == format.ROLLUP]
    unknown = format.frame(format.MAGIC + b"?", b"from a later release")
    data = DATA[: rollups[0] + 50] + b"rot" + DATA[rollups[0] + 53 : rollups[1]] + unknown
    open_store(RUN).create(NAME, data + DATA[rollups[1] :])
    expected = summary(RUN)
    assert compact(RUN, *ALL)["dropped_events"] and summary(RUN) == expected
    assert b"rot" in contents(RUN)[NAME] and unknown in contents(RUN)[NAME]


def test_rollups_that_this_release_would_not_trust_are_made_again():
    write(RUN, SCRIPT)
    expected = summary(RUN)

    def of_first_release(rollup):
        old = {**json.loads(rollup.state), "revision": 1}
        old["attempts"][0]["loss_tracks"] = {}
        return rollup._replace(state=json.dumps(old).encode())

    rewrite_rollups(Path(RUN, NAME), of_first_release)
    assert compact(RUN, *ALL)["dropped_events"] and summary(RUN) == expected


def test_a_release_with_new_rules_still_opens_what_was_kept(monkeypatch):
    expected = summary(write(RUN, SCRIPT))
    compact(RUN, *ALL)

    def refuse(*_, **__):
        raise ValueError("today's rules need the records")

    for module in (state, dropped):
        monkeypatch.setattr(module, "REVISION", state.REVISION + (module is state))
    monkeypatch.setattr(state, "_migrate", refuse)
    assert Run(RUN).refresh().summary().to_dict() == expected


def test_an_earlier_release_refuses_totals_that_it_cannot_read(monkeypatch):
    compact(write(RUN, SCRIPT), *ALL)
    for module in (state, dropped):
        monkeypatch.setattr(module, "REVISION", 3)
    with pytest.raises(JournalError, match="Upgrade recorders"):
        Run(RUN).refresh()


def test_sigkill_at_any_step_of_a_drop_leaves_the_summary_whole(monkeypatch):
    monkeypatch.setattr(timeline, "ROLLUP_RECORDS", 300)
    expected = summary(write(RUN, attempt(range(180))))
    compact(RUN)
    shutil.copytree(RUN, "done/job")
    assert compact("done/job", *ALL)["dropped_events"]
    copies = killed_at_each_step(RUN, "copies", drop_before_s=10**6)
    assert len(copies) > 5
    for copy in copies:
        assert summary(copy) == expected
        compact(copy, *ALL)
        assert contents(copy) == contents("done/job") and len(stored(copy)) == 2
