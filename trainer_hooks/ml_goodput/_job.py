"""The one job that all of a process's recorders, monitors and checkpoint loggers write to."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from datetime import datetime
from typing import Any

from recorders import Event, measurement, summarize
from recorders.events import PHASES
from trainer_hooks._common.session import Session, guarded

#: A datetime, epoch seconds, or None for the present.
Moment = datetime | float | None

ELASTIC_REINIT = "elastic_reinit"
#: Inside an elastic re-initialisation, these phases are part of it.
_PARTS_OF_REINIT = ("accelerator_init", "training_preparation", "checkpoint_restore")
_CUSTOM_PHASE = (Event.START_CUSTOM_BADPUT_EVENT, Event.END_CUSTOM_BADPUT_EVENT)
#: A given time may be this far out of order before the report says so.
_ORDER_TOLERANCE_NS = 10**9
_HISTORY_WAIT_SECONDS = 5.0
_TIME_WARNING = (
    "GoodputRecorder was given a time in the future, before the previous event or before the host "
    "started, or something that is not a time. The nearest possible time was used."
)


class RecordedJob:
    """Outlives the recorders, which MaxText builds again on each elastic retry."""

    def __init__(self, name: str) -> None:
        self.name = name
        # That library records on the lead host alone, so no other rank will report.
        self._session = Session(run=name, rank=0, world_size=1)
        #: By thread. A loader's thread may be inside a phase while a step starts.
        self._open_phases: dict[int, list[str]] = {}
        #: That library pairs custom events whatever their letter case. The first spelling is kept.
        self._spellings = {name: name for name in PHASES}
        #: By thread: the time of its latest event.
        self._latest_ns: dict[int, int] = {}
        self._start_ns = 0
        #: The share of JAX's devices that are in active slices.
        self._active_share = 1.0
        self._has_stepped = False
        self.has_ended = False

    @property
    def is_active(self) -> bool:
        """Whether its measurement is running."""
        return self._session.active

    @property
    def began_at(self) -> float:
        """When it began in this process, in epoch seconds."""
        return time.time() - (time.monotonic_ns() - self._start_ns) / 1e9

    def join(self, moment: Moment) -> None:
        """Starts the measurement. Raises ConfigError for a bad config."""
        given_ns = _monotonic_ns(moment)
        now_ns = time.monotonic_ns()
        self._start_ns = min(max(1, given_ns or now_ns), now_ns)
        # A restarted job may give its first start again, which would hide the earlier attempts.
        if now_ns - self._start_ns > _ORDER_TOLERANCE_NS and _has_run_since(
            self.name, self.began_at
        ):
            self._start_ns = now_ns
        self._session.start(self._start_ns)

    def leave(self) -> None:
        """Ends the measurement, if this job started it."""
        self._session.end()

    @guarded
    def start(self, moment: Moment) -> None:
        """Starts the job, or starts it again in the same process."""
        if self.has_ended:
            self.has_ended = False
            self.record(Event.START_JOB, moment)
        elif self._has_stepped:
            # The program retries after a failure. The phase says that steps may now be redone.
            self.end_open_phases(moment)
            self.start_phase("training_preparation", moment)
            self.end_phase("training_preparation", moment)
        elif moment is not None:
            self._place(moment)
        self._has_stepped = False

    def end(self, moment: Moment) -> None:
        """Ends the job. The measurement goes on, so that a failure after this is still seen."""
        self.end_open_phases(moment)
        self.record(Event.END_JOB, moment)
        self.has_ended = True

    def start_step(self, step: int, moment: Moment) -> None:
        """Starts a step, which lasts until the next one starts."""
        if not self._has_stepped and (accelerators := self._accelerators()):
            self.record(Event.CAPACITY, moment, **accelerators)
        self._has_stepped = True
        self._phases().clear()
        self.record(Event.START_STEP, moment, step)

    @guarded
    def set_slices(self, active: int, total: int, available: int, moment: Moment) -> None:
        """States the counts of slices, and the accelerators of those that are active."""
        if int(total) > 0:
            self._active_share = int(active) / int(total)
        self.record(
            Event.CAPACITY,
            moment,
            slices=int(active),
            total_slices=int(total),
            available_slices=int(available),
            **self._accelerators() or {},
        )

    @guarded
    def start_phase(self, name: str, moment: Moment) -> None:
        """Starts a built-in or a custom phase."""
        name = self._spelling(name)
        if name in _PARTS_OF_REINIT and ELASTIC_REINIT in self._phases():
            return
        self._phases().append(name)
        self._record_phase(PHASES.get(name, _CUSTOM_PHASE)[0], name, moment)

    @guarded
    def end_phase(self, name: str, moment: Moment) -> None:
        """Ends a phase, if it is open. Another thread may have started it."""
        name = self._spelling(name)
        for thread in (threading.get_ident(), *self._open_phases):
            if name in self._open_phases.get(thread, ()):
                self._open_phases[thread].remove(name)
                self._record_phase(PHASES.get(name, _CUSTOM_PHASE)[1], name, moment, thread)
                return

    def end_open_phases(self, moment: Moment) -> None:
        """Ends the phases that an exception left open."""
        for name in self._phases()[::-1]:
            self.end_phase(name, moment)

    @guarded
    def add_phase(self, name: str, start_epoch_s: float, seconds: float) -> None:
        """Records a phase that is over already."""
        end_epoch_s = start_epoch_s + seconds
        self.start_phase(name, start_epoch_s)
        self.end_phase(name, end_epoch_s)

    @guarded
    def record(self, event: Event, moment: Moment, step: int | None = None, **more: Any) -> None:
        """Records an event at the nearest possible time to the one that was given."""
        measurement.record_at(self._place(moment), event, step, **more)

    def _place(self, moment: Moment) -> int:
        """Returns the time for this thread's next event, and warns if it is not the one given."""
        thread = threading.get_ident()
        given_ns = _monotonic_ns(moment)
        now_ns = time.monotonic_ns()
        earliest_ns = self._latest_ns.get(thread, self._start_ns)
        placed_ns = now_ns if given_ns is None else min(max(given_ns, earliest_ns), now_ns)
        if given_ns is None or abs(placed_ns - given_ns) > _ORDER_TOLERANCE_NS:
            measurement.record(Event.WARNING, message=_TIME_WARNING)
        self._latest_ns[thread] = placed_ns
        return placed_ns

    def _phases(self) -> list[str]:
        return self._open_phases.setdefault(threading.get_ident(), [])

    def _spelling(self, name: object) -> str:
        text = str(name)
        return self._spellings.setdefault(text.lower(), text)

    @guarded
    def _accelerators(self) -> dict[str, Any]:
        """Returns the whole job's accelerators as a detail, since other hosts report none."""
        bridge = sys.modules.get("jax._src.xla_bridge")
        if bridge and bridge.backends_are_initialized() and bridge.default_backend() != "cpu":
            # JAX counts the devices of the slices that are down too.
            return {"accelerators": round(bridge.device_count() * self._active_share)}
        return {}

    def _record_phase(
        self, event: Event, name: str, moment: Moment, thread: int | None = None
    ) -> None:
        more: dict[str, Any] = {} if name in PHASES else {"name": name}
        if thread not in (None, threading.get_ident()):
            more["on_thread"] = thread
        self.record(event, moment, **more)


def _has_run_since(name: str, epoch_s: float) -> bool:
    """Says whether the run has records after that time. A slow directory is taken to have none."""
    run_dir = measurement.locate_run(run=name)
    ends: list[float] = []

    def read() -> None:
        with contextlib.suppress(Exception):
            ends.append(summarize(run_dir).end or 0.0)

    reader = measurement.BackgroundThread("earlier-attempts", read)
    reader.try_start()
    reader.join(_HISTORY_WAIT_SECONDS)
    return any(end > epoch_s for end in ends)


def _monotonic_ns(moment: Moment) -> int | None:
    """Returns the moment on the monotonic clock, or None if it is not a time."""
    now_ns = time.monotonic_ns()
    if moment is None:
        return now_ns
    try:
        epoch_s = moment.timestamp() if isinstance(moment, datetime) else float(moment)
        return now_ns - (time.time_ns() - round(epoch_s * 1e9))
    except (TypeError, ValueError, OverflowError, OSError):
        return None
