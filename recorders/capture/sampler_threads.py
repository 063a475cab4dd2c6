"""Runs each sampler on a thread of its own, and writes what it reads to the ring."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import field

from recorders._dataclasses import light_dataclass
from recorders._encoding import RECORD
from recorders._text import duration
from recorders._threads import BackgroundThread
from recorders._threads.throttled_log import ThrottledLog
from recorders._threads.wakeup import Wakeup
from recorders.analysis.timeline.readings import MAX_SERIES
from recorders.capture.ring_writer import RingWriter
from recorders.config.schema import Config
from recorders.errors import RecordersError
from recorders.events import Event
from recorders.samplers.base import MAX_READINGS, Sampler, checked
from recorders.samplers.changes import Budget, ChangeFilter, Key, Priority

#: The first sample comes this soon. The wait then doubles up to `sample_seconds`, so that a short
#: run has several.
_FIRST_SAMPLE_SECONDS = 0.5
_SHORTEST_WAIT_SECONDS = 0.05
#: Readings may take this share of the journal at the default `sample_seconds`, and more in
#: proportion at a shorter one.
_JOURNAL_SHARE = 0.08
#: What a batch takes in the journal besides its records.
_BATCH_BYTES = 28
#: What a call has yielded is stored once it has run this long, and nobody waits for it at exit.
_SLOW_CALL_SECONDS = 1.0
#: A call counts as blocked after this many intervals, and at least after that many seconds.
_BLOCKED_INTERVALS = 3
_BLOCKED_SECONDS = 5.0
#: Of a longer time between two checks, the process was probably frozen for the rest.
_LONGEST_CHECK_SECONDS = 2.0
#: The ring keeps the details of only this many heartbeats, so more must not wait for a drain.
_RING_NOTES = 2


class ReadingWriter:
    """Writes the changed readings of all samplers, within their share of the journal."""

    def __init__(self, config: Config, write: Callable[[Mapping[str, object]], object]) -> None:
        self._share = _JOURNAL_SHARE * max(1.0, Config.sample_seconds / config.sample_seconds)
        self._drain_seconds = config.drain_seconds
        self._write = write
        #: Nothing that can block runs under it.
        self._lock = threading.Lock()
        self._budget = Budget()
        self._filters: dict[str, ChangeFilter] = {}
        #: The samplers whose changes wait for the budget, the longest waiting first.
        self._queue: list[str] = []

    def earn(self, records: int, seconds: float) -> None:
        """Adds the readings' share of what the journal has grown by in that time."""
        batches = min(records, seconds / self._drain_seconds)
        with self._lock:
            self._budget.earn(self._share * (records * RECORD.size + batches * _BATCH_BYTES))

    def add(
        self, sampler: str, values: Mapping[Key, float], now: float, priority: Priority
    ) -> None:
        """Takes a sample from any thread. `now` is a `time.monotonic()`."""
        with self._lock:
            changes = self._filters.setdefault(sampler, ChangeFilter(self._budget))
            has_turn = self._queue[:1] in ([], [sampler])
            details = changes.add(values, now, priority, has_turn=has_turn)
            if sampler in self._queue and not changes.is_waiting:
                self._queue.remove(sampler)
            elif sampler not in self._queue and changes.is_waiting:
                self._queue.append(sampler)
            if details:
                self._write(details)


@light_dataclass(kw_only=True)
class _Call:
    """One call of `sample` that has not returned."""

    values: dict[Key, float] = field(default_factory=dict)
    #: How long it has run while the process was running too.
    seconds: float = 0.0
    is_seen: bool = False
    stored_count: int = 0
    is_blocked: bool = False


