"""Journals in a local S3 server (moto) and a local GCS emulator, and on a mounted bucket."""

import contextlib
import logging
import os
import shutil
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import urllib.request
from collections import Counter
from pathlib import Path

import pytest

import recorders
from recorders import ConfigError, Event, measurement
from recorders.backends.tensorboard import TensorBoardRecorder
from recorders.journal import host
from recorders.journal.stores import open_store, uploader
from recorders.journal.stores.bucket import Bucket
from recorders.journal.stores.local import Directory
from tests.backends.servers import read_tensorboard
from tests.backends.updates import Feeder, entry
from tests.support import cli, compacted_runs, eventually, python, report
from tests.support.jsonl_runs import imported, restarted, summary

pytestmark = pytest.mark.slow

JOB = """
import os, sys, time
from recorders import Event, measurement
measurement.initialize(dir=sys.argv[1], run="job", upload_seconds=0.5, drain_seconds=0.1)
measurement.record(Event.START_JOB)
for step in range(int(sys.argv[2]), 10**6):
    measurement.record(Event.START_STEP, step)
    time.sleep(0.01)
    measurement.record(Event.END_STEP, step)
    if os.path.exists("stop"):
        break
print(step)
"""


class Relay(socketserver.ThreadingTCPServer):
    """Stands between the job and the store, so that the store can be down for a while."""

    daemon_threads = True

    def __init__(self, port):
        self.up, self.refused, self.port = True, 0, port
        super().__init__(("127.0.0.1", 0), None)

    def finish_request(self, request, client_address):
        with socket.create_connection(("127.0.0.1", self.port)) as store:
            threading.Thread(target=self.copy, args=(store, request), daemon=True).start()
            self.copy(request, store)

    def copy(self, source, target):
        with contextlib.suppress(OSError):
            while (data := source.recv(65536)) and self.up:
                target.sendall(data)
            self.refused += not self.up
            target.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="module", params=["s3", "gs"])
def server(request, tmp_path_factory):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = {
        "s3": f"moto.server -H 127.0.0.1 -p {port}",
        "gs": f"gcp_storage_emulator start --host=127.0.0.1 --port={port} --default-bucket=bucket"
        " --in-memory",
    }[request.param]
    process = subprocess.Popen(
        [sys.executable, "-m", *command.split()],
        cwd=tmp_path_factory.mktemp("store"),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        eventually(listening)
        if request.param == "s3":
            create = urllib.request.Request(f"http://127.0.0.1:{port}/bucket", method="PUT")
            urllib.request.urlopen(create).close()
        yield request.param, port
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def store(server, monkeypatch, tmp_path):
    scheme, port = server
    with Relay(port) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        # A name, not an address: looking one up at exit is where a last upload can fail.
        endpoint = f"http://localhost:{relay.server_address[1]}"
        for name in ("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST"):
            monkeypatch.setenv(name, endpoint)
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "test")
        relay.dir = f"{scheme}://bucket/{tmp_path.name}"
        yield relay
        relay.shutdown()


