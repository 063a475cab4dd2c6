"""What the recorder writes, read back from the emulator."""

import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from recorders import ConfigError, Event, measurement
from recorders.gcp import CloudMonitoringRecorder
from recorders.metrics import STEP_SECONDS_BOUNDS, samples
from recorders.overlays import OverlayError
from recorders.summary import CATEGORIES, StepTimes, Window
from recorders.testing import RecorderConformance
from tests.backends.cloud_monitoring.updates import LEADER, WORKER, dashboard_goodput, update
from tests.support import python


@pytest.fixture
def send(emulator, clock):
    """Gives updates, ten seconds apart, to a new recorder."""

    def send(*updates, **options):
        recorder = CloudMonitoringRecorder(emulator=emulator.address, **options)
        for one in updates:
            clock.now += 11
            recorder.export(one)
        recorder.close()
        assert emulator.refusals == []

    return send


def by(label, found):
    return {series.labels[label]: series.value for series in found}


@pytest.mark.slow
class TestConformance(RecorderConformance):
    recorder_type = "gcp:gcp"

    @pytest.fixture
    def recorder_spec(self, emulator):
        yield {"emulator": emulator.address}
        assert emulator.refusals == []


def test_the_leader_writes_googles_workload_metrics(emulator, send):
    options = {"zone": "us-east5-b", "accelerator_type": "TPU-v5p", "cluster_name": "c"}
    send(update(disruptions=2), custom=False, project="p-1", replica_id="7", **options)
    common = {"accelerator_type": "TPU-v5p", "cluster_name": "c"}
    cumulative, total = {**common, "window_type": "cumulative"}, {"goodput_source": "TOTAL"}
    expected = {
        "performance": ({}, 1.0),
        "step_time_deviation": (common, 0.25),
        "goodput_time": ({**common, **total}, 80.0),
        "total_elapsed_time": (cumulative, 100.0),
        "disruptions": (cumulative, 2),
        "max_productive_steps": (common, 79),
        "interval_goodput": ({**common, **total, "rolling_window_size": "86400"}, 80.0),
    }
    for name, (labels, value) in expected.items():
        (series,) = emulator.series(f"compute.googleapis.com/workload/{name}")
        assert (series.labels, series.value, series.project) == (labels, value, "p-1")
        assert series.resource_type == "compute.googleapis.com/Workload"
        assert series.resource == {
            "location": "us-east5-b",
            "workload_id": "llama",
            "replica_id": "7",
        }


def test_badput_sources_cover_the_lost_time_exactly_once(emulator, send):
    seconds = {name: float(2**n) for n, name in enumerate(CATEGORIES)}
    seconds |= {"custom:sdc": 0.5, "custom:SDC": 0.25, "custom:Stall": 0.125, "custom:other": 0.1}
    given = update(seconds=seconds)
    send(given)
    assert by("badput_source", emulator.series("badput_time")) == {
        "TPU_INITIALIZATION": 2,
        "TRAINING_PREP": 4,
        "PROGRAM_STARTUP": 8,
        "DATA_LOADING_SYNC": 16,
        "UNPRODUCTIVE_CHECKPOINT_SAVE_TIME": 32,
        "UNPRODUCTIVE_CHECKPOINT_RESTORE_TIME": 64,
        "CUSTOM_BADPUT_EVENTS.EVALUATION": 128,
        "CUSTOM_BADPUT_EVENTS.STALL": 256.125,
        "WASTED_PROGRESS_FROM_DISRUPTION": 512,
        "INFRASTRUCTURE_RECOVERY_FROM_DISRUPTION": 1024,
        "OTHER": 2048,
        "CUSTOM_BADPUT_EVENTS.SDC": 0.75,
        "CUSTOM_BADPUT_EVENTS.OTHER": 0.1,
    }
    assert dashboard_goodput(emulator) == pytest.approx(given.summary.goodput, rel=1e-12)


