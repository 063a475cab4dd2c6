"""What training code calls. It names events, and knows no cloud.

measurement.initialize(recorder_type="gcp:gcp", run="llama-7b")
measurement.record(Event.START_STEP, step)
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any

from recorders._threads import THREAD_PREFIX
from recorders.capture import ring_writer
from recorders.capture.blocks import call, phase, section
from recorders.capture.drain_thread import blank_summary
from recorders.capture.exceptions import record_failure, record_signal
from recorders.capture.exit_hooks import Exits
from recorders.capture.pipeline import Pipeline
from recorders.capture.ring_writer import record, record_at
from recorders.capture.stack_dumps import Dumper
from recorders.config.load import load_config
from recorders.config.schema import Config, check_run_name
from recorders.events import Event
from recorders.job.identity import identify
from recorders.job.model import Job
from recorders.journal import host
from recorders.journal.stores.local import run_location
from recorders.registry import create_recorders
from recorders.summary import Summary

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

_current: Measurement | None = None
_launched = False
_follows_forks = False


class Measurement:
    """A running measurement. As a context manager it records the job's start, end and outcome."""

    def __init__(self, config: Config, job: Job, recorders: Mapping[str, Recorder]) -> None:
        self.config, self.job = config, job
        #: `DIR/RUN`, as `recorders report` takes it.
        self.run_dir = run_location(config.dir, job.run)
        self._over = self._forked = False
        self._capture = Pipeline(config, job, self.run_dir, recorders)
        self._pump = self._capture.pump
        self._exits = Exits(
            self.shutdown, self._pump.stepped_since, handle_sigterm=config.handle_sigterm
        )
        self._capture.intake.on_job_event = self._on_job_event

    def summary(self) -> Summary:
        """The state so far. In the leader it covers the earlier attempts too."""
        # A forked child shares the parent's ring, and has a copy of its locks.
        return blank_summary(self.job) if self._forked else self._pump.summary()

    def shutdown(self) -> None:
        """Ends the job if it is open, and waits `shutdown_seconds` at most for the recorders."""
        global _current
        if self._over:
            return
        self._over = True
        self._exits.note_current_exception()
        if _current is self:
            _current = None
            ring_writer.attach(None)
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

    def _leave_to_parent(self) -> None:
        self._over = self._forked = True
        self._exits.remove()
        self._capture.dumper.stop(forked=True)
        self._capture.release(False)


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
    ring_writer.attach(measurement._capture.intake)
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
    from recorders.config import absl_flags

    absl_flags.define_flags(flag_values)


_forking: list[Dumper] = []


def _before_fork() -> None:
    if measurement := _current:
        measurement._capture.dumper.before_fork()
        _forking.append(measurement._capture.dumper)


def _after_fork() -> None:
    if _forking:
        _forking.pop().after_fork()


def _in_child() -> None:
    global _current
    _forking.clear()
    ring_writer.attach(None)
    if _current:
        measurement, _current = _current, None
        measurement._leave_to_parent()
