"""Arranges a process's spans into traces, and samples those that come with every step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from recorders.analysis.spans import Span, SpanPairer
from recorders.base import Update
from recorders.events import PHASES, Entry, Event
from recorders.summary import Attempt

_NEVER_SAMPLED = frozenset(PHASES) - {"data_loading"}
# Within one step, a name is sampled too once it has come this often.
_REPEATS = 10
_MAX_NAMES = 1024
_MAX_DEPTH = 64
_FAILURE_KEYS = ("type", "message", "place", "actor", "endpoint")


@dataclass(slots=True, eq=False)
class TraceSpan:
    """A stretch of time in an attempt, or the attempt itself if it has no parent."""

    name: str
    start_ns: int
    parent: TraceSpan | None = None
    kept: bool = True
    end_ns: int = 0
    attributes: dict[str, object] = field(default_factory=dict)
    #: The attributes of an exception event at its start.
    exception: dict[str, object] | None = None
    error: str | None = None
    #: The SDK's span, once one was needed.
    started: Any = None


class SpanSampler:
    """Reads one process's entries, and chooses the spans to send."""

    def __init__(self, sample_steps: int) -> None:
        self._sample_steps = sample_steps
        self._attempt: TraceSpan | None = None
        # The attempt's END_JOB was seen. Its failure may still follow, from outside a `finally`.
        self._over = False
        self._pairer = SpanPairer()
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
        self._ended: list[TraceSpan] = []

    def read(self, update: Update) -> Iterator[TraceSpan]:
        """Yields the spans to send that ended in this update, children before their parents."""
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
        event = entry.event
        now = entry.time_ns
        if event is Event.START_JOB and self._over:
            self._end_attempt(update)
        if self._attempt is None:
            if event in (Event.HEARTBEAT, Event.EXIT, Event.END_JOB, Event.VALUES):
                return
            self._attempt = TraceSpan("attempt", now)
            self._steps = 0
            self._failure = []
            self._first_start = self._first_start or entry.time
        change = self._pairer.add(entry)
        # Only a step's start ends other spans. Any other start evicts one, whose end is not known.
        if not change.started or change.started.kind == "step":
            self._end_all(change.ended)
        if change.started and change.started.kind != "job":
            change.started.data = self._start(change.started)
        if event is Event.FAILURE:
            self._fail(entry)
        elif event is Event.STALL:
            self._mark("stall", entry, self._step_thread, "phase", "seconds", "stacks")
        elif event is Event.END_JOB and not self._over:
            self._end_all(self._pairer.close())
            self._attempt.end_ns = now
            self._over = True
        self._last_ns = max(self._last_ns, now)

    def _start(self, paired: Span) -> TraceSpan:
        entry = paired.entry
        if paired.kind == "step":
            return self._start_step(paired)
        name = _trace_name(paired)
        # Calls overlap, and may outlive the step they began in.
        parent = self._attempt if paired.kind == "call" else self._innermost(entry.thread)
        span = TraceSpan(name, paired.start_ns, parent, kept=self._is_sampled(name))
        span.attributes["recorders.step"] = self._step_number if entry.step is None else entry.step
        if paired.kind == "call":
            span.attributes.update(_details(entry, "actor", "endpoint"))
        return span

    def _start_step(self, paired: Span) -> TraceSpan:
        entry = paired.entry
        # By number where there is one, so that all ranks trace the same steps.
        number = self._steps if entry.step is None else entry.step
        self._step_kept = not self._steps or number % self._sample_steps == 0
        self._steps += 1
        self._step_number = entry.step
        self._step_thread = entry.thread
        self._names_before = self._names
        self._names = {}
        span = TraceSpan("step", paired.start_ns, self._attempt, kept=self._step_kept)
        span.attributes["recorders.step"] = entry.step
        return span

    def _is_sampled(self, name: str) -> bool:
        """Counts one more span of this name in the step, and says whether to send it."""
        earlier = self._names.get(name, 0)
        if earlier or len(self._names) < _MAX_NAMES:
            self._names[name] = earlier + 1
        if name in _NEVER_SAMPLED:
            return True
        if earlier < _REPEATS:
            return self._step_kept or name not in self._names_before
        return earlier % self._sample_steps == 0

    def _fail(self, entry: Entry) -> None:
        details = entry.details
        # An exception is recorded as it leaves a call, and again if it then ends the job.
        earlier = self._failure
        self._failure = [details.get(key) for key in _FAILURE_KEYS]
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

    def _mark(self, name: str, entry: Entry, thread: int, *details: str) -> TraceSpan:
        """Adds a span of no length. An event on the attempt would wait for the attempt's end."""
        span = TraceSpan(name, entry.time_ns, self._innermost(thread))
        span.attributes = {"recorders.step": self._step_number, **_details(entry, *details)}
        self._end(span, entry.time_ns)
        return span

    def _innermost(self, thread: int) -> TraceSpan | None:
        outer = [span.data for span in self._pairer.open_spans(thread)[:_MAX_DEPTH] if span.data]
        return outer[-1] if outer else self._attempt

    def _end_all(self, spans: Iterable[Span]) -> None:
        for paired in spans:
            if paired.data:
                self._end(paired.data, paired.end_ns)

    def _end(self, span: TraceSpan, now: int) -> None:
        span.end_ns = max(now, span.start_ns)
        if not span.kept:
            return
        # A span can outlive its parent, and it is then too late to send that one.
        while span.parent and span.parent.end_ns and not span.parent.kept:
            span.parent = span.parent.parent
        self._ended.append(span)
        if span.parent:
            span.parent.kept = True

    def _end_attempt(self, update: Update) -> None:
        if (span := self._attempt) is None:
            return
        self._end_all(self._pairer.close())
        if attempts := update.summary.attempts:
            start = span.start_ns / 1e9
            _describe(span, min(attempts, key=lambda attempt: abs(attempt.start - start)))
        self._end(span, span.end_ns or self._last_ns)
        self._attempt = None
        self._over = False
        self._step_number = None
        self._step_kept = True

    def _look_back(self, update: Update) -> None:
        """Sends the attempt before this one, if it was killed and so could not."""
        summary = update.summary
        start = self._first_start
        if self._looked_back or start is None or not (update.job.leader and summary.whole_run):
            return
        self._looked_back = True
        earlier = [attempt for attempt in summary.attempts if attempt.start < start - 0.001]
        if earlier and earlier[-1].outcome == "killed":
            span = TraceSpan("attempt", round(earlier[-1].start * 1e9))
            _describe(span, earlier[-1])
            self._end(span, round(earlier[-1].end * 1e9))


def _trace_name(span: Span) -> str:
    if span.entry.event.phase_name:
        return span.name
    return f"{'custom' if span.kind == 'phase' else span.kind}:{span.name}"


def _details(entry: Entry, *keys: str) -> dict[str, object]:
    return {f"recorders.{key}": entry.details.get(key) for key in keys}


def _describe(span: TraceSpan, attempt: Attempt) -> None:
    span.attributes = {
        "host.name": attempt.host or None,
        "recorders.outcome": attempt.outcome,
        "recorders.reason": attempt.reason,
        "recorders.first_step": attempt.first_step,
        "recorders.last_step": attempt.last_step,
    }
    if attempt.outcome not in ("running", "completed"):
        span.error = span.attributes["error.type"] = attempt.reason or attempt.outcome
