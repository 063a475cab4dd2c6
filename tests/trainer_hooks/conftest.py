import sys

import pytest

pytest.register_assert_rewrite("tests.trainer_hooks.checks", "tests.trainer_hooks.harness")


@pytest.fixture
def model():
    return pytest.importorskip("torch").nn.Linear(4, 1)


@pytest.fixture
def optimizer(model):
    return pytest.importorskip("torch").optim.Adam(model.parameters())


@pytest.fixture(autouse=True)
def _no_loads_of_earlier_tests():
    """The PyTorch hook counts checkpoints that the process loaded before its first `measure`."""
    if hook := sys.modules.get("trainer_hooks.pytorch"):
        hook._early_loads.take()
