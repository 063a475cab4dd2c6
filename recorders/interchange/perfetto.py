"""A run as a trace for Perfetto, in Chrome's JSON format.

Perfetto drops a slice that overlaps another on its track without lying inside it. Our spans may,
so each goes on the first of its thread's tracks where it fits.
"""

from __future__ import annotations

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

from recorders._text import printable
from recorders.analysis.spans import Span, SpanPairer
from recorders.analysis.timeline.timeline import Timeline
from recorders.events import Entry, Event
from recorders.job.model import Job
from recorders.summary import strict_json

#: Events that neither start nor end a span are drawn as instants, except these.
_NOT_DRAWN = (Event.HEARTBEAT, Event.VALUES)
_INSTANT = "event"
#: Perfetto's own limit is 255.
_MAX_DEPTH = 128
#: Perfetto takes a thread's id to be unique in the whole trace, so each process has a range of ids.
_IDS_PER_PROCESS = 10_000
# Perfetto does not decode `\u` escapes in names.
_dump = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, default=str).encode


class _Slice(NamedTuple):
    start_ns: int
    end_ns: int
    #: Among slices with the same times, the one with the lower order is the outer one.
    order: int
    kind: str
    name: str
    track: str
    args: dict[str, Any] | None


class _Lane:
    """One of the tracks that a thread's slices are spread over."""

    def __init__(self, tid: int) -> None:
        self.tid = tid
        #: The ends of the slices that are open, outermost first.
        self._ends_ns: list[int] = []

    def try_add(self, item: _Slice) -> bool:
        """Takes slices in the order of their starts, and says whether this one fitted."""
        ends = self._ends_ns
        while ends and ends[-1] <= item.start_ns:
            ends.pop()
        # Calls run beside each other, so none is drawn as part of another.
        if ends and (item.end_ns > ends[-1] or item.kind == "call" or len(ends) >= _MAX_DEPTH):
            return False
        ends.append(item.end_ns)
        return True


def _span_slice(span: Span, job: Job) -> _Slice:
    track = f"thread {span.entry.thread}"
    args: dict[str, Any] = {}
    if span.kind == "step" and span.entry.step is not None:
        args["step"] = span.entry.step
    if span.unfinished:
        args["unfinished"] = True
    if span.kind == "call":
        track = "calls"
    elif span.kind == "job":
        track = "job"
        args.update(run=job.run, metadata=strict_json(job.metadata))
    return _Slice(
        start_ns=span.start_ns,
        end_ns=span.end_ns,
        order=span.order,
        kind=span.kind,
        name=span.name,
        track=track,
        args=args or None,
    )


def _instant_slice(entry: Entry) -> _Slice:
    """A section that was timed elsewhere is an instant too: it has a length and no place."""
    args = strict_json(entry.details)
    if entry.step is not None:
        args["step"] = entry.step
    return _Slice(
        start_ns=entry.time_ns,
        end_ns=entry.time_ns,
        order=0,
        kind=_INSTANT,
        name=entry.name or entry.event.name.lower(),
        track="events",
        args=args,
    )


def _timed(event: dict[str, Any], **times_ns: int) -> str:
    """Returns an event as JSON, with those times in microseconds.

    They are written by hand: after eleven days a float loses nanoseconds, and slices would overlap.
    """
    text = _dump(event).removesuffix("}")
    for key, time_ns in times_ns.items():
        microseconds, nanoseconds = divmod(max(0, time_ns), 1000)
        text += f',"{key}":{microseconds}.{nanoseconds:03}'
    return text + "}"


def _metadata_event(name: str, pid: int, tid: int, args: dict[str, Any]) -> str:
    return _dump({"ph": "M", "name": name, "pid": pid, "tid": tid, "args": args})


def _process_events(pid: int, job: Job, entries: Iterable[Entry], origin_ns: int) -> Iterator[str]:
    title = f"{job.role} rank {job.rank}"
    if job.host:
        title += f" on {job.host}"
    yield _metadata_event("process_name", pid, 0, {"name": printable(title)})
    yield _metadata_event("process_sort_index", pid, 0, {"sort_index": pid})
    pairer = SpanPairer()
    slices = []
    for entry in entries:
        slices += [_span_slice(span, job) for span in pairer.add(entry).ended]
        if entry.event.span_kind is None and entry.event not in _NOT_DRAWN:
            slices.append(_instant_slice(entry))
        for key, value in entry.values.items():
            if math.isfinite(value):
                counter = {"ph": "C", "pid": pid, "name": printable(key), "args": {"value": value}}
                yield _timed(counter, ts=entry.time_ns - origin_ns)
    slices += [_span_slice(span, job) for span in pairer.close()]
    slices.sort(key=lambda item: (item.start_ns, -item.end_ns, item.order))
    yield from _slice_events(pid, slices, origin_ns)


def _slice_events(pid: int, slices: list[_Slice], origin_ns: int) -> Iterator[str]:
    tracks: defaultdict[str, list[_Lane]] = defaultdict(list)
    tids = itertools.count(pid + 1)
    for item in slices:
        lanes = tracks[item.track]
        lane = next((lane for lane in lanes if lane.try_add(item)), None)
        if lane is None:
            lane = _Lane(next(tids))
            lane.try_add(item)
            lanes.append(lane)
            title = item.track if len(lanes) == 1 else f"{item.track} ({len(lanes)})"
            yield _metadata_event("thread_name", pid, lane.tid, {"name": title})
        event = {
            "pid": pid,
            "tid": lane.tid,
            "cat": item.kind,
            "name": printable(item.name),
            "args": item.args or {},
        }
        start_ns = item.start_ns - origin_ns
        if item.kind == _INSTANT:
            yield _timed({"ph": "i", "s": "t", **event}, ts=start_ns)
        else:
            yield _timed({"ph": "X", **event}, ts=start_ns, dur=item.end_ns - item.start_ns)


def write_trace(
    processes: Iterable[tuple[Timeline, Iterable[Entry]]], origin_ns: int, file: BinaryIO
) -> None:
    """Writes a trace.

    Args:
        processes: Each process's timeline and entries.
        origin_ns: The epoch time that times count from. Whole ones would lose digits in a viewer.
        file: Where to write.
    """
    about = _dump({"origin_epoch_ns": str(origin_ns)})
    file.write(f'{{"displayTimeUnit":"ms","otherData":{about},"traceEvents":[\n'.encode())
    separator = ""
    for number, (timeline, entries) in enumerate(processes, 1):
        for event in _process_events(number * _IDS_PER_PROCESS, timeline.job, entries, origin_ns):
            file.write(f"{separator}{event}".encode(errors="replace"))
            separator = ",\n"
    file.write(b"\n]}\n")
