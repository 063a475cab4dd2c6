"""Posts findings to a URL, such as a Slack incoming webhook."""

from __future__ import annotations

import math
import time

from recorders.backends.labels import LabelNamer
from recorders.backends.many_runs import ManyRunsRecorder
from recorders.backends.webhook.markers import Markers
from recorders.backends.webhook.outbox import PERIOD_SECONDS, Outbox, Waiting
from recorders.backends.webhook.selection import (
    MAX_AGE_SECONDS,
    by_urgency,
    is_old,
    was_probably_posted,
)
from recorders.base import DoctorCheck, Recorder, Update
from recorders.errors import ConfigError
from recorders.job.model import Job
from recorders.registry import register_recorder
from recorders.summary.findings import Finding, Kind

__all__ = ["WebhookRecorder"]

#: When one rank fails, all the others follow. Only this many of them post in one period.
_MAX_POSTING_PEERS = 8
_MAX_METADATA = 20
_METADATA_BYTES = 100


@register_recorder("webhook")
class WebhookRecorder(ManyRunsRecorder):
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
        max_age_seconds: float = MAX_AGE_SECONDS,
    ) -> None:
        self._outbox = Outbox(url, timeout_seconds)
        if not 0 < timeout_seconds < math.inf:
            raise ConfigError("timeout_seconds must be a finite number above 0.")
        if not max_age_seconds >= 0:
            raise ConfigError("max_age_seconds must be 0 or more.")
        self._url = url
        self._kinds = kinds
        self._max_age_seconds = max_age_seconds
        self._metadata_keys = LabelNamer("webhook", str)
        self._seen: set[str] = set()
        self._markers: Markers | None = None
        self._knows_history = False
        self._owns_outbox = True

    def export(self, update: Update) -> None:
        if self._markers is None:
            self._markers = Markers(update.run_dir, self._url)
        self._collect_findings(update, self._markers)
        if self._owns_outbox:
            self.flush(update)

    def for_run(self) -> Recorder:
        recorder = WebhookRecorder(
            url=self._url, kinds=self._kinds, max_age_seconds=self._max_age_seconds
        )
        recorder._outbox = self._outbox
        recorder._owns_outbox = False
        return recorder

    def flush(self, update: Update) -> None:
        self._outbox.post_due(update)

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
        outbox = self._outbox
        for finding in by_urgency(summary.findings):
            key = (update.run_dir, finding.id)
            if key in outbox.waiting:
                outbox.waiting[key].finding = finding
            elif finding.id not in self._seen and (not self._kinds or finding.kind in self._kinds):
                self._seen.add(finding.id)
                if outbox.is_full or not _may_post(finding, update.job, markers):
                    update.count("unposted_findings", 1)
                    continue
                outbox.waiting[key] = Waiting(
                    finding=finding,
                    run=update.job.run,
                    metadata=self._metadata_keys.metadata(
                        update, limit=_MAX_METADATA, value_bytes=_METADATA_BYTES
                    ),
                    markers=markers,
                    count=update.count,
                )


def _may_post(finding: Finding, job: Job, markers: Markers) -> bool:
    """Says whether this process is the leader, or one of the first other ranks to ask."""
    if job.leader:
        return True
    period = int(time.time() // PERIOD_SECONDS)
    turns = (f"turn {finding.kind} {period} {turn}" for turn in range(_MAX_POSTING_PEERS))
    has_turn = any(map(markers.claim, turns))
    return has_turn if markers.are_shared else job.rank <= _MAX_POSTING_PEERS
