import json
import struct
from pathlib import Path

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from recorders import RecordersError
from recorders.backends.wandb import WandbRecorder
from recorders.testing import RecorderConformance
from tests.backends.updates import Feeder
from tests.support import python, report

BLOCK = 32768


@pytest.fixture(scope="module", autouse=True)
def _offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("CACHE", "CONFIG", "DATA"):
            patch.setenv(f"WANDB_{name}_DIR", str(tmp_path_factory.mktemp("wandb")))
        patch.setenv("WANDB_SILENT", "true")
        patch.setenv("WANDB_CONSOLE", "off")
        yield
        wandb.teardown()


@pytest.mark.slow
class TestConformance(RecorderConformance):
    recorder_type = "wandb"

    @pytest.fixture
    def recorder_spec(self, tmp_path_factory):
        with wandb.init(dir=tmp_path_factory.mktemp("run")):
            yield {}


def stored():
    """The summary and the history in the one offline run's log, which is in LevelDB's format."""
    [path] = Path("wandb").glob("offline-run-*/*.wandb")
    data, at, message, summary, history = path.read_bytes(), 7, b"", {}, []

    def items(given):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in given}

    while at + 7 <= len(data):
        size, part = struct.unpack_from("<HB", data, at + 4)
        message += data[at + 7 : at + 7 + size]
        at += 7 + size
        if -at % BLOCK < 7:
            at += -at % BLOCK
        if part in (1, 4):
            record, message = Record.FromString(message), b""
            summary.update(items(record.summary.update))
            if record.HasField("history"):
                history.append(items(record.history.item))
    return summary, history


@pytest.mark.slow
def test_finishing_the_run_first_keeps_the_newest_summary_and_the_users_steps(tmp_path):
    with Feeder(WandbRecorder()) as feed:
        feed(goodput=0.1)
        with wandb.init(dir=tmp_path) as run:
            for step in range(3):
                feed(goodput=step / 4)
                run.log({"loss": step})
            assert run.summary["recorders/goodput_ratio"] >= 0
        feed(goodput=0.9, final=True)
    summary, history = stored()
    assert summary["recorders/goodput_ratio"] == 0.5
    assert summary["recorders/category_seconds/data_loading"] == 25
    assert summary["recorders/metadata/team"] == "vision"
    assert [(row["_step"], row["loss"]) for row in history] == [(0, 0), (1, 1), (2, 2)]
    assert not [key for row in history for key in row if key.startswith("recorders")]


def test_the_wandb_recorder_starts_no_run(tmp_path):
    with Feeder(WandbRecorder()) as feed, pytest.raises(RecordersError, match=r"wandb\.init"):
        feed(final=True)
    assert wandb.run is None and not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["measurement.shutdown(); wandb.finish()", "wandb.finish()", ""])
def test_a_real_job_leaves_its_final_goodput_however_it_ends(ending, monkeypatch):
    monkeypatch.delenv("WANDB_SERVICE", raising=False)
    result = python(f"""
        import time
        from recorders import Event, measurement
        measurement.initialize(recorder_type="wandb", run="job")
        measurement.record(Event.START_JOB)
        import wandb
        run = wandb.init()
        while "recorders/run" not in run.summary.keys():
            time.sleep(0.1)
        for step in range(10):
            measurement.record(Event.START_STEP, step)
            time.sleep(0.01)
        measurement.record(Event.END_JOB)
        {ending}
    """)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    summary, _ = stored()
    assert summary["recorders/outcome"] == "completed"
    assert summary["recorders/goodput_ratio"] == report("runs/job")["goodput"]
