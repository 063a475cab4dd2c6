"""A run that the first release wrote. Every later one must read it: never make it again."""

import pytest

import recorders
from recorders import Event
from recorders.journal import format
from tests.support import ROOT

RUN = ROOT / "tests/fixtures/journal-v1"
EPOCH = 1_767_225_600


@pytest.mark.parametrize("rollups", ["used", "ignored"])
def test_its_summary(rollups, monkeypatch):
    if rollups == "ignored":
        monkeypatch.setattr(format, "ROLLUP_VERSION", -1)
    summary = recorders.summarize(RUN)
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


def test_its_entries():
    entries = [entry for _, entry in recorders.read_entries(RUN)]
    ends = [(e.step, e.values["loss"]) for e in entries if e.event is Event.END_STEP]
    assert ends == [(step, 6 / step) for step in (*range(1, 11), *range(6, 13))]
    assert len(entries) == 117 and entries[-1].time == EPOCH + 84
    assert entries[-5].values == {"loss": 0.5, "accuracy": 0.75}
