"""What training code calls. It names events, and knows no cloud.

measurement.initialize(recorder_type="gcp:gcp", run="llama-7b")
measurement.record(Event.START_STEP, step)
"""

from __future__ import annotations

import logging
import os
import queue
import threading
import time
from types import TracebackType
from typing import TYPE_CHECKING, Any

from recorders.analysis.summary import Summary
from recorders.analysis.timeline import Header
from recorders.capture import host, intake, salvage
from recorders.capture.exits import Exits
from recorders.capture.failures import record_failure, record_signal
from recorders.capture.history import History
from recorders.capture.intake import Intake, record, record_at
from recorders.capture.pump import Pump
from recorders.capture.ring import Ring, RingFile, file_prefix
from recorders.capture.scribe import Scribe
from recorders.capture.spans import call, phase, section
from recorders.capture.stacks import THREAD_PREFIX, Dumper
from recorders.capture.watchdog import gil_patience
from recorders.capture.workers import Worker
from recorders.config import Config, check_run_name
from recorders.events import Event
from recorders.job.identity import identify
from recorders.job.model import Job
from recorders.journal import format
from recorders.journal.store import FILE_MODE, open_store
from recorders.registry import create_recorders
from recorders.sources import load_config

if TYPE_CHECKING:
    from absl.flags import FlagValues

    from recorders.base import Recorder

__all__ = [
    "Event",
    "Measurement",
    "call",
    "current",
    "define_flags",
    "initialize",
    "phase",
    "record",
    "record_at",
    "record_failure",
    "record_signal",
    "section",
    "shutdown",
]

_log = logging.getLogger("recorders")
#: How long `initialize` waits for the run's directory before it leaves that to the background.
_OPEN_SECONDS = 0.25
_SILENCE_SECONDS = 30.0

_current: Measurement | None = None
_launched = False
_follows_forks = False


