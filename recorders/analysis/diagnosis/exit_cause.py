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

#: `error`: an exception, a fault or an exit code of its own. `no_trace`: it recorded nothing.
#: `signal`: a signal from outside. `peer_lost`: it lost another rank. `timeout`: it gave up
#: waiting for one. `aborted`: its watchdog ended it.
ExitKind = Literal["error", "no_trace", "signal", "peer_lost", "timeout", "aborted"]
#: The kinds that show that a rank was waiting for another.
GAVE_UP: tuple[ExitKind, ...] = ("peer_lost", "timeout")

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
#: These quote the program's own names, such as a misspelt `nccl_timeout`.
_NAMING_ERRORS = ("TypeError", "KeyError", "AttributeError", "NameError")
#: What a program raises from its handler of a scheduler's signal.
_TOLD_TO_STOP = re.compile(
    r"SIG(TERM|INT|HUP|USR[12]|XCPU)|SignalException|\bsignal:? (1|2|10|12|15)\b", re.IGNORECASE
)
#: By custom, 128 plus the number of SIGHUP, SIGINT, SIGUSR1, SIGUSR2, SIGTERM or SIGXCPU.
_TOLD_TO_STOP_CODES = (129, 130, 138, 140, 143, 152)
#: Phases that talk to storage, which can break a connection or time out by itself.
STORAGE_PHASES = ("data_loading", "checkpoint_save", "checkpoint_restore")
_FAULTS = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT", "SIGSYS", "SIGTRAP")
_EXCEPTION_KEYS = ("type", "message", "place", "traceback", "user_line")
_SHOWN_CHARACTERS = 300
_LISTED_CALLS = 20
_CHAINED_EXCEPTIONS = 8


@dataclass(frozen=True)
class ErrorText:
    """An exception's type and message, or with no type, a line that a program printed."""

    type: str
    message: str


@dataclass(frozen=True, kw_only=True)
class ExitCause:
    """The evidence of how an attempt ended."""

    kind: ExitKind
    #: On the process's clock. With no trace, it is when the process was last seen.
    mono_ns: int
    #: What it did, to follow the rank's name: "raised ValueError", "died of SIGSEGV".
    verb: str
    phase: str
    #: The first line of the exception's message.
    first_line: str = ""
    #: The exception, and then the exceptions behind it.
    errors: tuple[ErrorText, ...] = ()
    signal: str | None = None
    #: The signal was sent to the launcher, which passed it on to all of its ranks.
    is_from_launcher: bool = False
    #: The exception never left the program, because its clean-up did not return.
    is_unwinding: bool = False
    actor: str | None = None
    endpoint: str | None = None
    #: For the finding's `details`.
    details: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_unanswered(self) -> bool:
        """Whether its exception says that something did not answer, which may be another rank."""
        if self.kind != "error" or "type" not in self.details or self.phase in STORAGE_PHASES:
            return False
        text = _words(self.details["type"], self.first_line)
        return self.is_timeout or bool(_NO_ANSWER.search(text) or _LOST_PEER.search(text))

    @property
    def is_timeout(self) -> bool:
        """Whether its exception is a timeout. The standard library's barrier calls it broken."""
        text = _words(self.details.get("type", ""), self.first_line)
        return bool(_TIMEOUT.search(text)) or "BrokenBarrier" in text

    @property
    def was_told_to_stop(self) -> bool:
        """Whether a signal asked it to end, even if a handler made an exception or a code of it."""
        if self.kind == "signal":
            return self.signal != "SIGKILL"
        text = _words(self.details.get("type", ""), self.first_line)
        return self.details.get("code") in _TOLD_TO_STOP_CODES or bool(_TOLD_TO_STOP.search(text))


def _words(exception_type: str, message: str) -> str:
    """Return the part of an exception whose words can be taken at their meaning."""
    return exception_type if exception_type in _NAMING_ERRORS else f"{exception_type} {message}"


def text_in(details: Mapping[str, Any], key: str) -> str | None:
    """Return a key's text, or None. Details may have been imported, so they may hold anything."""
    value = details.get(key)
    return value if isinstance(value, str) and value else None


def first_line(message: str) -> str:
    """Return the first line of a message, shortened and safe to print."""
    line = message.strip().partition("\n")[0]
    if len(line) > _SHOWN_CHARACTERS:
        line = f"{line[:_SHOWN_CHARACTERS]}..."
    return printable(line)


def notes_of(ledger: AttemptLedger) -> list[Note]:
    """Return the events with details that belong to one attempt."""
    return [note for note in ledger.timeline.notes if note.attempt == ledger.index]


def last_event_ns(ledger: AttemptLedger) -> int:
    """Return when it last recorded anything, on its own clock. It may have lived longer."""
    state = ledger.timeline.state
    return ledger.state.end.time if ledger.state.end else max(state.alive, state.last)


def frozen_stacks(ledger: AttemptLedger) -> str:
    """Return the stacks that were saved while the GIL was held, if Python has not run since."""
    _, heading, rest = ledger.timeline.liveness.stacks.rpartition("Timeout (")
    if not heading or ledger.state.end or RESUMED in rest or "Fatal Python" in rest:
        return ""
    return heading + rest


def frozen_ns(ledger: AttemptLedger) -> int:
    """Return how long the GIL had been held, from a dump that begins `Timeout (0:01:15)!`."""
    clock = frozen_stacks(ledger).removeprefix("Timeout (").partition(")")[0]
    try:
        hours, minutes, seconds = map(float, clock.split(":"))
        return round((hours * 3600 + minutes * 60 + seconds) * 1e9)
    except (ValueError, OverflowError):
        return 0


