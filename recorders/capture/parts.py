"""The parts behind one measurement."""

from __future__ import annotations

import time
from typing import NamedTuple

from recorders._threads.wakeup import Wakeup
from recorders.capture.clock_thread import ClockThread
from recorders.capture.drain import Drain
from recorders.capture.history_thread import HistoryThread
from recorders.capture.journal_thread import JournalThread
from recorders.capture.live_summary import LiveSummary
from recorders.capture.log_thread import LogThread
from recorders.capture.process_files import ProcessFiles
from recorders.capture.recorder_threads import RecorderThreads
from recorders.capture.ring_writer import RingWriter
from recorders.capture.sampler_threads import SamplerThreads
from recorders.capture.stack_dumps import StackFile
from recorders.capture.watchdog import Watchdog
from recorders.config.schema import Config

#: A longer timeout overflows in locks and sockets.
_LONGEST_SHUTDOWN_SECONDS = 1e6


class Parts(NamedTuple):
    """What `pipeline` builds, the drain thread drives, and `shutdown` stops."""

    config: Config
    #: Wakes the drain thread.
    wakeup: Wakeup
    writer: RingWriter
    drain: Drain
    summary: LiveSummary
    watchdog: Watchdog
    files: ProcessFiles
    stacks: StackFile
    journal: JournalThread
    history: HistoryThread
    recorders: RecorderThreads
    samplers: SamplerThreads
    clock: ClockThread
    log: LogThread

    @property
    def has_failed(self) -> bool:
        """Whether the latest attempt has ended badly, by the records drained so far."""
        attempts = self.drain.timeline.state.attempts
        return bool(attempts and attempts[-1].verdict)

    def shutdown_deadline(self) -> float:
        """Returns the `time.monotonic()` by which a shutdown or a flush that begins now ends."""
        return time.monotonic() + min(self.config.shutdown_seconds, _LONGEST_SHUTDOWN_SECONDS)
