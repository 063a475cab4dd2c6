"""The samplers' readings in the HTML page and in the fleet's facts."""

import json

import pytest
from click.testing import CliRunner

from recorders import Event
from recorders.cli import fleet, report
from tests.support.rank_histories import job, write

pytestmark = pytest.mark.slow


@pytest.fixture
def run_dir(tmp_path):
    """Rank 3 of four dies of its GPU, which had been heating up."""
    ranks = job(steps=1)
    for number, rank in enumerate(ranks):
        for step in range(1, 10):
            gpu = {"gpu_index": number, "gpu_temperature_celsius": 50 + 4 * step}
            readings = {f"GPU-{number}": gpu, "<b>fan</b>": {"fan_rpm": 4200}}
            rank.step(step).add(Event.HEARTBEAT, readings=readings)
    ranks[3].add(Event.HEARTBEAT, readings={"GPU-3": {"gpu_xid_79": 1}})
    ranks[3].raises("CUDA error", "other")
    for rank in ranks[:3]:
        rank.wait(2).add(Event.EXIT, signal="SIGTERM")
    write(ranks, str(tmp_path / "runs/run"))
    return str(tmp_path / "runs/run")


def test_the_page_shows_the_readings_of_the_leader_and_the_culprit(run_dir, tmp_path):
    assert CliRunner().invoke(report.command, [run_dir, "--html", "page.html"]).exit_code == 0
    page = (tmp_path / "page.html").read_text()
    assert "Rank 0 on n0: gpu_temperature_celsius (GPU 0)" in page
    assert "Rank 3 on n1: gpu_temperature_celsius (GPU 3)" in page
    assert "Rank 1 on n0: gpu" not in page
    assert "fan_rpm (&lt;b&gt;fan&lt;/b&gt;)</i> 4200" in page


def test_the_fleet_knows_each_gpu_that_was_read(run_dir):
    gpus = json.loads(CliRunner().invoke(fleet.command, ["runs", "--json"]).stdout)["gpus"]
    assert {gpu["gpu"]: (gpu["host"], gpu["failures"]) for gpu in gpus} == {
        "GPU-0": ("n0", 0),
        "GPU-1": ("n0", 0),
        "GPU-2": ("n1", 0),
        "GPU-3": ("n1", 1),
    }