def open_calls(ledger: AttemptLedger) -> tuple[str | None, str | None, dict[str, Any]]:
    """Return the actor and endpoint of the latest open call, and details that list them all."""
    state = ledger.timeline.state
    if ledger.index != len(state.attempts) - 1:
        return None, None, {}
    calls = sorted(state.open_calls.values(), key=lambda call: call[1])
    names = [name.partition(CALL_SEPARATOR)[::2] for name, _, _ in calls]
    if not names:
        return None, None, {}
    listed = [{"actor": actor, "endpoint": endpoint} for actor, endpoint in dict.fromkeys(names)]
    return *names[-1], {"open_calls": listed[-_LISTED_CALLS:]}


def exit_cause_of(ledger: AttemptLedger) -> ExitCause | None:
    """Return how an attempt failed, or None if nothing went wrong.

    A running attempt has a cause only while it is stuck in the clean-up of an exception.
    """
    notes = [note for note in notes_of(ledger) if note.event in ("FAILURE", "EXIT")]
    failures = [note for note in notes if note.event == "FAILURE"]
    recent = [note for note in failures if note.time >= _last_step_start_ns(ledger)]
    unwinding = [note for note in recent if note.details.get("unwinding")]
    if ledger.outcome == "running":
        is_stuck = bool(unwinding) and unwinding[-1].time >= ledger.position.since
        return _from_exception(ledger, unwinding[-1]) if is_stuck else None
    final = next((note for note in notes if _is_final(note)), None)
    if final and final.event == "FAILURE":
        return _from_exception(ledger, final)
    if ledger.ended_badly and unwinding and (not final or unwinding[-1].time <= final.time):
        return _from_exception(ledger, unwinding[-1])
    cause = _from_exit(ledger, final, notes) if ledger.ended_badly else None
    if cause and (cause.kind in ("error", "aborted") or cause.actor is not None):
        return cause
    # An actor framework catches an endpoint's exception and hands it to the caller, so the actor's
    # process ends quietly. A step after it shows that the job got over it.
    caught = [note for note in recent if not note.details.get("unwinding")]
    return _from_exception(ledger, caught[-1]) if caught else cause


def _last_step_start_ns(ledger: AttemptLedger) -> int:
    # The job's end closes an open step, and that is no progress.
    if ledger.state.end and ledger.progress == ledger.state.end.time:
        return ledger.position.since
    return ledger.progress


def _is_final(note: Note) -> bool:
    if note.event == "FAILURE":
        return bool(note.details.get("fatal", True))
    return bool(note.details.get("signal") or note.details.get("code"))


def _from_exception(ledger: AttemptLedger, note: Note) -> ExitCause:
    details = {key: text for key in _EXCEPTION_KEYS if (text := text_in(note.details, key))}
    name = details.get("type", "an exception")
    message = details.get("message", "")
    phase = text_in(note.details, "phase") or ledger.position.phase
    return ExitCause(
        kind=_exception_kind(_words(name, message), phase),
        mono_ns=note.time,
        verb=f"raised {printable(name)}",
        phase=phase,
        first_line=first_line(message),
        errors=(ErrorText(details.get("type", ""), message), *_chain(note.details)),
        is_unwinding=bool(note.details.get("unwinding")),
        actor=text_in(note.details, "actor"),
        endpoint=text_in(note.details, "endpoint"),
        details=details,
    )


def _exception_kind(text: str, phase: str) -> ExitKind:
    # A file server can reset a connection too, so the words count only from a collective.
    if phase != SYNC and not _COLLECTIVE.search(text):
        return "error"
    if _TIMEOUT.search(text):
        return "timeout"
    return "peer_lost" if _LOST_PEER.search(text) else "error"


def _chain(details: Mapping[str, Any]) -> list[ErrorText]:
    links = details.get("chain")
    if not isinstance(links, list):
        return []
    return [
        ErrorText(text_in(link, "type") or "", text_in(link, "message") or "")
        for link in links[:_CHAINED_EXCEPTIONS]
        if isinstance(link, Mapping)
    ]


def _from_exit(ledger: AttemptLedger, final: Note | None, notes: list[Note]) -> ExitCause:
    actor, endpoint, details = open_calls(ledger)
    for note in notes:
        stacks = text_in(note.details, "stacks")
        # The dump of a stall that it got over says nothing about its end.
        if stacks and not stacks.endswith(RESUMED):
            details["stacks"] = stacks
    kind: ExitKind = "no_trace"
    verb = "went silent"
    if final and final.details.get("signal"):
        details["signal"] = str(final.details["signal"])
        kind = "error" if details["signal"] in _FAULTS else "signal"
        verb = f"{'died of' if kind == 'error' else 'was ended by'} {printable(details['signal'])}"
    elif final:
        details["code"] = final.details["code"]
        reason = text_in(final.details, "reason") or ""
        # Older journals have no `kind`, and tell an abort only by its reason.
        if final.details.get("kind") == "abort" or reason.startswith(ABORTED):
            kind = "aborted"
            verb = f"was {printable(reason or ABORTED)}"
        else:
            kind = "error"
            verb = f"exited with code {printable(details['code'])}"
    return ExitCause(
        kind=kind,
        mono_ns=final.time if final else min(last_event_ns(ledger), ledger.end.time),
        verb=verb,
        phase=ledger.position.phase,
        signal=details.get("signal"),
        is_from_launcher=final is not None and final.details.get("sent_to") == "launcher",
        actor=actor,
        endpoint=endpoint,
        details=details,
    )
