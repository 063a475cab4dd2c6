"""How one attempt of one rank ended, as far as its own journal tells."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from recorders._encoding import CALL_SEPARATOR
from recorders._text import printable
from recorders.analysis.diagnosis.phrases import ABORTED, RESUMED, SYNC
from recorders.analysis.goodput.attempts import AttemptLedger
from recorders.analysis.timeline.dispatch import Note

_LOST_PEER = re.compile(
    r"(closed|reset) by (remote )?peer|broken pipe|remote process exited|ncclRemoteError|"
    r"communicator was aborted|connection (was likely )?closed|socket closed|read error|"
    r"another task (died|in the job)|other tasks? (have|has) died|coordination service",
    re.IGNORECASE,
)
_COLLECTIVE = re.compile(
    r"gloo|nccl|c10d|tcpstore|collective|barrier|rendezvous|coordination|"
    r"Dist(Backend|Network|Store)Error",
    re.IGNORECASE,
)
_TIMEOUT = re.compile(r"timed? ?out|deadline.exceeded", re.IGNORECASE)
_NO_ANSWER = re.compile(r"connection|EOFError|\bpeer\b", re.IGNORECASE)
#: Phases that talk to storage, which can break a connection or time out by itself.
_STORAGE = ("data_loading", "checkpoint_save", "checkpoint_restore")
_FAULTS = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT", "SIGSYS", "SIGTRAP")
_SHOWN_CHARACTERS = 300
_LISTED_CALLS = 20


@dataclass(frozen=True)
class ExitCause:
    """The evidence of an end."""

    #: `own`: an exception, a fault or an exit code of its own. `silent`: no word at all.
    #: `told`: a signal from outside. `peer`: it lost another rank. `timeout`: it gave up waiting
    #: for one. `aborted`: its watchdog ended it.
    kind: Literal["own", "silent", "told", "peer", "timeout", "aborted"]
    #: On the process's clock. For a silent one, its last sign of life.
    time: int
    #: What it did, to follow the rank's name: "raised ValueError", "died of SIGSEGV".
    verb: str
    phase: str
    #: The first line of the exception's message.
    words: str = ""
    actor: str | None = None
    endpoint: str | None = None
    details: Mapping[str, Any] = field(default_factory=dict)

    @property
    def unanswered(self) -> bool:
        """Whether its exception says that something did not answer, which may be another rank."""
        if self.kind != "own" or "type" not in self.details or self.phase in _STORAGE:
            return False
        said = f"{self.details['type']} {self.words}"
        return self.out_of_patience or bool(_NO_ANSWER.search(said) or _LOST_PEER.search(said))

    @property
    def out_of_patience(self) -> bool:
        """A barrier of the standard library reports its timeout as being broken."""
        said = f"{self.details.get('type')} {self.words}"
        return bool(_TIMEOUT.search(said)) or "BrokenBarrier" in said


def text_in(details: Mapping[str, Any], key: str) -> str | None:
    """A note's details may have been imported, so any key may hold anything."""
    value = details.get(key)
    return value if isinstance(value, str) and value else None


def notes_of(account: AttemptLedger) -> list[Note]:
    return [note for note in account.timeline.notes if note.attempt == account.index]


def last_sign(account: AttemptLedger) -> int:
    """When it last recorded anything. A reader may know that it lived longer."""
    state = account.timeline.state
    return account.state.end.time if account.state.end else max(state.alive, state.last)


def frozen_stacks(account: AttemptLedger) -> str:
    """What faulthandler's timer dumped, if Python has not run since."""
    _, timer, rest = account.timeline.stacks.rpartition("Timeout (")
    stuck = timer and not account.state.end and RESUMED not in rest and "Fatal Python" not in rest
    return timer + rest if stuck else ""


def stood_still(account: AttemptLedger) -> int:
    """The time on faulthandler's timer, from a dump that begins `Timeout (0:01:15)!`."""
    clock = frozen_stacks(account).removeprefix("Timeout (").partition(")")[0]
    try:
        hours, minutes, seconds = map(float, clock.split(":"))
        return round((hours * 3600 + minutes * 60 + seconds) * 1e9)
    except (ValueError, OverflowError):
        return 0


