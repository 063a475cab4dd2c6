"""The JSON body of a post: text for Slack, and the same facts as fields for programs."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

from recorders._text import printable
from recorders.summary import Finding, strict_json
from recorders.summary.findings import ACTIONS, ROOT_CAUSES

_MAX_MESSAGE_CHARACTERS = 2000
_MAX_DIGEST_LINES = 5
_MAX_DIGEST_LINE_CHARACTERS = 200
_MAX_DIGEST_FINDINGS = 20


class RunFinding(NamedTuple):
    """A finding, with the name and metadata of its run."""

    run: str
    metadata: Mapping[str, str]
    finding: Finding


def payload(items: Sequence[RunFinding]) -> bytes:
    """Returns the body for one finding, or a digest of several with the most urgent first."""
    run, metadata, first = items[0]
    runs = list(dict.fromkeys(item.run for item in items))
    if len(items) == 1:
        lines = _describe_one(first)
    else:
        lines = _describe_many(items, names_runs=len(runs) > 1)
    lines[0] = f"{run if len(runs) == 1 else f'{len(runs)} runs'}: {lines[0]}"
    if metadata and len(runs) == 1:
        lines.append(", ".join(f"{key}={value}" for key, value in metadata.items()))
    text = "\n".join(map(printable, lines))
    body = {
        # Slack reads these three as the marks of mentions and links, even in plain text.
        "text": text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;"),
        "mrkdwn": False,
        "unfurl_links": False,
        "run": run,
        "metadata": metadata,
        "count": len(items),
        "finding": _facts(first),
    }
    if len(items) > 1:
        body["runs"] = runs
        body["findings"] = [
            {**_facts(item.finding), "run": item.run, "metadata": item.metadata}
            for item in items[:_MAX_DIGEST_FINDINGS]
        ]
    return json.dumps(strict_json(body)).encode()


def _describe_one(finding: Finding) -> list[str]:
    lines = [f"{finding.title.lower()}. {finding.message[:_MAX_MESSAGE_CHARACTERS]}"]
    if finding.root_cause != "unknown":
        lines.append(f"Cause: {ROOT_CAUSES[finding.root_cause]}.")
    if finding.action != "none":
        lines.append(ACTIONS[finding.action])
    return lines


def _describe_many(items: Sequence[RunFinding], *, names_runs: bool) -> list[str]:
    kinds = Counter(item.finding.title.lower() for item in items)
    counts = ", ".join(f"{title}: {count}" for title, count in kinds.most_common())
    lines = [f"{len(items)} more findings ({counts}). `recorders report` lists them all."]
    for item in items[:_MAX_DIGEST_LINES]:
        message = item.finding.message[:_MAX_DIGEST_LINE_CHARACTERS]
        lines.append(f"- {item.run}: {message}" if names_runs else f"- {message}")
    return lines


def _facts(finding: Finding) -> dict[str, Any]:
    facts = {field.name: getattr(finding, field.name) for field in fields(finding)}
    # The details stay in the journal: tracebacks and stacks are large, and can show source code.
    del facts["details"]
    facts["message"] = printable(finding.message[:_MAX_MESSAGE_CHARACTERS])
    return facts