class SamplerThread(BackgroundThread):
    """Calls one sampler again and again, and contains whatever it does."""

    def __init__(
        self,
        name: str,
        sampler: Sampler,
        *,
        interval_seconds: float,
        readings: ReadingWriter,
        writer: RingWriter,
        warn: Callable[..., object],
    ) -> None:
        super().__init__(f"sampler-{name}")
        self._sampler_name = name
        self._sampler = sampler
        self._interval_seconds = interval_seconds
        self._readings = readings
        self._writer = writer
        self._warn = warn
        self._failures = ThrottledLog(f"The sampler {name!r}", warn)
        self._wakeup = Wakeup()
        self._keys: set[Key] = set()
        self._call: _Call | None = None
        self._has_sampled = False
        self._has_warned = False
        self._is_stopping = False
        self._has_failed = False

    @property
    def is_stuck(self) -> bool:
        """Whether it is in a call that has already taken too long to wait for."""
        call = self._call
        return call is not None and call.seconds >= _SLOW_CALL_SECONDS

    def sample_now(self) -> None:
        self._wakeup.notify(None)

    def stop(self, *, has_failed: bool) -> None:
        """Lets the thread take a last sample, close the sampler and end."""
        self._has_failed = has_failed
        self._is_stopping = True
        self._wakeup.notify(None)

    def run(self) -> None:
        usual_seconds = min(_FIRST_SAMPLE_SECONDS, self._interval_seconds)
        seconds = usual_seconds
        while not self._is_stopping:
            is_asked = self._wakeup.wait(seconds)
            if self._is_stopping:
                break
            self._sample(Priority.URGENT if is_asked else Priority.ROUTINE)
            usual_seconds = min(2 * usual_seconds, self._interval_seconds)
            seconds = self._seconds_to_wait(usual_seconds)
        # A job that ended well before its first sample has nothing to explain.
        if self._has_sampled or self._has_failed:
            self._sample(Priority.REQUIRED)
        try:
            self._sampler.close()
        except BaseException as error:
            self._count_failure(error)

    def check(self, elapsed_seconds: float) -> None:
        """Looks at the call under way, from another thread, that long after the last look."""
        call = self._call
        if call is None:
            return
        if call.is_seen:
            call.seconds += min(elapsed_seconds, _LONGEST_CHECK_SECONDS)
        call.is_seen = True
        if call.seconds >= _SLOW_CALL_SECONDS:
            self.store_unfinished()
        limit_seconds = max(_BLOCKED_SECONDS, _BLOCKED_INTERVALS * self._interval_seconds)
        if call.seconds >= limit_seconds and not call.is_blocked:
            call.is_blocked = True
            self._report_blocked(limit_seconds)

    def store_unfinished(self) -> None:
        """Stores what the call under way has yielded so far."""
        call = self._call
        if call and len(call.values) > call.stored_count:
            values = call.values.copy()
            call.stored_count = len(values)
            self._store(values, Priority.URGENT)

    def _sample(self, priority: Priority) -> None:
        call = _Call()
        self._call = call
        self._has_sampled = True
        try:
            self._collect(call.values)
        except BaseException as error:
            self._count_failure(error)
        else:
            self._failures.succeeded()
        self._call = None
        if self._has_warned:
            call.values["sampler_blocked", self._sampler_name] = 0.0
        self._store(call.values, priority)

    def _collect(self, values: dict[Key, float]) -> None:
        """Calls the sampler. A bad reading costs no other one, and is raised at the end."""
        refusal = None
        for count, given in enumerate(self._sampler.sample()):
            if count >= MAX_SERIES:
                raise _too_many()
            try:
                reading = checked(given)
            except RecordersError as error:
                refusal = error
                continue
            key = (reading.name, reading.device or "")
            if key in self._keys or len(self._keys) < MAX_READINGS:
                self._keys.add(key)
                values[key] = reading.value
            else:
                refusal = _too_many()
        if refusal:
            raise refusal

    def _seconds_to_wait(self, usual_seconds: float) -> float:
        try:
            wanted_seconds = float(self._sampler.next_sample_seconds(usual_seconds))
        except BaseException as error:
            self._count_failure(error)
            return usual_seconds
        return min(usual_seconds, max(_SHORTEST_WAIT_SECONDS, wanted_seconds))

    def _store(self, values: Mapping[Key, float], priority: Priority) -> None:
        self._readings.add(self._sampler_name, values, time.monotonic(), priority)

    def _count_failure(self, error: BaseException) -> None:
        self._writer.counts["sampler_errors"] += 1
        self._failures.failed(error)

    def _report_blocked(self, seconds: float) -> None:
        self._store({("sampler_blocked", self._sampler_name): 1.0}, Priority.URGENT)
        if self._has_warned:
            return
        self._has_warned = True
        message = (
            f"The sampler {self._sampler_name!r} did not answer for {duration(seconds)}, so its "
            "readings were out of date. What it reads, such as a driver, may be stuck."
        )
        self._warn("%s", message)
        self._writer.note(Event.WARNING, {"message": message})


class SamplerThreads:
    """The threads of all samplers. The drain thread calls its methods."""

    def __init__(
        self,
        samplers: Mapping[str, Sampler],
        config: Config,
        writer: RingWriter,
        warn: Callable[..., object],
    ) -> None:
        self._writer = writer
        self._readings = ReadingWriter(config, self._write)
        self.threads = [
            SamplerThread(
                name,
                sampler,
                interval_seconds=config.sample_seconds,
                readings=self._readings,
                writer=writer,
                warn=warn,
            )
            for name, sampler in samplers.items()
        ]
        self._checked_at = time.monotonic()
        self._record_count = 0
        self._undrained_count = 0
        self._has_failed = False
        self._is_closed = False

    def check(self, record_count: int, *, has_failed: bool) -> None:
        """Looks after the threads, once a tick.

        Args:
            record_count: How many records the process has written.
            has_failed: Whether the latest attempt has ended badly.
        """
        now = time.monotonic()
        elapsed_seconds = now - self._checked_at
        self._readings.earn(record_count - self._record_count, elapsed_seconds)
        self._checked_at = now
        self._record_count = record_count
        self._undrained_count = 0
        if has_failed and not self._has_failed:
            self.sample_now()
        self._has_failed = has_failed
        for thread in self.threads:
            thread.check(elapsed_seconds)

    def sample_now(self) -> None:
        """Asks for a sample, and does not wait for it."""
        for thread in self.threads:
            thread.sample_now()

    def stop(self, seconds: float, *, has_failed: bool) -> None:
        """Waits that long at most for the last samples. Nothing is written afterwards."""
        deadline = time.monotonic() + seconds
        for thread in self.threads:
            thread.stop(has_failed=has_failed)
        for thread in self.threads:
            if thread.is_stuck or not thread.join_until(deadline):
                thread.store_unfinished()
        self._is_closed = True

    def _write(self, details: Mapping[str, object]) -> None:
        if not self._is_closed:
            self._writer.note(Event.HEARTBEAT, details)
            self._undrained_count += 1
            if self._undrained_count >= _RING_NOTES:
                self._writer.wake(None)


def _too_many() -> RecordersError:
    return RecordersError(
        f"It gave more than {MAX_READINGS} different readings, and the rest were dropped. "
        "Do not put a step or a time into a reading's name or device."
    )
