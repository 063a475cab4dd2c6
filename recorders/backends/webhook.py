"""Posts findings to a URL, such as a Slack incoming webhook."""

from __future__ import annotations

import contextlib
import json
import math
import os
import time
from collections.abc import Callable
from dataclasses import asdict
from urllib.parse import urlsplit

from recorders._text import printable
from recorders._threads.deadline import start_with_deadline
from recorders.base import Recorder, Update
from recorders.errors import ConfigError, RecordersError
from recorders.job.model import Job
from recorders.journal.stores.local import DIRECTORY_MODE, FILE_MODE
from recorders.registry import register_recorder
from recorders.summary import Finding, Summary, strict_json

_MOST_CHARACTERS = 2000
_MOST_WAITING = 1000
#: When one rank fails, all the others follow. Only this many of them post in one spell.
_MOST_PEERS = 8
_SPELL_SECONDS = 300
_MARK_SECONDS = 3


class _Unanswered(RecordersError):
    """The post went out and no answer came, so it may have arrived."""


class _Rejected(RecordersError):
    """The server refused this one message, and would refuse it again."""


@register_recorder("webhook")
class WebhookRecorder(Recorder):
    """Posts each crash, hang and straggler once, as JSON that Slack accepts.

    Args:
        url: Where to post. It is treated as a secret.
        timeout_seconds: How long to wait for one answer.
    """

    reads_entries = False

    def __init__(self, *, url: str, timeout_seconds: float = 5.0) -> None:
        if not _is_plain_url(url):
            raise ConfigError(
                "url must be an http:// or https:// address, with no spaces or user name in it. "
                "Copy the whole URL from the service."
            )
        if not 0 < timeout_seconds < math.inf:
            raise ConfigError("timeout_seconds must be a finite number above 0.")
        self._url = url
        self._timeout_seconds = timeout_seconds
        self._seen: set[str] = set()
        self._waiting: dict[str, Finding] = {}
        self._marks: _Marks | None = None
        self._knows_history = False

    def export(self, update: Update) -> None:
        marks = self._marks = self._marks or _Marks(update.run_dir, self._url)
        self._take_findings(update, marks)
        failure: RecordersError | None = None
        for finding in list(self._waiting.values()):
            if not marks.has(finding.id):
                try:
                    self._post(_payload(finding, update.job), update.deadline)
                except (_Unanswered, _Rejected) as error:
                    update.count("unconfirmed_posts", 1)
                    failure = error
                else:
                    marks.add(finding.id)
            del self._waiting[finding.id]
        if failure:
            raise failure

    def _take_findings(self, update: Update, marks: _Marks) -> None:
        summary = update.summary
        if summary.whole_run and summary.attempts and not self._knows_history:
            self._knows_history = True
            if not marks.kept:
                self._seen.update(f.id for f in summary.findings if _was_posted(f, summary))
        for finding in summary.findings:
            if finding.id in self._waiting:
                self._waiting[finding.id] = finding
            elif finding.id not in self._seen:
                self._seen.add(finding.id)
                if len(self._waiting) < _MOST_WAITING and _has_turn(finding, update.job, marks):
                    self._waiting[finding.id] = finding
                else:
                    update.count("unposted_findings", 1)

    def _post(self, body: bytes, deadline: float | None) -> None:
        """No message or chained exception has the URL's path in it."""
        import http.client
        import urllib.error
        import urllib.request

        seconds = min(self._timeout_seconds, (deadline or math.inf) - time.monotonic())
        where = f"The webhook at {urlsplit(self._url).hostname}"
        if seconds <= 0:
            raise RecordersError(f"{where} was not called in time. Raise shutdown_seconds.")
        # No redirects: one turns the POST into a GET, whose success would hide the loss.
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.ProxyHandler())
        opener.add_handler(urllib.request.HTTPHandler())
        opener.add_handler(urllib.request.HTTPSHandler())
        headers = {"Content-Type": "application/json", "User-Agent": "recorders"}
        try:
            with opener.open(
                urllib.request.Request(self._url, body, headers), None, seconds
            ) as got:
                status = got.status
        except TimeoutError:
            raise _Unanswered(
                f"{where} did not answer within {seconds:.3g} s. The finding is not posted again, "
                "as it may have arrived. Raise webhook.timeout_seconds if the service is slow."
            ) from None
        except (OSError, http.client.HTTPException) as error:
            reason = error.reason if isinstance(error, urllib.error.URLError) else error
            cause = getattr(reason, "strerror", None) or type(reason).__name__
            raise RecordersError(
                f"{where} cannot be reached: {printable(cause)}. Check webhook.url and the network."
            ) from None
        if status in (400, 413, 422):
            raise _Rejected(f"{where} answered {status}. Check that it takes Slack's format.")
        if not 200 <= status < 300:
            fix = "It is tried again later" if status >= 429 else "Check webhook.url"
            raise RecordersError(f"{where} answered {status}. {fix}.")


