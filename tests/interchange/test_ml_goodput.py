"""The entries come from the real ml-goodput-measurement, writing to a log in memory."""

import json
from datetime import datetime, timezone

import pytest
from ml_goodput_measurement.src.goodput import GoodputRecorder
from ml_goodput_measurement.src.goodput_elastic import ElasticGoodputRecorder

from tests.peers.goodput_log import MemoryLog, percentages
from tests.support.jsonl_runs import T0, imported, summary


def at(seconds):
    return datetime.fromtimestamp(T0 + seconds, timezone.utc)


class Log(MemoryLog):
    def saved(self):
        """As `gcloud logging read --format=json` prints it: indented, and the newest first."""
        wrapped = [
            {"insertId": str(index), "jsonPayload": entry, "logName": "projects/p/logs/goodput"}
            for index, entry in enumerate(self.entries)
        ]
        return json.dumps(wrapped[::-1], indent=2).encode()


def record(log, job="job", announce_restart=True):
    recorder = GoodputRecorder(job, "goodput", True, cloud_logger=log)
    for start, first, last in ((0, 0, 50), (200, 40, 99)):
        if announce_restart or not start:
            recorder.record_job_start_time(at(start))
        recorder.record_tpu_init_start_time(at(start))
        recorder.record_tpu_init_end_time(at(start + 4))
        recorder.record_training_preparation_start_time(at(start + 4))
        recorder.record_training_preparation_end_time(at(start + 7))
        recorder.record_data_loading_start_time(at(start + 7))
        recorder.record_data_loading_end_time(at(start + 10))
        now = start + 10
        for step in range(first, last + 1):
            recorder.record_step_start_time(step, at(now))
            now += 2
            if step == 39:
                for worker in (-0.25, 0.25):
                    recorder.record_checkpoint_save_stats(
                        step=step,
                        directory="gs://bucket",
                        checkpoint_manager_blocking_start_time=T0 + now + worker,
                        checkpoint_manager_blocking_duration_secs=5,
                    )
                now += 5
            if step == 70:
                recorder.record_custom_badput_event_start_time(at(now), "sdc_check")
                recorder.record_custom_badput_event_end_time(at(now := now + 6), "SDC_check")
    recorder.record_checkpoint_restore_stats(
        step=39,
        directory="gs://bucket",
        checkpoint_manager_start_time=T0 + 205,
        checkpoint_manager_duration_secs=1,
    )
    recorder.record_job_end_time(at(now))
    return recorder


_EXPECTED = {
    "productive": 200,
    "accelerator_init": 8,
    "training_preparation": 5,
    "data_loading": 6,
    "checkpoint_save": 5,
    "checkpoint_restore": 1,
    "wasted_progress": 20,
    "restart": 85,
    "custom:sdc_check": 6,
}


@pytest.mark.parametrize("announce_restart", [True, False])
def test_a_saved_log_gives_the_breakdown(announce_restart):
    record(log := Log(), announce_restart=announce_restart)
    imported(log.saved())
    assert "Imported 0 events" in imported(log.saved() + log.saved())
    report = summary()
    assert {name: x for name, x in report["seconds"].items() if x} == _EXPECTED
    assert [a["outcome"] for a in report["attempts"]] == ["killed", "completed"]
    assert report["warnings"] == []


def test_the_library_computes_the_same_goodput_from_its_log():
    record(log := Log())
    imported(log.saved())
    theirs, _ = percentages(log)
    assert summary()["goodput"] * 100 == pytest.approx(theirs, abs=0.01)


def test_loading_that_a_step_did_not_wait_for_is_not_charged():
    recorder = record(log := Log())
    recorder.record_data_loading_start_time(at(11))
    recorder.record_data_loading_end_time(at(15))
    imported(log.saved())
    report = summary()
    assert (report["seconds"]["data_loading"], report["background_seconds"]) == (
        6,
        {"data_loading": 4},
    )


def test_a_log_of_two_jobs_needs_a_choice_and_other_entries_are_skipped():
    record(log := Log())
    record(log, "another")
    log.entries.append({"message": "hello"})
    assert '"another", "job"' in imported(log.saved(), status=2)
    assert "Skipped" in imported(log.saved(), "runs/job", "--run", "job")
    assert summary()["seconds"]["productive"] == 200


def test_a_bad_entry_is_named_by_the_line_it_starts_on():
    record(log := Log())
    log.entries[-2] = {"step_count": "seven", "step_start_time": T0}
    second = [n for n, text in enumerate(log.saved().splitlines(), 1) if text == b"  {"][1]
    assert f'line {second}: "step_count"' in imported(log.saved(), status=2)


def test_slice_counts_give_efficiency_and_belong_to_the_start_that_follows_them():
    recorder = ElasticGoodputRecorder("job", "goodput", True, cloud_logger=(log := Log()))
    for start, first, active in ((0, 0, 4), (100, 20, 2)):
        recorder.record_elastic_slice_counts(active, 4, 4, at(start - 0.5))
        recorder.record_job_start_time(at(start))
        for second in range(21 if not start else 20):
            recorder.record_step_start_time(first + second, at(start + second))
    recorder.record_elastic_slice_counts(4, 4, 4, at(110))
    recorder.record_job_end_time(at(120))
    imported(log.saved())
    assert "Imported 0 events" in imported(log.saved())
    assert [a["end"] - a["start"] for a in summary()["attempts"]] == pytest.approx([20, 20])
    assert summary("runs/job", "--until", T0 + 20)["slice_efficiency"]["stepping"] == 1
    later = summary("runs/job", "--since", T0 + 100)["slice_efficiency"]
    assert later == pytest.approx({"stepping": 0.75, "available": 1})
