"""The drop-in for ml-goodput-measurement, called in orders and with values that real jobs have."""

import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone
from pathlib import Path
from types import SimpleNamespace

import pytest

import recorders
from recorders import measurement
from tests.support import python
from trainer_hooks.ml_goodput import goodput, goodput_elastic, monitoring


@pytest.fixture
def ago():
    now = datetime.now(timezone.utc)
    return lambda seconds: now - timedelta(seconds=seconds)


def summary(name="job"):
    measurement.shutdown()
    return recorders.summarize(f"runs/{name}")


def recorder_of(name="job"):
    return goodput_elastic.ElasticGoodputRecorder(name, "log", True)


def monitor():
    options = monitoring.GCPOptions(enable_gcp_goodput_metrics=False)
    return monitoring.GoodputMonitor("job", "log", "", 30, True, gcp_options=options)


def test_accelerator_hours_follow_the_slices_of_a_job_that_starts_with_one_down(monkeypatch, ago):
    bridge = SimpleNamespace(
        backends_are_initialized=lambda: True, default_backend=lambda: "tpu", device_count=lambda: 8
    )
    monkeypatch.setitem(sys.modules, "jax._src.xla_bridge", bridge)
    recorder = recorder_of()
    recorder.record_elastic_slice_counts(1, 2, 1)
    recorder.record_job_start_time(ago(20))
    for step in range(20):
        if step == 10:
            recorder.record_elastic_slice_counts(2, 2, 2, ago(10))
        recorder.record_step_start_time(step, ago(20 - step))
    recorder.record_job_end_time(ago(0))
    found = summary()
    assert found.accelerator_hours * 3600 == pytest.approx(10 * 4 + 10 * 8, rel=0.02)
    assert found.slice_efficiency["stepping"] == pytest.approx(0.75, abs=0.01)


def test_an_earlier_start_is_kept_although_the_monitor_came_first(ago):
    monitor().start_goodput_uploader()
    recorder = recorder_of()
    recorder.record_job_start_time(ago(20))
    recorder.record_step_start_time(0, ago(5))
    recorder.record_job_end_time(ago(0))
    found = summary()
    assert (found.goodput, found.warnings) == (pytest.approx(0.25, abs=0.01), ())


def test_a_monitor_without_a_recorder_adds_no_attempt_to_the_run(caplog):
    outside = monitor()
    outside.start_goodput_uploader()
    outside.stop_goodput_uploader()
    assert not Path("runs").exists() and "recorders watch" in caplog.text


def test_a_start_that_cannot_be_kept_is_a_warning_in_the_report(ago):
    recorder_of().record_job_start_time(ago(-3600))
    assert "a time in the future" in summary().warnings[0]


def test_calls_for_another_name_do_not_cut_the_running_job_into_attempts(caplog):
    first, second = recorder_of("first"), recorder_of("second")
    first.record_job_start_time()
    for step in range(5):
        first.record_step_start_time(step)
        second.record_step_start_time(step)
    first.record_job_end_time()
    second.record_job_end_time()
    found = summary("first")
    assert (len(found.attempts), found.kept_steps) == (1, 5)
    assert caplog.text.count("'second' are not recorded") == 1


def test_jobs_that_follow_each_other_are_separate_runs():
    for name in ("first", "second"):
        recorder = recorder_of(name)
        recorder.record_job_start_time()
        recorder.record_step_start_time(0)
        recorder.record_job_end_time()
    assert [summary(name).kept_steps for name in ("first", "second")] == [1, 1]


@pytest.mark.parametrize("odd", ["soon", float("nan"), float("inf"), [1], object()])
def test_odd_arguments_neither_raise_nor_lose_the_step(odd):
    recorder = recorder_of()
    recorder.record_job_start_time(odd)
    recorder.record_step_start_time(0, odd)
    recorder.record_elastic_slice_counts(odd, odd, odd)
    recorder.record_custom_badput_event_start_time(odd, odd)
    recorder.record_custom_badput_event_end_time(odd, odd)
    recorder.record_job_end_time(odd)
    found = summary()
    assert (found.outcome, found.kept_steps) == ("completed", 1)
    assert any("not a time" in warning for warning in found.warnings)


