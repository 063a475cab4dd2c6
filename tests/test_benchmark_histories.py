"""The journals that the benchmarks generate are like those that a real process writes."""

import dataclasses
from pathlib import Path

import pytest

from recorders import Event
from recorders._encoding import CODE_MASK, RECORD
from recorders.journal import digest, format
from tests.support import python

pytestmark = pytest.mark.slow

REAL = """
import os, time
os.environ.update(RANK="1", WORLD_SIZE="2", LOCAL_RANK="1")
from recorders import Event, measurement
with measurement.initialize(run="real", drain_seconds=0.05, sample_seconds=0.05):
    for step in range(400):
        with measurement.phase("data_loading"):
            pass
        measurement.record(Event.START_STEP, step)
        with measurement.section("sync"):
            time.sleep(0.004)
        measurement.record(Event.END_STEP, step)
"""
GENERATED = f"""
import pathlib, sys
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from benchmarks import histories
histories.wide_run(pathlib.Path("runs/generated"), 2, 400, 1)
"""


def shape_of(run):
    """Return what a reader's work depends on, apart from the numbers."""
    (path,) = Path("runs", run).glob("trainer.1.*.journal")
    first, *middle, last = format.frames(path.read_bytes())
    header = format.decode_header(first.payload, run)
    batches = [format.decode_batch(f.payload) for f in middle if f.kind == format.BATCH]
    codes = [tag & CODE_MASK for batch in batches for *_, tag in RECORD.iter_unpack(batch.records)]
    trailer = format.decode_rollup_and_trailer(last.payload)[2]
    return {
        "header": {name for name, value in dataclasses.asdict(header).items() if value},
        "events": [code for code in codes if code != Event.HEARTBEAT.value],
        "has_heartbeats": Event.HEARTBEAT.value in codes,
        "has_readings": any("readings" in note for b in batches for note in b.notes.values()),
        "last_frame": last.kind,
        "ends_with_digest": len(trailer) > len(digest.ELSEWHERE),
    }


def test_a_generated_journal_has_the_shape_of_a_real_one():
    python(REAL)
    python(GENERATED)
    real = shape_of("real")
    generated = shape_of("generated")
    # A real process's age is known only on Linux, and generated times are on the epoch's clock.
    real["header"] -= {"process_age_seconds", "offset_ns"}
    assert generated == real
    assert real["ends_with_digest"] and real["has_readings"]
