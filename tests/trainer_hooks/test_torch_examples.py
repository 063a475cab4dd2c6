import pytest

from tests.support import ROOT
from tests.trainer_hooks import checks, harness


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "needs", "run", "steps"),
    [
        ("plain_loop", "numpy", "plain-loop", 200),
        ("pytorch_loop", "torch", "pytorch-loop", 96),
        ("transformers_trainer", "transformers", "transformers", 40),
        ("lightning_trainer", "lightning", "lightning", 192),
    ],
)
def test_the_example_runs(example, needs, run, steps):
    pytest.importorskip(needs)
    harness.run(ROOT / "examples" / f"{example}.py")

    summary = harness.summary(run)
    assert checks.outcomes(run) == ["completed"]
    assert summary.kept_steps == steps
    assert summary.values["loss"] >= 0
    assert summary.seconds["data_loading"] > 0
