"""Stored JSON is read and checked by the annotations of the class that it is for."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import pytest

from recorders.journal.annotations import from_json, matches


@dataclass(frozen=True)
class Inner:
    seconds: float = 1.0


@dataclass(frozen=True)
class Outer:
    name: str
    inner: Inner | None = None
    many: tuple[Inner, ...] = ()
    counts: Mapping[str, int] = field(default_factory=dict)


def test_nested_records_are_built_and_unknown_keys_are_skipped():
    data = {"name": "a", "inner": {"seconds": 2, "later": 1}, "many": [{}], "later": None}
    assert from_json(Outer, data) == Outer(name="a", inner=Inner(2), many=(Inner(),))


@pytest.mark.parametrize(
    "data",
    [
        [],
        {},
        {"name": 1},
        {"name": "a", "inner": {"seconds": -1}},
        {"name": "a", "inner": {"seconds": float("nan")}},
        {"name": "a", "many": [None]},
        {"name": "a", "counts": {"a": True}},
        {"name": "a", "counts": {"a": 2**63}},
    ],
    ids=str,
)
def test_a_missing_field_or_a_wrong_value_is_refused(data):
    with pytest.raises(ValueError, match=r"bad|missing|not an object"):
        from_json(Outer, data)


def test_only_an_amount_cannot_be_negative():
    assert matches(-1.5, float)
    assert not matches(-1.5, float, amounts=True)
