"""The catalogue of metrics, and the cleaning of names."""

import re
import runpy
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from recorders import Finding, Update, metrics
from recorders.backends.labels import LabelNamer, label_value
from tests.backends.updates import JOB, step_times, summary
from tests.support import ROOT


def labels(metadata, limit=30, **options):
    counts = []
    update = Update(
        (), summary(), replace(JOB, metadata=metadata), count=lambda *a: counts.append(a)
    )
    names = LabelNamer("mine", **options)
    first = names.metadata(update, limit=limit)
    assert names.metadata(update, limit=limit) == first
    return first, counts


def test_the_table_in_the_docs_is_current():
    tool = runpy.run_path(str(ROOT / "tools" / "metrics_table.py"))
    page = tool["PAGE"].read_text()
    assert tool["with_current_table"](page) == page, "run: python tools/metrics_table.py"


def test_only_a_leader_that_knows_the_whole_run_publishes_its_totals():
    def scopes(job, **fields):
        return {sample.metric.scope for sample in metrics.samples(summary(**fields), job)}

    assert scopes(JOB) == {"run", "process"}
    assert scopes(JOB, whole_run=False) == {"process"}
    assert scopes(replace(JOB, rank=1, leader=False)) == {"process"}


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from([0.0999, 0.1001, 5.0, 1e4]), st.integers(0, 9))))
def test_histogram_counts_never_fall_when_a_bucket_drifts_over_a_bound(readings):
    histogram, steps = metrics.StepHistogram(), 0
    before = histogram.read(summary(process_step_time=step_times()))
    for mean, added in readings:
        steps += added
        counts = histogram.read(summary(process_step_time=step_times((mean, steps))))
        assert sum(counts) == steps
        assert all(now >= then for now, then in zip(counts, before, strict=True))
        before = counts


def test_histogram_counts_are_the_summarys_when_nothing_drifts():
    histogram = metrics.StepHistogram()
    for buckets in ([(0.75, 5)], [(0.01, 1), (0.75, 9), (3, 2)], [(0.2, 1)]):
        times = step_times(*buckets)
        counts = histogram.read(summary(process_step_time=times))
        assert counts == times.counts(metrics.STEP_SECONDS_BOUNDS)


def test_names_that_collide_are_both_kept_and_reported_once(caplog):
    found, counts = labels({"a.b": 1, "a_b": 2})
    assert found.pop("a_b") == "2"
    assert list(found.values()) == ["1"]
    assert counts == [("renamed_labels", 1)]
    [warning] = caplog.messages
    assert "'a.b'" in warning and "'a_b'" in warning


def test_metadata_over_the_limit_is_reported_once(caplog):
    found, counts = labels({"a": True, "b": {"c": [1]}, "d": 1, "e": 2, "f": None}, limit=2)
    assert found == {"a": "true", "b_c": "[1]"}
    assert counts == [("dropped_labels", 2)]
    assert len(caplog.messages) == 1


@settings(derandomize=True, deadline=None)
@given(st.sets(st.text("aA._/é1 \ud800", max_size=14), max_size=20))
def test_any_keys_become_distinct_valid_labels(keys):
    found, _ = labels(dict.fromkeys(keys, 1), max_bytes=10, reserved={"a"})
    assert len(found) == len(keys) and "a" not in found
    assert all(re.fullmatch("[a-z][a-z0-9_]{0,9}", key) for key in found)


def test_values_are_cut_at_whole_characters():
    assert label_value("é" * 9, 5) == "éé"
    assert label_value("\ud800") == "\\ud800"


def readings(name, **fields):
    found = metrics.samples(summary(**fields), JOB)
    return {tuple(s.labels.values()): s.value for s in found if s.metric.name == name}


def test_exactly_one_outcome_is_set():
    outcomes = readings("outcome", outcome="killed")
    assert (outcomes[("killed",)], sum(outcomes.values()), len(outcomes)) == (1, 1, 5)


def test_findings_are_counted_by_cause_and_culprit_with_a_bounded_number_of_hosts():
    bad = Finding("crash", "c", "", host="bad", root_cause="gpu_hardware")
    others = [Finding("hang", "h", "", host=f"n{n}") for n in range(200)]
    found = readings("findings_by_cause", findings=(*others, bad, bad))
    assert found["crash", "gpu_hardware", "bad"] == 2
    assert (len(found), sum(found.values())) == (51, 202)
