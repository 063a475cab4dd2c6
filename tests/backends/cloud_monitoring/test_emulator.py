"""The emulator, as Google's own client sees it."""

import math
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.api_core import exceptions
from google.cloud import monitoring_v3

from tests.support import eventually

NOW = int(time.time())
WORKLOAD = {
    "type": "compute.googleapis.com/Workload",
    "labels": {"location": "us-east5-b", "workload_id": "w", "replica_id": "0"},
}
GOODPUT = "compute.googleapis.com/workload/goodput_time"


def series(name="custom.googleapis.com/a", *, at=0, start=None, labels=None, value=None, **fields):
    interval = {"end_time": {"seconds": NOW + at}}
    if start is not None:
        interval["start_time"] = {"seconds": NOW + start}
    return {
        "metric": {"type": name, "labels": labels or {}},
        "resource": {"type": "global"},
        "points": [{"interval": interval, "value": value or {"double_value": 1.5}}],
        **fields,
    }


def distribution(bounds=(1, 2), **fields):
    options = {"explicit_buckets": {"bounds": bounds}}
    return {"distribution_value": {"bucket_options": options, **fields}}


def total(**fields):
    return series(metric_kind="CUMULATIVE", **fields)


@pytest.fixture
def write(client, clock):
    clock.now = NOW
    return lambda *all_series, timeout=60: client.create_time_series(
        {"name": "projects/p", "time_series": all_series}, timeout=timeout
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("earlier", "bad", "cause"),
    [
        (series(), series(at=4), "more frequently"),
        (series(), series(), "in order"),
        (series(), series(at=-10), "in order"),
        (series(), series(at=5, value={"int64_value": 1}), "must be DOUBLE, but is INT64"),
        (series(), total(at=9, start=1), "must be GAUGE"),
        (total(start=-5), total(at=5, start=-6), "older start time"),
        (total(start=-5), total(at=5, start=0), "1 ms after"),
        (series(labels={f"a{n}": "x" for n in range(30)}), series(labels={"b": "x"}), "30 labels"),
        (None, series(at=301), "in the future"),
        (None, series(at=-86401), "in the past"),
        (None, series(start=-1), "equal to the end time"),
        (None, total(start=0), "before the end time"),
        (None, series(metric_kind="DELTA", start=-1), "DELTA"),
        (None, series(value={"string_value": "x"}), "STRING"),
        (None, series(value={"double_value": math.nan}), "not finite"),
        (None, series(value_type="INT64"), "no INT64"),
        (None, series(points=[]), "one point"),
        (None, series("custom.googleapis.com/a b"), "type is invalid"),
        (None, series("custom.googleapis.com/" + "a" * 200), "type is invalid"),
        (None, series(labels={"a.b": "x"}), "label key"),
        (None, series(labels={"a": "é" * 513}), "too long"),
        (None, series(resource=WORKLOAD), "cannot be written to this resource"),
        (None, series(resource={"type": "nothing"}), "Unrecognized resource"),
        (None, series(resource={"type": "generic_node"}), "incomplete"),
        (None, series(resource={"type": "global", "labels": {"project_id": "q"}}), "differs"),
        (
            None,
            series(resource={"type": "gce_instance", "labels": {"zone": "x", "instance_id": "1"}}),
            "Unrecognized region",
        ),
        (None, series(GOODPUT), "Wrong resource"),
        (None, series(GOODPUT, resource=WORKLOAD, labels={"team": "a"}), "Unrecognized metric"),
        (None, series(GOODPUT, resource=WORKLOAD, value={"int64_value": 1}), "must be DOUBLE"),
        (None, series(value=distribution((2, 1))), "must rise"),
        (None, series(value=distribution(range(200))), "200 buckets"),
        (None, series(value=distribution(count=2, bucket_counts=[1])), "add up"),
        (None, series(value=distribution(mean=1)), "empty distribution"),
        (None, series(value=distribution(count=1, bucket_counts=[1], mean=math.inf)), "finite"),
    ],
)
def test_a_series_that_breaks_a_rule_is_refused(write, emulator, earlier, bad, cause):
    if earlier:
        write(earlier)
    before = emulator.series()
    with pytest.raises(exceptions.InvalidArgument, match=cause):
        write(bad)
    assert emulator.series() == before and len(emulator.refusals) == 1


