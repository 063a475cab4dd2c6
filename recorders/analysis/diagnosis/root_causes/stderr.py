"""Finds clues in what `recorders run` saved: the end of stderr, and the count of OOM kills.

A log is full of warnings and of exceptions that were survived, so only a few lines count: the last
exception with its chain, and the lines in which native code and schedulers report an error.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from recorders._text import printable
from recorders.analysis.diagnosis.evidence import Clue, Detection, RunView, Strength
from recorders.analysis.diagnosis.exit_cause import (
    GAVE_UP,
    ErrorText,
    first_line,
    notes_of,
    text_in,
)
from recorders.analysis.diagnosis.hangs.stack_groups import innermost_user_line
from recorders.analysis.diagnosis.phrases import plural
from recorders.analysis.diagnosis.ranks import RankAttempt
from recorders.analysis.diagnosis.root_causes.classify import classify

#: What PyTorch, torchrun's `--tee`, `srun --label` and Ray put before each line.
_PREFIX = re.compile(r"(?:\[[a-z_]+\d+\]: ?| *\d+: |\(\w+ pid=\d+[^)]*\) )*")
_RANK = re.compile(r"\[rank(\d+)\]:")
_EXCEPTION = re.compile(
    r" {0,2}(?:\w+\.)*((?:[A-Z_]\w*?)?(?:Error|Exception|Timeout)|gaierror)(?:: ?(.*))?$"
)
_CHAINED = re.compile(r" *(The above exception was the direct cause|During handling of the above)")
_TRACEBACK = "Traceback (most recent call last)"
#: With these a launcher says only that a worker failed, or that it was itself told to stop.
_LAUNCHER_EXCEPTIONS = ("ChildFailedError", "SignalException", "CalledProcessError")
_NATIVE_ERROR = re.compile(
    r"NCCL WARN|\[E\d* [^\]]{0,80}\]|^F\d{4} |: F \S+:\d+\]|what\(\):|terminate called|NVRM: Xid|"
    r"(slurmstepd\S*|srun): error:|error while loading shared libraries|symbol lookup error|"
    r"Assertion `.{0,200}` failed|Memory access fault by GPU|HW Exception by GPU|"
    r"^ERROR: Unexpected bus error|python[\d.]*: (No module named|can't open file)|"
    r"^\S+: error: |version `GLIBC"
)
#: NCCL warns of plugins while it starts, and goes on. Slurm also cancels a step that has failed.
_HARMLESS = re.compile(
    r"NCCL WARN.{0,40}(NET/Plugin|TUNER/Plugin|No device found|NET/OFI (aws-ofi-nccl|Only EFA))|"
    r"NCCL WARN Failed to open libibverbs|CANCELLED AT \S+ (\*\*\*|DUE TO TASK FAILURE)"
)
#: What a launcher or another worker prints after a worker has died of an exception.
_AFTER_THE_END = re.compile(
    r"\s|Traceback|\[?[WE]\d{4} |\w+:torch\.distributed|\[.{0,40}\[(launch|runner)\.py|"
    r"srun: |slurmstepd|-{5}"
)
#: torchrun and DeepSpeed, about a worker that died of SIGKILL or SIGSEGV, and so of no exception.
_WORKER_KILLED = re.compile(r"(failed \(exitcode: |exits with return code = )-(9|11)\b")
#: An error's text may go on over this many lines.
_MESSAGE_LINES = 8
_NATIVE_LINES = 50
#: No more is ever saved, but an imported journal may hold anything.
_READ_CHARACTERS = 8192
#: A shell reports a signal as this plus its number.
_SIGNAL_STATUS = 128
#: A finding reads the logs of at most this many commands.
_LOGS = 16


@dataclass(frozen=True, kw_only=True)
class _Error:
    """One error in a log."""

    #: An exception and those behind it, or one line of native code.
    texts: Sequence[ErrorText]
    rank: int | None
    user_line: str | None = None
    #: Other output came next, so the program may have printed this error and gone on.
    may_be_survived: bool = False

    @property
    def quoted(self) -> str:
        text = self.texts[0]
        return first_line(f"{text.type}: {text.message}" if text.type else text.message)


def saved_by_supervisor(attempt: RankAttempt) -> Mapping[str, Any]:
    """Return the details that `recorders run` added to an attempt when its command had failed."""
    exits = (note.details for note in notes_of(attempt.ledger) if note.event == "EXIT")
    return next((details for details in exits if "command_status" in details), {})


def saved_details(detection: Detection) -> dict[str, Any]:
    """Return the `stderr` and `oom_kills` for a finding's details, where they were saved."""
    for _, saved in _logs(detection):
        return {key: saved[key] for key in ("stderr", "oom_kills") if key in saved}
    return {}


