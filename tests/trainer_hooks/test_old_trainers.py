"""The callbacks on the oldest releases that the docs name.

OLD_TRAINERS is a directory into which those were installed with `pip install --no-deps --target`.
"""

import os
from pathlib import Path

import pytest

from recorders import Event
from tests.support import ROOT
from tests.trainer_hooks import checks, harness

pytestmark = pytest.mark.slow
JOBS = Path(__file__).parent / "jobs"
OLD = Path(os.environ.get("OLD_TRAINERS", ROOT / ".tools" / "old-trainers")).absolute()


def environment_with(release):
    if not (OLD / f"{release}.dist-info").exists():
        pytest.skip(f"{release} is not in {OLD}; .ci/run installs it")
    return {
        "PYTHONPATH": os.pathsep.join([str(OLD), str(ROOT)]),
        # Those releases predate PyTorch's refusal to load anything but weights.
        "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1",
    }


def test_the_oldest_transformers_has_its_loader_timed_also_while_it_skips():
    env = environment_with("transformers-4.44.2")
    harness.run(JOBS / "transformers_job.py", "features", env=env)

    summary = harness.summary("transformers")
    checks.recorded_once(6, run="transformers")
    assert summary.seconds["data_loading"] >= harness.spent()["data_loading"]
    assert summary.phase_counts["checkpoint_save"] == summary.phase_counts["evaluation"] == 2
    for run in ("skipping-True", "skipping-False"):
        events = [entry.event for entry in harness.entries(run=run)]
        assert events[: events.index(Event.START_STEP)].count(Event.END_DATA_LOADING) >= 6
        assert harness.steps(run=run) == [11, 12]


def test_the_oldest_lightning_has_the_injected_breakdown_when_killed_and_resumed():
    env = environment_with("lightning-2.2.5")
    summary = harness.kill_and_resume(JOBS / "lightning_job.py", "delays", die_at=7, env=env)

    assert checks.outcomes() == ["killed", "completed"]
    assert (summary.kept_steps, summary.redone_steps) == (12, 3)
    harness.assert_close(
        summary.seconds, "data_loading", "evaluation", "checkpoint_save", "checkpoint_restore"
    )
