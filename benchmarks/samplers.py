"""What the default samplers cost: CPU time, and room in the journal."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Iterator

from benchmarks.harness import Row, isolated

SAMPLE_SECONDS = 10
#: Samples are timed this far apart, so that the processor's caches are as cold as in a job.
PAUSE_SECONDS = 0.5
SAMPLES = 30
HOURS = 6
SECOND = 10**9
UUID = "GPU-01234567-89ab-cdef-0123-456789abcdef"


def cpu_seconds_a_sample() -> float:
    """Returns the CPU time that the samplers' threads take for one round, in a real job."""
    from recorders import Event, measurement

    def used_seconds() -> float:
        names = ("recorders-sampler", "recorders-disks")
        threads = [thread for thread in threading.enumerate() if thread.name.startswith(names)]
        assert threads
        return sum(time.clock_gettime(time.pthread_getcpuclockid(t.ident or 0)) for t in threads)

    with measurement.initialize(run="samplers", sample_seconds=PAUSE_SECONDS) as running:
        time.sleep(2.5 * PAUSE_SECONDS)
        assert running.summary().readings
        before = used_seconds()
        for step in range(SAMPLES):
            measurement.record(Event.START_STEP, step)
            time.sleep(PAUSE_SECONDS)
        return (used_seconds() - before) / SAMPLES


def journal_size(step_seconds: float, *, has_readings: bool) -> int:
    """Returns the journal of a scripted job in which every reading moves at every sample."""
    from recorders import Event, Job
    from recorders._encoding import NO_STEP, NOTED, RECORD, Batch
    from recorders.analysis.timeline.header import Header
    from recorders.capture.sampler_threads import ReadingWriter
    from recorders.config.schema import Config
    from recorders.journal.writer import FrameWriter
    from recorders.samplers.changes import Priority

    rng = random.Random(0)
    frames = FrameWriter(Header("0-1", Job("run"), 0, 0))
    written: list[dict[str, object]] = []
    readings = ReadingWriter(Config(), lambda details: written.append(dict(details)))
    host = [(name, "") for name in ("process_memory_bytes", "memory_used_bytes")]
    host += [("disk_free_bytes", "/dev/shm"), ("device_memory_bytes", "cuda:0")]
    ratios = [(f"{name}_ratio", "") for name in ("gc", "cpu_wait", "cpu_pressure", "io_pressure")]
    names = ("temperature_celsius", "power_watts", "energy_joules", "clock_mhz")
    gpu = [(f"gpu_{name}", UUID) for name in names]
    size = 0
    sequence = 0
    step = 0
    for second in range(HOURS * 3600):
        records = []
        while step * step_seconds <= second:
            records.append((round(step * step_seconds * SECOND), step, Event.START_STEP.value))
            step += 1
        records.append((second * SECOND, NO_STEP, Event.HEARTBEAT.value))
        if has_readings and second % SAMPLE_SECONDS == 0:
            values = {key: float(rng.randrange(10**10, 2 * 10**10)) for key in host}
            values |= {key: rng.random() for key in ratios}
            readings.add("host", values, second, Priority.ROUTINE)
            values = {key: rng.uniform(50, 700) for key in gpu}
            readings.add("nvidia", values, second, Priority.ROUTINE)
        notes = dict(enumerate(written, sequence))
        records += [(second * SECOND, number, Event.HEARTBEAT.value | NOTED) for number in notes]
        written.clear()
        data = b"".join(RECORD.pack(*record) for record in records)
        size += len(frames.add(Batch(sequence, data, notes=notes)))
        sequence += len(records)
        readings.earn(len(records), 1.0)
    return size


def run() -> Iterator[Row]:
    seconds = isolated(cpu_seconds_a_sample)
    share = seconds / SAMPLE_SECONDS
    yield Row(
        "CPU time of the default samplers",
        f"{share:.3%} of a core ({seconds * 1000:.2f} ms a sample)",
        "under 0.05%",
        share < 0.0005,
    )
    for step_seconds in (0.1, 1, 60):
        plain = journal_size(step_seconds, has_readings=False)
        added = journal_size(step_seconds, has_readings=True) / plain - 1
        yield Row(
            f"readings that always change, in the journal of steps of {step_seconds:g} s",
            f"{added:+.1%}",
            "at most 10%",
            added <= 0.1,
        )