@contextlib.contextmanager
def job(directory, first_step):
    process = subprocess.Popen(
        [sys.executable, "-c", JOB, directory, str(first_step)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        yield process
    finally:
        process.kill()
        process.communicate()


def last_step(run_dir):
    with contextlib.suppress(recorders.JournalError):
        return recorders.summarize(run_dir).last_step or 0
    return 0


def steps(run_dir):
    entries = recorders.read_entries(run_dir)
    return [entry.step for _, entry in entries if entry.event is Event.END_STEP]


def test_a_job_that_lost_its_host_resumes_as_one_run_with_two_attempts(store, monkeypatch):
    run_dir = f"{store.dir}/job"
    with job(store.dir, 0):
        eventually(lambda: any(size > 4000 for size in open_store(run_dir).files().values()))
        assert cli("watch", run_dir, "--once").returncode == 0
    shutil.rmtree(os.environ["RECORDERS_RING_DIR"])
    os.mkdir(os.environ["RECORDERS_RING_DIR"])
    Path("stop").touch()
    resumed = python(JOB + "print(measurement.current().summary().whole_run)", store.dir, 5)
    assert resumed.returncode == 0 and not resumed.stderr

    summary = report(run_dir)
    assert [a["outcome"] for a in summary["attempts"]] == ["killed", "completed"]
    assert summary["last_step"] == 5 and summary["seconds"]["wasted_progress"] > 0
    assert not summary["warnings"]
    assert not os.listdir(os.environ["RECORDERS_RING_DIR"])
    assert "job" in cli("report", store.dir).stdout


def test_a_store_that_is_down_for_a_while_loses_nothing(store):
    with job(store.dir, 0) as process:
        eventually(lambda: open_store(f"{store.dir}/job").files())
        store.up = False
        eventually(lambda: store.refused >= 3)
        store.up = True
        Path("stop").touch()
        output, _ = process.communicate(timeout=60)
    assert steps(f"{store.dir}/job") == list(range(int(output) + 1))
    assert report(f"{store.dir}/job")["outcome"] == "completed"


def test_what_a_killed_job_had_not_uploaded_is_saved_from_its_host(store):
    store.up = False
    died = python(
        JOB.replace('os.path.exists("stop")', "step == 60") + "os.kill(os.getpid(), 9)",
        store.dir,
        0,
    )
    assert died.returncode == -signal.SIGKILL
    store.up = True
    assert steps(f"{store.dir}/job") == list(range(61))
    assert not os.listdir(os.environ["RECORDERS_RING_DIR"])


def test_the_leader_reads_its_earlier_attempts_from_the_store(store):
    for first, outcome in ((0, RuntimeError), (2, None)):
        started = measurement.initialize(dir=store.dir, run="job")
        for step in range(first, 4):
            measurement.record(Event.START_STEP, step)
        eventually(lambda: started.summary().whole_run)  # noqa: B023
        if outcome:
            measurement.record_failure(outcome())
        measurement.shutdown()
    assert [attempt.outcome for attempt in started.summary().attempts] == ["failed", "completed"]


class Counting(Directory):
    """Publishes a file only when it is closed, as a mounted bucket does, and counts."""

    calls = Counter()  # noqa: RUF012

    def create(self, name, data):
        self.calls["create"] += 1
        self.calls["bytes"] += len(data)
        super().create(name, data)


def test_a_month_of_uploads_leaves_few_objects_and_costs_one_write_each(tmp_path):
    Counting.calls.clear()
    store = Counting(str(tmp_path))
    store._write = lambda name, data: (tmp_path / name).write_bytes(data)
    writer = uploader.Uploader(store, "file", None, 3600)
    minutes, expected = 30 * 24 * 60, bytearray()
    writer.close(0)
    writer._thread.join()
    for minute in range(minutes):
        data = minute.to_bytes(4, "little") * 100
        expected += data
        writer.append(data)
        writer._upload()
    assert Counting.calls["create"] == minutes
    assert Counting.calls["bytes"] < 6 * len(expected)
    assert len(os.listdir(tmp_path)) < 64
    joined = open_store(tmp_path)
    assert joined.files() == {"file": len(expected)}
    assert joined.read("file", 0, len(expected)) == expected


def test_a_mounted_bucket_gets_few_files_and_none_is_written_twice(monkeypatch):
    mounts = f"/dev/sda / ext4 rw 0 0\nmy-bucket {os.getcwd()} fuse.gcsfuse rw 0 0"
    read = host._read
    monkeypatch.setattr(host, "_read", lambda p: mounts if p.endswith("mounts") else read(p))
    opened, real_open = [], Directory._open
    monkeypatch.setattr(
        Directory,
        "_open",
        lambda self, name, flag: opened.append(name) or real_open(self, name, flag),
    )
    with measurement.initialize(run="job"):
        for step in range(5000):
            measurement.record(Event.START_STEP, step)
            measurement.record(Event.END_STEP, step)
    assert len(opened) == len(set(opened)) <= 6
    assert all(name.endswith(".seg") for name in opened)
    assert steps("runs/job") == list(range(5000))


def test_a_missing_segment_is_named_and_the_rest_is_read():
    started = measurement.initialize(run="job", segments=True, upload_seconds=0.05)
    for step in range(4):
        measurement.record(Event.END_STEP, step)
        before = len(os.listdir("runs/job")) if os.path.isdir("runs/job") else 0
        started.summary()
        eventually(lambda: os.path.isdir("runs/job") and len(os.listdir("runs/job")) > before)  # noqa: B023
    measurement.shutdown()
    files = sorted(Path("runs/job").iterdir(), key=lambda p: int(p.suffixes[-2][1:].split("-")[0]))
    files[2].unlink()
    assert steps("runs/job")[-1] == 3
    assert "is damaged" in recorders.summarize("runs/job").warnings[0]


@pytest.mark.parametrize("url", ["ftp://host/runs", "s3://", "s3://key:secret@bucket/runs"])
def test_a_url_that_cannot_be_used_is_refused_with_the_fix(url, caplog):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(ConfigError, match="gs://BUCKET/PATH") as error:
        measurement.initialize(dir=url, run="job")
    assert "secret" not in str(error.value) + caplog.text


def test_tensorboard_reads_the_event_files_that_went_to_a_bucket(store, monkeypatch):
    monkeypatch.setattr("recorders.backends.event_files._OBJECT_BYTES", 1500)
    feed = Feeder(TensorBoardRecorder(logdir=store.dir))
    feed([entry(0, "START_JOB")], last_step=None)
    for step in range(1, 7):
        feed([entry(step, "START_STEP", step)], last_step=step)
    bucket = open_store(f"{store.dir}/llama")
    Path("copy").mkdir()
    for name, size in bucket.files().items():
        Path("copy", name).write_bytes(bucket.read(name, 0, size))
    assert 1 < len(bucket.files()) < 6
    assert [step for step, _ in read_tensorboard("copy")["goodput_ratio"]] == [1, 2, 3, 4, 5, 6]


def test_compaction_in_a_store_survives_sigkill_at_any_step_and_a_late_upload(store):
    script = compacted_runs.attempt(range(300), is_killed=True)
    name, data = compacted_runs.journal(script)
    source = compacted_runs.write("source", script, segments=2)
    copies = compacted_runs.killed_at_each_step(source, store.dir)
    # The data file, the stub, and the deletion of each segment.
    assert len(copies) == 4
    for copy in copies:
        reader = open_store(copy)
        assert reader.files() == {name: len(data)}
        compacted_runs.compact(copy)
        assert reader.read(name, 0, len(data)) == data
        sizes = compacted_runs.stored(copy)
        assert len(sizes) == 2 and sum(sizes.values()) < len(data) / 5
    assert compacted_runs.summary(copy)["seconds"] == compacted_runs.summary(source)["seconds"]
    reader.create(f"{name}.9-{len(data) + 4}.seg", data[9:] + b"late")
    assert compacted_runs.contents(copy) == {name: data + b"late"}


def test_old_events_are_dropped_from_a_directory_of_runs_in_a_store(store):
    run_dir = f"{store.dir}/job"
    compacted_runs.write(run_dir, compacted_runs.attempt(range(700)), segments=2)
    expected = compacted_runs.summary(run_dir)
    assert compacted_runs.compact(store.dir, "--drop-before", 2 * 10**9)["dropped_events"]
    assert compacted_runs.summary(run_dir) == expected
    assert len(compacted_runs.stored(run_dir)) == 2


def test_a_cached_report_on_a_bucket_sees_an_object_replaced_by_one_of_its_size(store, monkeypatch):
    imported(restarted(), f"{store.dir}/job")
    expected = summary(store.dir)
    with monkeypatch.context() as unreadable:
        unreadable.setattr(Bucket, "read", None)
        assert summary(store.dir) == expected
    bucket = Bucket(f"{store.dir}/job")
    name, size = max(bucket.files().items())
    bucket.create(name, bucket.read(name, 0, size - 20) + bytes(20))
    assert "damaged" in summary(store.dir)["runs"][0]["warnings"][0]
