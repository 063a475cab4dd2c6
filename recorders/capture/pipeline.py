"""Builds and starts the ring and the threads behind it."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from recorders._threads import BackgroundThread
from recorders._threads.background import is_our_thread
from recorders._threads.wakeup import Wakeup
from recorders.analysis.timeline.header import Header
from recorders.base import Recorder
from recorders.capture import live_summary, process_info, supervisor_link
from recorders.capture.clock_thread import ClockThread
from recorders.capture.drain import Drain
from recorders.capture.drain_thread import DrainThread, tick_seconds
from recorders.capture.history_thread import HistoryThread
from recorders.capture.journal_thread import JournalThread
from recorders.capture.live_summary import LiveSummary
from recorders.capture.log_thread import LogThread
from recorders.capture.parts import Parts
from recorders.capture.process_files import ProcessFiles
from recorders.capture.recorder_threads import RecorderThreads
from recorders.capture.ring_writer import RingWriter
from recorders.capture.sampler_threads import SamplerThreads
from recorders.capture.stack_dumps import StackFile
from recorders.capture.stall_log import StallLog
from recorders.capture.watchdog import Watchdog, gil_limits, shortest_limit_seconds
from recorders.config.schema import Config
from recorders.events import Event
from recorders.job.model import Job
from recorders.journal import file_names, host
from recorders.journal.stores import open_store
from recorders.journal.stores.base import Store
from recorders.journal.stores.locations import is_url
from recorders.samplers.base import Sampler

if TYPE_CHECKING:
    from recorders.summary import Summary

#: How long to wait for the run's directory before leaving it to the background.
_OPEN_SECONDS = 0.25
#: A reader takes a process for dead after this long and two flushes without a record.
_SILENCE_SECONDS = 30.0
_HISTORY_WAIT_SECONDS = 2.0


class Pipeline:
    """Everything that runs behind one measurement."""

    def __init__(
        self,
        config: Config,
        job: Job,
        run_dir: str,
        recorders: Mapping[str, Recorder],
        samplers: Mapping[str, Sampler],
    ) -> None:
        self.parts = _build_parts(config, job, run_dir, recorders, samplers)
        self.writer = self.parts.writer
        self._drain_thread = DrainThread(self.parts)
        if recorders:
            live_summary.import_analysis()
        self._start_threads()
        if config.abort_after_seconds is not None and self.parts.stacks.timer is None:
            self.parts.log.warning(
                "On this system abort_after_seconds cannot end a process while native code holds "
                "the GIL. It ends other stalls as usual."
            )

    def summary(self) -> Summary:
        """Returns the summary of everything recorded so far."""
        return self.parts.summary.refresh()

    def add_recorders(self, recorders: Mapping[str, Recorder], interval: float | None) -> None:
        """Starts the recorders whose names are not running yet."""
        live_summary.import_analysis()
        parts = self.parts
        for thread in parts.recorders.add(recorders, parts.files.header.job, interval):
            if not thread.try_start():
                parts.log.warning("The process may start no more threads, so no %s.", thread.name)
        parts.wakeup.notify(None)

    def has_stepped_since(self, mono_ns: int) -> bool:
        """Says whether a step has started or ended since a monotonic time."""
        drain = self.parts.drain
        if drain.lock.acquire(timeout=1):
            try:
                drain.drain()
            finally:
                drain.lock.release()
        return drain.timeline.state.progress > mono_ns

    @property
    def is_running(self) -> bool:
        return self._drain_thread.is_alive()

    def flush(self) -> None:
        """Waits `shutdown_seconds` at most for the journal and the recorders."""
        if self.is_running and not is_our_thread(threading.current_thread()):
            deadline = self.parts.shutdown_deadline()
            history_seconds = min(_HISTORY_WAIT_SECONDS, self.parts.config.shutdown_seconds / 4)
            self.parts.history.wait_for_first_try(history_seconds)
            self._drain_thread.flush(deadline)

    def stop(self) -> None:
        """Stops every thread, and waits `shutdown_seconds` at most."""
        deadline = self.parts.shutdown_deadline()
        self._drain_thread.stop(deadline)
        self.parts.stacks.stop()
        if self._drain_thread.ident is None:
            self._drain_thread.run()
        # A recorder that asks for the shutdown must return before it can be closed.
        elif not is_our_thread(threading.current_thread()):
            self._drain_thread.join_until(deadline)

    def forget_in_child(self) -> None:
        """Lets go of a forked child's copy, which has no threads and shares the parent's ring."""
        self.parts.stacks.forget_in_child()
        self.parts.files.release_ring(is_saved=False)

    def _start_threads(self) -> None:
        """Starts them all now, since some versions of Python refuse to at exit.

        The most needed go first, in case the process is near its limit on threads.
        """
        parts = self.parts
        threads = [parts.journal, self._drain_thread, parts.log, parts.clock, parts.writer.tensors]
        refused = [t.name for t in (*threads, *parts.recorders.threads) if not t.try_start()]
        if parts.journal.ident is not None:
            parts.journal.has_tried.wait(_OPEN_SECONDS)
        # Without the clock thread, nothing would be sure to reset the timer.
        if parts.clock.ident is None or not parts.stacks.start_timer():
            refused.append("recorders-gil-timer")
        # Late, because it computes, and would make the waits above compete for the interpreter.
        if not parts.history.try_start():
            refused.append(parts.history.name)
        refused += [thread.name for thread in parts.samplers.threads if not thread.try_start()]
        if refused:
            message = (
                f"The process may start no more threads, so it runs without {', '.join(refused)}. "
                "Raise its limit (ulimit -u, or the pod's limit on pids)."
            )
            parts.log.warning("%s", message)
            parts.writer.note(Event.WARNING, {"message": message})


def _build_parts(
    config: Config,
    job: Job,
    run_dir: str,
    recorders: Mapping[str, Recorder],
    samplers: Mapping[str, Sampler],
) -> Parts:
    log = LogThread()
    wakeup = Wakeup()
    stacks = StackFile(*gil_limits(config), take_faulthandler=config.take_faulthandler)
    files = _create_files(config, job, run_dir, stacks, log)
    header = files.header
    supervisor_link.register(header, run_dir)

    writer = RingWriter(files.ring, wakeup.notify)
    if files.is_ring_in_memory:
        writer.counts["memory_ring"] += 1
    journal = JournalThread(files, writer.counts, log)
    history = HistoryThread(files, writer, log)
    clock = ClockThread(tick_seconds(config), shortest_limit_seconds(config), stacks.reset_timer)
    recorder_threads = RecorderThreads(
        recorders,
        job,
        interval_seconds=config.interval_seconds,
        counts=writer.counts,
        run_dir=run_dir,
        offset_ns=header.offset_ns,
        warn=log.warning,
    )
    drain = Drain(
        header=header,
        interval_seconds=config.drain_seconds,
        writer=writer,
        journal=journal,
        recorders=recorder_threads,
        log=log,
    )
    return Parts(
        config=config,
        wakeup=wakeup,
        writer=writer,
        drain=drain,
        summary=LiveSummary(drain, history),
        watchdog=Watchdog(config, drain.timeline, writer, clock, StallLog(job, writer, log)),
        files=files,
        stacks=stacks,
        journal=journal,
        history=history,
        recorders=recorder_threads,
        samplers=SamplerThreads(samplers, config, writer, log.warning),
        clock=clock,
        log=log,
    )


def _create_files(
    config: Config, job: Job, run_dir: str, stacks: StackFile, log: LogThread
) -> ProcessFiles:
    store = open_store(run_dir)
    location = _resolve_location(store, run_dir)
    uses_segments = config.segments
    if uses_segments is None or is_url(run_dir):
        uses_segments = is_url(run_dir) or host.is_bucket_mount(location)
    flush_seconds = config.drain_seconds
    if uses_segments:
        flush_seconds += config.upload_seconds
    return ProcessFiles(
        config=config,
        header=_new_header(config, job, flush_seconds),
        run_dir=run_dir,
        store=store,
        location=location,
        uses_segments=uses_segments,
        stacks=stacks,
        log=log,
    )


def _resolve_location(store: Store, run_dir: str) -> str:
    """Asks for the store's location on another thread, since a stalled mount would hang this."""
    found: list[str] = []
    thread = BackgroundThread("path", lambda: found.append(store.location))
    thread.try_start()
    thread.join(_OPEN_SECONDS)
    return found[0] if found else run_dir


def _new_header(config: Config, job: Job, flush_seconds: float) -> Header:
    offset_ns = host.offset_ns()
    return Header(
        id=file_names.new_id(offset_ns),
        job=job,
        start_ns=time.monotonic_ns(),
        offset_ns=offset_ns,
        clock=host.clock(),
        limits=config.limits,
        rates=config.rates,
        window_seconds=config.window_seconds,
        silence_seconds=_SILENCE_SECONDS + 2 * flush_seconds,
        birth=host.process_start_id(os.getpid()),
        ring_dir=os.path.abspath(config.ring_dir),
        flush_seconds=flush_seconds,
        process_age_seconds=process_info.age_seconds(),
        root_cause_rules=config.root_cause_rules,
    )
