"""A format-1 run with capacity, readings and a state of revision 4. Never make it again."""

import recorders
from tests.support import ROOT

RUN = ROOT / "tests/fixtures/journal-v1-elastic"


def test_a_released_journal_of_an_elastic_job_opens_whole():
    summary = recorders.summarize(RUN)
    assert {name: spent_ns for name, spent_ns in summary.nanoseconds.items() if spent_ns} == {
        "productive": 1005042717,
        "program_startup": 12533,
        "wasted_progress": 400724321,
        "other": 2237387,
        "custom:elastic_reinit": 206842016,
    }
    assert (summary.outcome, summary.kept_steps, summary.redone_steps) == ("completed", 10, 4)
    assert summary.capacity == {"accelerators": 4, "slices": 1, "total_slices": 2}
    assert summary.readings == {"fan_rpm": {"fan0": 4200}}
    assert summary.warnings == ("The hook cannot tell.",)
    assert summary.values == {"loss": 0.6, "tokens": 100}
    assert len(list(recorders.read_entries(RUN))) == 38
