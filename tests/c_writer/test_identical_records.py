"""The two writers leave the same bytes in the ring, whatever they are given."""

import enum
import math
import random
import threading
import time
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest

from recorders import Event
from recorders._encoding import NO_STEP
from recorders.capture import hot_path, python_writer, ring_writer
from recorders.capture.ring_writer import RingWriter
from recorders.events import PHASES
from recorders.journal.ring import Ring
from tests.support.arrays import Array, BrokenTensor, InferenceTensor, Tensor


class Text(str):
    pass


class Half(float):
    def __float__(self):
        return 0.5


NOW_NS = 10**12
COMMON = [Event.START_STEP, Event.END_STEP, Event.VALUES, Event.START_SECTION, Event.END_SECTION]
EVENTS = [*COMMON * 12, *Event, "end_step", "lunch", enum.Enum("E", "END_STEP").END_STEP, None, []]
STEPS = [*[None, 0, 7, 2**40] * 6, -1, True, 5.0, 5.5, "5", np.int64(3), 2**63, -(2**70)]
STEPS += [NO_STEP + 1, -NO_STEP - 1, -NO_STEP, int(str(NO_STEP)), 2**30 - 1]
NUMBERS = [0.5, -0.0, math.nan, math.inf, 3, 2**53 + 1, 2**63 - 1, -(2**63), 2**64, 10**400, True]
NUMBERS += [np.float32(2), np.float64(2), np.int8(1), np.bool_(1), np.ones(1), np.ones(2)]
NUMBERS += [Half(2), Fraction(1, 3), Fraction(10**400), Decimal(4), 1j, None, "1", [1]]
NUMBERS += [Array(1), Array(2, (1,)), Array(3, (2,)), Tensor(4), Tensor(5, requires_grad=True)]
NUMBERS += [Tensor(6, (3,)), InferenceTensor(7), BrokenTensor(8, requires_grad=True)]
NAMES = ["a", "b", "a", "", "é" * 300, "\ud800", Text("a"), 7, None]
KEYWORDS = {
    **dict.fromkeys(["loss", "lr", "é", "\ud800", Text("tokens"), "seconds"], NUMBERS),
    **dict.fromkeys(["name", "custom_badput_event_type", "message"], NAMES),
    "step": STEPS,
    "event": EVENTS,
    "monotonic_ns": [5],
    "on_thread": [None, threading.get_ident(), 12, 13, -1, 2**70, "main", []],
}
WEIGHTS = [12 if key in ("loss", "name") else 1 for key in KEYWORDS]
TIMES = [*[1, NOW_NS - 5] * 5, 0, -1, NOW_NS * 2, 2**70, np.int64(9), 1.5, None]
BLOCKS = [(events, None) for events in PHASES.values()] + [
    (events, name)
    for events in [
        (Event.START_SECTION, Event.END_SECTION),
        (Event.START_CUSTOM_BADPUT_EVENT, Event.END_CUSTOM_BADPUT_EVENT),
    ]
    for name in ("a", "c", "")
]


class Observer:
    def __init__(self):
        self.seen = []

    def span_event(self, *args):
        self.seen.append(args)
        return len(self.seen) % 3 == 0

    def attempt_ending(self, failed):
        self.seen.append(failed)


def make_call(functions, chance):
    kind = chance.choice(["record", "record", "record_at", "block"])
    if kind == "block":
        with functions.Marker(*chance.choice(BLOCKS)):
            return
    keys = chance.choices(list(KEYWORDS), WEIGHTS, k=chance.choice([0, 0, 1, 1, 1, 2, 4]))
    keywords = {key: chance.choice(KEYWORDS[key]) for key in keys}
    if chance.random() < 0.03:
        keywords |= {f"v{index}": 1.0 for index in range(chance.choice([15, 16, 17, 64, 65, 600]))}
    args = [chance.choice(EVENTS), chance.choice(STEPS)][: chance.choice([0, 1, 1, *[2] * 9])]
    if kind == "record":
        functions.record(*args, **keywords)
    else:
        functions.record_at(chance.choice(TIMES), *args, **keywords)


def play(functions, seed, monkeypatch):
    """Makes a seeded series of calls, and returns the ring after each and all else they left."""
    chance = random.Random(seed)
    clock = SimpleNamespace(now_ns=NOW_NS)
    for module in (time, python_writer, ring_writer):
        monkeypatch.setattr(module, "monotonic_ns", lambda: clock.now_ns)
    monkeypatch.setattr(hot_path, "Cursor", functions.Cursor)
    wakes = []
    ring = Ring.in_memory(chance.choice([64, 512]))
    writer = RingWriter(ring, wakes.append)
    observer = writer.observer = chance.choice([None, Observer()])
    writer.tensors.max_waiting = chance.choice([3, 1000])
    functions.attach(writer)
    rings = []
    try:
        for _ in range(300):
            clock.now_ns += 1
            make_call(functions, chance)
            rings.append(bytes(ring.buffer[: ring.size]))
    finally:
        functions.attach(None)
    tensors = [
        (key, type(value), getattr(value, "__dict__", value), *rest)
        for key, value, *rest in writer.tensors.waiting
    ]
    return rings, (ring.names(), ring.notes(), +writer.counts, tensors, observer and observer.seen)


@pytest.mark.parametrize("seed", range(40))
def test_both_writers_leave_the_same_records_names_counts_and_tensors(seed, monkeypatch):
    c_writer = SimpleNamespace(**vars(hot_path))
    rings, rest = play(c_writer, seed, monkeypatch)
    python_rings, python_rest = play(python_writer, seed, monkeypatch)
    differing = [index for index, ring in enumerate(rings) if ring != python_rings[index]]
    assert not differing and len(set(rings)) > 100
    assert rest == python_rest
