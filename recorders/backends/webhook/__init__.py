"""Posts findings to a URL, such as a Slack incoming webhook."""

from __future__ import annotations

import math
import time
from collections import deque
from functools import partial

from recorders.backends.http import Endpoint, NoAnswerError, send_request
from recorders.backends.labels import LabelNamer
from recorders.backends.retry import DeliveryError, Message, Retrier, raise_failures
from recorders.backends.webhook.markers import Markers
from recorders.backends.webhook.payload import payload
from recorders.backends.webhook.selection import by_urgency, is_old, was_probably_posted
from recorders.base import DoctorCheck, Recorder, Update
from recorders.errors import ConfigError
from recorders.job.model import Job
from recorders.registry import register_recorder
from recorders.summary.findings import Finding, Kind

__all__ = ["WebhookRecorder"]

_MAX_WAITING = 1000
#: In any period, this many findings get a post each. The rest share a digest.
_MAX_SINGLE_POSTS = 5
#: When one rank fails, all the others follow. Only this many of them post in one period.
_MAX_POSTING_PEERS = 8
_PERIOD_SECONDS = 300
_DIGEST_INTERVAL_SECONDS = 60
_MAX_METADATA = 20
_METADATA_BYTES = 100
#: The server refused this one message, and would refuse it again.
_REJECTED = (400, 413, 422)
_HEADERS = {"content-type": "application/json"}


@register_recorder("webhook")
class WebhookRecorder(Recorder):
    """Posts each finding once, as JSON that Slack accepts.

    Args:
        url: Where to post. It is treated as a secret.
        timeout_seconds: How long to wait for one answer.
        kinds: The kinds of finding to post, such as crash,hang. The default is all.
        max_age_seconds: Findings that ended longer ago than this are not posted at the start.
    """

    reads_entries = False

    def __init__(
        self,
        *,
        url: str,
        timeout_seconds: float = 5.0,
        kinds: tuple[Kind, ...] = (),
        max_age_seconds: float = 3600.0,
    ) -> None:
        self._endpoint = Endpoint.parse_url(url, "url")
        if not 0 < timeout_seconds < math.inf:
            raise ConfigError("timeout_seconds must be a finite number above 0.")
        if not max_age_seconds >= 0:
            raise ConfigError("max_age_seconds must be 0 or more.")
        self._url = url
        self._timeout_seconds = timeout_seconds
        self._kinds = kinds
        self._max_age_seconds = max_age_seconds
        self._retrier = Retrier(waits_for_absent_server=True)
        self._metadata_keys = LabelNamer("webhook", str)
        self._seen: set[str] = set()
        self._waiting: dict[str, Finding] = {}
        self._markers: Markers | None = None
        self._knows_history = False
        self._single_post_times: deque[float] = deque(maxlen=_MAX_SINGLE_POSTS)
        self._next_digest_time = -math.inf

    def export(self, update: Update) -> None:
        if self._markers is None:
            self._markers = Markers(update.run_dir, self._url)
        self._collect_findings(update, self._markers)
        posts = {
            Message(partial(self._post, group, update), self._timeout_seconds): group
            for group in self._due_posts(update, self._markers)
        }
        self._retrier.deliver(list(posts), update)
        raise_failures(list(posts))

    def doctor_check(self) -> DoctorCheck:
        kind = self._kinds[0] if self._kinds else "crash"
        return DoctorCheck(finding_kind=kind, failure_counters=("unconfirmed_posts",))

    def _collect_findings(self, update: Update, markers: Markers) -> None:
        summary = update.summary
        if summary.whole_run and summary.attempts and not self._knows_history:
            self._knows_history = True
            for finding in summary.findings:
                was_posted = not markers.are_shared and was_probably_posted(finding, summary)
                if was_posted or is_old(finding, summary, self._max_age_seconds):
                    self._seen.add(finding.id)
        for finding in by_urgency(summary.findings):
            if finding.id in self._waiting:
                self._waiting[finding.id] = finding
            elif finding.id not in self._seen and (not self._kinds or finding.kind in self._kinds):
                self._seen.add(finding.id)
                if len(self._waiting) < _MAX_WAITING and _may_post(finding, update.job, markers):
                    self._waiting[finding.id] = finding
                else:
                    update.count("unposted_findings", 1)

    def _due_posts(self, update: Update, markers: Markers) -> list[list[Finding]]:
        """Returns the findings of each post to make now: single ones first, then any digest."""
        self._waiting = {key: f for key, f in self._waiting.items() if not markers.has(key)}
        findings = by_urgency(self._waiting.values())
        now = time.monotonic()
        recent_posts = sum(now - posted < _PERIOD_SECONDS for posted in self._single_post_times)
        singles = _MAX_SINGLE_POSTS - recent_posts
        posts = [[finding] for finding in findings[:singles]]
        if findings[singles:] and (update.final or now >= self._next_digest_time):
            posts.append(findings[singles:])
        return posts

    def _post(self, findings: list[Finding], update: Update, timeout_seconds: float) -> None:
        """Posts once. No error or chained exception has the URL's path in it."""
        metadata = self._metadata_keys.metadata(
            update, limit=_MAX_METADATA, value_bytes=_METADATA_BYTES
        )
        body = payload(findings, update.job.run, metadata)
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
            self._give_up(findings, update)
            raise DeliveryError(
                f"{where} did not answer within {timeout_seconds:.3g} s. The finding is not posted "
                "again, as it may have arrived. Raise webhook.timeout_seconds if the service is "
                "slow."
            ) from None
        if answer.is_success:
            self._mark_posted(findings)
        elif answer.status in _REJECTED:
            self._give_up(findings, update)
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

    def _mark_posted(self, findings: list[Finding]) -> None:
        now = time.monotonic()
        times = self._single_post_times
        if len(times) == _MAX_SINGLE_POSTS and now - times[0] < _PERIOD_SECONDS:
            self._next_digest_time = now + _DIGEST_INTERVAL_SECONDS
        else:
            times.append(now)
        for finding in findings:
            del self._waiting[finding.id]
            if self._markers:
                self._markers.add(finding.id)

    def _give_up(self, findings: list[Finding], update: Update) -> None:
        update.count("unconfirmed_posts", 1)
        for finding in findings:
            del self._waiting[finding.id]


def _may_post(finding: Finding, job: Job, markers: Markers) -> bool:
    """Says whether this process is the leader, or one of the first other ranks to ask."""
    if job.leader:
        return True
    period = int(time.time() // _PERIOD_SECONDS)
    turns = (f"turn {finding.kind} {period} {turn}" for turn in range(_MAX_POSTING_PEERS))
    has_turn = any(map(markers.claim, turns))
    return has_turn if markers.are_shared else job.rank <= _MAX_POSTING_PEERS
