"""All rings on a host fit a tenth of their tmpfs, and making room loses no events."""

import gc
import os
import random
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from recorders import Event
from recorders._encoding import RECORD
from recorders.analysis.timeline.header import Header
from recorders.job.model import Job
from recorders.journal import file_names, ring_file, ring_recovery, ring_space
from recorders.journal.ring import SLOT, Ring, file_prefix
from recorders.journal.stores.segments import Segment
from recorders.journal.stores.spool import Spool, read_spool
from tests.faults.jobs import started_steps

TMPFS_BYTES = 64 << 20
BUDGET = TMPFS_BYTES / 10
EVENTS = 131072


@pytest.fixture
def shm(monkeypatch, tmp_path):
    """The ring directory, which claims to be Docker's /dev/shm. tests/e2e mounts a real one."""
    size = SimpleNamespace(f_blocks=TMPFS_BYTES // 4096, f_frsize=4096)
    monkeypatch.setattr(os, "statvfs", lambda path: size)
    return Path(os.environ["RECORDERS_RING_DIR"])


@pytest.fixture
def create(shm):
    files = []

    def create(run="job", rank=0, **options):
        location = os.path.realpath(f"runs/{run}")
        header = Header(id=file_names.new_id(0), job=Job(run=run, rank=rank, world_size=16))
        label = ring_recovery.ring_label(header, location)
        name = file_prefix(location) + header.id
        file = ring_space.create_ring(str(shm), name, EVENTS, label, **options)
        files.append(file)
        return file

    yield create
    for file in files:
        file.release(remove=True)


def write_steps(ring, count):
    for step in range(count):
        position = (step + 1) * SLOT.size
        record = (step + 1, step, Event.START_STEP.value, position)
        SLOT.pack_into(ring.buffer, position % ring.size, *record)


def events_in(file):
    return file.ring.size // SLOT.size


def taken(directory):
    return sum(path.stat().st_size for path in directory.iterdir())


def test_a_large_tmpfs_gives_the_ring_that_was_asked_for(create, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda path: SimpleNamespace(f_blocks=2**20, f_frsize=4096))
    assert events_in(create()) == EVENTS


@pytest.mark.parametrize(("ranks", "known", "events"), [(8, 1, 16384), (16, 16, 4096)])
def test_every_rank_of_a_host_gets_an_equal_ring(create, shm, ranks, known, events):
    files = [create(rank=rank, local_ranks=known) for rank in range(ranks)]
    assert {events_in(file) for file in files} == {events}
    assert taken(shm) <= BUDGET


def test_ranks_that_start_at_once_never_exceed_the_budget(create, shm):
    barrier = threading.Barrier(24)
    created = []
    refusals = []

    def start(rank):
        barrier.wait()
        try:
            created.append(create(rank=rank))
        except OSError as error:
            refusals.append(str(error))

    threads = [threading.Thread(target=start, args=(rank,)) for rank in range(barrier.parties)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert created and len(created) == len(list(shm.iterdir()))
    assert taken(shm) <= BUDGET
    assert refusals and all("a tenth" in refusal for refusal in refusals)


def test_a_claim_that_is_not_yet_filled_counts(create, shm):
    with open(shm / "recorders-other.ring", "wb") as claim:
        claim.truncate(int(BUDGET) - 400_000)
    assert events_in(create()) == 4096


@pytest.mark.slow
def test_dead_runs_make_room_and_keep_their_events(create, shm):
    for run in range(5):
        files = [create(f"run{run}", rank) for rank in range(8)]
        assert {events_in(file) for file in files} == {16384}
        assert taken(shm) <= BUDGET
        for file in files:
            write_steps(file.ring, 100)
            file.release(remove=False)
    assert not Path("runs").exists()
    for run in range(5):
        assert sorted(started_steps(f"runs/run{run}")) == sorted([*range(100)] * 8)
    assert not list(shm.iterdir())


def test_a_live_ring_is_never_compressed(create):
    file = create()
    assert not ring_file.compress_if_dead(file.path)
    write_steps(file.ring, 3)
    assert started_steps("runs/job") == [0, 1, 2]


@pytest.mark.parametrize("seed", range(20))
def test_dropping_saved_records_leaves_what_recovery_reads(seed):
    chance = random.Random(seed)
    ring = Ring.in_memory(64)
    written = chance.randrange(200)
    write_steps(ring, written)
    ring.saved = chance.randint(max(0, written - 80), written)
    smaller = Ring(ring.without_saved_records())
    first = max(0, ring.saved - 1)
    assert smaller.remains(first) == ring.remains(first)
    slots = SLOT.iter_unpack(smaller.buffer[: smaller.size])
    assert sum(map(any, slots)) == len(ring.remains(first)[1]) // RECORD.size


def test_when_room_is_short_a_dead_ring_is_recovered_without_waiting(create, shm):
    dead = create("other")
    write_steps(dead.ring, 3)
    dead.release(remove=False)
    os.makedirs("runs/other")
    ring_recovery.sweep(str(shm))
    assert os.path.exists(dead.path)
    for rank in range(5):
        create(rank=rank)
    ring_recovery.sweep(str(shm))
    assert not os.path.exists(dead.path) and started_steps("runs/other") == [0, 1, 2]


def test_a_spool_stops_at_the_budget_and_starts_again_after_an_upload(shm):
    journal = random.Random(0).randbytes(8 << 20)
    path = shm / "recorders-a.spool"
    spool = Spool(str(path))
    for end in range(1 << 20, len(journal) + 1, 1 << 20):
        spool.update(Segment(0, end), lambda offset, end=end: journal[offset:end])
    assert read_spool(path.read_bytes()) == (Segment(0, 6 << 20), journal[: 6 << 20])
    rest = Segment(len(journal) - 10, len(journal))
    spool.update(rest, lambda offset: journal[offset:])
    assert read_spool(path.read_bytes()) == (rest, journal[-10:])


@pytest.mark.slow
def test_a_closed_ring_holds_no_mapping_and_still_takes_writes(create):
    file = create()
    file.release(remove=True)
    assert file.path in Path("/proc/self/maps").read_text()
    file.ring.close()
    gc.collect()
    assert file.path not in Path("/proc/self/maps").read_text()
    write_steps(file.ring, 3)
