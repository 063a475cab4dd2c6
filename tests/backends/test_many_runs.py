"""The built-in recorders, fed with many runs by one watcher."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from recorders.backends.cloud_monitoring import client
from recorders.config.load import load_config
from recorders.journal.stores import open_store
from recorders.registry import create_recorders
from recorders.runs.watching.feeding import ManyRunsForwarder
from recorders.runs.watching.watcher import Watcher
from recorders.testing import CloudMonitoringEmulator
from tests.backends import servers
from tests.support import ROOT, cli, eventually, recent_runs

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_notes")]


@contextlib.contextmanager
def feeding(recorder_type, **spec):
    """Looks once at `runs`, and sends the final updates at the end of the block."""
    keys = {"recorder_type": recorder_type, "recorder_spec": spec, "shutdown_seconds": 60}
    config = load_config(None, keys, {})
    store = open_store("runs")
    forwarder = ManyRunsForwarder(create_recorders(config), config, store.location, once=True)
    watcher = Watcher(store, [forwarder], interval_seconds=60, keep_seconds=86400)
    try:
        eventually(lambda: watcher.advance(repeat=False) or watcher.has_seen_all)
        yield
    finally:
        forwarder.close()


def feed(recorder_type, **spec):
    with feeding(recorder_type, **spec):
        pass


def posts(inbox):
    return [json.loads(body) for _, _, body in inbox.requests]


def test_a_real_prometheus_scrapes_every_run_from_one_port(tmp_path):
    recent_runs.running("runs/vision/base")
    recent_runs.crashed("runs/speech/base")
    recent_runs.completed("runs/earlier", ago=7200)
    command = [sys.executable, "-m", "recorders", "watch", "runs", "--interval=0.05"]
    command += ["--recorder-type=prometheus", "--recorder-spec=port=0"]
    with open("out", "w") as out, subprocess.Popen(command, stdout=out, stderr=out) as watcher:
        try:
            served = eventually(lambda: re.search("serving http://(.+)/", Path("out").read_text()))
            with servers.prometheus(tmp_path, served[1]) as query:
                eventually(lambda: len(query("recorders_goodput_ratio")) == 2)
                assert query('recorders_outcome{run="vision/base",outcome="running"}') == [1]
                causes = 'recorders_findings_by_cause{root_cause="gpu_out_of_memory",host="n1"}'
                assert query(causes) == [1]
                assert query('recorders_step{run="earlier"}') == []
                shutil.rmtree("runs/speech")
                eventually(lambda: len(query("recorders_goodput_ratio")) == 1)
        finally:
            watcher.kill()


def test_the_shipped_alerts_fire_for_the_runs_in_trouble_and_no_other():
    recent_runs.running("runs/a/job")
    recent_runs.completed("runs/b/job")
    recent_runs.killed("runs/c/job")
    recent_runs.crashed("runs/d/job")
    recent_runs.running("runs/e/job", stalled_seconds=100)
    recent_runs.crashed("runs/f/job", ago=7200)
    feed("prometheus", textfile="metrics")
    (text,) = (path.read_text() for path in Path("metrics").iterdir())
    servers.check_metrics(text)
    series = []
    for line in text.splitlines():
        if line.startswith("recorders_") and "_bucket" not in line:
            name, value = line.rsplit(" ", 1)
            values = "0+60x10" if "updated_timestamp" in name else f"{float(value):f}+0x10"
            series.append({"series": name, "values": values})
    firing = {"c/job": "TrainingJobDied", "d/job": "TrainingJobDied", "e/job": "TrainingHang"}
    check = {
        "expr": 'count by (run, alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "6m",
        "exp_samples": [
            {"labels": f'{{run="{run}",alertname="{alert}"}}', "value": 1}
            for run, alert in firing.items()
        ],
    }
    rules = {
        "rule_files": [str(ROOT / "dashboards/prometheus/alerts.yml")],
        "tests": [{"interval": "1m", "input_series": series, "promql_expr_test": [check]}],
    }
    Path("test.yml").write_text(json.dumps(rules))
    command = [servers.binary("promtool"), "test", "rules", "test.yml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_pushgateway_keeps_nothing_of_a_run_that_is_gone():
    recent_runs.completed("runs/a", metadata={"team": "x"})
    recent_runs.completed("runs/b")
    with servers.pushgateway() as url:

        def runs():
            feed("prometheus", pushgateway=url)
            page = servers.get(f"{url}/metrics")
            return sorted(re.findall(r'recorders_goodput_ratio\{.*run="(\w)"', page))

        assert runs() == ["a", "b"]
        shutil.rmtree("runs/a")
        assert runs() == ["b"]


def test_a_storm_across_runs_is_digested_and_posted_once(inbox):
    names = [f"team{number}/job" for number in range(12)]
    for name in names:
        recent_runs.crashed(f"runs/{name}", metadata={"team": name[:-4]})
        Path(f"runs/{name}/posted").touch()  # No marker can be written there.
    recent_runs.crashed("runs/old", ago=7200)
    for _ in range(2):
        feed("webhook", url=inbox.url)
    assert [post["count"] for post in posts(inbox)] == [1, 1, 1, 1, 1, 7]
    told = [item for post in posts(inbox) for item in post.get("findings", [post])]
    assert sorted(item["run"] for item in told) == sorted(names)
    assert all(item["run"] == f"{item['metadata']['team']}/job" for item in told)
    digest = posts(inbox)[-1]
    assert digest["text"].startswith("7 runs: 7 more findings (crash: 7)")
    assert f"- {digest['runs'][0]}: " in digest["text"]


def test_a_webhook_that_hangs_holds_up_no_other_recorder():
    recent_runs.crashed("runs/a")
    with servers.hung() as address:
        spec = [f"--recorder-spec=url=http://{address}/", "--recorder-spec=textfile=all.prom"]
        arguments = ["watch", "runs", "--once", "--recorder-type=webhook,prometheus", *spec]
        result = cli(*arguments, "--recorder-spec=timeout_seconds=0.2")
    assert result.returncode == 0 and "did not answer" in result.stderr
    assert 'outcome="failed"' in Path("all.prom").read_text()


def test_gcp_writes_every_run_through_one_channel_and_one_thread(monkeypatch):
    for name in ("a/job", "b/job", "c/job"):
        recent_runs.completed(f"runs/{name}")
    channels = []
    transport = client.MetricServiceGrpcTransport
    monkeypatch.setattr(
        client,
        "MetricServiceGrpcTransport",
        lambda channel: channels.append(channel) or transport(channel=channel),
    )
    with CloudMonitoringEmulator() as emulator:
        with feeding("gcp", emulator=emulator.address):
            assert [thread.name for thread in threading.enumerate()].count("recorders-gcp") == 1
        for name in ("a/job", "b/job", "c/job"):
            assert emulator.latest("goodput_ratio", run=name) > 0.5
        assert (len(channels), emulator.refusals) == (1, [])


def test_otel_tells_the_runs_apart(inbox):
    recent_runs.completed("runs/a/job")
    recent_runs.completed("runs/b/job")
    feed("otel", endpoint=inbox.url, protocol="http")
    runs = {servers.attributes(item.resource)["recorders.run"] for item in inbox.resources()}
    assert runs == {"a/job", "b/job"}


def test_tensorboard_gets_a_directory_for_each_run():
    recent_runs.completed("runs/a")
    recent_runs.completed("runs/b")
    feed("tensorboard", logdir="board")
    assert sorted(os.listdir("board")) == ["a", "b"]
