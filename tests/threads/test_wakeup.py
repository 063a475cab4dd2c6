"""The wait behind every background thread. Python 3.10 is where it could hang."""

import pytest

from recorders._threads.wakeup import Wakeup


@pytest.mark.parametrize("seconds", [0, 1e-9])
def test_a_wait_whose_time_runs_out_as_it_begins_returns(seconds):
    for _ in range(3000):
        wakeup = Wakeup()
        assert not wakeup.wait(seconds)
        wakeup.notify(None)
        assert wakeup.wait(seconds) and not wakeup.wait(seconds)
