"""Decides what a scheduler should do with a run whose job has just ended."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import Any

from recorders._text import printable
from recorders.runs.run import Location, Run
from recorders.summary import Finding, Summary
from recorders.summary.findings import ACTIONS, ROOT_CAUSES, Action, RootCause

#: Status 1 is any program's crash, and 2 says that the directory or the options cannot be used.
EXIT_STATUSES: dict[Action, int] = {"none": 0, "restart": 0, "stop": 3, "exclude_host": 4}
#: Of several failures, the one whose action comes first decides. A faulty host may cause the rest.
_PRECEDENCE: tuple[Action, ...] = ("exclude_host", "stop", "restart")


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What to do about a run's latest attempt."""

    #: `restart`, `exclude_host`, `stop` or `none`.
    action: Action
    root_cause: RootCause = "unknown"
    #: The hosts to leave out of the next attempt. Empty unless `action` is `exclude_host`.
    exclude_hosts: tuple[str, ...] = ()
    #: What happened.
    message: str
    #: The facts behind `root_cause`.
    evidence: tuple[str, ...] = ()
    #: The `id` of the finding that decided it, if one did.
    finding_id: str | None = None

    @property
    def exit_status(self) -> int:
        """The status of `recorders verdict`: 3 for `stop`, 4 for `exclude_host`, and else 0."""
        return EXIT_STATUSES[self.action]

    @classmethod
    def of_finding(cls, finding: Finding) -> Verdict:
        """Return the verdict that one finding asks for."""
        is_excluded = finding.action == "exclude_host"
        return cls(
            action=finding.action,
            root_cause=finding.root_cause,
            exclude_hosts=(finding.host,) if is_excluded and finding.host else (),
            message=finding.message,
            evidence=finding.evidence,
            finding_id=finding.id,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return what `recorders verdict --json` prints."""
        lists = {"exclude_hosts": list(self.exclude_hosts), "evidence": list(self.evidence)}
        return asdict(self) | lists

    def __str__(self) -> str:
        lines = [self.message]
        if self.root_cause != "unknown":
            lines.append(f"Cause: {ROOT_CAUSES[self.root_cause]} ({self.root_cause}).")
        elif self.action != "none":
            lines.append("Cause: unknown.")
        lines += [f"  {sentence}" for sentence in self.evidence]
        lines.append(f"Action: {self.action}. {ACTIONS[self.action]}")
        if self.exclude_hosts:
            lines.append(f"Exclude: {','.join(self.exclude_hosts)}")
        return "\n".join(map(printable, lines))


def verdict(run_dir: Location) -> Verdict:
    """Return whether to restart a run's job, restart it without a host, or stop.

    Args:
        run_dir: The run's directory, DIR/RUN, as a path or a URL.

    Raises:
        JournalError: The directory holds no journal, or cannot be read.
    """
    return verdict_of(Run(run_dir).refresh())


def verdict_of(run: Run) -> Verdict:
    """Return the verdict on what has been read of a run."""
    summary = run.summary()
    if not summary.attempts:
        return Verdict(action="restart", message="No attempt of the job has been recorded.")
    outcome = summary.attempts[-1].outcome
    if outcome == "completed":
        return Verdict(action="none", message="The job completed.")
    findings = _current_findings(run, summary)
    if not findings and outcome == "running":
        return Verdict(action="none", message="The job is running, and no failure is recorded.")
    if not findings:
        return Verdict(action="restart", message=f"The latest attempt ended as {outcome}.")
    finding = min(findings, key=lambda finding: _PRECEDENCE.index(finding.action))
    hosts = {found.host for found in findings if found.action == "exclude_host" and found.host}
    messages = [finding.message]
    for loop in summary.findings:
        if loop.kind == "crash_loop" and finding.id in loop.details["findings"]:
            messages.append(loop.message)
    return replace(
        Verdict.of_finding(finding), exclude_hosts=tuple(sorted(hosts)), message=" ".join(messages)
    )


def _current_findings(run: Run, summary: Summary) -> list[Finding]:
    """Return the findings that ask for an action, and that no restart has answered yet."""
    attempt_of = {
        incident.finding_id: incident.attempt
        for incident in summary.incidents
        if incident.kind == "restart"
    }
    latest = len(summary.attempts) - 1
    began = summary.attempts[-2].end if latest else 0.0

    def is_current(finding: Finding) -> bool:
        if finding.id in attempt_of:
            return attempt_of[finding.id] == latest
        return finding.ongoing or ((finding.time or 0) > began and not _has_restarted(run, finding))

    findings = [
        finding
        for finding in summary.findings
        if finding.action != "none" and finding.kind != "crash_loop" and is_current(finding)
    ]
    # The one that ended the attempt goes first.
    return sorted(findings, key=lambda finding: finding.id not in attempt_of)


def _has_restarted(run: Run, finding: Finding) -> bool:
    """Return whether the rank at fault has begun again by itself, as one pod or actor can."""
    return any(
        (role, rank) == (finding.role, finding.rank)
        and ledger.attempts
        and not ledger.attempts[-1].ended_badly
        and ledger.attempts[-1].timeline.epoch(ledger.attempts[-1].start.time) > (finding.time or 0)
        for (role, rank), ledger in run.ranks.items()
    )
