"""The retrying that all recorders share, on a clock that only sleeping moves."""

from email.utils import formatdate
from time import time
from types import SimpleNamespace

import pytest

from recorders import DeliveryError, Job, Message, Retrier, Summary, Update
from recorders.backends.http import send_request

RUNNING = Update((), Summary("r"), Job("r"))
FINAL = Update((), Summary("r"), Job("r"), final=True, deadline=30)
BUSY = DeliveryError("busy", retryable=True)
ABSENT = DeliveryError("absent", retryable=True, answered=False)


def throttled(seconds):
    return DeliveryError("slow down", retryable=True, retry_after_seconds=seconds)


class Backend:
    def __init__(self):
        self.now = 0.0
        self.tries = []

    def sleep(self, seconds):
        self.now += seconds

    def message(self, name, *errors, channel=""):
        remaining = list(errors)

        def send(timeout_seconds):
            self.tries.append((name, int(self.now)))
            if remaining:
                raise remaining.pop(0)

        return Message(send, channel=channel)


@pytest.fixture
def backend(monkeypatch):
    backend = Backend()
    clock = SimpleNamespace(monotonic=lambda: backend.now, sleep=backend.sleep)
    monkeypatch.setattr("recorders.backends.retry.time", clock)
    return backend


def test_a_failing_message_does_not_hold_up_the_rest(backend):
    messages = [backend.message("a", BUSY, BUSY), backend.message("b")]
    Retrier().deliver(messages, FINAL)
    assert backend.tries == [("a", 0), ("b", 0), ("a", 1), ("a", 3)]
    assert [message.error for message in messages] == [None, None]


def test_retrying_uses_the_time_until_the_deadline_and_no_more(backend):
    message = backend.message("a", *[BUSY] * 99)
    Retrier().deliver([message], FINAL)
    assert message.error is BUSY and 20 < backend.now < 30


def test_a_throttled_channel_waits_as_long_as_asked_and_others_go_on(backend):
    first = backend.message("a", throttled(7))
    Retrier().deliver([first, backend.message("b"), backend.message("c", channel="x")], FINAL)
    assert backend.tries == [("a", 0), ("c", 0), ("a", 7), ("b", 7)]


def test_a_wait_that_would_pass_the_deadline_is_not_begun(backend):
    Retrier().deliver([backend.message("a", throttled(60))], FINAL)
    assert (backend.tries, backend.now) == ([("a", 0)], 0)


def test_throttling_lasts_from_one_export_to_the_next(backend):
    retrier = Retrier()
    retrier.deliver([backend.message("a", throttled(20))], RUNNING)
    backend.now = 10
    early = backend.message("b")
    retrier.deliver([early], RUNNING)
    retrier.deliver([backend.message("c")], FINAL)
    assert early.error and backend.tries == [("a", 0), ("c", 20)]


def test_a_permanent_error_is_not_retried(backend):
    Retrier().deliver([backend.message("a", DeliveryError("bad"))], FINAL)
    assert backend.tries == [("a", 0)]


def test_an_absent_server_delays_the_exit_only_if_it_once_answered(backend):
    retrier = Retrier()
    retrier.deliver([backend.message("a", ABSENT), backend.message("skipped")], FINAL)
    retrier.deliver([backend.message("b")], RUNNING)
    retrier.deliver([backend.message("c", ABSENT)], FINAL)
    assert backend.tries == [("a", 0), ("b", 0), ("c", 0), ("c", 1)]


def test_retry_after_is_read_as_seconds_or_as_a_date(inbox):
    def asked(header):
        inbox.retry_after = header
        return send_request(inbox.url, b"x", {}, 30).retry_after_seconds

    assert [asked(header) for header in ("7", "soon", "-1", "nan")] == [7, None, None, None]
    assert 900 < asked(formatdate(time() + 1000, usegmt=True)) <= 1000