def test_a_category_that_goes_away_is_rewritten_as_zero(emulator, send):
    send(update(seconds={"productive": 5.0, "custom:sdc": 3.0, "stall": 2.0}), update())
    assert dashboard_goodput(emulator) == 0.8
    assert emulator.latest("interval_badput", badput_source="CUSTOM_BADPUT_EVENTS.SDC") == 0
    assert emulator.latest("category_seconds", category="custom:sdc") == 0


def test_each_window_is_in_percent_and_adds_up_to_100(emulator, send):
    hour = Window(3600, 3600.0, 0.5, {"productive": 1800.0, "stall": 900.0, "other": 900.0})
    day = Window(86400, 7200.0, 0.75, {"productive": 5400.0, "restart": 1800.0})
    send(update(windows=(hour, day, day)))
    goodput = by("rolling_window_size", emulator.series("interval_goodput"))
    assert goodput == {"3600": 50, "86400": 75}
    for size, good in goodput.items():
        bad = emulator.series("interval_badput", rolling_window_size=size)
        assert good + sum(series.value for series in bad) == 100


def test_an_elastic_job_writes_slice_efficiency_for_the_run_and_each_window(emulator, send):
    hour = Window(3600, 3600.0, 1.0, {"productive": 3600.0}, {"stepping": 0.25, "available": 1.0})
    send(update(windows=(hour,), slice_efficiency={"stepping": 0.5, "available": 0.75}))
    stepping = emulator.series("stepping_slice_efficiency")
    assert by("window_type", stepping) == {"CUMULATIVE": 0.5, "INTERVAL": 0.25}
    available = emulator.series("available_slice_efficiency")
    assert by("rolling_window_size", available) == {"0": 0.75, "3600": 1.0}


def test_no_totals_are_written_before_the_history_is_read(emulator, send):
    send(update(whole_run=False), update(whole_run=False, final=True))
    assert emulator.latest("performance") == 1.0
    assert not emulator.series("goodput_time") + emulator.series("goodput_ratio")


def test_four_ranks_make_four_heartbeats_and_one_of_everything_else(emulator, send):
    for rank in range(4):
        send(update(replace(LEADER, rank=rank, local_rank=rank % 2, leader=rank == 0)))
    beats = emulator.series("workload_process/heartbeat")
    assert [(s.resource["process_id"], s.labels["local_rank"], s.value) for s in beats] == [
        (str(rank), str(rank % 2), True) for rank in range(4)
    ]
    assert len(emulator.series("goodput_time")) == len(emulator.series("step")) == 1
    assert emulator.requests == 3 + 3


def test_equal_ranks_of_two_roles_do_not_share_a_series(emulator, send):
    send(update(WORKER), all_ranks=True)
    send(update(replace(WORKER, role="reader")), all_ranks=True)
    assert len(emulator.series("workload_process/heartbeat")) == len(emulator.series("step")) == 2
    assert not emulator.series("goodput_ratio")


def test_custom_metrics_are_the_catalogue(emulator, send):
    given = update(values={"train/loss": 2, "train_loss": 3.5}, counters={"lost_events": 1})
    send(given, workload=False)
    readings = list(samples(given.summary, given.job))
    for sample in readings:
        (series,) = emulator.series(f"recorders/{sample.metric.name}", **sample.labels)
        assert (series.value, series.value_type) == (sample.value, "DOUBLE")
    assert len(emulator.series()) == len(readings) + 1
    assert emulator.latest("value", name="train/loss") == 2


def test_the_distribution_puts_a_step_on_a_bound_in_the_bucket_above(emulator, send):
    send(update(), update())
    (series,) = emulator.series("step_seconds")
    first, second = series.points
    assert series.kind == "CUMULATIVE" and first.start_ns == second.start_ns < first.end_ns
    steps = series.value
    assert (steps.count, steps.mean, steps.sum_of_squared_deviation) == (80, 1.25, 15)
    assert steps.bucket_counts[STEP_SECONDS_BOUNDS.index(1.0) + 1] == 60


