"""The drop-in for ml-goodput-measurement, called as MaxText calls it."""

import logging
import time
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest

import recorders
from recorders import ConfigError, measurement
from tests.support import python
from trainer_hooks.ml_goodput import CheckpointLogger, goodput, goodput_elastic, monitoring


def ago(seconds):
    return datetime.now(timezone.utc) - timedelta(seconds=seconds)


def summary():
    measurement.shutdown()
    return recorders.summarize("runs/job")


def test_an_end_recorded_straight_after_dispatch_does_not_shorten_the_step():
    recorder = goodput.GoodputRecorder("job", "log", True)
    recorder.record_job_start_time(ago(10))
    for step in range(10):
        recorder.record_step_start_time(step, ago(10 - step))
        recorder.record_step_end_time(step, ago(9.999 - step))
    recorder.record_job_end_time()
    found = summary()
    assert found.goodput > 0.9 and found.step_time.p50 == pytest.approx(1, abs=0.1)
    assert (found.outcome, found.kept_steps, found.warnings) == ("completed", 10, ())


def test_a_recorder_that_is_not_enabled_writes_nothing():
    recorder = goodput.GoodputRecorder("job", "log")
    recorder.record_job_start_time()
    recorder.record_step_start_time(1)
    assert measurement.current() is None and not Path("runs").exists()


def test_a_bad_name_is_refused_before_training():
    with pytest.raises(ConfigError, match="slash"):
        goodput.GoodputRecorder("a/b", "log", True)


def test_an_elastic_retry_with_a_new_recorder_is_one_attempt_that_redoes_steps():
    first = goodput_elastic.ElasticGoodputRecorder("job", "log", True)
    first.record_elastic_slice_counts(2, 2, 2, ago(30))
    first.record_job_start_time(ago(30))
    for step in range(10):
        first.record_step_start_time(step, ago(30 - step))
    # The exception that starts the retry leaves this open.
    first.record_data_loading_start_time(ago(20))
    first.record_elastic_wait_start_time("elastic_slice_down", ago(20))
    first.record_elastic_wait_end_time("elastic_slice_down", ago(15))
    first.record_elastic_reinit_start_time(ago(15))
    second = goodput_elastic.ElasticGoodputRecorder("job", "log", True)
    second.record_tpu_init_start_time(ago(15))
    second.record_tpu_init_end_time(ago(13))
    first.record_elastic_reinit_end_time(ago(12))
    for step in range(6, 18):
        second.record_step_start_time(step, ago(18 - step))
    second.record_job_end_time()
    found = summary()
    assert (len(found.attempts), found.kept_steps, found.redone_steps) == (1, 18, 4)
    spent = {name: round(seconds) for name, seconds in found.seconds.items() if seconds > 0.5}
    assert spent == {
        "productive": 18,
        "wasted_progress": 4,
        "custom:elastic_wait": 5,
        "custom:elastic_reinit": 3,
    }


def test_a_job_that_starts_again_in_its_process_redoes_steps():
    recorder = goodput.GoodputRecorder("job", "log", True)
    for began, steps in ((20, range(10)), (10, range(7, 17))):
        recorder.record_job_start_time(ago(began))
        for index, step in enumerate(steps):
            recorder.record_step_start_time(step, ago(began - index))
    recorder.record_job_end_time()
    assert summary().redone_steps == 3


def test_a_time_that_cannot_be_kept_is_a_warning_in_the_report():
    recorder = goodput.GoodputRecorder("job", "log", True)
    recorder.record_job_start_time()
    recorder.record_step_start_time(1, ago(-3600))
    assert "a time in the future" in summary().warnings[0]


