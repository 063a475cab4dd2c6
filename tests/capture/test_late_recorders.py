"""`Measurement.add_recorders` and `measurement.locate_run`."""

from pathlib import Path

import pytest

from recorders import ConfigError, Event, measurement


def test_a_recorder_added_late_gets_the_whole_summary_and_is_added_once(capfd):
    with measurement.initialize(run="job", interval_seconds=3600) as running:
        for step in range(5):
            measurement.record(Event.START_STEP, step)
        running.add_recorders("log")
        running.add_recorders("log")
    assert capfd.readouterr().err.count("job: completed, step 4") == 1


def test_adding_an_unknown_recorder_is_refused_and_the_measurement_goes_on():
    with measurement.initialize(run="job") as running:
        with pytest.raises(ConfigError, match="no-such-recorder"):
            running.add_recorders("no-such-recorder")
        measurement.record(Event.START_STEP, 1)
    assert running.summary().kept_steps == 1


def test_locating_a_run_starts_nothing_and_agrees_with_initialize(monkeypatch):
    monkeypatch.setenv("RECORDERS_DIR", "elsewhere")
    located = measurement.locate_run(run="job")
    assert measurement.current() is None and not Path("elsewhere").exists()
    assert located == measurement.initialize(run="job").run_dir
    assert located.endswith("elsewhere/job")