def open_calls(account: AttemptLedger) -> tuple[str | None, str | None, dict[str, Any]]:
    """The actor and endpoint of the call that began last, and details that list every open call."""
    state = account.timeline.state
    if account.index != len(state.attempts) - 1:
        return None, None, {}
    calls = sorted(state.open_calls.values(), key=lambda call: call[1])
    names = [name.partition(CALL_SEPARATOR)[::2] for name, _, _ in calls]
    if not names:
        return None, None, {}
    listed = [{"actor": actor, "endpoint": endpoint} for actor, endpoint in dict.fromkeys(names)]
    return *names[-1], {"open_calls": listed[-_LISTED_CALLS:]}


def death_of(account: AttemptLedger) -> ExitCause | None:
    """None while it runs, and if nothing went wrong."""
    if account.outcome == "running":
        return None
    notes = [note for note in notes_of(account) if note.event in ("FAILURE", "EXIT")]
    verdict = next((note for note in notes if _is_verdict(note)), None)
    if verdict and verdict.event == "FAILURE":
        return _raised(account, verdict)
    death = _ended(account, verdict, notes) if account.ended_badly else None
    if death and (death.kind in ("own", "aborted") or death.actor is not None):
        return death
    # An actor framework catches an endpoint's exception and hands it to the caller, so the actor's
    # process ends quietly. A step after it shows that the job got over it.
    caught = [n for n in notes if n.event == "FAILURE" and n.time >= _last_step_start(account)]
    return _raised(account, caught[-1]) if caught else death


def _last_step_start(account: AttemptLedger) -> int:
    # The job's end closes an open step, and that is no progress.
    closed = account.state.end and account.progress == account.state.end.time
    return account.position.since if closed else account.progress


def _is_verdict(note: Note) -> bool:
    if note.event == "FAILURE":
        return bool(note.details.get("fatal", True))
    return bool(note.details.get("signal") or note.details.get("code"))


def _raised(account: AttemptLedger, note: Note) -> ExitCause:
    keys = ("type", "message", "place", "traceback")
    details = {key: found for key in keys if (found := text_in(note.details, key))}
    name, message = details.get("type", "an exception"), details.get("message", "")
    phase = text_in(note.details, "phase") or account.position.phase
    said = f"{name} {message}"
    kind: Literal["own", "peer", "timeout"] = "own"
    # A file server can reset a connection too, so the words count only from a collective.
    if phase == SYNC or _COLLECTIVE.search(said):
        kind = "timeout" if _TIMEOUT.search(said) else "peer" if _LOST_PEER.search(said) else "own"
    line = message.strip().partition("\n")[0]
    words = line if len(line) <= _SHOWN_CHARACTERS else f"{line[:_SHOWN_CHARACTERS]}..."
    actor, endpoint = text_in(note.details, "actor"), text_in(note.details, "endpoint")
    verb = f"raised {printable(name)}"
    return ExitCause(kind, note.time, verb, phase, printable(words), actor, endpoint, details)


def _ended(account: AttemptLedger, verdict: Note | None, notes: list[Note]) -> ExitCause:
    actor, endpoint, details = open_calls(account)
    for note in notes:
        # The dump of a stall that it got over says nothing about its end.
        if (stacks := text_in(note.details, "stacks")) and not stacks.endswith(RESUMED):
            details["stacks"] = stacks
    kind: Literal["own", "silent", "told", "aborted"]
    if verdict is None:
        kind, verb = "silent", "went silent"
    elif signal := verdict.details.get("signal"):
        details["signal"] = signal = str(signal)
        kind = "own" if signal in _FAULTS else "told"
        verb = f"{'died of' if kind == 'own' else 'was ended by'} {printable(signal)}"
    else:
        details["code"] = code = verdict.details["code"]
        reason = text_in(verdict.details, "reason") or ""
        kind = "aborted" if reason.startswith(ABORTED) else "own"
        verb = (
            f"was {printable(reason)}"
            if kind == "aborted"
            else f"exited with code {printable(code)}"
        )
    time = verdict.time if verdict else min(last_sign(account), account.end.time)
    return ExitCause(kind, time, verb, account.position.phase, "", actor, endpoint, details)