class Measurement:
    """A running measurement. As a context manager it records the job's start, end and outcome."""

    def __init__(self, config: Config, job: Job, recorders: dict[str, Recorder]) -> None:
        self.config, self.job = config, job
        #: `DIR/RUN`, as `recorders report` takes it.
        self.run_dir = f"{config.dir.rstrip('/')}/{job.run}"
        if "://" not in self.run_dir:
            self.run_dir = os.path.abspath(os.path.expanduser(os.path.join(config.dir, job.run)))
        store = open_store(self.run_dir)
        offset = host.offset_ns()
        header = Header(
            format.new_id(offset),
            job,
            time.monotonic_ns(),
            offset,
            host.clock(),
            config.limits,
            config.rates,
            config.window_seconds,
            _SILENCE_SECONDS + 2 * config.drain_seconds,
            host.birth(os.getpid()),
            os.path.abspath(config.ring_dir),
        )
        location = _soon(lambda: store.location) or self.run_dir
        data = Ring.blank(config.ring_events, salvage.ring_label(header, location))
        wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._file: RingFile | None = None
        try:
            self._file = RingFile(header.ring_dir, file_prefix(location) + header.id, data)
        except Exception as error:
            _log.warning(
                "No ring in %s (%s). Events are kept in memory, so a kill can lose the last "
                "second. Set ring_dir to a tmpfs with room.",
                config.ring_dir,
                error,
            )
        ring = Ring(self._file.buffer if self._file else data)
        self._intake = Intake(ring, wakes.put)
        counts = self._intake.counts
        counts["memory_ring"] += not self._file
        self._dumper = Dumper(
            gil_patience(config),
            then_exit=config.abort_after_seconds is not None,
            take_over=config.take_faulthandler,
        )

        def open_stacks() -> None:
            if path := store.local_path(f"{format.stem_of(header)}.stacks"):
                self._dumper.open(path, FILE_MODE)
            elif self._file:
                self._dumper.open(salvage.stacks_beside(self._file.path), 0o600)

        scribe = Scribe(
            store,
            self.run_dir,
            header,
            ring,
            counts,
            opened=open_stacks,
            closed=self._dumper.remove_if_empty,
        )
        history = History(store, self.run_dir, header, header.ring_dir, self._intake)
        workers = [
            Worker(name, recorder, header, config.interval_seconds, counts, self.run_dir)
            for name, recorder in recorders.items()
        ]
        self._pump = Pump(
            config,
            header,
            self._intake,
            wakes,
            scribe,
            history,
            workers,
            self._dumper,
            self._release,
        )
        # All threads start now: some versions of Python refuse to start one at exit.
        threading.Thread(
            target=self._intake.late.serve, name=THREAD_PREFIX + "values", daemon=True
        ).start()
        for part in (scribe, *workers, self._pump, history):
            part.thread.start()
        self._exits = Exits(
            self.shutdown, self._pump.stepped_since, handle_sigterm=config.handle_sigterm
        )
        self._intake.on_job_event = self._on_job_event
        self._over = False
        scribe.tried.wait(_OPEN_SECONDS)

    def summary(self) -> Summary:
        """The state so far. In the leader it covers the earlier attempts too."""
        return self._pump.summary()

    def shutdown(self) -> None:
        """Ends the job if it is open, and waits `shutdown_seconds` at most for the recorders."""
        global _current
        if self._over:
            return
        self._over = True
        self._exits.note_current_exception()
        if _current is self:
            _current = None
            intake.attach(None)
        self._exits.remove()
        deadline = time.monotonic() + self.config.shutdown_seconds
        self._pump.stop(deadline)
        if threading.current_thread().name.startswith(THREAD_PREFIX):
            return  # A recorder asked for it, and must return before it can be closed.
        self._pump.thread.join(max(0.0, deadline - time.monotonic()))

    def __enter__(self) -> Measurement:
        if _current is self:
            record(Event.START_JOB)
        return self

    def __exit__(
        self, kind: object, exception: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if _current is self:
            if exception is not None:
                record_failure(exception)
            self.shutdown()

    def _on_job_event(self, event: Event) -> None:
        if event is Event.START_JOB:
            self._exits.job_started()
        else:
            self._exits.note_current_exception()

    def _release(self, saved: bool) -> None:
        # A ring whose records are not all in the journal stays, for the next reader to save.
        if self._file:
            self._file.release(remove=saved)

    def _leave_to_parent(self) -> None:
        self._over = True
        self._exits.remove()
        self._dumper.stop(forked=True)
        self._release(False)


def _soon(question: Any) -> str | None:
    """Asks on another thread, since a stalled file system would hang this one."""
    answers: list[str] = []
    thread = threading.Thread(
        target=lambda: answers.append(question()), name=THREAD_PREFIX + "path", daemon=True
    )
    thread.start()
    thread.join(_OPEN_SECONDS)
    return answers[0] if answers else None


def initialize(config: Any = None, /, **keys: Any) -> Measurement:
    """Starts measuring this process, after shutting down an earlier measurement.

    `config` is a mapping, an object with a `recorder_type` attribute, absl `FlagValues`, or the
    path of a TOML, YAML or JSON file. docs/configuration.md lists the keys.

    Raises `ConfigError` for a bad configuration. After this returns, nothing raises or blocks.
    """
    global _current, _launched, _follows_forks
    if "config" in keys and config is None:
        config = keys.pop("config")
    settings = load_config(config, keys, os.environ)
    job = identify(settings, os.environ)
    check_run_name(job.run)
    recorders = create_recorders(settings)
    shutdown()
    _current = measurement = Measurement(settings, job, recorders)
    intake.attach(measurement._intake)
    if not _follows_forks:
        _follows_forks = True
        os.register_at_fork(
            before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child
        )
    if not _launched and (launched := host.launch_time(os.environ)) is not None:
        record_at(launched, Event.LAUNCH)
    _launched = True
    return measurement


def current() -> Measurement | None:
    """The running measurement. A forked child has none until it calls `initialize` itself."""
    return _current


def shutdown() -> None:
    """Ends the running measurement, if there is one. It also runs at exit."""
    if _current:
        _current.shutdown()


def define_flags(flag_values: FlagValues | None = None) -> None:
    """Defines absl's `--recorder_type` and `--recorder_spec`. Calling it twice is harmless."""
    from recorders import flags

    flags.define_flags(flag_values)


_forking: list[Dumper] = []


def _before_fork() -> None:
    if measurement := _current:
        measurement._dumper.before_fork()
        _forking.append(measurement._dumper)


def _after_fork() -> None:
    if _forking:
        _forking.pop().after_fork()


def _in_child() -> None:
    global _current
    _forking.clear()
    intake.attach(None)
    if _current:
        measurement, _current = _current, None
        measurement._leave_to_parent()