def test_the_calculator_reads_a_running_job_in_the_configured_directory(monkeypatch):
    monkeypatch.setenv("RECORDERS_DIR", "elsewhere")
    calculator = goodput.GoodputCalculator("job", "log")
    assert not calculator.has_job_end_entry()
    with pytest.raises(ValueError, match="elsewhere/job"):
        calculator.get_job_goodput()
    recorder = goodput.GoodputRecorder("job", "log", True)
    start = ago(20)
    recorder.record_job_start_time(start)
    for step, second in enumerate((5, 7, 9, 11, 16, 18)):
        recorder.record_step_start_time(step, start + timedelta(seconds=second))
    assert not calculator.has_job_end_entry() and calculator.get_job_goodput()[2] == 4
    recorder.record_job_end_time(start + timedelta(seconds=20))
    assert calculator.has_job_end_entry()
    assert calculator.get_job_goodput() == (pytest.approx(75, abs=0.5), {}, 5)
    assert calculator.get_step_deviation() == pytest.approx({0: 0, 1: 0, 2: 0, 3: 3, 4: 0}, abs=0.1)
    share, badput, _, seconds, _ = calculator.get_job_goodput_interval(
        start, start + timedelta(seconds=10)
    )
    assert (share, badput[goodput.BadputType.OTHER], seconds) == pytest.approx((50, 50, 10), abs=1)


@pytest.mark.slow
def test_a_crash_and_its_restart_are_one_run():
    script = """
        import sys
        from trainer_hooks.ml_goodput import goodput
        recorder = goodput.GoodputRecorder("job", "log", True)
        recorder.record_job_start_time()
        for step in range(int(sys.argv[1]), int(sys.argv[2])):
            recorder.record_step_start_time(step)
        assert step > 10
        recorder.record_job_end_time()
    """
    ranks = {"TPU_WORKER_ID": "1", "TPU_WORKER_HOSTNAMES": "a,b"}
    assert [python(script, *s, env=ranks).returncode for s in ((0, 8), (5, 12))] == [1, 0]
    found = summary()
    assert [attempt.outcome for attempt in found.attempts] == ["failed", "completed"]
    assert (found.kept_steps, found.warnings) == (12, ())


@pytest.mark.slow
def test_orbax_gives_its_checkpoint_times_through_the_logger():
    import numpy
    import orbax.checkpoint as ocp

    recorder = goodput.GoodputRecorder("job", "log", True)
    recorder.record_job_start_time()
    manager = ocp.CheckpointManager(Path("checkpoints").absolute(), logger=CheckpointLogger())
    recorder.record_step_start_time(0)
    began = time.monotonic()
    manager.save(0, args=ocp.args.StandardSave({"weights": numpy.ones(4)}))
    blocked = time.monotonic() - began
    manager.wait_until_finished()
    manager.restore(0)
    manager.close()
    recorder.record_job_end_time()
    found = summary()
    assert found.phase_counts == {"checkpoint_save": 1, "checkpoint_restore": 1}
    assert 0 < found.seconds["checkpoint_save"] <= blocked


def monitor(tensorboard_dir="board"):
    options = monitoring.GCPOptions(enable_gcp_goodput_metrics=False)
    return monitoring.GoodputMonitor("job", "log", tensorboard_dir, 30, True, gcp_options=options)


@pytest.mark.slow
def test_the_monitor_publishes_to_tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    recorder = goodput.GoodputRecorder("job", "log", True)
    recorder.record_job_start_time(ago(4))
    monitor().start_goodput_uploader()
    recorder.record_step_start_time(1, ago(3))
    recorder.record_job_end_time()
    goodput_ratio = summary().goodput
    events = EventAccumulator("board/goodput/job").Reload()
    assert events.Scalars("goodput_ratio")[-1].value == pytest.approx(goodput_ratio)


def test_configured_recorders_take_the_monitors_place(monkeypatch):
    monkeypatch.setenv("RECORDERS_RECORDER_TYPE", "log")
    monitor().start_goodput_uploader()
    goodput.GoodputRecorder("job", "log", True).record_job_start_time()
    summary()
    assert not Path("board").exists()


def test_a_destination_that_cannot_be_used_does_not_stop_the_job(caplog):
    with caplog.at_level(logging.WARNING):
        monitor("ftp://host/board").start_goodput_uploader()
        goodput.GoodputRecorder("job", "log", True).record_job_start_time()
    assert "does not publish to tensorboard" in caplog.text
