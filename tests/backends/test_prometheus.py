import base64
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace

import prometheus_client
import pytest
from prometheus_client.parser import text_string_to_metric_families

from recorders import ConfigError, Finding, RecordersError
from recorders.backends.prometheus import PrometheusRecorder
from recorders.testing import RecorderConformance
from tests.backends import servers
from tests.backends.updates import AWKWARD, JOB, Feeder
from tests.support import ROOT, eventually


class TestScraped(RecorderConformance):
    recorder_type = "prometheus"
    recorder_spec = ("port=0",)


@pytest.mark.slow
class TestPushedAndWritten(RecorderConformance):
    recorder_type = "prometheus"

    @pytest.fixture
    def recorder_spec(self):
        with servers.pushgateway() as url:
            yield {"pushgateway": url, "textfile": "textfiles"}


def scrape(feed):
    return servers.get(f"http://127.0.0.1:{feed.recorder.port}/metrics")


def samples(text, name):
    found = [s for family in text_string_to_metric_families(text) for s in family.samples]
    return [sample for sample in found if sample.name == f"recorders_{name}"]


def values(text, name):
    return [sample.value for sample in samples(text, name)]


def test_a_scrape_has_the_summary_and_passes_promtool(caplog):
    metadata = {"rank": 3, "a.b": AWKWARD, "a/b": 1, "job": "x", "team": "vision"}
    odd = {"train/loss": 2.5, AWKWARD: math.nan, "big": math.inf}
    rates = dict.fromkeys(["tokens_per_second", "samples_per_second", "mfu"], 0.5)
    with Feeder(PrometheusRecorder(port=0), replace(JOB, metadata=metadata)) as feed:
        feed(values=odd, throughput=rates, counters={"lost_events": 1}, seconds_since_step=1)
        text = scrape(feed)
        assert f"127.0.0.1:{feed.recorder.port}/metrics" in caplog.text
    [goodput] = samples(text, "goodput_ratio")
    assert goodput.value == 0.75
    expected = {"run": "llama", "rank": "0", "host": "node-1", "team": "vision", "a_b": AWKWARD}
    assert expected.items() <= goodput.labels.items() and "job" not in goodput.labels
    assert feed.counts == {"renamed_labels": 3}
    assert {sample.labels["name"] for sample in samples(text, "value")} == set(odd)
    assert values(text, "accelerator_seconds") == [1800]
    buckets = {s.labels["le"]: s.value for s in samples(text, "step_seconds_bucket")}
    assert (buckets["0.64"], buckets["0.8"], buckets["+Inf"]) == (0, 100, 100)
    assert "recorders_" not in prometheus_client.generate_latest().decode()
    servers.check_metrics(text)


def test_the_port_is_offset_by_local_rank_and_only_the_leader_has_totals():
    port = servers.free_port()
    job = replace(JOB, rank=11, local_rank=3, leader=False)
    with Feeder(PrometheusRecorder(port=port - 3), job) as feed:
        feed()
        assert feed.recorder.port == port
        assert values(scrape(feed), "heartbeat") == [1]
        assert values(scrape(feed), "goodput_ratio") == []


def test_a_busy_port_is_one_warning_and_is_taken_once_free(caplog, tmp_path):
    held = socket.create_server(("127.0.0.1", 0))
    port = held.getsockname()[1]
    with held, Feeder(PrometheusRecorder(port=port, textfile="job.prom")) as feed:
        for _ in range(5):
            feed()
        [warning] = caplog.messages
        assert str(port) in warning and "port=0" in warning
        assert values((tmp_path / "job.prom").read_text(), "goodput_ratio") == [0.75]
        held.close()
        feed()
        assert values(scrape(feed), "goodput_ratio") == [0.75]


def test_twenty_lives_on_one_port_leave_no_thread():
    port, before = servers.free_port(), set(threading.enumerate())
    for life in range(20):
        with Feeder(PrometheusRecorder(port=port)) as feed:
            feed(last_step=life)
            assert values(scrape(feed), "step") == [life]
        assert not servers.listening(port)
    eventually(lambda: set(threading.enumerate()) <= before)


def test_a_worker_that_outlives_a_killed_trainer_does_not_keep_the_port():
    port = servers.free_port()
    script = f"""if True:
        import os, time
        from recorders.prometheus import PrometheusRecorder
        from tests.backends.updates import Feeder
        Feeder(PrometheusRecorder(port={port}))()
        if os.fork() == 0:
            print(os.getpid(), flush=True)
        time.sleep(120)
    """
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, cwd=ROOT) as job:
        worker = int(job.stdout.readline())
        try:
            assert values(servers.get(f"http://127.0.0.1:{port}/metrics"), "step") == [100]
            job.kill()
            job.wait()
            assert not servers.listening(port)
        finally:
            job.kill()
            os.kill(worker, signal.SIGKILL)


