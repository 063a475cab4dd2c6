"""A run as a trace for Perfetto, in Chrome's JSON format.

Perfetto drops a slice that overlaps another on its track without lying inside it. Our spans may,
so each goes on the first of its thread's tracks where it fits.
"""

from __future__ import annotations

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

from recorders._text import printable
from recorders.analysis.timeline.timeline import Timeline
from recorders.events import PHASES, Entry, Event
from recorders.job.model import Job
from recorders.summary import strict_json

_PHASE_OF = {event: name for name, pair in PHASES.items() for event in pair}
_KINDS = {
    **{event: "phase" for event in Event if event in _PHASE_OF or "CUSTOM" in event.name},
    **dict.fromkeys((Event.START_SECTION, Event.END_SECTION), "section"),
    **dict.fromkeys((Event.START_CALL, Event.END_CALL), "call"),
}
_INSTANTS = (Event.FAILURE, Event.EXIT, Event.STALL, Event.RECOVERY, Event.GAP, Event.LAUNCH)
_MAX_OPEN = 1024
#: Perfetto's own limit is 255.
_MAX_DEPTH = 128
_UNFINISHED = {"unfinished": True}
# Perfetto does not decode `\u` escapes in names.
_dump = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, default=str).encode


class _Slice(NamedTuple):
    start: int
    end: int
    #: Among the slices of a process, in the order they were opened.
    order: int
    kind: str
    name: str
    track: str
    args: Mapping[str, Any] | None = None
    #: What pairs it with its end.
    key: object = None


