"""An attempt as a trace."""

import random

import pytest

from recorders.summary import Attempt
from tests.backends.servers import attributes
from tests.backends.updates import at, entry, steps

ERROR = 2


def attempt(start, end, outcome, reason=None):
    return Attempt(at(start) / 1e9, at(end) / 1e9, 1, 9, outcome, reason, "node-1")


def times(span):
    return span.start_time_unix_nano, span.end_time_unix_nano


def test_phases_are_spans_at_their_true_times_however_the_entries_are_split(inbox, otel):
    feed = otel()
    for one in [
        entry(0, "START_JOB"),
        entry(1, "START_STEP", 1),
        entry(2, "START_CUSTOM_BADPUT_EVENT", name="sdc_check"),
        entry(2.5, "START_CHECKPOINT_SAVE", thread=1),
        entry(3, "END_CUSTOM_BADPUT_EVENT"),
        entry(4, "START_SECTION", name="forward"),
        entry(5, "START_STEP", 2),
        entry(6, "END_CHECKPOINT_SAVE", thread=1),
        entry(7, "END_JOB"),
    ]:
        feed([one])
    feed([entry(8, "HEARTBEAT")], attempts=(attempt(0, 7, "completed"),))
    names = {span.span_id: span.name for span in inbox.spans()}
    assert {s.name: (*times(s), names.get(s.parent_span_id)) for s in inbox.spans()} == {
        "attempt": (at(0), at(7), None),
        "step": (at(1), at(5), "attempt"),
        "custom:sdc_check": (at(2), at(3), "step"),
        "section:forward": (at(4), at(5), "step"),
        "checkpoint_save": (at(2.5), at(6), "attempt"),
    }
    assert len({span.trace_id for span in inbox.spans()}) == 1
    assert attributes(inbox.spans("attempt")[0])["recorders.outcome"] == "completed"


def test_steps_and_what_every_step_has_are_sampled_and_rare_phases_are_not(inbox, otel):
    rare = [
        entry(250, "START_STEP", 251),
        entry(251, "START_CUSTOM_BADPUT_EVENT", name="gc"),
        entry(252, "START_EVALUATION"),
        *(entry(252, f"{edge}_DATA_LOADING") for _ in range(500) for edge in ("START", "END")),
    ]
    otel()([*steps(range(1, 251)), *rare], final=True)
    numbers = [attributes(span)["recorders.step"] for span in inbox.spans("step")]
    assert numbers == [1, 100, 200, 251]
    assert 4 <= len(inbox.spans("data_loading")) < 20
    assert len(inbox.spans("custom:gc")) == len(inbox.spans("evaluation")) == 1
    parents = {span.parent_span_id for span in inbox.spans()} - {b""}
    assert parents <= {span.span_id for span in inbox.spans()}


def test_a_failure_is_sent_at_once_as_an_exception_with_its_actor_and_endpoint(inbox, otel):
    who = {"actor": "learner", "endpoint": "train"}
    failure = {"type": "ValueError", "message": "bad \ud800", "traceback": "File x", "fatal": True}
    feed = otel()
    feed([entry(0, "START_JOB"), entry(1, "START_CALL", details={"id": 1, **who})])
    feed([entry(2, "END_CALL", details={"id": 1}), entry(2, "END_JOB")])
    feed([entry(3, "FAILURE", details={**failure, **who})], attempts=(attempt(0, 2, "failed"),))
    [event] = inbox.spans("failure")[0].events
    assert (event.name, event.time_unix_nano) == ("exception", at(3))
    assert attributes(event) == {
        "exception.type": "ValueError",
        "exception.message": "bad \\ud800",
        "exception.stacktrace": "File x",
        "recorders.actor": "learner",
        "recorders.endpoint": "train",
    }
    assert times(inbox.spans("call:learner.train")[0]) == (at(1), at(2))
    assert [span.status.code for span in inbox.spans("attempt")] == [ERROR]


def test_a_stall_is_sent_while_it_lasts_and_its_step_is_kept(inbox, otel):
    stall = entry(70, "STALL", thread=9, details={"phase": "step", "seconds": 68, "stacks": "x"})
    feed = otel()
    feed([*steps([1]), entry(2, "START_STEP", 2), stall])
    [span] = inbox.spans("stall")
    assert attributes(span).items() >= {("recorders.step", 2), ("recorders.stacks", "x")}
    feed([entry(80, "END_STEP", 2)])
    assert span.parent_span_id == inbox.spans("step")[-1].span_id


def test_the_next_attempt_completes_the_trace_of_one_that_was_killed(inbox, otel):
    otel()([entry(0.1234567, "START_JOB"), *steps([1], start=1)])
    [orphan] = inbox.spans("step")
    attempts = (attempt(0.1234567, 9, "killed"), attempt(30, 31, "running"))
    feed = otel()
    feed([entry(30, "START_JOB")], whole_run=False)
    feed(attempts=attempts)
    feed(attempts=attempts, final=True)
    killed, second = inbox.spans("attempt")
    assert (killed.trace_id, killed.span_id) == (orphan.trace_id, orphan.parent_span_id)
    assert attributes(killed)["recorders.outcome"] == "killed" and killed.status.code == ERROR
    assert second.trace_id != killed.trace_id


def test_ids_do_not_repeat_under_a_fixed_seed(inbox, otel):
    feed = otel()
    for start in (0, 10):
        random.seed(0)
        feed([entry(start, "START_JOB"), *steps([1], start), entry(start + 2, "END_JOB")])
    feed(final=True)
    assert len({span.span_id for span in inbox.spans()}) == 6
    assert len({span.trace_id for span in inbox.spans()}) == 2


@pytest.mark.slow
def test_starts_that_never_end_are_bounded(inbox, otel):
    starts = (
        entry(1, event, name=f"n{n}", details={"id": n})
        for n in range(5000)
        for event in ("START_SECTION", "START_CALL")
    )
    otel()(starts, final=True)
    assert 0 < len(inbox.spans()) < 1200
