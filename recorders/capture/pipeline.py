"""Builds and starts the ring and the threads behind it."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
from collections.abc import Mapping

from recorders._threads import THREAD_PREFIX
from recorders._threads.wakeup import Wakeup
from recorders.analysis.timeline.timeline import Header
from recorders.base import Recorder
from recorders.capture import supervisor_link
from recorders.capture.drain_thread import DrainThread
from recorders.capture.history_thread import History
from recorders.capture.journal_thread import JournalThread
from recorders.capture.recorder_threads import Worker
from recorders.capture.ring_writer import RingWriter
from recorders.capture.stack_dumps import Dumper
from recorders.capture.watchdog import gil_patience
from recorders.config.schema import Config
from recorders.job.model import Job
from recorders.journal import format, host, ring_recovery
from recorders.journal.ring import Ring, RingFile, file_prefix
from recorders.journal.stores.local import FILE_MODE, Appender, Directory, is_url, open_store
from recorders.journal.stores.uploader import Uploader

_log = logging.getLogger("recorders")
#: How long to wait for the run's directory before leaving it to the background.
_OPEN_SECONDS = 0.25
_SILENCE_SECONDS = 30.0


class Pipeline:
    """Everything that runs behind one measurement."""

    def __init__(
        self, config: Config, job: Job, run_dir: str, recorders: Mapping[str, Recorder]
    ) -> None:
        self._config, self._run_dir = config, run_dir
        self._opened = False
        self._signpost: str | None = None
        self._store = open_store(run_dir)
        location = self._resolve()
        self._segments = config.segments
        if is_url(run_dir) or config.segments is None:
            self._segments = is_url(run_dir) or host.is_bucket_mount(location)
        header = self._header = self._new_header(job)
        ring = self._new_ring(location)
        supervisor_link.register(header, run_dir)

        bell = Wakeup()
        self.intake = RingWriter(ring, bell.ring)
        counts = self.intake.counts
        counts["memory_ring"] += not self._file
        self.dumper = Dumper(
            gil_patience(config),
            then_exit=config.abort_after_seconds is not None,
            take_over=config.take_faulthandler,
        )
        scribe = JournalThread(
            run_dir,
            header,
            ring,
            counts,
            self._open_journal,
            self._say_behind,
            self.dumper.remove_if_empty,
        )
        history = History(self._store, run_dir, header, self.intake)
        workers = [
            Worker(name, recorder, header, config.interval_seconds, counts, run_dir)
            for name, recorder in recorders.items()
        ]
        self.pump = DrainThread(
            config, header, self.intake, bell, scribe, history, workers, self.dumper, self.release
        )
        values = threading.Thread(
            target=self.intake.late.serve, name=THREAD_PREFIX + "values", daemon=True
        )
        # All start now: some versions of Python refuse to start a thread at exit.
        threads = [scribe.thread, self.pump.thread, values]
        for thread in threads + [worker.thread for worker in workers]:
            thread.start()
        scribe.tried.wait(_OPEN_SECONDS)
        # Last, because it computes, and would make the waits above compete for the interpreter.
        history.thread.start()

    def release(self, saved: bool) -> None:
        """A ring whose records are not all in the journal stays, for the next reader to save."""
        if self._file:
            if saved:
                with contextlib.suppress(OSError):
                    os.unlink(ring_recovery.beside(self._file.path, ring_recovery.SPOOL))
            self._file.release(remove=saved)

    def _resolve(self) -> str:
        """The store's location, asked on another thread: a stalled mount would hang this one."""
        found: list[str] = []
        thread = threading.Thread(
            target=lambda: found.append(self._store.location),
            name=THREAD_PREFIX + "path",
            daemon=True,
        )
        thread.start()
        thread.join(_OPEN_SECONDS)
        return found[0] if found else self._run_dir

    def _new_header(self, job: Job) -> Header:
        config, offset = self._config, host.offset_ns()
        delay = config.drain_seconds + (config.upload_seconds if self._segments else 0)
        return Header(
            id=format.new_id(offset),
            job=job,
            start_ns=time.monotonic_ns(),
            offset_ns=offset,
            clock=host.clock(),
            limits=config.limits,
            rates=config.rates,
            window_seconds=config.window_seconds,
            silence_seconds=_SILENCE_SECONDS + 2 * delay,
            birth=host.birth(os.getpid()),
            ring_dir=os.path.abspath(config.ring_dir),
        )

    def _new_ring(self, location: str) -> Ring:
        header, events = self._header, self._config.ring_events
        label = ring_recovery.ring_label(header, location)
        self._file: RingFile | None = None
        try:
            self._file = RingFile(header.ring_dir, file_prefix(location) + header.id, events, label)
        except Exception as error:
            _log.warning(
                "No ring in %s (%s). Events are kept in memory, so a kill can lose the last "
                "second. Set ring_dir to a tmpfs with room.",
                header.ring_dir,
                error,
            )
        return Ring(self._file.buffer) if self._file else Ring.in_memory(events)

    def _open_journal(self) -> Appender:
        """On the scribe's thread."""
        stem = format.stem_of(self._header)
        journal: Appender
        if self._segments:
            spool = (
                ring_recovery.beside(self._file.path, ring_recovery.SPOOL) if self._file else None
            )
            journal = Uploader(self._store, f"{stem}.journal", spool, self._config.upload_seconds)
            stacks = self._file and ring_recovery.beside(self._file.path, ring_recovery.STACKS)
        else:
            journal = Directory(self._run_dir).appender(f"{stem}.journal", again=self._opened)
            self._opened = True
            stacks = os.path.join(self._run_dir, f"{stem}.stacks")
        if stacks:
            with contextlib.suppress(OSError):
                self.dumper.open(stacks, 0o600 if self._segments else FILE_MODE)
        return journal

    def _say_behind(self, sequence: int | None) -> None:
        """Tells readers on other hosts what the journal lacks. A full disk still takes a name."""
        if not self._segments and (sequence or self._signpost):
            stem = format.stem_of(self._header)
            name = format.behind_name(stem, sequence, time.monotonic_ns()) if sequence else None
            Directory(self._run_dir).replace_empty(self._signpost, name)
            self._signpost = name
