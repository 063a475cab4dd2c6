"""Collects the stacks that the ranks saved in one attempt, and groups those that are alike."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from recorders.analysis.diagnosis.exit_cause import frozen_stacks, notes_of, text_in
from recorders.analysis.diagnosis.hangs.stack_groups import group_stacks, innermost_user_line
from recorders.analysis.diagnosis.phrases import RESUMED, place
from recorders.analysis.diagnosis.ranks import RankAttempt, RankKey
from recorders.analysis.diagnosis.root_causes.stderr import saved_by_supervisor

_THREAD = re.compile(r"^(?=(?:Current thread|Thread) 0x)", re.MULTILINE)
_FRAME = re.compile(r'^ *File "(.*)", line', re.MULTILINE)
_OUR_FILE = re.compile(r"/recorders/(capture|_threads|journal|backends|samplers)/")


@dataclass(frozen=True, kw_only=True)
class StackGroup:
    """Ranks whose threads stood at the same lines."""

    ranks: Sequence[RankKey]
    hosts: Sequence[str]
    #: Why and where the first of them saved its stacks, such as "stalled in sync at step 7".
    occasion: str
    #: The innermost line of the user's own code.
    user_line: str | None
    stacks: str


@dataclass(frozen=True, kw_only=True)
class _Saved:
    occasion: str
    text: str
    user_line: str | None


def stack_groups(attempts: Sequence[RankAttempt]) -> list[StackGroup]:
    """Return the latest stacks of each attempt that has any, the smallest group first."""
    saved = {attempt: found for attempt in attempts if (found := _latest(attempt))}
    # Tracebacks hold messages, which may differ between ranks that failed at the same line.
    by_frames: defaultdict[str, list[RankAttempt]] = defaultdict(list)
    dumps = {}
    for attempt, found in saved.items():
        if _THREAD.search(found.text):
            dumps[attempt] = found.text
        else:
            by_frames["\n".join(re.findall(r'File ".*', found.text))].append(attempt)
    groups = [*by_frames.values(), *(group for group, _ in group_stacks(dumps))]
    return [
        StackGroup(
            ranks=sorted({attempt.key for attempt in group}),
            hosts=sorted({attempt.job.host for attempt in group} - {""}),
            occasion=saved[group[0]].occasion,
            user_line=saved[group[0]].user_line,
            stacks=saved[group[0]].text,
        )
        for group in sorted(groups, key=len)
    ]


def stderr_groups(attempts: Sequence[RankAttempt]) -> list[StackGroup]:
    """Return what `recorders run` saved of stderr, as one group for each command."""
    return [
        StackGroup(
            ranks=[attempt.key],
            hosts=[attempt.job.host],
            occasion="belongs to a command whose stderr ended as follows",
            user_line=None,
            stacks=text.rstrip(),
        )
        for attempt in attempts
        if (text := text_in(saved_by_supervisor(attempt), "stderr"))
    ]


def _latest(attempt: RankAttempt) -> _Saved | None:
    cause = attempt.exit_cause
    where = place(attempt.step, attempt.phase, None, None)
    if cause and (traceback := text_in(cause.details, "traceback")):
        line = text_in(cause.details, "user_line")
        return _Saved(occasion=f"{cause.verb} {where}", text=traceback.rstrip(), user_line=line)
    if cause and (stacks := text_in(cause.details, "stacks")):
        return _dump(f"{cause.verb} {where}", stacks)
    if stacks := frozen_stacks(attempt.ledger):
        return _dump(f"held the GIL {where}", stacks)
    for note in reversed(notes_of(attempt.ledger)):
        if note.event == "STALL" and (stacks := text_in(note.details, "stacks")):
            step = note.details.get("step")
            phase = text_in(note.details, "phase") or "step"
            where = place(step if isinstance(step, int) else None, phase, None, None)
            return _dump(f"stalled {where}", stacks)
    timeline = attempt.ledger.timeline
    dumps = timeline.liveness.stacks
    if dumps.endswith(RESUMED) and len(timeline.state.attempts) == 1:
        return _dump("held the GIL for a time", dumps.split(RESUMED)[-2])
    return None


def _dump(occasion: str, stacks: str) -> _Saved:
    # faulthandler lists every loaded extension after the threads.
    threads = _THREAD.split(stacks.partition("\nExtension modules:")[0])
    text = "".join(thread for thread in threads if not _is_ours(thread)).rstrip()
    return _Saved(occasion=occasion, text=text, user_line=innermost_user_line(text))


def _is_ours(thread: str) -> bool:
    """Return whether the library started a thread: its outermost frame past `threading` is ours."""
    paths = _FRAME.findall(thread)
    outermost = next((path for path in reversed(paths) if not path.endswith("/threading.py")), "")
    is_helper = "in _bootstrap_inner" in thread
    return "[recorders-" in thread or (is_helper and bool(_OUR_FILE.search(outermost)))
