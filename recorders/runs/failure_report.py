"""Tells Kubernetes and torchrun why the supervisor's command failed."""

from __future__ import annotations

import os
from collections.abc import Mapping

from recorders.analysis.summarize import build_summary, leader_of
from recorders.capture.torchrun_error_file import ERROR_FILE_VARIABLE, write_error_file
from recorders.journal import file_names
from recorders.journal.processes import Processes
from recorders.journal.stores import open_store
from recorders.runs.command_end import CommandEnd
from recorders.runs.verdict import Verdict, verdict
from recorders.summary import Finding

_TERMINATION_LOG = "/dev/termination-log"
#: Kubernetes keeps no more of a container's message.
_TERMINATION_LOG_BYTES = 4096
#: Every pod of a failed job does this at once, so in a larger job each reads only its own ranks.
_MOST_RANKS_READ = 64


def termination_log_of(environ: Mapping[str, str]) -> str | None:
    """Return the path of the container's termination log, if this runs in Kubernetes."""
    is_there = "KUBERNETES_SERVICE_HOST" in environ and os.path.isfile(_TERMINATION_LOG)
    return _TERMINATION_LOG if is_there else None


def write_termination_log(path: str, text: str) -> None:
    """Add the text to what the command wrote there, as far as there is room. Raises OSError."""
    # The file is a mount of its own, so it cannot be replaced.
    with open(path, "ab") as file:
        used_bytes = os.fstat(file.fileno()).st_size
        separator = "\n" if used_bytes else ""
        data = f"{separator}{text}\n".encode()[: max(0, _TERMINATION_LOG_BYTES - used_bytes)]
        file.write(data.decode(errors="ignore").encode())


def quick_verdict(end: CommandEnd) -> Verdict | None:
    """Return the run's verdict, or in a large job, that on the command's own processes."""
    if all(header.job.world_size <= _MOST_RANKS_READ for header in end.headers):
        return verdict(end.run_dir)
    finding = _own_finding(end)
    return Verdict.of_finding(finding) if finding else None


def tell_torchrun(end: CommandEnd, environ: Mapping[str, str]) -> None:
    """Write the error file of a worker that could not, if torchrun started this supervisor."""
    path = environ.get(ERROR_FILE_VARIABLE)
    finding = _own_finding(end) if path and not os.path.exists(path) else None
    # torchrun itself sends SIGTERM to the workers that are left.
    if path and finding and finding.details.get("signal") != "SIGTERM":
        write_error_file(path, finding)


def _own_finding(end: CommandEnd) -> Finding | None:
    store = open_store(end.run_dir)
    timelines = [
        process.timeline
        for header in end.headers
        for process in Processes(
            store, prefix=f"{file_names.stem_of(header)}.", ring_dirs=[header.ring_dir]
        ).refresh()
    ]
    if not timelines:
        return None
    findings = build_summary(timelines, leader_of(timelines)).findings
    return next((found for found in reversed(findings) if found.kind in ("crash", "hang")), None)