def stderr_clues(detection: Detection, run: RunView) -> Iterator[Clue]:
    """Yield the error in stderr that says most, unless the culprit's exception names the cause."""
    if not detection.ended or not detection.culprits:
        return
    culprit = detection.culprits[0]
    rules = culprit.ledger.timeline.header.root_cause_rules
    raised = culprit.exit_cause.errors if culprit.exit_cause else ()
    own = classify(raised, user_rules=rules)
    if own and own.strength >= Strength.LIKELY:
        return
    found = [
        (_in_context(clue, error, holder, detection), error)
        for holder, saved in _logs(detection)
        # An exception that was recorded is known better than from its print.
        for clue, error in _classified(
            _recent_text(saved), tuple(rules.items()), not raised and _exited_with_code(saved)
        )
    ]
    if not found:
        return
    clue, error = max(found, key=lambda item: _weight(*item))
    if raised and clue.strength < Strength.LIKELY:
        return
    yield clue
    if error.user_line:
        yield Clue(f"The innermost line of your own code was {printable(error.user_line)}.")


def _weight(clue: Clue, error: _Error) -> tuple[Strength, bool, Strength]:
    """Put an exception that points to a cause before any line of native code that it led to."""
    return min(clue.strength, Strength.LIKELY), bool(error.texts[0].type), clue.strength


def oom_kill_clues(detection: Detection, run: RunView) -> Iterator[Clue]:
    """Yield that the kernel killed a process for lack of memory as the command failed."""
    for holder, saved in _logs(detection):
        kills = saved.get("oom_kills")
        if not isinstance(kills, int) or kills < 1:
            continue
        sentence = (
            f"The kernel killed {kills} {plural('task', kills)} in the job's cgroup on "
            f"{printable(holder.job.host)} for lack of memory, just before the command ended."
        )
        # The count names no victim, so an error of the culprit's own goes before it.
        is_sure = any(_was_killed(culprit) for culprit in detection.culprits)
        yield Clue(sentence, "host_out_of_memory", Strength.DIRECT if is_sure else Strength.LIKELY)
        return


def _was_killed(attempt: RankAttempt) -> bool:
    cause = attempt.exit_cause
    return cause is not None and (cause.kind == "no_trace" or cause.signal == "SIGKILL")


def _logs(detection: Detection) -> list[tuple[RankAttempt, Mapping[str, Any]]]:
    """Return what was saved on the culprit's host, or on any if no host stands out."""
    culprits = set(detection.culprits)
    has_suspect = any(not culprit.ended_by(*GAVE_UP) for culprit in culprits)
    hosts = {culprit.job.host for culprit in culprits}
    logs = [
        (attempt, saved)
        for attempt in sorted(detection.ended, key=lambda attempt: attempt not in culprits)
        if (saved := saved_by_supervisor(attempt))
        and (not has_suspect or attempt.job.host in hosts or not saved.get("is_local"))
    ]
    return logs[:_LOGS]


def _recent_text(saved: Mapping[str, Any]) -> str:
    old_lines = saved.get("stderr_old_lines")
    lines = (text_in(saved, "stderr") or "")[-_READ_CHARACTERS:].split("\n")
    return "\n".join(lines[old_lines if isinstance(old_lines, int) else 0 :])


def _exited_with_code(saved: Mapping[str, Any]) -> bool:
    """Return whether it ended as Python does after an exception. One before a kill was survived."""
    status = saved["command_status"]
    return isinstance(status, int) and 0 < status < _SIGNAL_STATUS


