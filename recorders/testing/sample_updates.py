"""Tries a recorder outside a job, on a tiny made-up run."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from recorders._threads.deadline import start_with_deadline
from recorders.base import Recorder, Update
from recorders.events import Entry, Event
from recorders.job.model import Job
from recorders.summary import CATEGORIES, Attempt, Finding, Incident, Outcome, StepTimes, Summary
from recorders.summary.findings import FINDING_KINDS


def sample_updates(
    job: Job, *, values: Mapping[str, float] | None = None, phase: str = "trial", **changes: Any
) -> Iterator[Update]:
    """Yields the two updates of a run that took 3 s: a phase of 1 s, then a step of 2 s.

    `changes` are made to both summaries. The second update is final, and has no deadline yet.
    """
    start_ns = time.time_ns() - 3 * 10**9
    start = start_ns / 1e9

    def entry(event: Event, second: int, **fields: Any) -> Entry:
        return Entry(event, start_ns + second * 10**9, metadata=job.metadata, **fields)

    seconds = dict.fromkeys(CATEGORIES, 0.0) | {"productive": 2.0, f"custom:{phase}": 1.0}
    steps = StepTimes(((2.0, 1),), 1, 2.0, 2.0, 2.0, 2.0, 2.0, 2.0, 0.0)

    def summary(outcome: Outcome) -> Summary:
        state = Summary(
            run=job.run,
            metadata=job.metadata,
            whole_run=job.leader,
            outcome=outcome,
            start=start,
            end=start + 3,
            elapsed_seconds=3.0,
            goodput=2 / 3,
            seconds=seconds,
            nanoseconds={name: int(amount * 1e9) for name, amount in seconds.items()},
            last_step=1,
            last_productive_step=1,
            kept_steps=1,
            step_time=steps,
            process_step_time=steps,
            values=values or {},
            phase="other" if outcome == "running" else None,
            seconds_since_step=0.0 if outcome == "running" else None,
            attempts=(Attempt(start, start + 3, 1, 1, outcome, host=job.host, seconds=seconds),),
        )
        return replace(state, **changes)

    entries = (
        entry(Event.START_JOB, 0),
        entry(Event.START_CUSTOM_BADPUT_EVENT, 0, name=phase),
        entry(Event.END_CUSTOM_BADPUT_EVENT, 1, name=phase),
        entry(Event.START_STEP, 1, step=1),
        entry(Event.END_STEP, 3, step=1, values=values or {}),
    )
    yield Update(entries, summary("running"), job)
    yield Update((entry(Event.END_JOB, 3),), summary("completed"), job, final=True)


def failed_updates(job: Job, *, text: str = "A test.") -> Iterator[Update]:
    """Yields the two updates of a run that then fails, with incidents and every kind of finding."""
    first, last = sample_updates(job)
    end = last.entries[0]
    findings = tuple(
        Finding(
            kind,
            id=f"{job.run}-{kind}",
            message=text,
            rank=job.rank,
            host=job.host,
            time=end.time,
            root_cause="gpu_hardware",
            evidence=(text,),
            action="exclude_host",
        )
        for kind in FINDING_KINDS
    )
    incidents = (
        Incident(kind="stall", time=end.time - 1, attempt=0, step=None, cause=text, seconds=1.0),
        Incident(kind="restart", time=end.time, attempt=0, step=1, cause=text),
    )
    summary = replace(
        last.summary,
        outcome="failed",
        attempts=(replace(last.summary.attempts[0], outcome="failed", reason=text),),
        disruptions=1,
        incidents=incidents,
        findings=findings,
    )
    details = {"type": "RuntimeError", "message": text, "fatal": True}
    failure = replace(end, event=Event.FAILURE, details=details)
    yield first
    yield replace(last, entries=(failure, end), summary=summary)


def start_trial(
    recorder: Recorder, updates: Iterable[Update], seconds: float
) -> Callable[[], None]:
    """Exports the updates and closes the recorder, by `start_with_deadline`."""
    deadline = time.monotonic() + seconds

    def run() -> None:
        try:
            for update in updates:
                recorder.export(replace(update, deadline=deadline) if update.final else update)
        finally:
            recorder.close()

    return start_with_deadline(run, seconds)
