"""`light_dataclass` behaves as the standard decorator does."""

import copy
import dataclasses
import pickle
from dataclasses import FrozenInstanceError, field

import pytest

from recorders._dataclasses import light_dataclass
from recorders.analysis.timeline.state import State
from recorders.config.schema import Config

OPTIONS = [{"frozen": True}, {"frozen": True, "kw_only": True}, {"slots": True}]
CALLS = [
    ((), {}),
    ((1,), {}),
    ((1, 2, (3,)), {}),
    ((1, 2, 3, 4), {}),
    ((1,), {"rank": 1}),
    ((), {"rank": 1, "secret": (5,)}),
    ((), {"size": 1}),
    ((), {"rank": 1, "unknown": 2}),
]


def declare(decorator):
    @decorator
    class Example:
        rank: int
        size: int = 8
        secret: tuple = field(default_factory=tuple, repr=False)

    return Example


def attempt(action):
    try:
        return action()
    except (TypeError, FrozenInstanceError) as error:
        return type(error)


def behaviour(cls, args, keywords):
    one = attempt(lambda: cls(*args, **keywords))
    if one is TypeError:
        return one
    same = cls(*args, **keywords)
    return [
        repr(one),
        dataclasses.asdict(one),
        (one == same, one == dataclasses.replace(one, secret=(0,)), one == 1),
        attempt(lambda: hash(one)),
        attempt(lambda: setattr(one, "rank", 7)),
        attempt(lambda: delattr(one, "size")),
    ]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_it_takes_refuses_compares_and_prints_as_the_standard_one_does(options):
    light = declare(light_dataclass(**options))
    standard = declare(dataclasses.dataclass(**options))
    for call in CALLS:
        assert behaviour(light, *call) == behaviour(standard, *call)


@pytest.mark.parametrize("value", [Config(run="run"), State(next=3)], ids=["frozen", "slots"])
def test_instances_can_be_copied_and_pickled(value):
    assert copy.deepcopy(value) == value == pickle.loads(pickle.dumps(value))


def test_instances_share_no_default_that_can_change():
    assert State().names is not State().names
