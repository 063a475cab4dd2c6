import shutil

import pytest

from tests.faults.jobs import Disk, Job


@pytest.fixture
def long(request):
    return request.config.getoption("--long")


@pytest.fixture
def launch():
    """Starts jobs, and kills those that a test leaves running."""
    jobs = []

    def launch(*args, **kwargs):
        jobs.append(Job(*args, **kwargs))
        return jobs[-1]

    yield launch
    for job in jobs:
        job.kill()


@pytest.fixture
def disk(tmp_path):
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        pytest.skip("needs unshare and nsenter, from util-linux")
    (tmp_path / "disk").mkdir()
    disk = Disk(str(tmp_path / "disk"), "4m")
    try:
        if not disk.mounted:
            pytest.skip("needs the right to mount a tmpfs in a private namespace (root)")
        yield disk
    finally:
        disk.close()
