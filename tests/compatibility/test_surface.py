"""Whatever a release offered still works. Additions pass; see `surface.py` for the notation."""

import importlib.util
from typing import NamedTuple

import pytest

from tests.compatibility import surface


class Parameter(NamedTuple):
    name: str
    by_position: bool
    by_name: bool
    optional: bool


def parse(signature):
    """Returns the named parameters, and which of `*` and `**` there are."""
    words = [word for word in signature[1:-1].split(", ") if word]
    named = [
        Parameter(
            name=word.strip(":/="),
            by_position=not word.startswith(":"),
            by_name="/" not in word,
            optional=word.endswith("="),
        )
        for word in words
        if not word.startswith("*")
    ]
    return named, {word for word in words if word.startswith("*")}


def accepts_every_call(old, new):
    """Whether each call that fitted the old signature fits the new one, and means the same."""
    before, stars_before = parse(old)
    now, stars_now = parse(new)
    positional = [parameter for parameter in now if parameter.by_position]
    unmatched = list(now)
    for index, was in enumerate(before):
        if was.by_position:
            candidates = positional[index : index + 1]
        else:
            candidates = [parameter for parameter in now if parameter.name == was.name]
        if not candidates or candidates[0] not in unmatched:
            return False
        successor = candidates[0]
        unmatched.remove(successor)
        still_by_name = successor.name == was.name and (successor.by_name or "**" in stars_now)
        if (was.by_name and not still_by_name) or (was.optional and not successor.optional):
            return False
    if "*" in stars_before and any(parameter.by_position for parameter in unmatched):
        return False
    return stars_before <= stars_now and all(parameter.optional for parameter in unmatched)


def is_signature(form):
    return isinstance(form, str) and form.startswith("(")


def breakages(released, present):
    for name, forms in released.items():
        if name not in present:
            yield f"{name} is gone"
            continue
        now = present[name]
        for old in forms:
            callables = is_signature(old) and is_signature(now)
            if not (accepts_every_call(old, now) if callables else old == now):
                yield f"{name} was {old} and is {now}"


def check(part):
    released = surface.released(part)
    assert released, f"the snapshot has no part {part}"
    broken = list(breakages(released, surface.collect(part)))
    assert not broken, "\n".join(broken)


def test_the_released_surface_still_works():
    check("core")


@pytest.mark.parametrize("part", surface.OPTIONAL_PARTS)
def test_the_released_surface_that_needs_a_framework_still_works(part):
    if not importlib.util.find_spec(needed := surface.OPTIONAL_PARTS[part]):
        pytest.skip(f"{needed} is not installed")
    check(part)


@pytest.mark.parametrize(
    ("old", "new", "compatible"),
    [
        ("(a, b=)", "(a, b=, c=, :d=)", True),
        ("(a, :b)", "(a=, b=)", True),
        ("(a/)", "(b/)", True),
        ("(a, **)", "(a/, **)", True),
        ("(a)", "(a/)", False),
        ("(a, b)", "(a)", False),
        ("(a)", "(b)", False),
        ("(a, b)", "(b, a)", False),
        ("(a, b=)", "(a, c=, b=)", False),
        ("(a)", "(a, :b)", False),
        ("(a=)", "(a)", False),
        ("(a, b=)", "(a, :b=)", False),
        ("(a, **)", "(a)", False),
        ("(:a=)", "(:b=)", False),
    ],
)
def test_a_signature_may_grow_but_not_break_a_call(old, new, compatible):
    assert accepts_every_call(old, new) is compatible


def test_a_lost_name_or_a_changed_constant_is_a_breakage_and_a_new_name_is_not():
    found = breakages({"kept": [], "lost": [], "number": [2]}, {"kept": 1, "number": 3, "new": 1})
    assert list(found) == ["lost is gone", "number was 2 and is 3"]
