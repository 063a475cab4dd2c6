"""A service that refuses, fails, hangs or throttles."""

import socket
import time
from collections import Counter
from dataclasses import replace

import pytest
from google.api_core.exceptions import InternalServerError
from google.cloud.monitoring_v3 import CreateTimeSeriesRequest, CreateTimeSeriesSummary
from google.protobuf.any_pb2 import Any

from recorders import RecordersError
from recorders.backends.cloud_monitoring.client import _write_error
from recorders.gcp import CloudMonitoringRecorder
from tests.backends.cloud_monitoring.updates import LEADER, update


@pytest.fixture
def recorder(emulator):
    recorder = CloudMonitoringRecorder(emulator=emulator.address, project="p-1")
    yield recorder
    recorder.close()


@pytest.mark.parametrize(
    ("denied", "arrives"),
    [
        ("compute.googleapis.com/workload/", ["goodput_ratio", "workload_process/heartbeat"]),
        ("compute.googleapis.com/workload_process/", ["goodput_ratio", "goodput_time"]),
        ("custom.", ["goodput_time", "workload_process/heartbeat"]),
    ],
)
def test_a_refusal_of_one_family_does_not_stop_another(recorder, emulator, denied, arrives):
    emulator.fail("PERMISSION_DENIED", only=denied)
    with pytest.raises(RecordersError, match="PERMISSION_DENIED"):
        recorder.export(update())
    assert all(emulator.latest(name) for name in arrives)


@pytest.mark.parametrize(
    ("code", "text", "fix"),
    [
        ("PERMISSION_DENIED", "Permission denied", "roles/monitoring.metricWriter on project p-1"),
        ("PERMISSION_DENIED", "API has not been used in project", "gcloud services enable"),
        ("PERMISSION_DENIED", "requires billing to be enabled", "Enable billing"),
        ("PERMISSION_DENIED", "insufficient authentication scopes", "access scope"),
        ("UNAUTHENTICATED", "invalid credentials", "application-default login"),
        ("NOT_FOUND", "no such project", "option project="),
        ("NOT_FOUND", "Unrecognized region or location.", "option zone="),
        ("RESOURCE_EXHAUSTED", "Quota exceeded", "Raise interval_seconds"),
    ],
)
def test_a_fault_in_the_setup_gives_one_message_with_the_fix(recorder, emulator, code, text, fix):
    emulator.fail(code, text)
    with pytest.raises(RecordersError) as raised:
        recorder.export(update(final=True))
    assert str(raised.value).count(fix) == 1
    assert emulator.requests == 3


def test_a_partial_failure_is_counted_and_never_sent_again(emulator, clock, tmp_path, monkeypatch):
    CloudMonitoringRecorder(emulator=emulator.address, workload=False).export(update())
    taken, counts = len(emulator.series()), Counter()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    rival = CloudMonitoringRecorder(emulator=emulator.address, workload=False)
    clock.now += 1
    with pytest.raises(RecordersError, match="more frequently"):
        rival.export(update(values={"loss": 2.0}, counts=counts, final=True))
    assert counts == {"refused_points": taken}
    assert (emulator.requests, emulator.latest("value")) == (2, 2.0)


def test_a_very_long_error_is_read_and_shortened(recorder, emulator):
    emulator.fail("INVALID_ARGUMENT", "x" * 50_000 + "\x1b[2J")
    with pytest.raises(RecordersError, match=r"INVALID_ARGUMENT.*\\x1b") as raised:
        recorder.export(update())
    assert len(str(raised.value)) < 600


def test_an_export_that_writes_nothing_does_not_pass_for_a_recovery(clock, recorder, emulator):
    emulator.throttle(0)
    for _ in range(2):
        with pytest.raises(RecordersError, match="RESOURCE_EXHAUSTED"):
            recorder.export(update())
        clock.now += 1
    assert emulator.requests == 3
    emulator.recover()
    clock.now += 10
    recorder.export(update(seconds={"productive": 90.0}))
    assert [point.value for point in emulator.series("goodput_time")[0].points] == [90]


@pytest.mark.parametrize("code", ["UNAVAILABLE", "INTERNAL", "ABORTED", "DEADLINE_EXCEEDED"])
def test_only_the_final_values_are_sent_again(clock, recorder, emulator, code):
    counts = Counter()
    emulator.fail(code, times=1)
    with pytest.raises(RecordersError, match=code):
        recorder.export(update(counts=counts))
    assert emulator.requests == 3 and list(counts) == ["unsent_points"]
    emulator.fail(code, times=4)
    recorder.export(update(final=True, deadline=clock.now + 10))
    assert emulator.latest("goodput_time") == 80
    assert emulator.refusals == [] and 3 <= clock.slept < 4


def test_a_service_that_was_never_there_does_not_hold_up_the_exit(clock):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        recorder = CloudMonitoringRecorder(emulator=f"127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(RecordersError, match="UNAVAILABLE"):
            recorder.export(update(final=True, deadline=clock.now + 10))
    assert clock.slept == 0


@pytest.mark.slow
def test_a_hanging_family_leaves_time_for_the_others(recorder, emulator):
    emulator.hang(only="compute.googleapis.com/workload/")
    deadline = time.monotonic() + 3
    with pytest.raises(RecordersError, match="workload metrics: DEADLINE_EXCEEDED"):
        recorder.export(update(final=True, deadline=deadline))
    assert emulator.latest("goodput_ratio") == 0.8
    assert time.monotonic() < deadline + 5


def test_metadata_gives_way_when_earlier_jobs_used_up_the_label_keys(clock, emulator, caplog):
    first, second = (
        replace(LEADER, run=run, metadata={f"{run}{n}": n for n in range(20)}) for run in "ab"
    )
    CloudMonitoringRecorder(emulator=emulator.address).export(update(first))
    recorder = CloudMonitoringRecorder(emulator=emulator.address)
    with pytest.raises(RecordersError, match="over 30 labels"):
        recorder.export(update(second))
    clock.now += 10
    recorder.export(update(second))
    assert emulator.latest("goodput_ratio", run="b") == 0.8
    assert caplog.text.count("without the job's metadata") == 1


def test_the_final_values_survive_a_quota_error(clock, recorder, emulator):
    emulator.fail("RESOURCE_EXHAUSTED", times=3)
    recorder.export(update(final=True, deadline=clock.now + 10))
    assert emulator.latest("goodput_time") == 80


@pytest.mark.parametrize(("code", "left"), [(13, [1, 2, 4]), (3, [0, 1, 2, 3, 4])])
def test_after_a_partial_internal_error_only_the_failed_series_are_retried(code, left):
    request = CreateTimeSeriesRequest.pb()(time_series=[{"unit": str(n)} for n in range(5)])
    summary = CreateTimeSeriesSummary.pb()(total_point_count=5, success_point_count=2)
    summary.errors.add(point_count=3).status.code = code
    detail = Any()
    detail.Pack(summary)
    error = InternalServerError("Please retry.: timeSeries[1-2,4]", details=[detail])
    failure = _write_error(error, request)
    assert (failure.retryable, failure.points) == (code == 13, 3)
    assert [int(series.unit) for series in request.time_series] == left
