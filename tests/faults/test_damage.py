"""A journal that is cut or damaged at any byte gives every intact record, and names the damage."""

import itertools
import json
from pathlib import Path

import pytest

import recorders
from recorders import Event, JournalError, measurement
from recorders.journal import format
from tests.faults.jobs import started_steps
from tests.support import cli
from tests.support.journals import frames_of, header, name_of, read, story

NAME = name_of(header())
FRAMES = frames_of(header(), story(steps=6))
WHOLE = b"".join(FRAMES)
STARTS = [0, *itertools.accumulate(map(len, FRAMES))]


def records_in(run):
    found = (entry for _, entry in run.entries() if entry.event not in (Event.GAP, Event.HEARTBEAT))
    return [(entry.event, entry.time_ns, entry.step) for entry in found]


def places(long):
    """Each frame, with each of its bytes. In a quick run, fewer from inside a rollup."""
    for index, frame in enumerate(FRAMES):
        stride = 41 if frame.startswith(format.ROLLUP) and not long else 1
        inside = {*range(40), *range(0, len(frame), stride), len(frame) - 1}
        yield index, [STARTS[index] + offset for offset in sorted(inside)]


@pytest.mark.slow
def test_a_cut_at_any_byte(long):
    for index, cuts in places(long):
        expected = records_in(read({NAME: WHOLE[: STARTS[index]]})) if index else []
        for cut in cuts[1:]:
            run = read({NAME: WHOLE[:cut]})
            assert records_in(run) == expected
            assert (
                f"{NAME} is damaged or cut at offset {STARTS[index]}:" in run.summary().warnings[0]
            )
    assert len(expected) == len([e for e in story(steps=6) if e.event is not Event.HEARTBEAT])


@pytest.mark.slow
def test_damage_at_any_byte(long):
    whole = read({NAME: WHOLE})
    intact = whole.summary()
    for index, offsets in places(long):
        batch = FRAMES[index].startswith(format.BATCH) and format.decode_batch(FRAMES[index][16:])
        times = {time for time, _, _ in format.RECORD.iter_unpack(batch.records)} if batch else ()
        kept = [r for r in records_in(whole) if r[1] - header().offset_ns not in times]
        for offset in offsets:
            data = bytearray(WHOLE)
            data[offset] ^= 1 << offset % 8
            run = read({NAME: bytes(data)})
            summary = run.summary()
            assert records_in(run) == kept
            assert f"{NAME} is damaged or cut at offset {STARTS[index]}:" in summary.warnings[0]
            assert summary.counters.get("lost_events", 0) == (len(batch) if batch else 0)
            assert summary.seconds["productive"] <= intact.seconds["productive"]
            assert ("lost its header" in " ".join(summary.warnings)) == (index == 0)
            if index and not batch:
                assert summary.nanoseconds == intact.nanoseconds


@pytest.mark.parametrize("filler", [bytes(5000), format.MAGIC * 500, b"\n"])
def test_bytes_between_frames_and_a_frame_written_twice_change_no_number(filler):
    whole = read({NAME: WHOLE})
    for index, start in enumerate(STARTS):
        again = FRAMES[index - 1] if index else b""
        run = read({NAME: WHOLE[:start] + filler + again + WHOLE[start:]})
        assert records_in(run) == records_in(whole)
        assert run.summary().nanoseconds == whole.summary().nanoseconds
        assert f"offset {start}: {len(filler)} byte(s)" in run.summary().warnings[0]


def test_following_a_file_byte_by_byte_ends_in_the_same_summary():
    files = {}
    run = read(files)
    for size in [*range(1, len(WHOLE), 37), len(WHOLE)]:
        files[NAME] = WHOLE[:size]
        run.refresh().summary()
    assert run.summary() == read(files).summary() and "damaged" not in str(run.summary().warnings)


@pytest.mark.slow
@pytest.mark.parametrize("harm", [lambda data: data[:-9], lambda data: data + bytes(4096)])
def test_a_job_resumes_on_a_damaged_journal_and_the_report_names_it(harm):
    def attempt(step):
        with measurement.initialize(run="job") as running:
            measurement.record(Event.START_STEP, step)
        return running.summary()

    attempt(1)
    (path,) = Path("runs/job").iterdir()
    path.write_bytes(harm(path.read_bytes()))
    assert len(attempt(2).attempts) == 2 and started_steps("runs/job") == [1, 2]
    result = cli("report", "runs/job", env={"COLUMNS": "300"})
    assert result.returncode == 0
    assert f"{path.name} is damaged or cut at offset" in " ".join(result.stdout.split())


@pytest.mark.slow
def test_a_newer_format_is_refused_and_does_not_stop_training(caplog):
    newer = {"format": format.COMPACTED_VERSION + 1, "job": "in a shape that is not known yet"}
    Path("runs/job").mkdir(parents=True)
    Path("runs/job", NAME).write_bytes(format.frame(format.HEADER, json.dumps(newer).encode()))
    with pytest.raises(JournalError, match=r"format 3.*Upgrade recorders"):
        recorders.summarize("runs/job")
    result = cli("report", "runs/job")
    assert result.returncode and NAME in result.stderr and "Traceback" not in result.stderr
    with measurement.initialize(run="job") as running:
        measurement.record(Event.START_STEP, 0)
    assert running.summary().last_step == 0 and not running.summary().whole_run
    assert caplog.text.count("Upgrade recorders") == 1


def test_what_a_later_release_may_add_is_passed_over():
    head = {**json.loads(FRAMES[0][16:]), "new_key": [1]}
    frames = [format.frame(format.HEADER, json.dumps(head).encode())]
    for frame in FRAMES[1:]:
        if frame.startswith(format.ROLLUP):
            frame = format.frame(format.ROLLUP, (999).to_bytes(4, "little") + b"another layout")
        frames += [frame, format.frame(format.MAGIC + b"N", b"a new kind")]
    assert read({NAME: b"".join(frames), "notes.txt": b"x"}).summary() == (
        read({NAME: WHOLE}).summary()
    )
