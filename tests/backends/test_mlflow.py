import math
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import mlflow
import pytest

from recorders import RecordersError
from recorders.backends.mlflow import MlflowRecorder
from recorders.testing import RecorderConformance
from tests.backends import servers
from tests.backends.updates import AWKWARD, JOB, Feeder


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    uri = (tmp_path / "mlruns").as_uri()
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    yield uri
    # Later tests must not find this store's runs.
    mlflow.tracking.fluent._last_active_run_id.reset()


@pytest.mark.slow
class TestConformance(RecorderConformance):
    recorder_type = "mlflow"

    @pytest.fixture
    def recorder_spec(self):
        with mlflow.start_run():
            yield {}


def start(job=JOB, **options):
    """Feeds a recorder on another thread than the one that opens runs, as in a job."""
    feed = Feeder(MlflowRecorder(**options), job)
    time.sleep(0.002)  # MLflow dates runs in milliseconds.

    def elsewhere(**fields):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(feed, **fields).result()

    return elsewhere


def goodput(run):
    history = mlflow.MlflowClient().get_metric_history(run.info.run_id, "recorders/goodput_ratio")
    return [point.value for point in history]


def runs():
    return mlflow.MlflowClient().search_runs(["0"])


def test_a_run_opened_late_and_ended_early_gets_the_final_summary():
    feed = start(replace(JOB, metadata={"team": AWKWARD, "a?b": 1, "a!b": {"..": 2}}))
    feed(goodput=0.1)
    with mlflow.start_run() as run:
        feed(goodput=0.5)
        assert mlflow.active_run().info.run_id == run.info.run_id
    odd = {"train/loss": 2.5, "train": 0, "../up": 1, AWKWARD: math.nan, "": 3}
    feed(final=True, outcome="completed", values=odd)
    [stored] = runs()
    assert goodput(run) == [0.5, 0.75] and stored.info.status == "FINISHED"
    assert stored.data.metrics["recorders/category_seconds/data_loading"] == 25
    assert stored.data.metrics["recorders/value/train.loss"] == 2.5
    assert len([key for key in stored.data.metrics if key.startswith("recorders/value/")]) == 6
    assert stored.data.tags["recorders.metadata.team"] == AWKWARD
    assert stored.data.tags["recorders.outcome"] == "completed"


def test_a_run_that_came_and_went_between_two_exports_is_found():
    feed = start()
    feed()
    with mlflow.start_run() as run:
        pass
    feed(final=True)
    assert goodput(run) == [0.75]


def test_the_mlflow_recorder_starts_no_run_and_leaves_an_earlier_one_alone():
    with mlflow.start_run() as run:
        pass
    feed = start()
    feed()
    with pytest.raises(RecordersError, match="start_run"):
        feed(final=True)
    assert len(runs()) == 1 and goodput(run) == []


def test_the_mlflow_recorder_stays_with_its_run_through_a_nested_one():
    feed = start()
    with mlflow.start_run() as parent:
        feed()
        with mlflow.start_run(nested=True) as child:
            feed()
    assert (goodput(parent), goodput(child)) == ([0.75, 0.75], [])


def test_the_latest_value_is_the_latest_after_a_rollback():
    feed = start()
    with mlflow.start_run():
        feed(last_step=100)
        feed(last_step=90, goodput=0.5)
    assert runs()[0].data.metrics["recorders/goodput_ratio"] == 0.5


def test_a_run_can_be_named_and_only_the_leader_logs(store, monkeypatch):
    run = mlflow.MlflowClient().create_run("0")
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"{store}-other")
        for job in (JOB, replace(JOB, rank=1, leader=False)):
            start(job, run_id=run.info.run_id, tracking_uri=store)(final=True)
    assert len(mlflow.MlflowClient().get_metric_history(run.info.run_id, "recorders/step")) == 1


def test_a_dead_server_is_reported_without_its_password(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with servers.dead() as address, pytest.raises(RecordersError, match=address) as caught:
        start(run_id="abc", tracking_uri=f"http://me:s3cret@{address}")()
    assert "s3cret" not in str(caught.value)
