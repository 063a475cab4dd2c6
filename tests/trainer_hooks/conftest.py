import pytest

pytest.register_assert_rewrite("tests.trainer_hooks.checks", "tests.trainer_hooks.harness")


@pytest.fixture
def model():
    return pytest.importorskip("torch").nn.Linear(4, 1)


@pytest.fixture
def optimizer(model):
    return pytest.importorskip("torch").optim.Adam(model.parameters())
