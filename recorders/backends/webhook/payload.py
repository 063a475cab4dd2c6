"""The JSON body of a post: text for Slack, and the same facts as fields for programs."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from recorders._text import printable
from recorders.summary import Finding, strict_json
from recorders.summary.findings import ACTIONS, ROOT_CAUSES

_MAX_MESSAGE_CHARACTERS = 2000
_MAX_DIGEST_LINES = 5
_MAX_DIGEST_LINE_CHARACTERS = 200
_MAX_DIGEST_FINDINGS = 20


def payload(findings: Sequence[Finding], run: str, metadata: Mapping[str, str]) -> bytes:
    """Returns the body for one finding, or a digest of several with the most urgent first."""
    lines = _describe_one(findings[0]) if len(findings) == 1 else _describe_many(findings)
    lines[0] = f"{run}: {lines[0]}"
    if metadata:
        lines.append(", ".join(f"{key}={value}" for key, value in metadata.items()))
    text = "\n".join(map(printable, lines))
    body = {
        # Slack reads these three as the marks of mentions and links, even in plain text.
        "text": text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;"),
        "mrkdwn": False,
        "unfurl_links": False,
        "run": run,
        "metadata": metadata,
        "count": len(findings),
        "finding": _facts(findings[0]),
    }
    if len(findings) > 1:
        body["findings"] = [_facts(finding) for finding in findings[:_MAX_DIGEST_FINDINGS]]
    return json.dumps(strict_json(body)).encode()


def _describe_one(finding: Finding) -> list[str]:
    lines = [f"{finding.title.lower()}. {finding.message[:_MAX_MESSAGE_CHARACTERS]}"]
    if finding.root_cause != "unknown":
        lines.append(f"Cause: {ROOT_CAUSES[finding.root_cause]}.")
    if finding.action != "none":
        lines.append(ACTIONS[finding.action])
    return lines


def _describe_many(findings: Sequence[Finding]) -> list[str]:
    kinds = Counter(finding.title.lower() for finding in findings)
    counts = ", ".join(f"{title}: {count}" for title, count in kinds.most_common())
    lines = [f"{len(findings)} more findings ({counts}). `recorders report` lists them all."]
    for finding in findings[:_MAX_DIGEST_LINES]:
        lines.append(f"- {finding.message[:_MAX_DIGEST_LINE_CHARACTERS]}")
    return lines


def _facts(finding: Finding) -> dict[str, Any]:
    facts = {field.name: getattr(finding, field.name) for field in fields(finding)}
    # The details stay in the journal: tracebacks and stacks are large, and can show source code.
    del facts["details"]
    facts["message"] = printable(finding.message[:_MAX_MESSAGE_CHARACTERS])
    return facts