class _Pairer:
    """Pairs one process's starts and ends as the ledger does."""

    def __init__(self) -> None:
        self.slices: list[_Slice] = []
        self._open: list[_Slice] = []
        self._order = itertools.count()
        self._last = self._stepped = 0

    def _begin(self, time: int, kind: str, name: str, track: str, **rest: Any) -> None:
        self._open.append(_Slice(time, time, next(self._order), kind, name, track, **rest))
        if len(self._open) > _MAX_OPEN:
            self._end([self._open[_MAX_OPEN // 2]], time, _UNFINISHED)

    def _end(self, spans: list[_Slice], time: int, args: Mapping[str, Any] | None = None) -> None:
        for span in spans:
            self._open.remove(span)
            merged = {**(span.args or {}), **args} if args else span.args
            self.slices.append(span._replace(end=max(time, span.start), args=merged))

    def _of(self, *kinds: str) -> list[_Slice]:
        return [span for span in self._open if span.kind in kinds]

    def close(self) -> None:
        self._end(list(self._open), self._last, _UNFINISHED)

    def add(self, entry: Entry) -> None:
        event, time, track = entry.event, entry.time_ns, f"thread {entry.thread}"
        if event is Event.GAP:
            self._end(self._of("step", "phase", "section"), self._last, _UNFINISHED)
        self._last = max(self._last, time)
        if event is Event.START_STEP:
            time = self._stepped = max(time, self._stepped)
            if self._open:
                self._end(self._of("step"), time)
                left = [span for span in self._of("phase", "section") if span.track == track]
                self._end(left, time, _UNFINISHED)
            args = None if entry.step is None else {"step": entry.step}
            self._begin(time, "step", "step", track, args=args)
        elif event is Event.END_STEP:
            self._end(self._of("step"), time)
        elif event is Event.START_JOB and not self._of("job"):
            self._begin(time, "job", "attempt", "job")
        elif event is Event.END_JOB:
            self._end(self._of("job", "step"), time)
            self._end(self._of("phase", "section"), time, _UNFINISHED)
        elif kind := _KINDS.get(event):
            self._add_part(entry, kind, track)
        elif event in _INSTANTS or event is Event.SECTION_TIME:
            # A section timed elsewhere has a length and no place.
            name, args = entry.name or event.name.lower(), strict_json(entry.details)
            args |= {} if entry.step is None else {"step": entry.step}
            self.slices.append(_Slice(time, time, next(self._order), "event", name, "events", args))

    def _add_part(self, entry: Entry, kind: str, track: str) -> None:
        name, code = _PHASE_OF.get(entry.event, entry.name), entry.event.value
        key = (code // 2, entry.details.get("id"))
        if kind == "call":
            name, track = f"{entry.details['actor']}.{entry.details['endpoint']}", "calls"
        if code % 2 == 0:
            self._begin(entry.time_ns, kind, name or "unnamed", track, key=key)
            return
        found = [span for span in self._open if span.key == key and name in (None, span.name)]
        own = [span for span in found if span.track == track]
        # A phase may end on another thread than it began on.
        self._end((own or (found if kind == "phase" else []))[-1:], entry.time_ns)


def _microseconds(nanoseconds: int) -> str:
    whole, fraction = divmod(abs(nanoseconds), 1000)
    return f"{'-' * (nanoseconds < 0)}{whole}.{fraction:03}"


def _events(pid: int, job: Job, entries: Iterable[Entry], origin: int) -> Iterator[str]:
    def named(kind: str, tid: int, **args: object) -> str:
        return _dump({"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": args})

    title = f"{job.role} rank {job.rank}" + (f" on {job.host}" if job.host else "")
    yield named("process_name", 0, name=printable(title))
    yield named("process_sort_index", 0, sort_index=pid)
    pairer = _Pairer()
    for entry in entries:
        pairer.add(entry)
        for key, value in entry.values.items():
            if math.isfinite(value):
                time = _microseconds(max(0, entry.time_ns - origin))
                front = f'{{"ph":"C","pid":{pid},"ts":{time},"name":{_dump(printable(key))}'
                yield f'{front},"args":{{"value":{value!r}}}}}'
    pairer.close()

    # For each track's name: its lanes, each an id and the ends of the slices open on it.
    lanes: defaultdict[str, list[tuple[int, list[int]]]] = defaultdict(list)
    # Perfetto takes a thread's id to be unique in the whole trace.
    tids = itertools.count(pid + 1)
    pairer.slices.sort(key=lambda span: (span.start, -span.end, span.order))
    for start, end, _, kind, name, track, args, _ in pairer.slices:
        for tid, ends in lanes[track]:  # noqa: B007
            while ends and ends[-1] <= start:
                ends.pop()
            # Calls run beside each other, so none is drawn as part of another.
            if not ends or (end <= ends[-1] and kind != "call" and len(ends) < _MAX_DEPTH):
                break
        else:
            tid, ends = next(tids), []
            lanes[track].append((tid, ends))
            extra = f" ({len(lanes[track])})" if len(lanes[track]) > 1 else ""
            yield named("thread_name", tid, name=track + extra)
        ends.append(end)
        if kind == "job":
            args = {**(args or {}), "run": job.run, "metadata": strict_json(job.metadata)}
        time = _microseconds(max(0, start - origin))
        shape = '"i","s":"t"' if kind == "event" else f'"X","dur":{_microseconds(end - start)}'
        yield (
            f'{{"ph":{shape},"pid":{pid},"tid":{tid},"ts":{time},"cat":"{kind}",'
            f'"name":{_dump(printable(name))},"args":{_dump(args or {})}}}'
        )


def write_trace(
    processes: Iterable[tuple[Timeline, Iterable[Entry]]], origin_ns: int, file: BinaryIO
) -> None:
    """Times count from `origin_ns`: microseconds since the epoch would lose digits in a viewer."""
    about = _dump({"origin_epoch_ns": str(origin_ns)})
    file.write(f'{{"displayTimeUnit":"ms","otherData":{about},"traceEvents":[\n'.encode())
    separator = ""
    for number, (timeline, entries) in enumerate(processes, 1):
        for event in _events(number * 10_000, timeline.job, entries, origin_ns):
            file.write(f"{separator}{event}".encode(errors="replace"))
            separator = ",\n"
    file.write(b"\n]}\n")
