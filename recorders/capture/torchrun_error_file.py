"""Puts a worker's failure into the summary that torchrun prints, through its error file."""

from __future__ import annotations

import contextlib
import json
import os
import time
from typing import TYPE_CHECKING

from recorders._threads import BackgroundThread

if TYPE_CHECKING:
    from recorders.summary import Finding, Summary

ERROR_FILE_VARIABLE = "TORCHELASTIC_ERROR_FILE"
#: torchrun calls the earliest failure the root cause, in whole seconds, and dates a killed worker
#: when it notices. A worker that only lost a peer is dated this much later, to stand behind it.
_VICTIM_DELAY_SECONDS = 2
_WRITE_SECONDS = 1.0
#: The files that this process has written, which a later failure of its own may replace.
_written: set[str] = set()


def report_failure(summary: Summary) -> None:
    """Write the finding that ended the latest attempt, if there is one. Waits a second at most."""
    path = os.environ.get(ERROR_FILE_VARIABLE)
    findings = [found for found in summary.findings if found.kind in ("crash", "hang")]
    if not path or not findings:
        return
    thread = BackgroundThread("error-file", lambda: write_error_file(path, findings[-1]))
    # Some versions of Python start no thread at exit.
    if thread.try_start():
        thread.join(_WRITE_SECONDS)
    else:
        thread.run()


def write_error_file(path: str, finding: Finding) -> None:
    """Write the file, unless the program has written its own. May block, but never raises."""
    from recorders.summary.findings import ROOT_CAUSES

    if path not in _written and os.path.exists(path):
        return
    lines = [finding.message]
    if finding.root_cause != "unknown":
        lines.append(f"Cause: {ROOT_CAUSES[finding.root_cause]} ({finding.root_cause}).")
    lines += finding.evidence[1:]
    if finding.details.get("traceback"):
        lines.append(str(finding.details["traceback"]).rstrip())
    seconds = int(finding.time or time.time())
    if finding.kind == "hang" or finding.root_cause == "peer_lost":
        seconds = int(time.time()) + _VICTIM_DELAY_SECONDS
    extra = {"py_callstack": "\n".join(lines), "timestamp": str(seconds)}
    draft = f"{path}.{os.getpid()}"
    with contextlib.suppress(OSError):
        try:
            with open(draft, "w", encoding="ascii") as file:
                json.dump({"message": {"message": finding.message, "extraInfo": extra}}, file)
            # Half a file would crash torchrun.
            os.replace(draft, path)
            _written.add(path)
        except OSError:
            os.unlink(draft)
