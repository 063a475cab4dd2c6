"""Decides which job a call is recorded in. A process measures one job at a time."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable

from recorders import ConfigError
from trainer_hooks.ml_goodput._job import Moment, RecordedJob

_log = logging.getLogger("recorders")
_lock = threading.RLock()
_latest: RecordedJob | None = None
#: The process that began `_latest`. Its forked children, such as loaders' workers, record nothing.
_latest_pid = 0
#: By job name and purpose: what to do once that job has begun.
_deferred: dict[tuple[str, str], Callable[[RecordedJob], object]] = {}
_warned_names: set[str] = set()


def begin_job(name: str, moment: Moment) -> RecordedJob:
    """Returns the running job of that name, after ending any other. Raises ConfigError."""
    global _latest, _latest_pid
    with _lock:
        if job := running_job(name):
            return job
        if _latest:
            _latest.leave()
        job = RecordedJob(name)
        job.join(moment)
        _latest = job
        _latest_pid = os.getpid()
        for key in [key for key in _deferred if key[0] == name]:
            _deferred.pop(key)(job)
        return job


def job_for_event(name: str, moment: Moment) -> RecordedJob | None:
    """Returns the job that an event belongs to, and begins it if that disturbs no other."""
    if job := running_job(name):
        return job
    if _latest and _latest_pid != os.getpid():
        return None
    other = running_job()
    if other and not other.has_ended:
        _warn_once(name, f"A process measures one job at a time, and {other.name!r} is running.")
        return None
    try:
        return begin_job(name, moment)
    except ConfigError as error:
        _warn_once(name, str(error))
        return None


def running_job(name: str | None = None) -> RecordedJob | None:
    """Returns the job that this process is recording, if there is one and it has that name."""
    job = _latest
    return job if job and job.is_active and name in (None, job.name) else None


def when_running(name: str, purpose: str, action: Callable[[RecordedJob], object]) -> None:
    """Calls `action` now, or once that job begins. Of those with one purpose, the last is kept."""
    with _lock:
        if job := running_job(name):
            action(job)
        else:
            _deferred[name, purpose] = action


def cancel(name: str, purpose: str) -> bool:
    """Forgets an action of `when_running`, and says whether it was still waiting."""
    return _deferred.pop((name, purpose), None) is not None


def _warn_once(name: str, cause: str) -> None:
    if name not in _warned_names:
        _warned_names.add(name)
        _log.warning("The events of the job %r are not recorded. %s", name, cause)


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
