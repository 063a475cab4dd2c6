"""The findings that wait to be posted to one URL, from one run or from many."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from recorders.backends.http import Endpoint, NoAnswerError, send_request
from recorders.backends.retry import DeliveryError, Message, Retrier, raise_failures
from recorders.backends.webhook.markers import Markers
from recorders.backends.webhook.payload import RunFinding, payload
from recorders.backends.webhook.selection import urgency
from recorders.base import Update
from recorders.summary.findings import Finding

_MAX_WAITING = 1000
#: In any period, this many findings get a post each. The rest share a digest.
_MAX_SINGLE_POSTS = 5
PERIOD_SECONDS = 300
_DIGEST_INTERVAL_SECONDS = 60
#: The server refused this one message, and would refuse it again.
_REJECTED = (400, 413, 422)
_HEADERS = {"content-type": "application/json"}


@dataclass(eq=False, kw_only=True)
class Waiting:
    """A finding that has yet to be posted. Its recorder keeps `finding` up to date."""

    finding: Finding
    run: str
    metadata: Mapping[str, str]
    markers: Markers
    #: Adds to a counter of its run.
    count: Callable[[str, int], None]


class Outbox:
    """Posts a few findings singly, and digests the rest."""

    def __init__(self, url: str, timeout_seconds: float) -> None:
        self._endpoint = Endpoint.parse_url(url, "url")
        self._url = url
        self._timeout_seconds = timeout_seconds
        self._retrier = Retrier(waits_for_absent_server=True)
        #: By the run's directory and the finding's id.
        self.waiting: dict[tuple[str, str], Waiting] = {}
        self._single_post_times: deque[float] = deque(maxlen=_MAX_SINGLE_POSTS)
        self._next_digest_time = -math.inf

    @property
    def is_full(self) -> bool:
        return len(self.waiting) >= _MAX_WAITING

    def post_due(self, update: Update) -> None:
        """Makes the posts that are due. Raises `RecordersError` if any fails."""
        messages = [
            Message(partial(self._post, group, update), self._timeout_seconds)
            for group in self._due_posts(is_final=update.final)
        ]
        self._retrier.deliver(messages, update)
        raise_failures(messages)

    def _due_posts(self, *, is_final: bool) -> list[list[Waiting]]:
        """Returns the findings of each post to make now: single ones first, then any digest."""
        now = time.monotonic()
        recent_posts = sum(now - posted < PERIOD_SECONDS for posted in self._single_post_times)
        singles = _MAX_SINGLE_POSTS - recent_posts
        is_digest_due = is_final or now >= self._next_digest_time
        if not (singles or is_digest_due):
            return []
        self._remove([item for item in self.waiting.values() if item.markers.has(item.finding.id)])
        items = sorted(self.waiting.values(), key=lambda item: urgency(item.finding), reverse=True)
        posts = [[item] for item in items[:singles]]
        if items[singles:] and is_digest_due:
            posts.append(items[singles:])
        return posts

    def _post(self, items: list[Waiting], update: Update, timeout_seconds: float) -> None:
        """Posts once. No error or chained exception has the URL's path in it."""
        body = payload([RunFinding(item.run, item.metadata, item.finding) for item in items])
        where = f"The webhook at {self._endpoint.parts.hostname}"
        try:
            answer = send_request(self._url, body, _HEADERS, timeout_seconds)
        except NoAnswerError as error:
            if not error.may_have_arrived:
                raise DeliveryError(
                    f"{where} cannot be reached: {error}. Check webhook.url and the network.",
                    retryable=True,
                    answered=False,
                ) from None
            self._give_up(items)
            raise DeliveryError(
                f"{where} did not answer within {timeout_seconds:.3g} s. The finding is not posted "
                "again, as it may have arrived. Raise webhook.timeout_seconds if the service is "
                "slow."
            ) from None
        if answer.is_success:
            self._mark_posted(items)
        elif answer.status in _REJECTED:
            self._give_up(items)
            raise DeliveryError(
                f"{where} answered {answer.status}. Check that it takes Slack's format."
            )
        else:
            fix = "Check webhook.url"
            if answer.is_temporary_failure:
                fix = "Raise shutdown_seconds" if update.final else "It is tried again later"
            raise DeliveryError(
                f"{where} answered {answer.status}. {fix}.",
                retryable=answer.is_temporary_failure,
                retry_after_seconds=answer.retry_after_seconds,
            )

    def _mark_posted(self, items: list[Waiting]) -> None:
        now = time.monotonic()
        times = self._single_post_times
        if len(times) == _MAX_SINGLE_POSTS and now - times[0] < PERIOD_SECONDS:
            self._next_digest_time = now + _DIGEST_INTERVAL_SECONDS
        else:
            times.append(now)
        self._remove(items)
        for item in items:
            item.markers.add(item.finding.id)

    def _give_up(self, items: list[Waiting]) -> None:
        items[0].count("unconfirmed_posts", 1)
        self._remove(items)

    def _remove(self, items: list[Waiting]) -> None:
        removed = set(items)
        self.waiting = {key: item for key, item in self.waiting.items() if item not in removed}
