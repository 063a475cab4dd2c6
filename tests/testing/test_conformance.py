import subprocess
import sys
from pathlib import Path

import pytest

from recorders import Event, measurement
from recorders.testing import CapturingRecorder, RecorderConformance


class TestCapture(RecorderConformance):
    recorder_type = "capture"


class TestLog(RecorderConformance):
    recorder_type = "log"
    recorder_spec = ("all_ranks=true",)


def test_the_capturing_recorder_has_everything_after_shutdown():
    with measurement.initialize(recorder_type="capture", metadata={"team": "speech"}):
        measurement.record(Event.START_STEP, 1)
        measurement.record(Event.END_STEP, 1, loss=0.5)
    captured = CapturingRecorder.latest()
    [end] = [entry for entry in captured.entries if entry.event is Event.END_STEP]
    assert (end.step, end.values, end.metadata) == (1, {"loss": 0.5}, {"team": "speech"})
    assert (captured.summary.outcome, captured.closed) == ("completed", True)


FAULTY = """
import json, random, threading
from recorders import Recorder, register_recorder
from recorders.testing import RecorderConformance

@register_recorder("faulty")
class Faulty(Recorder):
    def __init__(self, **anything):
        threading.Thread(target=int).start()

    def export(self, update):
        self.line = json.dumps(dict(update.summary.values), allow_nan=False)
        random.random()

    def close(self):
        del self.line

class TestFaulty(RecorderConformance):
    recorder_type = "faulty"
"""


@pytest.mark.slow
def test_the_suite_fails_a_faulty_third_party_recorder_for_its_faults_only():
    Path("test_faulty.py").write_text(FAULTY)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=no", "-rf", "test_faulty.py"]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    failed = {line.split()[1].split("::")[-1] for line in output.splitlines() if "FAILED" in line}
    assert failed == {
        "test_the_constructor_only_validates",
        "test_a_misspelt_option_is_refused",
        "test_close_needs_no_export_before_it",
        "test_odd_values_and_names",
        "test_it_leaves_the_application_alone",
    }, output
