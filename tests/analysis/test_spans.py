"""The pairing of starts with ends for traces agrees with the ledger's."""

import random
from collections import Counter

import pytest

from recorders.analysis.spans import pair_spans
from recorders.events import Event
from tests.support.timelines import Process, timeline

PAIRED = [event for event in Event if event.span_kind in ("phase", "section")]


def test_every_start_has_an_end_of_its_kind():
    for event in Event:
        assert event.is_start == event.name.startswith("START_")
        assert event.is_end == event.name.startswith("END_")
        assert (event.span_kind is None) == (event.partner is None)
        if event.is_start:
            assert event.partner.name == event.name.replace("START_", "END_")
            assert (event.partner.partner, event.partner.span_kind) == (event, event.span_kind)


def tangle(seed):
    """Phases and sections that cross, repeat, never end, and end on other threads."""
    dice = random.Random(seed)
    events = [*dice.sample([e for e in PAIRED if e.is_start], 3), Event.START_SECTION]
    events += [event.partner for event in events] + [Event.START_STEP, Event.END_STEP]
    process = Process()
    for step in range(60):
        event = dice.choice(events)
        is_named = event.span_kind != "step" and event.phase_name is None
        name = dice.choice([None, "a", "b"]) if is_named else None
        thread = 0 if event.span_kind == "step" else dice.choice([0, 0, 1, 2])
        process.wait(dice.randint(1, 5)).record(event, step, name=name, thread=thread)
    return process.wait(1).end()


@pytest.mark.slow
def test_the_ledger_gives_every_instant_to_the_innermost_of_the_same_spans():
    for seed in range(150):
        process = tangle(seed)
        spans = list(pair_spans(process.entries))
        expected = Counter()
        training = [s for s in spans if s.kind in ("step", "phase") and not s.entry.thread]
        for start, end in zip(process.entries, process.entries[1:], strict=False):
            inside = [s for s in training if s.start_ns <= start.time_ns < s.end_ns]
            name = max(inside, key=lambda span: span.order).name if inside else "other"
            expected[name] += end.time_ns - start.time_ns
        background = Counter()
        for span in spans:
            if span.kind == "phase" and span.entry.thread:
                background[span.name] += span.end_ns - span.start_ns
        sections = Counter(s.name for s in spans if s.kind == "section" and not s.unfinished)

        state = timeline(process).state
        assert plain(state.attempts[0].end.totals) == expected, seed
        assert plain(state.background) == background, seed
        assert plain({name: s.finished_count for name, s in state.sections.items()}) == sections


def plain(amounts):
    return +Counter({name.removeprefix("custom:"): amount for name, amount in amounts.items()})
