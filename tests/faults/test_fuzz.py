"""No content of a journal or a ring crashes or hangs a reader, or makes it grow without bound."""

import json
import os
import random
import struct
import tracemalloc
import zlib
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import recorders
from recorders import Entry, Event, JournalError, measurement
from recorders.capture.ring_writer import RingWriter
from recorders.journal import format, ring_recovery
from recorders.journal.ring import file_prefix
from recorders.journal.ring_space import create_ring
from tests.support import journals
from tests.support.journals import checksummed, exercise, frames_of, header, name_of, story

NAME = name_of(header())
PIECES = [(frame[:4], frame[16:]) for frame in frames_of(header(), story())]
NEIGHBOURS = journals.neighbours()
NUMBERS = [0, 1, -1, 2, 7, 64, 4096, 10**9, 2**31, 2**40, 2**62, -(2**62), 2**63 - 1, -(2**63)]
ODD = [None, True, "", "x", "step", "\ud800\x1b", [], {}, [[]], {"a": {}}, 0.5, 1e300, 10**30]
ODD += [float("nan"), float("inf"), json.loads("[" * 400 + "]" * 400)]


def fuzz(check, strategy, examples, long):
    options = {"derandomize": True, "deadline": None, "suppress_health_check": [*HealthCheck]}
    options["phases"] = [Phase.generate]
    settings(max_examples=examples * (20 if long else 1), **options)(given(strategy)(check))()


def spoil(value, chance):
    """The JSON value with one part changed, mostly to something of the same type."""
    if isinstance(value, dict | list) and value and chance.random() < 0.93:
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if chance.random() < 0.07:
            del value[key]
        else:
            value[key] = spoil(value[key], chance)
        return value
    if type(value) is int and chance.random() < 0.8:
        return chance.choice([*NUMBERS, value + 1, value - 1, -value, value * 2])
    return chance.choice(ODD + NUMBERS)


def spoil_json(data, chance):
    return json.dumps(spoil(json.loads(data or "{}"), chance)).encode()


