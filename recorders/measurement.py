"""What training code calls. It names events, and knows no cloud.

measurement.initialize(recorder_type="gcp:gcp", run="llama-7b")
measurement.record(Event.START_STEP, step)
"""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any

from recorders import summary as summary_types
from recorders._threads import BackgroundThread
from recorders.capture import hot_path, ring_writer
from recorders.capture.blocks import call, phase, section
from recorders.capture.exceptions import record_failure, record_signal
from recorders.capture.exit_hooks import ExitHooks
from recorders.capture.hot_path import record, record_at
from recorders.capture.live_summary import blank_summary
from recorders.capture.pipeline import Pipeline
from recorders.capture.ring_writer import SpanObserver, record_progress
from recorders.config.load import load_config
from recorders.config.schema import Config
from recorders.events import Event
from recorders.job.identity import identify
from recorders.job.model import Job
from recorders.job.run_name import check_run_name
from recorders.journal import host
from recorders.journal.stores.locations import run_location
from recorders.registry import create_recorders
from recorders.samplers.registry import create_samplers

if TYPE_CHECKING:
    from absl.flags import FlagValues

    from recorders.base import Recorder
    from recorders.samplers.base import Sampler

__all__ = [
    "BackgroundThread",
    "Event",
    "Measurement",
    "SpanObserver",
    "call",
    "current",
    "define_flags",
    "initialize",
    "locate_run",
    "phase",
    "record",
    "record_at",
    "record_failure",
    "record_progress",
    "record_signal",
    "section",
    "shutdown",
]

_current: Measurement | None = None
#: The latest measurement, running or not. None before the first.
_latest: weakref.ref[Measurement] | None = None


class Measurement:
    """A running measurement. As a context manager it records the job's start, end and outcome."""

    def __init__(
        self,
        config: Config,
        job: Job,
        recorders: Mapping[str, Recorder],
        samplers: Mapping[str, Sampler] | None = None,
    ) -> None:
        self.config = config
        self.job = job
        #: `DIR/RUN`, as `recorders report` takes it.
        self.run_dir = run_location(config.dir, job.run)
        self._is_over = False
        self._has_stopped = False
        pipeline = Pipeline(config, job, self.run_dir, recorders, samplers or {})
        #: None once all that is left is the final summary.
        self._pipeline: Pipeline | None = pipeline
        self._final_summary: summary_types.Summary | None = None
        self._exit_hooks: ExitHooks | None = ExitHooks(
            self.shutdown, pipeline.has_stepped_since, handle_sigterm=config.handle_sigterm
        )
        pipeline.writer.on_job_event = self._on_job_event

    @property
    def observer(self) -> SpanObserver | None:
        """The trainer hook that sees phases and sections. There is one at most, until shutdown."""
        return self._pipeline.writer.observer if self._pipeline else None

    @observer.setter
    def observer(self, observer: SpanObserver | None) -> None:
        if self._pipeline and _current is self:
            self._pipeline.writer.observer = observer
            hot_path.expect_observer()

    def summary(self) -> summary_types.Summary:
        """Returns the state so far. In the leader it covers the earlier attempts too."""
        pipeline = self._pipeline
        if pipeline:
            return pipeline.summary()
        return self._final_summary or blank_summary(self.job)

    def add_recorders(
        self, recorder_type: Any, recorder_spec: Any = None, interval_seconds: float | None = None
    ) -> None:
        """Starts further recorders. They get the whole summary, and the events from about now on.

        Args:
            recorder_type: As for `initialize`. A recorder that is running already is left alone.
            recorder_spec: Their options, as for `initialize`.
            interval_seconds: The time between their exports. By default, the config's.

        Raises:
            ConfigError: A name or an option is not valid.
        """
        keys = {
            "recorder_type": recorder_type,
            "recorder_spec": recorder_spec,
            "interval_seconds": interval_seconds or self.config.interval_seconds,
        }
        settings = load_config(None, keys, {})
        recorders = create_recorders(settings)
        if self._pipeline and not self._is_over:
            self._pipeline.add_recorders(recorders, settings.interval_seconds)

    def flush(self) -> None:
        """Waits until the journal and every recorder have had all that is recorded so far.

        It waits `shutdown_seconds` at most, and the measurement goes on.
        """
        if self._pipeline and not self._is_over:
            self._pipeline.flush()

    def shutdown(self) -> None:
        """Ends the job if it is open, and waits `shutdown_seconds` at most for the recorders."""
        global _current
        pipeline = self._pipeline
        if self._is_over or not pipeline:
            return
        self._is_over = True
        try:
            if self._exit_hooks:
                self._exit_hooks.record_current_exception()
            pipeline.writer.announce_ending(failed=False)
        finally:
            pipeline.writer.forget_callbacks()
            if _current is self:
                _current = None
                ring_writer.attach(None)
            self._remove_exit_hooks()
            pipeline.stop()
            self._has_stopped = not pipeline.is_running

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
        if not self._exit_hooks:
            return
        if event is Event.START_JOB:
            self._exit_hooks.job_started()
        else:
            self._exit_hooks.record_current_exception()

    def _remove_exit_hooks(self) -> None:
        if self._exit_hooks:
            self._exit_hooks.remove()
            self._exit_hooks = None

    def _keep_only_summary(self) -> None:
        """Lets go of the timelines, so that a sweep may keep all its finished measurements."""
        if self._pipeline and self._has_stopped:
            with contextlib.suppress(Exception):
                self._final_summary = self._pipeline.summary()
                self._pipeline = None

    def _forget_in_child(self) -> None:
        pipeline = self._pipeline
        self._is_over = True
        self._pipeline = None
        self._remove_exit_hooks()
        if pipeline:
            pipeline.forget_in_child()


