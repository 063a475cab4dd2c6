"""Other users can write none of our files, we trust none of theirs, and no secret is stored."""

import os
import shutil
import stat
from pathlib import Path

import pytest

import recorders
from recorders import ConfigError, Event, measurement
from recorders.journal import ring_recovery
from tests.faults.jobs import rings, started_steps
from tests.support import cli, eventually, python

RUN = "runs/job"
NOBODY = 65534


@pytest.mark.slow
@pytest.mark.parametrize("umask", [0, 0o022])
@pytest.mark.parametrize("segments", [False, True])
def test_the_umask_decides_for_the_group_and_others_never_write(launch, segments, umask):
    job = launch()
    job(f"os.umask({umask}); start(dir='a/b/c/runs', segments={segments}); train(3)")
    eventually(lambda: list(Path("a").rglob("*.journal*")))
    job.kill()
    private = list(Path(os.environ["RECORDERS_RING_DIR"]).iterdir())
    assert {stat.S_IMODE(path.stat().st_mode) for path in private} == {0o600}
    python(f"import os, recorders; os.umask({umask}); recorders.summarize('a/b/c/runs/job')")
    made = [Path("a"), *Path("a").rglob("*")]
    assert any(path.suffix == ".tail" for path in made)
    assert {path.stat().st_mode & 0o022 for path in made} == {0o020 & ~umask}


@pytest.mark.parametrize("run", ["..", "../out", "/tmp/out", "a/../../out", "a\0b", "a\\..\\b"])
def test_a_run_name_that_would_leave_dir_creates_nothing(run, tmp_path):
    with pytest.raises(ConfigError, match="run name"):
        measurement.initialize(run=run)
    assert not list(tmp_path.iterdir()) and not rings()


def test_a_role_is_no_path():
    with measurement.initialize(run="job", role="../../out"):
        measurement.record(Event.START_STEP, 0)
    assert [path.parent for path in Path().rglob("*.journal")] == [Path(RUN)]
    assert {job.role for job, _ in recorders.read_entries(RUN)} == {"../../out"}


def give_away(path):
    if os.geteuid():
        pytest.skip("needs root, to make a file that is another user's")
    os.chown(path, NOBODY, NOBODY)


def make_link(path):
    shutil.move(path, "elsewhere")
    path.symlink_to(Path("elsewhere").absolute())


def make_pipe(path):
    path.unlink()
    os.mkfifo(path, 0o600)


FOREIGN = [give_away, lambda path: path.chmod(0o666), make_link, make_pipe]
KINDS = ["another user's", "writable by all", "a link", "a pipe"]


@pytest.mark.slow
@pytest.mark.parametrize("change", FOREIGN, ids=KINDS)
def test_a_ring_that_is_not_ours_alone_is_neither_read_nor_removed(launch, change, monkeypatch):
    job = launch()
    job("start(); train(3)")
    eventually(lambda: job("ring_writer.current().ring.saved") > 6)
    job("writable.clear(); train(3)")
    job.kill()
    (ring,) = rings()
    change(ring)
    monkeypatch.setattr(ring_recovery, "_SWEEP_AFTER_SECONDS", -1)
    monkeypatch.setattr(ring_recovery, "_GIVE_UP_AFTER_SECONDS", -1)
    ring_recovery.sweep(str(ring.parent))
    assert max(started_steps(RUN)) == 2 and rings() == [ring]


@pytest.mark.slow
@pytest.mark.parametrize("change", FOREIGN, ids=KINDS)
@pytest.mark.parametrize("suffix", [".spool", ".stacks"])
def test_a_file_beside_our_ring_that_is_not_ours_alone_is_not_read(launch, change, suffix):
    job = launch()
    job("start(); train(3)")
    job.kill()
    planted = rings()[0].with_suffix(suffix)
    planted.write_bytes(bytes(8) + b"Fatal Python error: Segmentation fault")
    change(planted)
    assert recorders.summarize(RUN).outcome == "killed" and started_steps(RUN) == [0, 1, 2]
    assert not [path for path in Path(RUN).iterdir() if b"Segmentation" in path.read_bytes()]


@pytest.mark.slow
def test_a_token_in_the_command_line_or_the_environment_is_stored_nowhere():
    token = "tok-3f9a1c77e2"
    names = ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "OTEL_EXPORTER_OTLP_HEADERS", "SLURM_JWT")
    result = python(
        """
        import os, sys
        from recorders import Event, Recorder, measurement, register_recorder

        @register_recorder("mine")
        class Mine(Recorder):
            def __init__(self, *, key: str) -> None: ...
            def export(self, update): ...

        def fail(secret):
            raise ValueError("bad batch")

        running = measurement.initialize(recorder_type="mine", recorder_spec={"key": sys.argv[2]})
        measurement.record(Event.START_STEP, 0)
        try:
            fail(sys.argv[2])
        except ValueError as error:
            measurement.record_failure(error)
        print(running.job, running.config, running.summary(), flush=True)
        os.kill(os.getpid(), 9)
        """,
        "--token",
        token,
        env={**dict.fromkeys(names, token), "SLURM_JOB_ID": "7", "SLURM_EXPORT_ENV": f"A={token}"},
    )
    (ring,) = rings()
    assert "ValueError" in result.stdout and token not in result.stdout + result.stderr
    assert token.encode() not in ring.read_bytes()
    (run_dir,) = Path("runs").iterdir()
    exported = cli("export", run_dir).stdout
    assert "bad batch" in exported and token not in exported + str(run_dir)
    assert not [path for path in run_dir.iterdir() if token.encode() in path.read_bytes()]