@pytest.mark.slow
def test_the_end_waits_for_a_scrape_only_if_one_is_due_in_time(monkeypatch):
    monkeypatch.setattr("recorders.backends.prometheus.server._LATE_SECONDS", 60)
    with Feeder(PrometheusRecorder(port=0)) as feed:
        began = time.monotonic()
        feed(final=True, within=100)
        assert time.monotonic() - began < 50

        for _ in range(3):
            scrape(feed)
        ending = threading.Thread(target=feed, kwargs={"final": True, "goodput": 0.5})
        ending.start()
        ending.join(0.5)
        assert ending.is_alive()
        eventually(lambda: values(scrape(feed), "goodput_ratio") == [0.5])
        ending.join(20)
        assert not ending.is_alive()


def test_node_exporter_serves_the_last_textfiles_of_several_jobs(tmp_path):
    jobs = [JOB, replace(JOB, rank=1, leader=False), replace(JOB, run="../Llama", metadata={})]
    for job in jobs:
        with Feeder(PrometheusRecorder(textfile="files"), job) as feed:
            feed(goodput=0.1)
            feed(final=True, outcome="completed")
            assert feed.recorder.port is None
    assert len(list((tmp_path / "files").iterdir())) == 3
    port = servers.free_port()
    command = [
        *(servers.binary("prometheus-node-exporter"), f"--web.listen-address=127.0.0.1:{port}"),
        *("--collector.disable-defaults", "--collector.textfile"),
        f"--collector.textfile.directory={tmp_path / 'files'}",
    ]
    with servers.running(command, port):
        text = servers.get(f"http://127.0.0.1:{port}/metrics")
    assert values(text, "goodput_ratio") == [0.75, 0.75]
    assert values(text, "heartbeat") == [0, 0, 0]


def test_a_pushgateway_keeps_the_last_values_of_each_rank():
    first = replace(JOB, run="a/b c")
    with servers.pushgateway() as url:
        for job in (first, replace(first, rank=1, leader=False), replace(first, host="node-2")):
            with Feeder(PrometheusRecorder(pushgateway=url), job) as feed:
                feed(final=True)
        text = servers.get(f"{url}/metrics")
    [goodput] = samples(text, "goodput_ratio")
    assert (goodput.value, goodput.labels["run"], goodput.labels["host"]) == (
        0.75,
        "a/b c",
        "node-2",
    )
    assert len(samples(text, "heartbeat")) == 2


def test_a_gateways_password_is_sent_and_never_shown(tmp_path):
    with servers.Inbox() as inbox:
        url = inbox.url.replace("//", "//me:s3cret@")
        feed = Feeder(PrometheusRecorder(pushgateway=url, textfile="job.prom"))
        feed()
        assert inbox.requests[0][1]["authorization"].endswith(
            base64.b64encode(b"me:s3cret").decode()
        )
        inbox.status = lambda path: 401
        with pytest.raises(RecordersError, match=r"Pushgateway.*401") as caught:
            feed(goodput=0.5)
    assert "s3cret" not in f"{caught.value} {vars(feed.recorder)}"
    assert values((tmp_path / "job.prom").read_text(), "goodput_ratio") == [0.5]


@pytest.mark.parametrize(
    "options",
    [{"port": 70000}, {"host": " "}, {"textfile": "gs://b/x"}, {"pushgateway": "ftp://u:s3cret@x"}],
)
def test_bad_options_are_named(options):
    with pytest.raises(ConfigError, match=f"prometheus.{next(iter(options))}") as caught:
        PrometheusRecorder(**options)
    assert "s3cret" not in str(caught.value)


@pytest.mark.slow
def test_the_alert_rules_pass_their_unit_tests():
    command = [servers.binary("promtool"), "test", "rules", "alerts_test.yml"]
    directory = ROOT / "dashboards" / "prometheus"
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def pushed_names(inbox, job):
    recorder = PrometheusRecorder(pushgateway=inbox.url)
    Feeder(recorder, job)()
    families = text_string_to_metric_families(inbox.requests[-1][2].decode())
    return {family.name for family in families}, recorder.default_interval_seconds(job)


def test_other_ranks_of_a_large_job_push_only_what_the_alerts_need(inbox, caplog):
    names, interval = pushed_names(inbox, replace(JOB, rank=1, leader=False, world_size=512))
    needed = ("heartbeat", "stalled", "step", "updated_timestamp_seconds")
    assert (names, interval) == ({f"recorders_{name}" for name in needed}, 60)
    for job in (replace(JOB, rank=1, leader=False, world_size=8), replace(JOB, world_size=512)):
        names, interval = pushed_names(inbox, job)
        assert "recorders_step_seconds" in names and interval == 10
    [warning] = caplog.messages
    assert "recorders watch" in warning


@pytest.mark.slow
def test_the_last_push_is_retried(inbox):
    statuses = [503]
    inbox.status = lambda path: statuses.pop() if statuses else 200
    Feeder(PrometheusRecorder(pushgateway=inbox.url))(final=True, outcome="failed")
    assert len(inbox.requests) == 1


def test_findings_by_cause_are_on_the_culprits_host(inbox):
    findings = (Finding("crash", "c", "", host="bad"),)
    Feeder(PrometheusRecorder(pushgateway=inbox.url))(findings=findings)
    families = text_string_to_metric_families(inbox.requests[0][2].decode())
    [[sample]] = (f.samples for f in families if f.name == "recorders_findings_by_cause")
    assert (sample.labels["host"], sample.labels["culprit_host"]) == ("bad", "bad")
