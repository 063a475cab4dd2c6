"""A state of the first release is taken over wherever today's rules would have come to it."""

import json

import pytest

from recorders.analysis.timeline.state import REVISION, restore
from tests.support.timelines import Process, timeline


def state_of(process, revision=None):
    state = json.loads(timeline(process).roll_up().state)
    del state["revision"]
    return json.dumps(state | ({"revision": revision} if revision else {})).encode()


def test_an_ordinary_state_of_the_first_release_is_taken_over():
    process = Process().phase("accelerator_init", 5).steps(1, 20).step(21, 500)
    assert restore(state_of(process)).revision == REVISION


def test_a_state_that_todays_rules_might_not_have_come_to_is_refused():
    reinitialised = Process().steps(1, 20).phase("accelerator_init", 5).steps(10, 20)
    stalling = Process().steps(1, 20)
    for power in range(5):
        stalling.step(21 + power, 100 * 3**power)
    for data in (state_of(reinitialised), state_of(stalling), state_of(Process(), REVISION + 1)):
        with pytest.raises(ValueError):
            restore(data)