class _Marks:
    """Empty files in the run directory, by which processes know what others have posted.

    A full or stalled file system may be what stopped the job, so it must not silence the alarm:
    after one failure, the marks are done without.
    """

    def __init__(self, run_dir: str, url: str) -> None:
        self._directory = f"{run_dir}/posted"
        self._url = url
        self.kept = bool(run_dir) and "://" not in run_dir

    def has(self, name: str) -> bool:
        return self._ask(os.path.exists, name, otherwise=False)

    def add(self, name: str) -> bool:
        """False if another process was first."""
        return self._ask(self._create, name, otherwise=True)

    def _create(self, path: str) -> bool:
        os.makedirs(self._directory, DIRECTORY_MODE, exist_ok=True)
        try:
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, FILE_MODE))
        except FileExistsError:
            return False
        return True

    def _ask(self, work: Callable[[str], bool], name: str, *, otherwise: bool) -> bool:
        import hashlib

        if self.kept:
            digest = hashlib.sha256(f"{self._url}\n{name}".encode(errors="replace")).hexdigest()
            path = f"{self._directory}/{digest[:32]}"
            try:
                return start_with_deadline(lambda: work(path), _MARK_SECONDS)()
            except OSError:
                self.kept = False
            except RuntimeError:  # Python 3.12 starts no thread once the interpreter is exiting.
                with contextlib.suppress(OSError):
                    return work(path)
        return otherwise


def _is_plain_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        addressed = bool(parts.hostname) and parts.port != 0 and parts.username is None
    except ValueError:
        return False
    return addressed and parts.scheme in ("http", "https") and all("!" <= c <= "~" for c in url)


def _was_posted(finding: Finding, summary: Summary) -> bool:
    """A guess for when there are no marks: an attempt posts all but its own silent death."""
    *earlier, current = summary.attempts
    if not earlier or finding.time is None or finding.time >= current.start:
        return False
    last = earlier[-1]
    return not (finding.kind == "crash" and last.outcome == "killed" and finding.time >= last.start)


def _has_turn(finding: Finding, job: Job, marks: _Marks) -> bool:
    if job.leader:
        return True
    spell = int(time.time() // _SPELL_SECONDS)
    got = any(marks.add(f"turn {finding.kind} {spell} {turn}") for turn in range(_MOST_PEERS))
    return got if marks.kept else job.rank <= _MOST_PEERS


def _payload(finding: Finding, job: Job) -> bytes:
    message = printable(finding.message[:_MOST_CHARACTERS])
    text = f"{printable(job.run)}: {finding.kind}. {message}"
    # Slack reads these three as the marks of mentions and links, even in plain text.
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # The details stay in the journal: tracebacks and stacks are large, and can show source code.
    facts = {**asdict(finding), "message": message}
    del facts["details"]
    body = {"text": text, "mrkdwn": False, "unfurl_links": False, "run": job.run, "finding": facts}
    return json.dumps(strict_json(body)).encode()
