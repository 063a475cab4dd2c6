"""Locations, and directories that a team shares."""

import os
import stat
from pathlib import Path

import pytest

from recorders import Event, measurement
from recorders.journal.stores.locations import is_url, local_path, run_location
from tests.support.jsonl_runs import imported, restarted
from tests.support.recording import only, train


@pytest.mark.parametrize(
    "location",
    ["/data/runs", "file:///data/runs/", "FILE:///data/runs", "file://localhost/data/runs"],
)
def test_a_file_url_is_a_path(location):
    assert not is_url(location)
    assert local_path(location) == "/data/runs"
    assert run_location(location, "job") == "/data/runs/job"


def test_a_bucket_has_no_local_path():
    assert is_url("gs://bucket/runs") and local_path("gs://bucket/runs") is None
    assert run_location("gs://bucket/runs/", "job") == "gs://bucket/runs/job"


def test_a_job_records_into_a_file_url(tmp_path):
    measurement.initialize(run="job", dir=f"file://{tmp_path}/runs")
    train(range(3))
    assert len(only(Event.END_STEP)) == 3


def record(directory, **keys):
    with measurement.initialize(run="job", dir=directory, **keys):
        train(range(3))


WRITERS = {
    "journal": record,
    "segments": lambda directory: record(directory, segments=True),
    "import": lambda directory: imported(restarted(), f"{directory}/job"),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    ("umask", "directory_mode", "file_mode"),
    [(0o002, 0o2775, 0o664), (0o007, 0o2770, 0o660), (0, 0o2775, 0o664), (0o077, 0o2700, 0o600)],
)
def test_a_shared_directory_follows_the_umask_and_setgid(writer, umask, directory_mode, file_mode):
    group = 54321 if os.geteuid() == 0 else os.getegid()
    os.mkdir("shared")
    os.chown("shared", -1, group)
    os.chmod("shared", 0o2775)
    previous = os.umask(umask)
    try:
        WRITERS[writer]("shared/team/runs")
    finally:
        os.umask(previous)
    made = {(stat.S_IMODE(p.stat().st_mode), p.stat().st_gid) for p in Path("shared").rglob("*")}
    assert made == {(directory_mode, group), (file_mode, group)}
