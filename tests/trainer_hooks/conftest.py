import pytest

pytest.register_assert_rewrite("tests.trainer_hooks.checks", "tests.trainer_hooks.harness")