@lru_cache(maxsize=256)
def _classified(
    text: str, rule_items: tuple[tuple[str, str], ...], with_exceptions: bool
) -> list[tuple[Clue, _Error]]:
    """Return a log's errors with their clues. Every export asks again, hence the cache."""
    rules = dict(rule_items)
    with_exceptions = with_exceptions and not _WORKER_KILLED.search(text)
    return [
        (classify(error.texts, user_rules=rules) or Clue(""), error)
        for error in _errors(text.split("\n"), rules, with_exceptions=with_exceptions)
    ]


def _in_context(clue: Clue, error: _Error, holder: RankAttempt, detection: Detection) -> Clue:
    """Return the clue with its sentence, and without what does not hold for this detection."""
    sentence = f'The command printed "{error.quoted}".'
    if clue.root_cause == "preempted" and detection.finding.kind == "hang":
        # A time limit may end a hang, but is not its cause.
        return Clue(sentence)
    if clue.root_cause == "peer_lost" and detection.finding.details.get("waiting"):
        return Clue(sentence)
    if error.rank is None:
        hosts = {holder.job.host} if saved_by_supervisor(holder).get("is_local") else set()
    else:
        hosts = {attempt.job.host for attempt in detection.ended if attempt.job.rank == error.rank}
        if not hosts and saved_by_supervisor(holder).get("is_local"):
            hosts = {holder.job.host}
    blames_host = clue.blames_host and hosts == {detection.finding.host}
    is_permanent = clue.is_permanent and not error.may_be_survived
    return replace(clue, sentence=sentence, blames_host=blames_host, is_permanent=is_permanent)


def _errors(lines: list[str], rules: Mapping[str, str], *, with_exceptions: bool) -> list[_Error]:
    """Return the errors that may have ended the command, the most telling first."""
    bare = [_PREFIX.sub("", line, count=1) for line in lines]
    errors = []
    if with_exceptions:
        for error in reversed(_exceptions(lines, bare)):
            errors.append(error)
            clue = classify(error.texts, user_rules=rules)
            if not clue or clue.root_cause != "peer_lost":
                break
    phrases = [phrase.lower() for phrase in rules if phrase]
    native = [
        _Error(texts=[ErrorText("", line.strip())], rank=_rank_in(lines[index]))
        for index, line in enumerate(bare)
        if (_NATIVE_ERROR.search(line) and not _HARMLESS.search(line))
        or any(phrase in line.lower() for phrase in phrases)
    ]
    return [*errors, *reversed(native[-_NATIVE_LINES:])]


def _exceptions(lines: list[str], bare: list[str]) -> list[_Error]:
    """Return the Python exceptions in order, each with its chain. `bare` has no prefixes."""
    found: list[_Error] = []
    start = 0
    for index, line in enumerate(bare):
        match = _EXCEPTION.match(line)
        if not match:
            continue
        before = bare[start:index]
        start = index + 1
        if match[1] in _LAUNCHER_EXCEPTIONS:
            continue
        message = "\n".join([match[2] or "", *_continuation(bare[start : start + _MESSAGE_LINES])])
        texts = [ErrorText(match[1], message)]
        if found and any(map(_CHAINED.match, before)):
            texts += found.pop().texts
        # Workers that fail alike mix their lines, so the frames may lie before another's error.
        frames = "\n".join(bare[:index]).rpartition(_TRACEBACK)[2].split("\n")
        user_line = innermost_user_line("\n".join(reversed(frames)))
        following = next(filter(str.strip, bare[start:]), None)
        found.append(
            _Error(
                texts=texts,
                rank=_rank_in(lines[index]),
                user_line=user_line,
                may_be_survived=following is not None and not _AFTER_THE_END.match(following),
            )
        )
    return found


def _continuation(lines: list[str]) -> Iterator[str]:
    """Yield the lines that belong to the message before them."""
    for line in lines:
        is_log_line = re.match(r"\[?[IWEF]\d{4} |\[|\d{4}-|[=-]{5}| *File \"", line)
        if not line.strip() or is_log_line or _TRACEBACK in line or _EXCEPTION.match(line):
            return
        yield line


def _rank_in(line: str) -> int | None:
    match = _RANK.search(line)
    return int(match[1][:9]) if match else None
