"""The one job that all of a process's recorders, monitors and checkpoint loggers write to."""

from __future__ import annotations

import sys
import time
from datetime import datetime
from typing import Any

from recorders import Event, measurement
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


class RecordedJob:
    """Outlives the recorders, which MaxText builds again on each elastic retry."""

    def __init__(self, name: str) -> None:
        self.name = name
        # That library records on the lead host alone, so no other rank will report.
        self._session = Session(run=name, rank=0, world_size=1)
        self._open_phases: list[str] = []
        self._latest_ns = 0
        self._has_stepped = False
        self._has_ended = False

    @property
    def is_active(self) -> bool:
        """Whether its measurement is running."""
        return self._session.active

    def join(self, moment: Moment = None) -> None:
        """Starts the measurement unless it is running. Raises ConfigError for a bad config."""
        if not self.is_active:
            self._open_phases.clear()
            self._has_stepped = False
            self._has_ended = False
            self._session.start(_monotonic_ns(moment))

    def start(self, moment: Moment) -> None:
        """Starts the job, or starts it again in the same process."""
        self.join(moment)
        if self._has_ended:
            self._has_ended = False
            self.record(Event.START_JOB, moment)
        elif self._has_stepped:
            # The program retries after a failure. The phase says that steps may now be redone.
            self.end_open_phases(moment)
            self.start_phase("training_preparation", moment)
            self.end_phase("training_preparation", moment)
        self._has_stepped = False

    def end(self, moment: Moment) -> None:
        """Ends the job. The measurement goes on, so that a failure after this is still seen."""
        self.end_open_phases(moment)
        self.record(Event.END_JOB, moment)
        self._has_ended = True

    def start_step(self, step: int, moment: Moment) -> None:
        """Starts a step, which lasts until the next one starts."""
        if not self._has_stepped:
            self._record_accelerators(moment)
        self._has_stepped = True
        self._open_phases.clear()
        self.record(Event.START_STEP, moment, step)

    def start_phase(self, name: str, moment: Moment) -> None:
        """Starts a built-in or a custom phase."""
        if name in _PARTS_OF_REINIT and ELASTIC_REINIT in self._open_phases:
            return
        self._open_phases.append(name)
        self._record_phase(PHASES.get(name, _CUSTOM_PHASE)[0], name, moment)

    def end_phase(self, name: str, moment: Moment) -> None:
        """Ends a phase, if it is open."""
        if name in self._open_phases:
            self._open_phases.remove(name)
            self._record_phase(PHASES.get(name, _CUSTOM_PHASE)[1], name, moment)

    def end_open_phases(self, moment: Moment) -> None:
        """Ends the phases that an exception left open."""
        for name in self._open_phases[::-1]:
            self.end_phase(name, moment)

    @guarded
    def add_phase(self, name: str, start_epoch_s: float, seconds: float) -> None:
        """Records a phase that is over already."""
        self.start_phase(name, start_epoch_s)
        self.end_phase(name, start_epoch_s + seconds)

    @guarded
    def record(self, event: Event, moment: Moment, step: int | None = None, **more: Any) -> None:
        """Records an event, and warns in the report if it cannot have the time that was given."""
        given_ns = _monotonic_ns(moment)
        self._latest_ns = min(max(given_ns, self._latest_ns), time.monotonic_ns())
        if abs(self._latest_ns - given_ns) > _ORDER_TOLERANCE_NS:
            measurement.record(
                Event.WARNING,
                message="GoodputRecorder was given a time in the future, before the previous "
                "event or before the host started. The nearest possible time was used.",
            )
        measurement.record_at(self._latest_ns, event, step, **more)

    @guarded
    def _record_accelerators(self, moment: Moment) -> None:
        """States the whole job's accelerators, since the other hosts do not report theirs."""
        bridge = sys.modules.get("jax._src.xla_bridge")
        if bridge and bridge.backends_are_initialized() and bridge.default_backend() != "cpu":
            self.record(Event.CAPACITY, moment, accelerators=bridge.device_count())

    def _record_phase(self, event: Event, name: str, moment: Moment) -> None:
        if name in PHASES:
            self.record(event, moment)
        else:
            self.record(event, moment, name=name)


def _monotonic_ns(moment: Moment) -> int:
    now_ns = time.monotonic_ns()
    if moment is None:
        return now_ns
    epoch_s = moment.timestamp() if isinstance(moment, datetime) else moment
    return now_ns - (time.time_ns() - round(epoch_s * 1e9))


_latest: RecordedJob | None = None


def job_named(name: str, moment: Moment = None) -> RecordedJob:
    """Returns the running job of that name. A process measures one job at a time."""
    global _latest
    if _latest and _latest.name != name:
        _latest._session.end()
    if _latest is None or _latest.name != name or not _latest.is_active:
        _latest = RecordedJob(name)
        _latest.join(moment)
    return _latest


def running_job() -> RecordedJob | None:
    """Returns the job that a recorder of this process is writing to, if there is one."""
    return _latest if _latest and _latest.is_active else None