def test_a_watcher_restarts_the_distribution_when_the_process_changes(emulator, send):
    send(update(), update(process_step_time=StepTimes(((1.0, 3),), count=3, total=3.0)))
    first, second = emulator.series("step_seconds")[0].points
    assert first.end_ns < second.start_ns < second.end_ns


def test_a_value_that_is_not_finite_is_dropped_alone_and_counted(emulator, send):
    counts = Counter()
    send(update(values={"a": math.nan, "b": -math.inf, "loss": 1.5}, counts=counts))
    assert by("name", emulator.series("value")) == {"loss": 1.5}
    assert counts == {"nonfinite_values": 2}


def test_many_series_go_in_several_requests(emulator, send):
    send(update(values={f"v{n}": 1.0 for n in range(450)}), workload=False)
    assert len(emulator.series("value")) == 450 and emulator.requests == 3


def test_long_labels_on_many_series_stay_within_the_size_of_a_request(emulator, send):
    job = replace(LEADER, metadata={f"k{n}": "x" * 1024 for n in range(20)})
    send(update(job, values={f"v{n}": 1.0 for n in range(250)}), workload=False)
    assert len(emulator.series("value")) == 250


def test_overlong_and_unencodable_names_are_accepted(emulator, send):
    names = ["é" * 600 + "a", "é" * 600 + "b", "\ud800"]
    seconds = {"productive": 7.0, **{f"custom:{name}": 1.0 for name in names}}
    job = replace(LEADER, run="r" * 2000, host="\udcff")
    send(update(job, seconds, values=dict.fromkeys(names, 1.0)))
    assert dashboard_goodput(emulator) == 0.7


def test_metadata_becomes_labels_of_custom_series_only(emulator, send, caplog):
    metadata = {"rank": 3, "a.b": 'say "hi"\n', "a_b": True, "Team": {"x": "é" * 1000}}
    counts = Counter()
    send(update(replace(LEADER, metadata=metadata), counts=counts))
    labels = emulator.series("step")[0].labels
    assert (labels["rank"], labels["a_b"], labels["team_x"]) == ("0", "true", "é" * 512)
    assert {"3", 'say "hi"\n'} <= set(labels.values())
    assert counts == {"renamed_labels": 2} and "'a.b' is sent as" in caplog.text
    assert "a_b" not in emulator.series("goodput_time")[0].labels


def test_metadata_beyond_the_limit_is_left_out_and_counted(emulator, send):
    counts = Counter()
    job = replace(LEADER, metadata={f"k{n}": n for n in range(50)})
    send(update(job, counts=counts), overlay={"metric": {"labels": {"env": "prod"}}})
    assert counts == {"dropped_labels": 31}
    assert emulator.series("step")[0].labels["env"] == "prod"


def test_an_overlay_changes_labels_of_custom_series_only(emulator, send):
    overlay = {"metric": {"labels": {"team": "b"}}, "resource": {"labels": {"namespace": "ns"}}}
    send(update(replace(LEADER, metadata={"team": "a"})), overlay=overlay)
    (series,) = emulator.series("step")
    assert series.labels["team"] == "b"
    assert series.resource == {
        "location": "global",
        "namespace": "ns",
        "job": "llama",
        "task_id": "0",
    }
    assert "team" not in emulator.series("goodput_time")[0].labels


@pytest.mark.parametrize(
    "resource",
    [
        {"type": "global"},
        {"type": "k8s_cluster", "labels": {"location": "us-east5", "cluster_name": "c"}},
    ],
)
def test_ranks_and_runs_stay_apart_on_another_resource(emulator, send, resource):
    for job in (LEADER, WORKER, replace(LEADER, run="other")):
        send(update(job), overlay={"resource": resource}, all_ranks=True)
    found = [(series.resource_type, series.resource) for series in emulator.series("step")]
    assert found == 3 * [(resource["type"], resource.get("labels", {}))]


