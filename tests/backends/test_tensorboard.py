import errno
import json
import math
import signal
import sys
from dataclasses import replace

import pytest

from recorders import ConfigError, RecordersError
from recorders.backends.tensorboard import TensorBoardRecorder
from recorders.summary import Attempt
from recorders.testing import RecorderConformance
from tests.backends import servers
from tests.backends.updates import JOB, Feeder, entry, steps
from tests.support import ROOT, eventually, python


class TestConformance(RecorderConformance):
    recorder_type = "tensorboard"


def start(job=JOB):
    feed = Feeder(TensorBoardRecorder(logdir="logs"), job)
    feed([entry(0, "START_JOB")], last_step=None)
    return feed


def read(tag):
    return servers.read_tensorboard("logs/llama")[tag]


def test_the_tensorboard_recorder_writes_goodput_its_breakdown_step_time_and_every_value():
    odd = entry(4, "VALUES", 2, values={"eval/top 1": math.inf, "huge": 1e300})
    start()([*steps([1, 2, 3], loss=2.5), odd])
    assert read("goodput_ratio") == read("recent_step_seconds") == [(3, 0.75)]
    assert read("category_seconds/data_loading") == [(3, 25)]
    assert read("value/loss") == [(1, 2.5), (2, 2.5), (3, 2.5)]
    assert read("value/eval/top 1") == read("value/huge") == [(2, math.inf)]
    assert json.loads(read("metadata")[0][1]) == {"team": "vision"}


@pytest.mark.slow
def test_tensorboard_shows_redone_steps_once_after_a_restart_on_a_slow_clock(monkeypatch, tmp_path):
    first = start()
    first(steps(range(1, 6)), goodput=0.5)
    first(steps(range(6, 11)))
    with monkeypatch.context() as patch:
        patch.setattr("time.time_ns", lambda: 10**18)
        start()(steps([8, 9], loss=2), goodput=0.25)
    expected = {
        "value/loss": [(n, 1) for n in range(1, 8)] + [(8, 2), (9, 2)],
        "goodput_ratio": [(5, 0.5), (9, 0.25)],
    }
    assert {tag: read(tag) for tag in expected} == expected

    # The program itself, which reads with its Rust data server where it can.
    port = servers.free_port()
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", tmp_path / "logs"]

    def shown(tag):
        url = f"http://127.0.0.1:{port}/data/plugin/scalars/scalars?run=llama&tag={tag}"
        try:
            return [(step, value) for _, step, value in json.loads(servers.get(url))]
        except OSError:
            return None

    with servers.running([*command, "--host", "127.0.0.1", "--port", port], port) as process:
        try:
            eventually(lambda: {tag: shown(tag) for tag in expected} == expected)
        finally:
            process.send_signal(signal.SIGTERM)
            process.wait(30)


def test_a_rollback_replaces_the_steps_it_undid():
    restore = [entry(5, "START_CHECKPOINT_RESTORE"), entry(6, "END_CHECKPOINT_RESTORE")]
    start()([*steps([1, 2, 3, 4]), *restore, *steps([2, 3], loss=2)])
    assert read("value/loss") == [(1, 1), (2, 2), (3, 2)]


def test_a_counter_that_starts_over_hides_nothing():
    start()([*steps([0, 1]), *steps([0, 1], loss=2), *steps([None], loss=3)])
    assert read("value/loss") == [(0, 1), (1, 1), (2, 2), (3, 2), (4, 3)]


def test_a_repeated_step_number_keeps_its_place():
    start()(steps([1, 1, 2]))
    assert read("value/loss") == [(1, 1), (1, 1), (2, 1)]


def test_an_attempt_that_dies_before_its_first_step_hides_nothing():
    start()(steps([1, 2, 3]))
    attempts = (Attempt(0, 3, 1, 3, "killed"), Attempt(9, 10, None, None, "failed"))
    start()(final=True, goodput=0.25, last_step=None, attempts=attempts)
    assert len(read("value/loss")) == 3
    assert read("goodput_ratio")[-1] == (3, 0.25)


@pytest.mark.slow
def test_fast_steps_are_thinned_and_the_last_is_kept():
    start()(steps(range(1, 5002)))
    assert 500 < len(read("value/loss")) <= 1000 and read("value/loss")[-1][0] == 5001


def test_summaries_alone_are_enough():
    feed = Feeder(TensorBoardRecorder(logdir="logs"))
    for step in (5, 9, 7):
        feed(last_step=step)
    assert read("value/loss") == [(5, 2.5), (7, 2.5)]


def test_only_the_leader_writes(tmp_path):
    start(replace(JOB, rank=1, leader=False))(steps([1]), final=True)
    assert not list(tmp_path.iterdir())


def test_a_full_disk_tears_no_later_record_and_loses_no_restart(monkeypatch):
    def half_open(path, mode):
        with open(path, mode) as file:
            file.write(b"\x20\0\0")
        raise OSError(errno.ENOSPC, "No space left on device")

    start()(steps([1, 2, 3, 4]))
    feed = start()
    with monkeypatch.context() as patch, pytest.raises(RecordersError, match="No space left"):
        patch.setattr("recorders.backends.event_files.open", half_open, raising=False)
        feed(steps([2], loss=2))
    feed(steps([3], loss=2))
    assert read("value/loss") == [(1, 1), (3, 2)]


def test_tensorflow_is_not_imported_where_it_is_installed(tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('imported')")
    script = """
        from recorders.tensorboard import TensorBoardRecorder
        from tests.backends.updates import Feeder, steps
        Feeder(TensorBoardRecorder(logdir="logs"))(steps([1]))
    """
    result = python(script, env={"PYTHONPATH": str(ROOT)})
    assert (result.returncode, result.stderr) == (0, "")
    assert read("goodput_ratio") == [(1, 0.75)]


def test_a_url_of_no_known_store_is_refused():
    with pytest.raises(ConfigError, match="gs://BUCKET/PATH"):
        TensorBoardRecorder(logdir="ftp://host/logs")


def test_an_elastic_retry_with_no_restore_replaces_the_steps_that_it_redoes():
    retry = [entry(5, "START_ACCELERATOR_INIT"), entry(6, "END_ACCELERATOR_INIT")]
    start()([*steps([1, 2, 3], loss=1.0), *retry, *steps([2, 3], start=7, loss=2.0)])
    assert read("value/loss") == [(1, 1.0), (2, 2.0), (3, 2.0)]
