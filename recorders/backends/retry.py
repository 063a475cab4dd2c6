"""Sends a recorder's messages, and retries the last ones until the shutdown deadline."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from recorders.base import Update
from recorders.errors import RecordersError

_FIRST_PAUSE_SECONDS = 1.0
_MAX_PAUSE_SECONDS = 8.0
_MAX_JITTER = 0.25
#: One wrong header must not silence a recorder for the rest of the job.
_MAX_THROTTLE_SECONDS = 3600.0
#: A retry is not begun with less time than this before the deadline.
_MIN_REQUEST_SECONDS = 0.5
_MIN_TIMEOUT_SECONDS = 0.05


class DeliveryError(RecordersError):
    """A backend did not take a message.

    Args:
        message: The cause and the fix.
        retryable: Whether sending the same message again may work.
        retry_after_seconds: How long the server asked its clients to wait, if it did.
        answered: False if the server could not be reached or did not answer.
    """

    def __init__(
        self,
        message: str,
        *,
        retryable: bool = False,
        retry_after_seconds: float | None = None,
        answered: bool = True,
    ) -> None:
        super().__init__(message)
        self.retryable = retryable
        self.retry_after_seconds = retry_after_seconds
        self.answered = answered


@dataclass(eq=False)
class Message:
    """One request to a backend, and what became of it."""

    #: Takes a timeout in seconds, sends the request once, and raises `DeliveryError` on failure.
    send: Callable[[float], object]
    timeout_seconds: float = 10.0
    #: Messages on one channel wait together when it is throttled or cannot be reached.
    channel: str = ""
    #: Set by `Retrier.deliver`: None if the message arrived.
    error: DeliveryError | None = None


class Retrier:
    """Remembers, from one export to the next, how long each channel was asked to wait.

    Args:
        waits_for_absent_server: Whether to retry at exit although the server has never answered.
            By default a wrong address does not delay the exit of every job.
    """

    def __init__(self, *, waits_for_absent_server: bool = False) -> None:
        self._is_worth_waiting = waits_for_absent_server
        self._throttles: dict[str, tuple[float, DeliveryError]] = {}

    def deliver(self, messages: Sequence[Message], update: Update) -> None:
        """Sends the messages in order, and sets the `error` of each. It never raises that error.

        While the job runs, each is tried once, since the next export can try again. On the final
        update, those that may yet succeed are retried until the deadline. Every message has its
        turn before any is retried.

        Args:
            messages: The most important first.
            update: The update that is being exported.
        """
        deadline = update.deadline if update.final else None
        waiting = list(messages)
        backoff_seconds = _FIRST_PAUSE_SECONDS
        while True:
            self._send_each(waiting, math.inf if deadline is None else deadline)
            waiting = [m for m in waiting if m.error and m.error.retryable]
            if not waiting or deadline is None or not self._is_worth_waiting:
                return
            pause = min(self._throttle_seconds(m.channel) or backoff_seconds for m in waiting)
            # Not the global generator: its stream is the trainer's, and the same on every rank.
            pause += min(pause, backoff_seconds) * random.SystemRandom().uniform(0, _MAX_JITTER)
            if time.monotonic() + pause + _MIN_REQUEST_SECONDS > deadline:
                return
            time.sleep(pause)
            backoff_seconds = min(2 * backoff_seconds, _MAX_PAUSE_SECONDS)

    def _send_each(self, messages: list[Message], deadline: float) -> None:
        unreachable: dict[str, DeliveryError] = {}
        for message in messages:
            if self._throttle_seconds(message.channel):
                message.error = self._throttles[message.channel][1]
            elif message.channel in unreachable:
                message.error = unreachable[message.channel]
            else:
                # A request that hangs leaves time for those behind it, and to report the failure.
                share = 0.9 if message is messages[-1] else 0.5
                timeout = min(message.timeout_seconds, share * (deadline - time.monotonic()))
                error = message.error = self._send(message, max(timeout, _MIN_TIMEOUT_SECONDS))
                if error and error.retryable and not error.answered:
                    unreachable[message.channel] = error

    def _send(self, message: Message, timeout_seconds: float) -> DeliveryError | None:
        try:
            message.send(timeout_seconds)
        except DeliveryError as error:
            self._is_worth_waiting |= error.answered
            if error.retryable and error.retry_after_seconds:
                seconds = min(error.retry_after_seconds, _MAX_THROTTLE_SECONDS)
                self._throttles[message.channel] = (time.monotonic() + seconds, error)
            return error
        self._is_worth_waiting = True
        return None

    def _throttle_seconds(self, channel: str) -> float:
        if channel not in self._throttles:
            return 0.0
        return max(0.0, self._throttles[channel][0] - time.monotonic())


def raise_failures(messages: Sequence[Message]) -> None:
    """Raises one `RecordersError` with each distinct failure among the messages, if any failed."""
    if failures := dict.fromkeys(str(message.error) for message in messages if message.error):
        raise RecordersError(" ".join(failures))
