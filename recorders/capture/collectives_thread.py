"""Saves the state of PyTorch's collectives when they stand still, before a timeout can erase it."""

from __future__ import annotations

import contextlib
import json
import threading
import time
from dataclasses import asdict
from typing import Any

from recorders._threads import BackgroundThread
from recorders._threads.wakeup import Wakeup
from recorders.analysis.diagnosis.hangs import snapshots
from recorders.analysis.diagnosis.hangs.snapshots import GLOO, Snapshot
from recorders.analysis.timeline.timeline import Timeline
from recorders.capture import flight_recorder, process_info
from recorders.capture.flight_recorder import NCCL, Status
from recorders.capture.ring_writer import RingWriter
from recorders.events import Event

_POLL_SECONDS = 0.5
#: How long the training thread and the collectives must stand still before the first snapshot.
#: NCCL's entries outlast a timeout and cost calls into CUDA, so there is less hurry.
_FIRST_WAIT_SECONDS = {GLOO: 1.0, NCCL: 5.0}
#: The drain gets this long to save the status, in case reading the entries never returns.
_STATUS_HEAD_START_SECONDS = 0.1
#: A rank works while its main thread and that one's children use this share of a core, or the
#: whole process the second share, which allows for the library's own threads and the backend's.
_BUSY_THREAD_SHARE = 0.005
_BUSY_PROCESS_SHARE = 0.05


class CollectivesThread(BackgroundThread):
    """Starts once the program has a process group. It may get stuck, and is then left behind."""

    def __init__(self, writer: RingWriter, stall_after_seconds: float) -> None:
        super().__init__("collectives")
        self._writer = writer
        self._stop_request = Wakeup()
        self._has_tried_to_start = False
        self._is_stopped = False
        #: From when to when the training thread is known to have stood still, if it is training.
        self._standstill: tuple[int, int] | None = None
        self._uses_nccl = False
        self._status: Status = {}
        self._status_mono_ns = 0
        #: It grows as waits prove harmless, so that a job with long steps pays for few snapshots.
        self._wait_seconds = 0.0
        self._longest_wait_seconds = stall_after_seconds / 2
        self._cpu_period_seconds = max(stall_after_seconds / 4, 2 * _POLL_SECONDS)
        #: A monotonic time, with the CPU seconds of the main thread and of the process by then.
        self._cpu_reading = (0, 0.0, 0.0)
        self._is_idle = False
        #: The snapshot that still holds, as it is stored.
        self._current: dict[str, Any] | None = None

    def observe(self, timeline: Timeline, now_ns: int) -> None:
        """Notes how long the training thread has stood still. The drain thread calls it."""
        attempt = timeline.open_attempt
        if attempt and not attempt.verdict:
            self._standstill = (max(timeline.position(now_ns).since, timeline.state.last), now_ns)
        else:
            self._standstill = None
        if not self._has_tried_to_start and flight_recorder.has_process_group():
            self._has_tried_to_start = True
            self.try_start()

    def stop(self) -> None:
        self._is_stopped = True
        self._stop_request.notify(None)

    def run(self) -> None:
        while not self._is_stopped:
            # Another version of PyTorch may differ in any way, and then there is just no evidence.
            with contextlib.suppress(Exception):
                self.poll(time.monotonic_ns())
            self._stop_request.wait(_POLL_SECONDS)

    def poll(self, now_ns: int) -> None:
        """Looks at the collectives at a monotonic time, and saves whatever is due."""
        if not self._uses_nccl and flight_recorder.may_use_nccl():
            self._uses_nccl = True
            self._write({snapshots.USES_NCCL: True})
        moved_ns, seen_ns = self._standstill or (0, 0)
        is_moving = seen_ns - moved_ns < _POLL_SECONDS * 1e9
        if is_moving and not self._current:
            return
        status = flight_recorder.read_status()
        if status != self._status:
            self._end_snapshot(now_ns)
            self._status = status
            self._status_mono_ns = now_ns
        elif self._current:
            self._check_cpu(now_ns)
        elif status:
            since_ns = max(self._status_mono_ns, moved_ns)
            if (now_ns - since_ns) / 1e9 >= self._seconds_before_snapshot():
                self._take_snapshot(since_ns, now_ns)

    def _seconds_before_snapshot(self) -> float:
        first_seconds = max(_FIRST_WAIT_SECONDS[backend] for backend, _ in self._status)
        return min(max(first_seconds, self._wait_seconds), self._longest_wait_seconds)

    def _take_snapshot(self, since_ns: int, now_ns: int) -> None:
        self._cpu_reading = _read_cpu(now_ns)
        self._is_idle = False
        self._save(flight_recorder.status_snapshot(since_ns, self._status))
        backends = {backend for backend, _ in self._status}
        if NCCL in backends:
            self._stop_request.wait(_STATUS_HEAD_START_SECONDS)
        if self._is_stopped:
            return
        entries = flight_recorder.read_entries(backends)
        # Otherwise the wait ended meanwhile, and the entries are those of another instant.
        if flight_recorder.read_status() == self._status:
            self._save(
                flight_recorder.make_snapshot(since_ns, flight_recorder.read_members(), entries)
            )
        for timeout_ms in {entry.get("timeout_ms", 0) for entry in entries} - {0}:
            self._longest_wait_seconds = min(self._longest_wait_seconds, timeout_ms / 1000 / 2)

    def _save(self, snapshot: Snapshot) -> None:
        self._current = _stored(snapshot)
        self._write(
            {
                snapshots.SNAPSHOT: self._current,
                snapshots.UNTIL_NS: None,
                snapshots.IDLE_SINCE_NS: None,
            }
        )

    def _end_snapshot(self, now_ns: int) -> None:
        if self._current:
            lasted_seconds = (now_ns - self._current["since_ns"]) / 1e9
            self._wait_seconds = max(self._wait_seconds, 2 * lasted_seconds)
            self._current = None
            self._write({snapshots.UNTIL_NS: now_ns})

    def _check_cpu(self, now_ns: int) -> None:
        """Saves whether the process has done any work lately, whenever that changes."""
        before_ns, thread_before, process_before = self._cpu_reading
        seconds = (now_ns - before_ns) / 1e9
        if seconds < self._cpu_period_seconds:
            return
        self._cpu_reading = _read_cpu(now_ns)
        _, thread_seconds, process_seconds = self._cpu_reading
        # The first total falls when a child ends.
        is_idle = (
            abs(thread_seconds - thread_before) < _BUSY_THREAD_SHARE * seconds
            and process_seconds - process_before < _BUSY_PROCESS_SHARE * seconds
        )
        if is_idle != self._is_idle:
            self._is_idle = is_idle
            self._write({snapshots.IDLE_SINCE_NS: before_ns if is_idle else None})

    def _write(self, details: dict[str, Any]) -> None:
        if not self._is_stopped:
            self._writer.note(Event.HEARTBEAT, details)
            self._writer.wake(None)


