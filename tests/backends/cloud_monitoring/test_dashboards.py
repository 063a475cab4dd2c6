"""The dashboard and the alert policies that ship in `dashboards/cloud-monitoring`."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from google.cloud import monitoring_dashboard_v1, monitoring_v3

from recorders.gcp import CloudMonitoringRecorder
from recorders.summary import Window
from tests.backends.cloud_monitoring.updates import update
from tests.support import ROOT

DIRECTORY = ROOT / "dashboards" / "cloud-monitoring"


def policy(name):
    return monitoring_v3.AlertPolicy.from_json((DIRECTORY / f"alert-{name}.json").read_text())


@pytest.fixture
def matches(emulator, client):
    """Whether a filter finds series that the recorder wrote, with the labels to group by."""
    hour = Window(3600, 1.0, 1.0, {"productive": 1.0})
    recorder = CloudMonitoringRecorder(emulator=emulator.address, project="p")
    recorder.export(
        update(windows=(hour,), values={"loss": 1.0}, counters={"x": 1}, seconds_since_step=1.0)
    )
    recorder.close()

    def matches(text, aggregation):
        interval = {"end_time": {"seconds": 2**32}}
        found = list(client.list_time_series(name="projects/p", filter=text, interval=interval))
        keys = {field.split('"')[1] for field in aggregation.group_by_fields}
        return found and all(keys <= set(series.metric.labels) for series in found)

    return matches


def test_every_chart_of_the_dashboard_finds_data(matches):
    text = (DIRECTORY / "dashboard.json").read_text()
    widgets = monitoring_dashboard_v1.Dashboard.from_json(text).grid_layout.widgets
    assert widgets
    for widget in widgets:
        queries = [data.time_series_query.time_series_filter for data in widget.xy_chart.data_sets]
        assert queries and all(matches(q.filter, q.aggregation) for q in queries), widget.title


@pytest.mark.parametrize("name", ["hang", "low-goodput", "job-died"])
def test_a_threshold_alert_finds_data(matches, name):
    thresholds = [condition.condition_threshold for condition in policy(name).conditions]
    assert thresholds
    assert all(matches(threshold.filter, threshold.aggregations[0]) for threshold in thresholds)


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_a_lost_heartbeat_fires_for_a_killed_process_only():
    (condition,) = policy("lost-heartbeat").conditions
    query = condition.condition_prometheus_query_language.query
    selector = re.search(r"count_over_time\((.*?)}", query)[1]
    lives = [
        ("killed", "a", "1x5"),
        ("running", "a", "1x30"),
        ("completed", "a", "1x5 0"),
        ("moved", "a", "1x5"),
        ("moved", "b", "_x6 1x24"),
        ("moved-and-completed", "a", "1x5"),
        ("moved-and-completed", "b", "_x6 1 1 0"),
        ("failed-moved-and-killed", "a", "1x3 0"),
        ("failed-moved-and-killed", "b", "_x6 1 1 1"),
    ]
    inputs = [
        {
            "series": f'{selector}, workload_id="{run}", process_id="0", instance_id="{host}"}}',
            "values": values,
        }
        for run, host, values in lives
    ]
    fired = [
        {"labels": f'{{workload_id="{run}"}}', "value": 1}
        for run in ("killed", "failed-moved-and-killed")
    ]
    expected = [
        {"expr": query, "eval_time": "10m", "exp_samples": []},
        {"expr": query, "eval_time": "30m", "exp_samples": fired},
    ]
    case = {"interval": "1m", "input_series": inputs, "promql_expr_test": expected}
    Path("test.json").write_text(json.dumps({"tests": [case]}))
    result = subprocess.run(
        ["promtool", "test", "rules", "test.json"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