def spoil_words(data, chance):
    words = bytearray(data)
    if len(words) >= 8:
        number = chance.choice([*NUMBERS, chance.randrange(256), chance.getrandbits(30)])
        struct.pack_into("<q", words, chance.randrange(len(words) // 8) * 8, number)
    return bytes(words)


def spoil_payload(kind, payload, chance):
    if kind == format.HEADER:
        return spoil_json(payload, chance)
    front = struct.Struct("<qI" if kind == format.BATCH else "<IIII")
    fixed, parts, rest = front.unpack_from(payload), [], payload[front.size :]
    half = len(fixed) // 2
    for length in fixed[half:]:
        parts, rest = [*parts, rest[:length]], rest[length:]
    which = chance.randrange(len(parts) + 2)
    if which < len(parts):
        parts[which] = spoil_json(parts[which], chance)
    elif kind == format.ROLLUP and which > len(parts):
        parts[1] = spoil_json(parts[1], chance)
    elif kind == format.BATCH and chance.random() < 0.1:
        fixed = (chance.choice(NUMBERS), *fixed[1:])
    else:
        rest = spoil_words(rest, chance)
    return front.pack(*fixed[:half], *map(len, parts)) + b"".join(parts) + rest


def spoilt(seed):
    chance = random.Random(seed)
    # Cut short, so that any rollup may be the last, and the attempt may be open.
    pieces = PIECES[: chance.choice([len(PIECES), chance.randrange(2, len(PIECES))])]
    if chance.random() < 0.4:
        pieces = [piece for piece in pieces if piece[0] != format.ROLLUP]
    for _ in range(chance.choice([1, 1, 2, 5])):
        index = chance.choice([len(pieces) - 1, chance.randrange(len(pieces))])
        pieces[index] = (pieces[index][0], spoil_payload(*pieces[index], chance))
    return {NAME: checksummed(pieces), **(NEIGHBOURS if chance.random() < 0.5 else {})}


@pytest.mark.slow
def test_a_journal_of_any_bytes_is_read(long):
    known = st.sampled_from([format.frame(*piece) for piece in PIECES])
    framed = st.builds(format.frame, st.sampled_from([kind for kind, _ in PIECES]), st.binary())
    files = st.lists(known | framed | st.binary() | known.map(lambda frame: frame[:20]))

    accepted = []

    def check(parts):
        run = exercise({NAME: b"".join(parts)})
        assert run or not any(parts)
        accepted.append(run is not None)

    fuzz(check, files, 100, long)
    assert sum(accepted) > 0.5 * len(accepted)


@pytest.mark.slow
def test_frames_whose_checksums_hold_and_whose_content_is_nonsense(long):
    accepted = []
    with_steps = []

    def check(seed):
        # A rollup can lie consistently, so its numbers are not checked.
        run = exercise(spoilt(seed))
        assert run is None or run.summary().elapsed_seconds >= 0
        accepted.append(run is not None)
        # A reader that skipped every frame as damaged would still give a run.
        with_steps.append(run is not None and all(p.timeline.step_count for p in run.processes))

    fuzz(check, st.integers(0, 2**32), 300, long)
    assert sum(accepted) > 0.9 * len(accepted)
    assert sum(with_steps) > 0.5 * len(with_steps)


@pytest.mark.slow
def test_the_checks_refuse_no_rollup_that_a_writer_made(long, monkeypatch):
    events = st.sampled_from([event for event in Event if event is not Event.GAP])
    steps, threads = st.none() | st.integers(-3, 9) | st.just(2**62 - 1), st.integers(0, 1)
    rows = st.tuples(events, st.integers(-(10**9), 10**11), steps, threads)

    def check(script):
        time, entries = 10**12, []
        for event, pause, step, thread in script:
            time += pause
            entries.append(Entry(event, time, step, "name", {"tokens": 1.0}, {}, thread))
        files = {NAME: b"".join(frames_of(header(), entries, size=4, roll_up_every=1))}
        with monkeypatch.context() as patch:
            patch.setattr(format, "decode_batch", lambda payload: pytest.fail("it was replayed"))
            (process,) = journals.read(files).processes
        assert process.timeline.state.next >= len(entries)

    fuzz(check, st.lists(rows, min_size=1, max_size=30), 100, long)


def front(kind, length):
    data = struct.pack("<4sII", kind, length, 0)
    return data + struct.pack("<I", zlib.crc32(data))


@pytest.mark.slow
@pytest.mark.timeout(120)
@pytest.mark.parametrize(
    "files",
    [
        lambda: {NAME: front(format.BATCH, 1 << 19) * 70_000},
        lambda: {NAME: front(format.ROLLUP, 2**32 - 1) + bytes(64 << 20)},
        lambda: {NAME: format.frame(*PIECES[0]) * 3000},
        lambda: {NAME: format.frame(format.HEADER, b"[" * 10**6)},
        lambda: {f"{NAME}.{n << 26}-{(n << 26) + 1}.seg": b"x" for n in range(10_000)},
        lambda: {f"{NAME[:-8]}.{10**18 - 1}-{10**18 - 1}.behind": b""},
    ],
    ids=["fronts", "endless frame", "headers", "nesting", "holes", "far behind"],
)
def test_what_could_take_for_ever_or_all_memory_does_not(files, monkeypatch):
    monkeypatch.setattr("recorders.journal.stores.segments._MAX_HOLES", 1 << 27)
    files = files()
    tracemalloc.start()
    try:
        assert exercise(files) and tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_a_ring_with_any_damage_is_read_or_passed_over(long):
    directory, location = os.environ["RECORDERS_RING_DIR"], os.path.realpath("runs/job")
    os.makedirs(location)
    with_entries = []

    def check(seed):
        chance, label = random.Random(seed), ring_recovery.ring_label(header(), location)
        if chance.random() < 0.2:
            label = (
                format.frame(format.HEADER, spoil_json(PIECES[0][1], chance)) + location.encode()
            )
        file = create_ring(directory, file_prefix(location) + "x", 64, label)
        ring = file.ring
        writer = RingWriter(ring, lambda nothing: None)
        # Most rings that have wrapped, or have a bad name or `saved`, give no entries.
        # So half are spared those, and their damage reaches the decoder.
        is_readable = chance.random() < 0.5
        for step in range(chance.randrange(20 if is_readable else 50)):
            writer.record(step, Event.START_STEP, step, {"loss": 1.0})
        writer.note(Event.FAILURE, {"type": "E"})
        ring.put_note(1, spoil({"type": "E", "fatal": True}, chance), routine=False)
        ring.put_name(1 if is_readable else chance.choice([1, 2**40, -1]), "name")
        ring.saved = 0 if is_readable else chance.choice([0, 0, 0, *NUMBERS])
        part = chance.choice([slice(0, ring.size)] * 5 + [slice(-24, None)])
        for _ in range(chance.randrange(4)):
            ring.buffer[part] = spoil_words(ring.buffer[part], chance)
        if chance.random() < 0.1:
            ring.buffer[: ring.size] = chance.randbytes(ring.size)
        try:
            for _ in ("alive", "dead"):
                try:
                    recorders.summarize(location).to_dict()
                    count = len(list(recorders.read_entries(location)))
                    assert count <= 66
                except JournalError as error:
                    assert "no journal" in str(error)
                    count = 0
                with_entries.append(count > 0)
                file.release(remove=False)
            ring_recovery.sweep(directory)
        finally:
            file.release(remove=True)
            for path in Path(location).iterdir():
                path.unlink()

    fuzz(check, st.integers(0, 2**32), 400, long)
    assert sum(with_entries) > 0.2 * len(with_entries)
    with measurement.initialize(run="job") as running:
        measurement.record(Event.START_STEP, 0)
    assert running.summary().kept_steps == 1