def initialize(config: Any = None, /, **keys: Any) -> Measurement:
    """Starts measuring this process, after shutting down an earlier measurement.

    After this returns, nothing raises into training or blocks it.

    Args:
        config: A mapping, an object with a `recorder_type` attribute, absl `FlagValues`, or the
            path of a TOML, YAML or JSON file.
        **keys: Config keys, which win over `config`. docs/configuration.md lists them.

    Raises:
        ConfigError: The configuration is bad. The message names the key and the fix.
    """
    global _current, _latest
    if "config" in keys and config is None:
        config = keys.pop("config")
    settings, job = _configure(config, keys)
    recorders = create_recorders(settings)
    samplers = create_samplers(settings, job)
    shutdown()
    is_first = _latest is None
    if _latest and (previous := _latest()):
        previous._keep_only_summary()
    measurement = Measurement(settings, job, recorders, samplers)
    assert measurement._pipeline
    _current = measurement
    _latest = weakref.ref(measurement)
    ring_writer.attach(measurement._pipeline.writer)
    if is_first:
        # A strong reference would keep our modules alive until Python, as it exits, sets their
        # globals to None, under finalizers that still call them.
        os.register_at_fork(after_in_child=weakref.proxy(_forget_in_child))
        if (launched_mono_ns := host.launch_time(os.environ)) is not None:
            record_at(launched_mono_ns, Event.LAUNCH)
    return measurement


def locate_run(config: Any = None, /, **keys: Any) -> str:
    """Returns the `DIR/RUN` that `initialize` would record into, without starting anything.

    Args:
        config: As for `initialize`.
        **keys: As for `initialize`.

    Raises:
        ConfigError: The configuration is bad.
    """
    settings, job = _configure(config, keys)
    return run_location(settings.dir, job.run)


def _configure(config: Any, keys: Mapping[str, Any]) -> tuple[Config, Job]:
    settings = load_config(config, keys, os.environ)
    job = identify(settings, os.environ)
    check_run_name(job.run)
    return settings, job


def current() -> Measurement | None:
    """Returns the running measurement. A forked child has none until it calls `initialize`."""
    return _current


def shutdown() -> None:
    """Ends the running measurement, if there is one. It also runs at exit."""
    if _current:
        _current.shutdown()


def define_flags(flag_values: FlagValues | None = None) -> None:
    """Defines absl's `--recorder_type` and `--recorder_spec`. Calling it twice is harmless.

    Args:
        flag_values: Where to define them. The default is `absl.flags.FLAGS`.
    """
    from recorders.config import absl_flags

    absl_flags.define_flags(flag_values)


def _forget_in_child() -> None:
    global _current
    _current = None
    ring_writer.attach(None)
    # That includes one which another thread was shutting down.
    measurement = _latest() if _latest else None
    if measurement and not measurement._has_stopped:
        measurement._forget_in_child()
