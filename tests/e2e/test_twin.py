"""A recorded job ends exactly as an unrecorded one does, whatever goes wrong around it.

Each seed picks a mix of faults. A few run by default, and `--long` runs 200.
"""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.faults.jobs import Disk
from tests.support.failing_server import FAILURES, FailingServer

pytestmark = pytest.mark.slow

#: Together these have every kind of fault, which a test below checks.
DEFAULT_SEEDS = (2, 3, 5, 6, 7, 12, 46, 99)
LONG_SEEDS = range(200)
STEPS = 24
STATUS_OF_ENDING = {"return": 0, "exception": 1, "exit": 3, "sigterm": -15, "handled_sigterm": 7}
STORES = ("directory", "segments", "unwritable", "gs", "s3")
BACKENDS = ("raising", "blocking", "webhook", "otel", "prometheus", "mlflow", "gcp")
ABORT_SECONDS = 5


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", LONG_SEEDS if metafunc.config.option.long else DEFAULT_SEEDS)


def choose_mix(seed):
    chance = random.Random(seed)

    def sometimes(probability=0.35):
        return chance.random() < probability

    mix = {
        "seed": seed,
        "signals": sometimes(0.5),
        "suspensions": [chance.choice([0.001, 0.02, 0.3]) for _ in range(chance.choice([0, 2, 6]))],
        "small_tmpfs": sometimes(0.25),
        "full_pipe": sometimes(),
        "thread_limit_at": chance.randrange(STEPS // 2) if sometimes() else None,
        "descriptor_limit_at": chance.randrange(STEPS // 2) if sometimes() else None,
        "spare_descriptors": chance.choice([0, 32]),
        "store": chance.choice(STORES),
        "backends": chance.sample(BACKENDS, chance.randrange(4)),
        "failure": chance.choice(FAILURES),
        "ending": chance.choice(list(STATUS_OF_ENDING)),
        "handle_sigterm": sometimes(0.5),
        "abort": sometimes(0.5),
        "workers": int(sometimes()),
    }
    if mix["abort"] and sometimes(0.1):
        mix["suspensions"].insert(len(mix["suspensions"]) // 2, ABORT_SECONDS + 0.5)
    # The rest leaves out what would stop the unrecorded job too.
    if mix["small_tmpfs"]:
        mix["spare_descriptors"] = 32
    if mix["thread_limit_at"] is not None or mix["descriptor_limit_at"] is not None:
        mix["workers"] = 0
    if mix["full_pipe"] and mix["ending"] == "exception":
        mix["ending"] = "exit"
    return mix


def recording_keys(mix, url):
    """Returns the arguments of `initialize`, with every interval scaled down to a job of 0.5 s."""
    options = {
        "webhook": {"url": url},
        "otel": {"endpoint": url, "protocol": "http"},
        "prometheus": {"pushgateway": url},
        "mlflow": {"tracking_uri": url, "run_id": "0" * 32},
        "gcp": {"emulator": url.removeprefix("http://"), "project": "test", "zone": "us-east1-b"},
    }
    directories = {"unwritable": "/dev/null/runs", "gs": "gs://bucket/r", "s3": "s3://bucket/r"}
    keys = {
        "run": f"twin-{mix['seed']}",
        "dir": directories.get(mix["store"], "runs"),
        "recorder_type": mix["backends"],
        "recorder_spec": {
            f"{backend}.{option}": value
            for backend in mix["backends"]
            for option, value in options.get(backend, {}).items()
        },
        "handle_sigterm": mix["handle_sigterm"],
        "drain_seconds": 0.05,
        "interval_seconds": 0.1,
        "upload_seconds": 0.1,
        "stall_after_seconds": 0.2,
        "shutdown_seconds": 0.3,
    }
    if mix["store"] == "segments":
        keys["segments"] = True
    if mix["abort"]:
        keys["abort_after_seconds"] = ABORT_SECONDS
    if mix["small_tmpfs"]:
        keys["world_size"] = 8
    return keys


@pytest.fixture(scope="module")
def run_twins(tmp_path_factory):
    """Runs jobs where /dev/shm has 64 MB. The rings of those that die stay there for the next."""
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        pytest.skip("needs unshare and nsenter, from util-linux")
    shm = Disk("/dev/shm", "64m")
    if not shm.mounted:
        shm.close()
        pytest.skip("needs the right to mount a tmpfs in a private namespace (root)")
    server = subprocess.Popen(
        [*shm.prefix, sys.executable, Path(__file__).with_name("twin_job.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )

    def run(mix):
        print(json.dumps(mix), file=server.stdin, flush=True)
        return json.loads(server.stdout.readline())

    yield run
    server.kill()
    server.communicate()
    shm.close()


def test_a_recorded_job_ends_exactly_as_its_unrecorded_twin(run_twins, seed, tmp_path):
    mix = choose_mix(seed)
    with FailingServer(mix["failure"]) as server:
        environment = server.store_environment()
        environment["RECORDERS_RING_DIR"] = "/dev/shm" if mix["small_tmpfs"] else str(tmp_path)
        keys = recording_keys(mix, server.url)
        twins = run_twins(
            mix | {"directory": str(tmp_path), "environment": environment, "keys": keys}
        )
    plain = twins["plain"]
    recorded = twins["recorded"]
    assert plain["status"] == STATUS_OF_ENDING[mix["ending"]], Path("plain.log").read_text()
    assert "trained" in plain, Path("plain.log").read_text()
    steps_seen = recorded.pop("steps_seen", None)
    assert recorded == plain, f"{mix}\n{Path('recorded.log').read_text()}"
    assert steps_seen == STEPS, mix


def test_the_default_mixes_have_every_kind_of_fault():
    mixes = [choose_mix(seed) for seed in DEFAULT_SEEDS]
    for fault in ("signals", "suspensions", "small_tmpfs", "full_pipe", "backends", "workers"):
        assert any(mix[fault] for mix in mixes), fault
    for limit in ("thread_limit_at", "descriptor_limit_at"):
        assert any(mix[limit] is not None for mix in mixes), limit
    assert {"gs", "s3", "directory"} <= {mix["store"] for mix in mixes}
    assert {"sigterm", "return"} <= {mix["ending"] for mix in mixes}