def test_a_bad_config_does_not_raise_from_a_step(monkeypatch, caplog):
    monkeypatch.setenv("RECORDERS_RECORDER_TYPE", "no-such-recorder")
    recorder_of("misconfigured").record_step_start_time(0)
    assert "no-such-recorder" in caplog.text


def test_custom_events_are_paired_whatever_their_letter_case(ago):
    recorder = recorder_of()
    recorder.record_job_start_time(ago(10))
    recorder.record_step_start_time(0, ago(10))
    recorder.record_custom_badput_event_start_time(ago(8), "sdc_check")
    recorder.record_custom_badput_event_end_time(ago(6), "SDC_check")
    recorder.record_job_end_time(ago(0))
    assert summary().seconds["custom:sdc_check"] == pytest.approx(2, abs=0.1)


def test_loading_on_another_thread_outlasts_a_step_and_moves_no_step(ago):
    recorder = recorder_of()
    recorder.record_job_start_time(ago(10))
    recorder.record_step_start_time(0, ago(10))
    with ThreadPoolExecutor(1) as loader:
        loader.submit(recorder.record_data_loading_start_time, ago(7)).result()
        recorder.record_step_start_time(1, ago(6))
        loader.submit(recorder.record_data_loading_end_time, ago(4)).result()
    recorder.record_job_end_time(ago(0))
    found = summary()
    assert found.background_seconds == {"data_loading": pytest.approx(3, abs=0.1)}
    assert found.goodput == pytest.approx(1, abs=0.01)


@pytest.mark.slow
def test_a_forked_worker_and_an_end_at_exit_do_not_hide_a_crash():
    script = """
        import atexit, os
        from trainer_hooks.ml_goodput import goodput
        recorder = goodput.GoodputRecorder("job", "log", True)
        atexit.register(recorder.record_job_end_time)
        recorder.record_job_start_time()
        recorder.record_step_start_time(0)
        if not os.fork():
            recorder.record_data_loading_start_time()
            os._exit(0)
        os.wait()
        raise KeyError("label")
    """
    assert python(script).returncode == 1
    assert [attempt.outcome for attempt in summary().attempts] == ["failed"]


def test_the_calculator_sees_a_retry_that_fails_while_it_reinitialises(ago):
    recorder = recorder_of()
    recorder.record_job_start_time(ago(40))
    for step in range(10):
        recorder.record_step_start_time(step, ago(40 - step))
    for began in (30, 20):
        recorder.record_elastic_wait_start_time("elastic_slice_down", ago(began))
        recorder.record_elastic_wait_end_time("elastic_slice_down", ago(began - 6))
        recorder.record_elastic_reinit_start_time(ago(began - 6))
    recorder.record_elastic_reinit_end_time(ago(10))
    for step in range(6, 16):
        recorder.record_step_start_time(step, ago(16 - step))
    recorder.record_job_end_time(ago(0))
    percent, badput, _ = goodput_elastic.ElasticGoodputCalculator("job", "").get_job_goodput(True)
    kinds = goodput.BadputType
    found = (percent, badput[kinds.ELASTIC_SLICE_DOWN], badput[kinds.ELASTIC_REINITIALIZATION])
    assert found == pytest.approx((40, 30, 20), abs=0.5)


def test_a_restart_that_repeats_the_first_start_time_keeps_the_earlier_attempt(ago):
    for steps in (range(10), range(7, 17)):
        recorder = recorder_of()
        recorder.record_job_start_time(ago(20))
        for step in steps:
            recorder.record_step_start_time(step)
        measurement.shutdown()
    found = summary()
    assert (len(found.attempts), found.kept_steps, found.redone_steps) == (2, 17, 3)
    assert ["before the previous event" in warning for warning in found.warnings] == [True]