@pytest.mark.parametrize(
    ("overlay", "message"),
    [
        ({"metric": {"labels": {"size": 7}}}, "overlay.metric.labels.size does not fit .* quotes"),
        ({"metric": {"labels": {"size": None}}}, "overlay.metric.labels.size does not fit"),
        ({"metric": {"labels": {"a.b": "x"}}}, "a.b is not a label key"),
        ({"metric": {"labels": {"rank": "1"}}}, "rank is set by recorders"),
        ({"metric": {"labels": {"a": "x" * 1025}}}, "over 1024 bytes"),
        ({"metric": {"labels": {f"k{n}": "" for n in range(21)}}}, "has 21 labels"),
        ({"metric": {"lables": {}}}, "overlay.metric.lables cannot be set.*metric.labels"),
        ({"metric": {"type": "x"}}, "overlay.metric.type cannot be set"),
        ({"points": []}, "overlay.points cannot be set"),
        ({"resource": {"type": "k8s_pods"}}, "k8s_pods.*k8s_pod"),
        ({"resource": "$delete"}, "overlay.resource.type"),
        ({"resource": {"type": "gce_instance"}}, "lacks zone and lacks instance_id"),
        ({"resource": {"labels": {"pod": "x"}}}, "has pod"),
    ],
)
def test_an_overlay_that_the_service_would_refuse_is_refused_at_once(overlay, message):
    with pytest.raises(ConfigError, match=message):
        CloudMonitoringRecorder(overlay=overlay)


def test_an_overlay_of_the_wrong_type_names_the_path_and_both_types():
    with pytest.raises(OverlayError, match=r"int at overlay\.resource\.labels\.task_id.*str"):
        CloudMonitoringRecorder(overlay={"resource": {"labels": {"task_id": 3}}})


@pytest.mark.parametrize(
    "options",
    [
        {"project": "My Project"},
        {"zone": "projects/1/zones/us-east5-b"},
        {"emulator": "http://127.0.0.1:1"},
        {"emulator": "127.0.0.1"},
        {"emulator": ""},
        {"workload": False, "custom": False},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        CloudMonitoringRecorder(**options)


@pytest.mark.parametrize("all_ranks", [False, True])
@pytest.mark.parametrize("world_size", [1, 1024, 2500, 16384, 100_000])
def test_the_default_interval_stays_within_half_the_quota(world_size, all_ranks):
    recorder = CloudMonitoringRecorder(all_ranks=all_ranks)
    seconds = recorder.default_interval_seconds(replace(WORKER, world_size=world_size))
    requests = 3 + (world_size - 1) * (1 + all_ranks)
    assert requests / seconds <= 250
    assert seconds == 10 or requests / (seconds - 1) > 250


def test_selecting_the_recorder_imports_no_sdk():
    result = python("""
        import sys
        from recorders.gcp import CloudMonitoringRecorder
        CloudMonitoringRecorder(project="p")
        print([name for name in sys.modules if name.startswith(("google.", "grpc"))])
    """)
    assert result.stdout == "[]\n", result.stderr


def test_options_and_an_overlay_come_from_a_file_as_people_write_it(emulator):
    Path("job.yaml").write_text(
        f"""
        recorder_type: gcp:gcp
        shutdown_seconds: 60
        recorder_spec:
          emulator: {emulator.address}
          project: 123456
          replica_id: 2
          workload: "False"
          overlay:
            metric:
              labels: {{environment: prod}}
            resource:
              type: k8s_cluster
              labels: {{location: us-east5, cluster_name: training}}
        """,
        encoding="utf-8-sig",
        newline="\r\n",
    )
    with measurement.initialize("job.yaml"):
        measurement.record(Event.START_STEP, 7)
    (series,) = emulator.series("step", environment="prod", replica_id="2", cluster_name="training")
    assert (series.project, series.value) == ("123456", 7)
    assert not emulator.series("goodput_time") and emulator.refusals == []
