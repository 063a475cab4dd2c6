"""Pairs a process's entries into spans, and samples those that come with every step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from recorders.base import Update
from recorders.events import PHASES, Entry, Event
from recorders.summary import Attempt

_STARTS = {start: name for name, (start, _) in PHASES.items()} | {
    Event.START_CUSTOM_BADPUT_EVENT: "custom",
    Event.START_SECTION: "section",
}
_ENDS = {Event(start.value + 1): name for start, name in _STARTS.items()}
_NEVER_SAMPLED = frozenset(PHASES) - {"data_loading"}
# Within one step, a name is sampled too once it has come this often.
_REPEATS = 10
# Starts that never end must not fill the memory.
_MAX_OPEN = 1024
_MAX_DEPTH = 64
_FAILURE_KEYS = ("type", "message", "place", "actor", "endpoint")


@dataclass(slots=True, eq=False)
class Span:
    """A stretch of time in an attempt, or the attempt itself if it has no parent."""

    name: str
    start_ns: int
    parent: Span | None = None
    kept: bool = True
    end_ns: int = 0
    attributes: dict[str, object] = field(default_factory=dict)
    #: The attributes of an exception event at its start.
    exception: dict[str, object] | None = None
    error: str | None = None
    #: The SDK's span, once one was needed.
    started: Any = None


class Timeline:
    """The spans that one process has open."""

    def __init__(self, sample_steps: int) -> None:
        self._sample_steps = sample_steps
        self._attempt: Span | None = None
        # The attempt's END_JOB was seen. Its failure may still follow, from outside a `finally`.
        self._over = False
        self._stacks: dict[int, list[Span]] = {}
        self._calls: dict[object, Span] = {}
        self._step: Span | None = None
        self._step_thread = 0
        self._step_number: int | None = None
        self._steps = 0
        self._step_kept = True
        # How often each name has come in this step, and in the one before.
        self._names: dict[str, int] = {}
        self._names_before: dict[str, int] = {}
        self._failure: list[object] = []
        self._last_ns = 0
        self._first_start: float | None = None
        self._looked_back = False
        self._ended: list[Span] = []

    def read(self, update: Update) -> Iterator[Span]:
        """The spans to send that ended in this update, children before their parents."""
        settled = self._attempt if self._over else None
        for entry in update.entries:
            self._take(entry, update)
            if self._ended:
                yield from self._ended
                self._ended.clear()
        if update.final or (settled and settled is self._attempt):
            self._end_attempt(update)
        self._look_back(update)
        yield from self._ended
        self._ended.clear()

    def _take(self, entry: Entry, update: Update) -> None:
        event, now = entry.event, entry.time_ns
        if event is Event.START_JOB and self._over:
            self._end_attempt(update)
        if self._attempt is None:
            if event in (Event.HEARTBEAT, Event.EXIT, Event.END_JOB, Event.VALUES):
                return
            self._attempt, self._steps, self._failure = Span("attempt", now), 0, []
            self._first_start = self._first_start or entry.time
        if event is Event.START_STEP:
            self._start_step(entry)
        elif event is Event.END_STEP:
            if self._step:
                self._close(self._step_thread, self._step, now)
        elif event in _STARTS:
            stack = self._stacks.get(entry.thread, ())
            if len(stack) < _MAX_DEPTH and len(self._stacks) < _MAX_OPEN:
                span = self._open(_name(_STARTS[event], entry), entry)
                self._stacks.setdefault(entry.thread, []).append(span)
        elif event in _ENDS:
            name = _name(_ENDS[event], entry)
            for span in reversed(self._stacks.get(entry.thread, ())):
                if name in (span.name, span.name.partition(":")[0]):
                    self._close(entry.thread, span, now)
                    break
        elif event is Event.START_CALL:
            self._start_call(entry)
        elif event is Event.END_CALL:
            if call := self._calls.pop(entry.details.get("id"), None):
                self._end(call, now)
        elif event is Event.FAILURE:
            self._fail(entry)
        elif event is Event.STALL:
            self._mark("stall", entry, self._step_thread, "phase", "seconds", "stacks")
        elif event is Event.GAP:
            self._close_all(self._last_ns)
        elif event is Event.END_JOB and not self._over:
            self._close_all(now)
            self._attempt.end_ns, self._over = now, True
        self._last_ns = max(self._last_ns, now)

    def _start_step(self, entry: Entry) -> None:
        if self._step:
            self._close(self._step_thread, self._step, entry.time_ns)
        if stack := self._stacks.get(entry.thread):
            self._close(entry.thread, stack[0], entry.time_ns)
        # By number where there is one, so that all ranks trace the same steps.
        number = self._steps if entry.step is None else entry.step
        self._step_kept = not self._steps or number % self._sample_steps == 0
        self._steps += 1
        self._step_number, self._step_thread = entry.step, entry.thread
        self._names_before, self._names = self._names, {}
        self._step = Span("step", entry.time_ns, self._attempt, self._step_kept)
        self._step.attributes["recorders.step"] = entry.step
        self._stacks[entry.thread] = [self._step]

    def _start_call(self, entry: Entry) -> None:
        if len(self._calls) >= _MAX_OPEN:
            del self._calls[next(iter(self._calls))]
        details = entry.details
        call = self._open(f"call:{details.get('actor')}.{details.get('endpoint')}", entry)
        # Calls overlap, and may outlive the step they began in.
        call.parent = self._attempt
        call.attributes.update(_details(entry, "actor", "endpoint"))
        self._calls[details.get("id")] = call

    def _open(self, name: str, entry: Entry) -> Span:
        earlier = self._names.get(name, 0)
        if earlier or len(self._names) < _MAX_OPEN:
            self._names[name] = earlier + 1
        if name in _NEVER_SAMPLED:
            kept = True
        elif earlier < _REPEATS:
            kept = self._step_kept or name not in self._names_before
        else:
            kept = earlier % self._sample_steps == 0
        span = Span(name, entry.time_ns, self._innermost(entry.thread), kept)
        span.attributes["recorders.step"] = self._step_number if entry.step is None else entry.step
        return span

    def _fail(self, entry: Entry) -> None:
        details = entry.details
        # An exception is recorded as it leaves a call, and again if it then ends the job.
        earlier, self._failure = self._failure, [details.get(key) for key in _FAILURE_KEYS]
        if details.get("fatal") and earlier == self._failure:
            return
        span = self._mark("failure", entry, entry.thread, "phase", "actor", "endpoint")
        span.error = f"{details.get('type')}: {details.get('message')}"
        span.exception = {
            "exception.type": details.get("type"),
            "exception.message": details.get("message"),
            "exception.stacktrace": details.get("traceback"),
            **_details(entry, "actor", "endpoint"),
        }
        span.attributes["error.type"] = details.get("type")

    def _mark(self, name: str, entry: Entry, thread: int, *details: str) -> Span:
        """A span of no length. An event on the attempt would not be sent until that ended."""
        span = Span(name, entry.time_ns, self._innermost(thread))
        span.attributes = {"recorders.step": self._step_number, **_details(entry, *details)}
        self._end(span, entry.time_ns)
        return span

    def _innermost(self, thread: int) -> Span | None:
        stack = self._stacks.get(thread)
        return stack[-1] if stack else self._attempt

    def _close(self, thread: int, span: Span, now: int) -> None:
        """Ends an open span, and all that are open inside it."""
        stack = self._stacks[thread]
        while span in stack:
            self._end(stack.pop(), now)
        if not stack:
            del self._stacks[thread]

    def _close_all(self, now: int) -> None:
        for thread, stack in list(self._stacks.items()):
            self._close(thread, stack[0], now)
        while self._calls:
            self._end(self._calls.popitem()[1], now)

    def _end(self, span: Span, now: int) -> None:
        if span is self._step:
            self._step = None
        if span.kept:
            span.end_ns = max(now, span.start_ns)
            self._ended.append(span)
            if span.parent:
                span.parent.kept = True

    def _end_attempt(self, update: Update) -> None:
        if (span := self._attempt) is None:
            return
        self._close_all(self._last_ns)
        if attempts := update.summary.attempts:
            start = span.start_ns / 1e9
            _describe(span, min(attempts, key=lambda attempt: abs(attempt.start - start)))
        self._end(span, span.end_ns or self._last_ns)
        self._attempt, self._over, self._step_number, self._step_kept = None, False, None, True

    def _look_back(self, update: Update) -> None:
        """Sends the attempt before this one, if it was killed and so could not."""
        summary, start = update.summary, self._first_start
        if self._looked_back or start is None or not (update.job.leader and summary.whole_run):
            return
        self._looked_back = True
        earlier = [attempt for attempt in summary.attempts if attempt.start < start - 0.001]
        if earlier and earlier[-1].outcome == "killed":
            span = Span("attempt", round(earlier[-1].start * 1e9))
            _describe(span, earlier[-1])
            self._end(span, round(earlier[-1].end * 1e9))


def _name(kind: str, entry: Entry) -> str:
    return f"{kind}:{entry.name}" if entry.name and kind not in PHASES else kind


def _details(entry: Entry, *keys: str) -> dict[str, object]:
    return {f"recorders.{key}": entry.details.get(key) for key in keys}


def _describe(span: Span, attempt: Attempt) -> None:
    span.attributes = {
        "host.name": attempt.host or None,
        "recorders.outcome": attempt.outcome,
        "recorders.reason": attempt.reason,
        "recorders.first_step": attempt.first_step,
        "recorders.last_step": attempt.last_step,
    }
    if attempt.outcome not in ("running", "completed"):
        span.error = span.attributes["error.type"] = attempt.reason or attempt.outcome
