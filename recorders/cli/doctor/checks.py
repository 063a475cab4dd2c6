"""The checks of `recorders doctor`. None leaves a mark on a real run."""

from __future__ import annotations

import importlib
import os
import shutil
import tempfile
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from recorders._threads.deadline import start_with_deadline
from recorders.base import DoctorCheck, Recorder, Update
from recorders.capture import hot_path
from recorders.config.schema import Config
from recorders.errors import ConfigError, RecordersError
from recorders.job.model import Job
from recorders.journal import ring_space
from recorders.journal.stores.locations import local_path
from recorders.registry import create_recorders, importing_sdk
from recorders.samplers.base import Sampler
from recorders.samplers.registry import create_samplers
from recorders.samplers.trial import start_sampler_trial
from recorders.summary import Finding
from recorders.testing.sample_updates import sample_updates, start_trial

#: A function that waits for a check, and describes its success or raises.
Result = Callable[[], str]

#: For a recorder that does not say which of its counters mean failure.
_FAILURE_WORDS = ("error", "fail", "refused")


def start_checks(
    config: Config, job: Job, scratch: str, seconds: float
) -> Iterator[tuple[str, Result]]:
    """Starts each check on its own thread, and gives a function that waits for its result."""
    if path := local_path(config.dir):
        yield "dir", start_with_deadline(partial(_check_dir, path, "dir"), seconds)
    else:
        yield "dir", start_with_deadline(partial(_check_store, config.dir), seconds)
    yield "ring_dir", start_with_deadline(partial(_check_ring_dir, config), seconds)
    yield "writer", _describe_writer
    yield from _start_sampler_checks(config, job, seconds)
    try:
        recorders = create_recorders(config)
        spec = dict(config.recorder_spec)
        for name, recorder in recorders.items():
            for option, directory in recorder.doctor_check().directories.items():
                for key in filter(spec.get, (option, f"{name}.{option}")):
                    yield key, start_with_deadline(partial(_check_dir, directory, key), seconds)
                    spec[key] = scratch
        if spec != config.recorder_spec:
            recorders = create_recorders(replace(config, recorder_spec=spec))
    except ConfigError as error:
        yield "recorder_type", partial(_raise, error)
        return
    run = f"doctor-{uuid.uuid4().hex[:8]}"
    trial = Job(run, role=job.role, host=job.host, pid=job.pid, metadata=job.metadata)
    for name, recorder in recorders.items():
        if module := recorder.doctor_check().import_only:
            yield name, start_with_deadline(partial(_check_sdk, name, module), seconds)
        else:
            yield name, _try_recorder(recorder, trial, scratch, seconds)


def _start_sampler_checks(config: Config, job: Job, seconds: float) -> Iterator[tuple[str, Result]]:
    try:
        samplers = create_samplers(config, replace(job, local_rank=0))
    except ConfigError as error:
        yield "sampler_type", partial(_raise, error)
        return
    for name, sampler in samplers.items():
        yield f"sampler {name}", _try_sampler(sampler, seconds)


def _try_sampler(sampler: Sampler, seconds: float) -> Result:
    sampler.prepare_for_doctor()
    wait = start_sampler_trial(sampler, 2, seconds)

    def result() -> str:
        names = list(dict.fromkeys(reading.name for reading in wait()[-1]))
        return f"read {', '.join(names)}" if names else "it ran, and had nothing to read here"

    return result


def _check_sdk(name: str, module: str) -> str:
    with importing_sdk(name):
        importlib.import_module(module)
    return "its SDK imports; nothing was sent, as it writes only into a run that you open"


def _raise(error: Exception) -> str:
    raise error


def _try_recorder(recorder: Recorder, job: Job, scratch: str, seconds: float) -> Result:
    problems: Counter[str] = Counter()
    check = recorder.doctor_check()
    findings = []
    if check.finding_kind:
        message = "This is a test by `recorders doctor`. Nothing crashed."
        findings.append(Finding(check.finding_kind, job.run, message))

    def count(name: str, amount: int) -> None:
        problems[name] += amount

    updates: list[Update] = [
        replace(update, count=count, run_dir=scratch)
        for update in sample_updates(job, findings=tuple(findings))
    ]
    wait = start_trial(recorder, updates, seconds)

    def result() -> str:
        wait()
        counted = ", ".join(f"{amount} {name}" for name, amount in (+problems).items())
        if any(_is_failure(counter, check) for counter in +problems):
            raise RecordersError(f"It counted {counted}. See its warnings above.")
        return f"took the test run {job.run}" + (f", and counted {counted}" if counted else "")

    return result


def _is_failure(counter: str, check: DoctorCheck) -> bool:
    if check.failure_counters is None:
        return any(word in counter for word in _FAILURE_WORDS)
    return counter in check.failure_counters


def _check_dir(directory: str, key: str) -> str:
    existing = os.path.abspath(directory)
    while not os.path.lexists(existing):
        existing = os.path.dirname(existing)
    _write_in(existing, key)
    return f"{os.path.abspath(directory)} can be written; {_free_mib(existing):,.0f} MiB free"


def _check_store(url: str) -> str:
    from recorders.journal.stores.bucket import Bucket

    bucket = Bucket(url)
    probe = f".doctor-{uuid.uuid4().hex[:8]}"
    try:
        bucket.create(probe, b"test")
        bucket.read(probe, 0, 4)
        bucket.files(probe)
        bucket.delete(probe)
    except OSError as error:
        raise RecordersError(
            f"{bucket.location} cannot be used: {error}. Check that the bucket exists, and that "
            "your credentials may create, read, list and delete its objects."
        ) from None
    return f"an object was written to {bucket.location}, read and removed"


def _check_ring_dir(config: Config) -> str:
    consequence = "Until then the ring is in memory, and a killed process loses its last second."
    try:
        _write_in(config.ring_dir, "ring_dir")
    except RecordersError as error:
        raise RecordersError(f"{error} {consequence}") from None
    free = _free_mib(config.ring_dir)
    allowed = ring_space.budget_bytes(config.ring_dir) - ring_space.used_bytes(config.ring_dir)
    room = max(0.0, min(free, allowed / 2**20))
    sizes = [size / 2**20 for size in ring_space.ring_sizes(config.ring_dir, config.ring_events)]
    if room < sizes[-1]:
        raise RecordersError(
            f"{config.ring_dir} has {room:,.2f} MiB left for rings, which take a tenth of it at "
            f"most, and each process needs {sizes[-1]:,.2f}. Enlarge it. {consequence}"
        )
    size = next(size for size in sizes if size <= room)
    return f"{config.ring_dir} can be written; {free:,.0f} MiB free; a ring takes {size:,.2f} MiB"


def _describe_writer() -> str:
    if hot_path.python_reason is None:
        return "C, since the extension is built"
    text = f"Python, which is slower, since {hot_path.python_reason}"
    if hot_path.is_python_forced(os.environ):
        return text
    return (
        f"{text}. For the C writer, install a C compiler and Python's headers, and then "
        "install recorders again with pip's --force-reinstall --no-deps --no-cache-dir"
    )


def _write_in(directory: str, key: str) -> None:
    try:
        with tempfile.NamedTemporaryFile(dir=directory, prefix=".doctor-", buffering=0) as file:
            file.write(b"test")
    except OSError as error:
        raise RecordersError(
            f"{directory} cannot be written: {error.strerror}. Set {key} to a directory that can."
        ) from None


def _free_mib(directory: str) -> float:
    return shutil.disk_usage(directory).free / 2**20
