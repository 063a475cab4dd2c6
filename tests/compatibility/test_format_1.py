"""A run that the first release wrote. Every later one must read it: never make it again."""

import json
import shutil

import pytest

import recorders
from recorders import Event
from tests.compatibility.frames import read_rollups, rewrite_rollups, rollups_of
from tests.support import ROOT

RUN = ROOT / "tests/fixtures/journal-v1"
EPOCH = 1_767_225_600


def copy_run(run, destination, change):
    """Returns a copy of the run in which each rollup is `change(rollup)`."""
    shutil.copytree(run, destination)
    for journal in destination.glob("*.journal"):
        rewrite_rollups(journal, change)
    return destination


def with_marker(rollup):
    """Adds a counter that no record accounts for: a summary has it only from the rollup."""
    state = json.loads(rollup.state)
    state["counters"]["adopted_rollups"] = 1
    return rollup._replace(state=json.dumps(state).encode())


@pytest.mark.parametrize("rollups", ["used", "ignored"])
def test_a_format_1_run_gives_the_same_summary(rollups, tmp_path):
    run = RUN
    if rollups == "ignored":
        run = copy_run(RUN, tmp_path / RUN.name, lambda rollup: rollup._replace(version=0))
    # Rollups are rightly ignored once this release writes those of a later version.
    written = rollups_of([{"time": EPOCH, "event": "START_JOB"}], tmp_path / "new")[0].version
    stored = [rollup for file in run.glob("*.journal") for rollup in read_rollups(file)]
    usable = [rollup for rollup in stored if rollup.version == written]
    assert len(stored) == 2 and len(usable) == (2 if (rollups, written) == ("used", 1) else 0)
    marked = copy_run(run, tmp_path / "marked", with_marker)
    assert recorders.summarize(marked).counters.get("adopted_rollups", 0) == len(usable)

    summary = recorders.summarize(run)
    assert (summary.run, summary.metadata) == ("journal-v1", {"team": "fixtures"})
    assert {name: seconds for name, seconds in summary.seconds.items() if seconds} == {
        "productive": 24,
        "training_preparation": 4,
        "data_loading": 8.5,
        "checkpoint_save": 3,
        "checkpoint_restore": 2,
        "custom:sdc_check": 1.5,
        "wasted_progress": 11,
        "restart": 30,
    }
    assert (summary.elapsed_seconds, summary.goodput) == (84, 24 / 84)
    assert [
        (a.start - EPOCH, a.end - EPOCH, a.first_step, a.last_step, a.outcome, a.host)
        for a in summary.attempts
    ] == [(0, 33, 1, 11, "killed", "node-a"), (63, 84, 6, 12, "failed", "node-b")]
    assert (summary.kept_steps, summary.redone_steps, summary.step_time.p50) == (12, 6, 2)
    assert summary.values == {"loss": 0.5, "accuracy": 0.75}
    assert summary.section_seconds == {"forward": 12.75}
    assert summary.throughput["tokens_per_second"] == 500
    assert summary.windows[0].goodput == 14 / 30
    assert summary.counters == {"dropped_values": 2} and len(summary.warnings) == 1
    killed, failed = summary.findings
    assert (killed.kind, killed.host, killed.step) == ("crash", "node-a", 11)
    assert (failed.phase, failed.details["message"]) == ("sdc_check", "checksum mismatch")


def test_a_format_1_run_gives_the_same_entries():
    entries = [entry for _, entry in recorders.read_entries(RUN)]
    ends = [(e.step, e.values["loss"]) for e in entries if e.event is Event.END_STEP]
    assert ends == [(step, 6 / step) for step in (*range(1, 11), *range(6, 13))]
    assert len(entries) == 117 and entries[-1].time == EPOCH + 84
    assert entries[-5].values == {"loss": 0.5, "accuracy": 0.75}
