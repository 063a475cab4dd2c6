"""Pairs the starts of one process's spans with their ends, for traces and imports.

The ledger has a faster pairing of its own, and a property test holds the two together. The rules:

- An end closes the innermost open span of its kind and name on its own thread. An end without a
  name closes the innermost of its kind. Spans that began inside that one stay open.
- A phase or call may end on another thread than it began on. A section may not.
- The start of a step ends the previous step, and the phases and sections of its thread.
- The end of the job ends every step, phase and section. So does a gap, at the time of the last
  entry before it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from recorders.events import Entry, Event, SpanKind

#: Starts that never end must not fill the memory.
MAX_OPEN_SPANS = 1024


class SpanKey(NamedTuple):
    """What decides whether a start and an end belong together."""

    #: The starting event, also in the key of an end.
    start: Event
    #: The name of a custom phase or section, or the id of a call.
    name: object
    thread: int


def span_key(event: Event, name: object, thread: int) -> SpanKey:
    """Return the key of a start or an end.

    Args:
        event: The start or the end.
        name: The name of a custom phase or section, the id of a call, or None.
        thread: The thread that recorded the event.
    """
    if event.is_start and name is None and event.phase_name is None:
        name = "unnamed"
    start = event.partner if event.is_end else event
    return SpanKey(start or event, name, thread)


def find_start(open_keys: Sequence[SpanKey], end: SpanKey) -> int | None:
    """Return the index of the open span that an end closes, or None if it closes none.

    Args:
        open_keys: The keys of the open spans, oldest first.
        end: The key of the end.
    """
    on_another_thread = None
    for index in reversed(range(len(open_keys))):
        key = open_keys[index]
        if key.start is not end.start or end.name not in (None, key.name):
            continue
        if key.thread == end.thread:
            return index
        if on_another_thread is None and end.start is not Event.START_SECTION:
            on_another_thread = index
    return on_another_thread


@dataclass(eq=False, slots=True, kw_only=True)
class Span:
    """A job, step, phase, section or call. Times are those of the entries: epoch nanoseconds."""

    kind: SpanKind
    #: `attempt`, `step`, the name of a phase or section, or a call's `actor.endpoint`.
    name: str
    #: The entry that started it, which has its thread, step and details.
    entry: Entry
    key: SpanKey
    #: Counts the process's spans in the order in which they started.
    order: int
    start_ns: int
    #: Equal to `start_ns` while it is open.
    end_ns: int
    #: True if something other than its own end closed it. Steps need no end of their own.
    unfinished: bool = False
    #: Free for the caller, such as for its own record of the span.
    data: Any = None


class Change(NamedTuple):
    """What one entry did: first these spans ended, innermost first, and then that one started."""

    ended: Sequence[Span] = ()
    started: Span | None = None


class SpanPairer:
    """Takes the entries of one process in order, and says which spans each starts and ends."""

    def __init__(self) -> None:
        self._open: list[Span] = []
        self._order = itertools.count()
        self._last_ns = 0
        self._step_start_ns = 0

    def add(self, entry: Entry) -> Change:
        """Read the next entry, and return what it changed."""
        event = entry.event
        previous_ns = self._last_ns
        self._last_ns = max(previous_ns, entry.time_ns)
        if event is Event.GAP:
            ended = self._end(self._of("step", "phase", "section"), previous_ns)
            for span in ended:
                span.unfinished = True
            return Change(ended)
        if event is Event.START_STEP:
            return self._start_step(entry)
        if event in (Event.END_STEP, Event.PAUSE_STEP):
            return Change(self._end(self._of("step"), entry.time_ns))
        if event is Event.END_JOB:
            return Change(self._end(self._of("job", "step", "phase", "section"), entry.time_ns))
        if event is Event.START_JOB and self._of("job"):
            return Change()
        if event is Event.RESUME_JOB and not self._of("job"):
            return self._start(replace(entry, event=Event.START_JOB), entry.time_ns, [])
        if event.is_start:
            return self._start(entry, entry.time_ns, [])
        if event.is_end:
            return self._end_matching(entry)
        return Change()

    def close(self) -> list[Span]:
        """End all open spans, as unfinished, at the time of the last entry, and return them."""
        ended = self._end(list(self._open), self._last_ns)
        for span in ended:
            span.unfinished = True
        return ended

    def open_spans(self, thread: int) -> list[Span]:
        """Return the open step, phases and sections of a thread, outermost first."""
        return [s for s in self._of("step", "phase", "section") if s.entry.thread == thread]

    def _of(self, *kinds: SpanKind) -> list[Span]:
        return [span for span in self._open if span.kind in kinds]

    def _start_step(self, entry: Entry) -> Change:
        # A hook may date a step back, but never to before the previous one.
        self._step_start_ns = max(entry.time_ns, self._step_start_ns)
        over = [
            span
            for span in self._of("step", "phase", "section")
            if span.kind == "step" or span.entry.thread == entry.thread
        ]
        return self._start(entry, self._step_start_ns, self._end(over, self._step_start_ns))

    def _start(self, entry: Entry, start_ns: int, ended: list[Span]) -> Change:
        if len(self._open) >= MAX_OPEN_SPANS:
            # The oldest may be the job and the newest may still end, so one in between goes.
            ended += self._end([self._open[MAX_OPEN_SPANS // 2]], start_ns)
        span = Span(
            kind=entry.event.span_kind or "phase",
            name=_name_of(entry),
            entry=entry,
            key=_key_of(entry),
            order=next(self._order),
            start_ns=start_ns,
            end_ns=start_ns,
        )
        self._open.append(span)
        return Change(ended, span)

    def _end_matching(self, entry: Entry) -> Change:
        index = find_start([span.key for span in self._open], _key_of(entry))
        if index is None:
            return Change()
        span = self._open.pop(index)
        span.end_ns = max(entry.time_ns, span.start_ns)
        return Change([span])

    def _end(self, spans: list[Span], end_ns: int) -> list[Span]:
        """End spans that have had no end of their own, and return them innermost first."""
        for span in spans:
            self._open.remove(span)
            span.end_ns = max(end_ns, span.start_ns)
            span.unfinished = span.kind not in ("job", "step")
        return spans[::-1]


def pair_spans(entries: Iterable[Entry]) -> Iterator[Span]:
    """Yield the spans of one process in the order in which they ended.

    Args:
        entries: All entries of the process, in the order in which they were recorded.
    """
    pairer = SpanPairer()
    for entry in entries:
        yield from pairer.add(entry).ended
    yield from pairer.close()


def _key_of(entry: Entry) -> SpanKey:
    name = entry.details.get("id", 0) if entry.event.span_kind == "call" else entry.name
    return span_key(entry.event, name, entry.thread)


def _name_of(entry: Entry) -> str:
    kind = entry.event.span_kind
    if kind == "job":
        return "attempt"
    if kind == "step":
        return "step"
    if kind == "call":
        return f"{entry.details.get('actor')}.{entry.details.get('endpoint')}"
    return entry.event.phase_name or entry.name or "unnamed"
