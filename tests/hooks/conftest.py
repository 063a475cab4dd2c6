import pytest

pytest.register_assert_rewrite("tests.hooks.checks", "tests.hooks.harness")
