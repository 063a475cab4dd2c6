import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recorders import ConfigError
from recorders.overlays import DELETE, OverlayError, apply_overlay, replace


@pytest.mark.parametrize(
    ("base", "overlay", "result"),
    [
        ({"a": 1}, {"b": 2}, {"a": 1, "b": 2}),
        ({"a": {"b": {"c": 1, "d": 2}}}, {"a": {"b": {"c": 3}}}, {"a": {"b": {"c": 3, "d": 2}}}),
        ({"a": [1, 2]}, {"a": (2, "x")}, {"a": [1, 2, 2, "x"]}),
        ([{"n": 1, "a": 1}], [{"n": 1, "a": DELETE}], [{"n": 1, "a": 1}, {"n": 1, "a": DELETE}]),
        ({"a": "x", "b": True}, {"a": "y", "b": False}, {"a": "y", "b": False}),
        ({"a": 0.5}, {"a": 2}, {"a": 2.0}),
        ({"a": None, "b": 1}, {"a": [1], "b": None}, {"a": [1], "b": None}),
        ({"a": [1], "b": 1}, {"a": replace([2]), "b": replace("x")}, {"a": [2], "b": "x"}),
        ({"a": 1, "b": 2}, {"a": DELETE, "absent": DELETE}, {"b": 2}),
        ({}, {"new": {"a": replace(1), "b": DELETE}}, {"new": {"a": 1}}),
        ({"a": "x"}, {"a": replace(DELETE)}, {"a": "$delete"}),
    ],
)
def test_the_rules_hold_in_python_and_through_json(base, overlay, result):
    assert repr(apply_overlay(base, overlay)) == repr(result)
    assert apply_overlay(base, json.loads(json.dumps(overlay))) == result


@pytest.mark.parametrize(
    ("old", "new"),
    [(1, True), (True, 1), (1.0, True), (1, 1.5), ("1", 1), ([], {}), ({}, []), ({}, "x"), (1, {})],
)
def test_a_mismatch_names_the_path_and_both_types(old, new):
    with pytest.raises(TypeError) as caught:
        apply_overlay({"a": {"b": old}}, {"a": {"b": new}})
    assert isinstance(caught.value, OverlayError)
    for part in ("a.b", f"type {type(old).__name__}", f"type {type(new).__name__}"):
        assert part in str(caught.value)


def test_a_replace_marker_stands_alone():
    with pytest.raises(OverlayError, match="other keys"):
        apply_overlay({"a": {}}, {"a": {"$replace": 1, "b": 2}})


def nested(depth):
    value = {}
    for _ in range(depth - 1):
        value = {"k": value}
    return value


def test_64_levels_are_allowed():
    assert apply_overlay(nested(64), nested(64)) == nested(64)


def oversized():
    cycle = {"a": []}
    cycle["a"].append(cycle)
    laughs = ["ha"]
    for _ in range(40):
        laughs = [laughs] * 10
    shared = nested(63)
    yield pytest.param(nested(65), "64 deep", id="65")
    yield pytest.param(nested(5000), "64 deep", id="5000")
    yield pytest.param({"a": shared, "b": {"c": shared}}, "64 deep", id="shared")
    yield pytest.param(cycle, "contains itself", id="cycle")
    yield pytest.param({"a": laughs}, "1 MiB", id="laughs")
    yield pytest.param({"a": "x" * 2**20}, "1 MiB", id="long")


@pytest.mark.parametrize(("value", "message"), list(oversized()))
def test_an_absurd_value_is_refused_on_either_side(value, message):
    for pair in ((value, {}), ({}, value)):
        with pytest.raises(ConfigError, match=message):
            apply_overlay(*pair)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 3) | st.sampled_from(["x", 0.5]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=8,
)


def empty_every_container(value):
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            empty_every_container(item)
        value.clear()


@pytest.mark.slow
@settings(derandomize=True, deadline=None, database=None)
@given(VALUES, VALUES)
def test_the_arguments_are_neither_changed_nor_shared(base, overlay):
    before = copy.deepcopy((base, overlay))
    assert apply_overlay(base, replace(overlay)) == overlay
    try:
        empty_every_container(apply_overlay(base, overlay))
    except OverlayError as error:
        assert "has type" in str(error)
    assert (base, overlay) == before