def _read_cpu(now_ns: int) -> tuple[int, float, float]:
    thread_id = threading.main_thread().native_id or 0
    return now_ns, process_info.cpu_seconds_with_children(thread_id), time.process_time()


def _stored(snapshot: Snapshot) -> dict[str, Any]:
    """Returns a snapshot with lists for tuples, as a reader of the journal will get it."""
    return dict(json.loads(json.dumps(asdict(snapshot))))


def current_snapshot(timeline: Timeline) -> object | None:
    """Returns the stored form of the snapshot that still holds, if there is one."""
    status = timeline.state.status
    return status.get(snapshots.SNAPSHOT) if status.get(snapshots.UNTIL_NS) is None else None


def record_failed_collective(writer: RingWriter, message: str) -> None:
    """Saves the latest collectives if an exception's message is gloo's. Never raises.

    It runs on the failing thread, since the launcher may end the process at any moment. gloo's
    entries involve no device, so reading them cannot block.
    """
    if GLOO not in message.lower() or not flight_recorder.has_process_group():
        return
    with contextlib.suppress(Exception):
        snapshot = flight_recorder.make_snapshot(
            time.monotonic_ns(),
            flight_recorder.read_members(),
            flight_recorder.read_entries([GLOO]),
            has_failed=True,
        )
        writer.note(Event.HEARTBEAT, {snapshots.FAILURE_SNAPSHOT: _stored(snapshot)})
