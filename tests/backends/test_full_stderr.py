"""A recorder's own log lines do not keep a job from exiting."""

import pytest

from tests.capture.test_harmless import run_with_full_stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        "recorder_type='log'",
        "recorder_type='prometheus', recorder_spec={'host': '127.0.0.1', 'port': 0}",
    ],
)
def test_a_recorder_that_logs_to_a_full_stderr_lets_the_job_exit(keys):
    assert run_with_full_stderr(f"start({keys}).flush(); sys.exit(3)") == 3
