import os
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from recorders import DoctorCheck, Recorder, register_recorder
from recorders.cli import main
from recorders.config.recorder_names import BUILT_IN
from recorders.testing import CapturingRecorder
from tests.support import cli


@register_recorder("unwell")
class Unwell(Recorder):
    def __init__(self, *, token: str = "", quietly: bool = False):
        self.token, self.quietly = token, quietly

    def export(self, update):
        if not self.quietly:
            raise PermissionError(f"[bold]{self.token}\x1b[2J is not allowed")
        update.count("refused_points", 2)


def run(*args, **env):
    result = CliRunner().invoke(main, args, env={"COLUMNS": "200", **env}, catch_exceptions=False)
    return result.exit_code, " ".join(result.output.split())


def test_doctor_shows_the_config_and_identity_and_touches_no_real_run():
    Path("c.yaml").write_text("{recorder_type: capture, run: real, roles: {a: {rank: 3}}}")
    status, text = run("doctor", "c.yaml", "--role=a", RECORDERS_WORLD_SIZE="4")
    assert status == 0, text
    for part in ("run real", "rank 3 world_size 4", "leader false", "ok dir", "ok capture"):
        assert part in text
    tried = CapturingRecorder.latest()
    assert tried.closed
    assert tried.summary.run.startswith("doctor-")
    assert os.listdir() == ["c.yaml"]


def test_a_failing_recorder_is_named_and_the_others_are_still_tried():
    status, text = run("doctor", "--recorder-type=unwell,capture", "--recorder-spec=token=hunter2")
    assert status == 1
    assert r"FAILED unwell: PermissionError: [bold]***\x1b[2J is not allowed" in text
    assert "ok capture" in text
    assert "hunter2" not in text


def test_counted_refusals_are_a_failure():
    status, text = run("doctor", "--recorder-type=unwell", "--recorder-spec=quietly=true")
    assert status == 1
    assert "4 refused_points" in text


@pytest.mark.slow
def test_a_recorder_that_hangs_is_given_up_on():
    Path("stuck.py").write_text(
        "import recorders, time\n"
        "@recorders.register_recorder('stuck')\n"
        "class Stuck(recorders.Recorder):\n"
        "    def export(self, update): time.sleep(1000)\n"
    )
    result = cli("doctor", "--recorder-type=stuck:stuck", "--timeout=0.2")
    assert result.returncode == 1
    assert "stuck: It did not finish within 0.2 s" in result.stdout


def test_unusable_directories_are_named():
    Path("file").touch()
    status, text = run("doctor", "--dir=file/runs", RECORDERS_RING_DIR="absent")
    assert status == 1
    assert "FAILED dir: " in text
    assert "FAILED ring_dir: absent cannot be written" in text


@pytest.mark.slow
def test_a_bucket_is_probed_and_left_empty():
    moto = pytest.importorskip("moto.server")
    s3fs = pytest.importorskip("s3fs")
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        url = "http://{}:{}".format(*server.get_host_and_port())
        store = s3fs.S3FileSystem(endpoint_url=url, key="x", secret="x")
        store.mkdir("doctor")
        env = {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": "x", "AWS_SECRET_ACCESS_KEY": "x"}
        good, bad = (cli("doctor", f"--dir=s3://{name}/runs", env=env) for name in ("doctor", "no"))
        assert store.find("doctor") == []
    finally:
        server.stop()
    assert (good.returncode, bad.returncode) == (0, 1), good.stdout
    assert "an object was written" in good.stdout
    assert "Check that the bucket exists" in bad.stdout


def test_a_password_in_dir_is_refused_and_not_shown():
    status, text = run("doctor", "--dir=s3://user:hunter2@bucket")
    assert status == 1
    assert "hunter2" not in text


def test_a_real_runs_metrics_file_is_left_alone():
    Path("job.prom").write_text("real")
    status, text = run("doctor", "--recorder-type=prometheus", "--recorder-spec=textfile=job.prom")
    assert status == 0, text
    assert (os.listdir(), Path("job.prom").read_text()) == (["job.prom"], "real")


def test_an_unknown_recorder_fails_and_an_unreadable_config_is_refused():
    status, text = run("doctor", "--recorder-type=gpc")
    assert status == 1
    assert "Did you mean 'gcp'" in text
    assert run("doctor", "absent.toml")[0] == 2


def test_list_shows_every_built_in_with_its_options_even_without_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    status, text = run("list")
    assert status == 0
    assert set(BUILT_IN) <= set(text.split())
    assert "url Where to post. It is treated as a secret. [text; required]" in text
    assert 'pip install ".[prometheus]"' in text
    assert "pushgateway" in text


def test_a_file_url_is_checked_as_a_directory(tmp_path):
    status, output = run("doctor", f"--dir=file://{tmp_path}/runs")
    assert status == 0 and "can be written" in output


@register_recorder("particular")
class Particular(Recorder):
    def __init__(self, *, counter: str, folder: str):
        self.counter = counter
        self.folder = folder

    def export(self, update):
        Path(self.folder, "written").touch()
        update.count(self.counter, 1)

    def doctor_check(self):
        return DoctorCheck(directories={"folder": self.folder}, failure_counters=("late",))


@pytest.mark.parametrize(("counter", "status"), [("late", 1), ("failovers", 0)])
def test_a_recorder_describes_its_own_check(counter, status):
    options = [f"--recorder-spec=counter={counter}", "--recorder-spec=folder=."]
    found, output = run("doctor", "--recorder-type=particular", *options)
    assert found == status and "ok folder:" in output
    assert not Path("written").exists()


@pytest.mark.parametrize(
    ("reason", "forced", "expected"),
    [
        (None, "", "writer: C,"),
        ("it is not built", "", "slower, since it is not built. For the C writer, install a C"),
        ("it is asked for", "1", "slower, since it is asked for ok"),
    ],
)
def test_doctor_says_which_writer_is_in_use_and_why(reason, forced, expected, monkeypatch):
    monkeypatch.setattr("recorders.capture.hot_path.python_reason", reason)
    status, text = run("doctor", "--recorder-type=capture", RECORDERS_PURE_PYTHON=forced)
    assert status == 0 and expected in text