def test_the_limits_themselves_are_accepted(write, emulator):
    for at in (-86400, 0, 5, 300):
        write(*(series(at=at, labels={"n": str(n), "long": "é" * 512}) for n in range(200)))
    assert [len(found.points) for found in emulator.series()] == [4] * 200


@pytest.mark.parametrize("count", [0, 201])
def test_a_request_takes_1_to_200_series(write, count):
    with pytest.raises(exceptions.InvalidArgument, match="1 to 200"):
        write(*(series(labels={"n": str(n)}) for n in range(count)))


def test_other_metrics_of_googles_cannot_be_written(write):
    with pytest.raises(exceptions.PermissionDenied):
        write(series("compute.googleapis.com/workload/loss", resource=WORKLOAD))


def test_a_partial_failure_stores_the_rest_and_carries_a_summary(write, emulator):
    numbered = [{"n": str(n)} for n in (0, 1, 2, 3, 4, 1)]
    write(*(series(labels=numbered[n]) for n in (0, 2, 3, 4)))
    with pytest.raises(exceptions.InvalidArgument) as raised:
        write(*(series(at=1, labels=labels) for labels in numbered))
    message = raised.value.message
    assert message.startswith("One or more TimeSeries could not be written: timeSeries[0,2-4] ")
    assert "; timeSeries[5] " in message and "Duplicate" in message
    summary = monitoring_v3.CreateTimeSeriesSummary.pb()()
    assert raised.value.details[0].Unpack(summary)
    assert (summary.total_point_count, summary.success_point_count) == (6, 1)
    assert {error.status.code: error.point_count for error in summary.errors} == {9: 4, 3: 1}
    assert emulator.latest("a", n="1") == 1.5
    with pytest.raises(LookupError, match="5 series"):
        emulator.latest("a")


def test_stored_points_are_listed_newest_first(write, client):
    for at in (0, 10, 20):
        write(*(series(at=at, labels={"n": n}, value={"int64_value": at}) for n in "xy"))
    write(series("custom.googleapis.com/d", at=9, value=distribution(count=1, bucket_counts=[1])))
    interval = {"start_time": {"seconds": NOW}, "end_time": {"seconds": NOW + 60}}

    def listed(text):
        return list(client.list_time_series(name="projects/p", filter=text, interval=interval))

    (found,) = listed('metric.type = "custom.googleapis.com/a" AND metric.labels.n="y"')
    assert [point.value.int64_value for point in found.points] == [20, 10]
    (found,) = listed('metric.type="custom.googleapis.com/d" resource.type="global"')
    assert found.points[0].value.distribution_value.count == 1
    with pytest.raises(exceptions.MethodNotImplemented):
        listed('metric.type = starts_with("custom")')


def test_the_emulator_fails_as_often_as_told(write, emulator):
    emulator.fail("INTERNAL", "oops", times=2)
    for _ in range(2):
        with pytest.raises(exceptions.InternalServerError, match="oops"):
            write(series())
    write(series())
    assert (emulator.requests, emulator.refusals) == (3, [])


def test_the_emulator_hangs_until_it_recovers(write, emulator):
    emulator.hang()
    with pytest.raises(exceptions.DeadlineExceeded):
        write(series("custom.googleapis.com/b"), timeout=0.2)
    with ThreadPoolExecutor() as pool:
        arrived = emulator.requests
        held = pool.submit(write, series())
        eventually(lambda: emulator.requests > arrived)
        assert not emulator.series()
        emulator.recover()
        held.result()
    assert emulator.latest("a") == 1.5


def test_the_emulator_throttles(write, emulator):
    emulator.throttle(2)
    with pytest.raises(exceptions.ResourceExhausted, match="Quota"):
        for n in range(100):
            write(series(labels={"n": str(n)}))
    assert len(emulator.series()) >= 2
