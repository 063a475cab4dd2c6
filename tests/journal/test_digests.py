"""A digest changes how much of a journal is read, and nothing else."""

import pickle
import random
from pathlib import Path

import pytest

from recorders.analysis.diagnosis.stragglers.heatmap import heat_map
from recorders.analysis.step_profile import step_profile
from recorders.analysis.timeline.digested import DigestedTimeline
from recorders.journal import digest, format, history
from recorders.journal.stores.local import Directory
from recorders.runs.run import Run
from tests.support.digested_runs import (
    FAULTS,
    frames_of,
    random_run,
    set_reader_clock,
    shrink_limits,
    write,
)
from tests.support.jsonl_runs import invoke
from tests.support.rank_histories import Rank

SEEDS = 10
FINDING_OF = {
    "steady": "straggler",
    "intermittent": "straggler",
    "short": "straggler",
    "slowdown": "slowdown",
}


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    shrink_limits(monkeypatch)


@pytest.fixture
def bytes_read(monkeypatch):
    """A list to whose last item every read adds its length."""
    counts = [0]
    read = Directory.read

    def counting(self, name, offset, size):
        data = read(self, name, offset, size)
        counts[-1] += len(data)
        return data

    monkeypatch.setattr(Directory, "read", counting)
    return counts


def both(run_dir="run"):
    return Run(run_dir).refresh(), Run(run_dir, read_all=True).refresh()


def digested(run):
    return [p.timeline.job.rank for p in run.processes if isinstance(p.timeline, DigestedTimeline)]


def steady_ranks(size=3, steps=200, slow=None):
    ranks = [Rank(number, size, imported=True) for number in range(size)]
    for number, rank in enumerate(ranks):
        for step in range(steps):
            rank.step(step, forward=0.5 + 0.2 * (number == slow), sync=0.4 - 0.2 * (number == slow))
    return [rank.end() for rank in ranks]


@pytest.mark.slow
@pytest.mark.parametrize("first_seed", range(SEEDS))
def test_summaries_with_and_without_digests_are_equal(first_seed, request, monkeypatch):
    for seed in range(first_seed, 200 if request.config.getoption("--long") else SEEDS, SEEDS):
        set_reader_clock(monkeypatch, random_run(f"run{seed}", seed))
        quick, whole = both(f"run{seed}")
        summary = whole.summary()
        assert quick.summary().to_dict() == summary.to_dict()
        if kind := FINDING_OF.get(FAULTS[seed % len(FAULTS)]):
            assert kind in [finding.kind for finding in summary.findings]
        rng = random.Random(seed)
        window = sorted(rng.uniform(summary.start, summary.end) for _ in range(2))
        assert quick.summary(*window).to_dict() == whole.summary(*window).to_dict()
        assert heat_map(quick.ranks) == heat_map(whole.ranks)
        assert step_profile(quick.leader_ledger) == step_profile(whole.leader_ledger)
        assert len(digested(quick)) == len(whole.processes)
        fresh = Run(f"run{seed}").refresh()
        for one, other in zip(fresh.processes, whole.processes, strict=True):
            assert_same_answers(one.timeline, other.timeline, rng)


def assert_same_answers(one, other, rng):
    assert one.readings.latest() == other.readings.latest()
    for _ in range(3):
        mono_ns = rng.randint(other.state.attempts[0].start.time, other.state.last)
        start, end = sorted(rng.randint(1, other.step_count) for _ in range(2))
        assert one.at(mono_ns) == other.at(mono_ns)
        assert one.owns(start, end) == other.owns(start, end)
        assert one.time_after(end) == other.time_after(end)
        assert one.long_section(start, 1) == other.long_section(start, 1)
    steps = range(other.state.attempts[-1].start.rows, other.step_count)
    assert one.block_sums(steps).sums == other.block_sums(steps).sums
    assert (one.notes, one.jumps(), one.columns()) == (other.notes, other.jumps(), other.columns())
    assert points_of(one) == points_of(other)


def points_of(timeline):
    return {key: series.points() for key, series in timeline.readings.series.items()}


@pytest.mark.slow
def test_a_healthy_run_costs_as_many_bytes_to_read_however_many_steps_it_took(bytes_read):
    for steps in (300, 1500):
        for rank in steady_ranks(size=2, steps=steps):
            write(f"run{steps}", rank, frames_of(rank))
        bytes_read.append(0)
        assert Run(f"run{steps}").refresh().summary().kept_steps == steps
    assert 0 < bytes_read[2] < 1.2 * bytes_read[1]


@pytest.mark.slow
@pytest.mark.parametrize("kept_steps", [None, 60])
def test_a_growing_run_is_followed_by_reading_only_what_is_new(bytes_read, kept_steps):
    ranks = steady_ranks(steps=320, slow=2)
    for rank in ranks:
        rank.entries[-1:] = []
    frames = [frames_of(rank, is_closed=False) for rank in ranks]
    runs = Run("run"), Run("run", read_all=True)
    sizes = [0]
    for count in range(26, len(frames[0]), 5):
        paths = [write("run", rank, own[:count]) for rank, own in zip(ranks, frames, strict=True)]
        sizes.append(sum(path.stat().st_size for path in paths))
        expected = runs[1].refresh().summary()
        bytes_read.append(0)
        assert runs[0].refresh().summary() == expected
        assert len(sizes) == 2 or bytes_read[-1] == sizes[-1] - sizes[-2]
        for process in (p for run in runs for p in run.processes[1:] if kept_steps):
            process.timeline.keep_rows(kept_steps)
    assert digested(runs[0]) == [0, 1, 2] and expected.findings[0].rank == 2


def test_a_journal_that_lacks_frames_which_its_digest_counts_is_read_whole():
    for rank in steady_ranks():
        frames = frames_of(rank)
        write("run", rank, frames[:9] + frames[11:] if rank.header.job.rank == 1 else frames)
    quick, whole = both()
    assert digested(quick) == [0, 2]
    assert quick.summary() == whole.summary()
    assert quick.summary().counters["lost_events"] == 100


def damage_the_middle(path):
    data = bytearray(path.read_bytes())
    data[data.index(format.BATCH, len(data) // 2) + 40] ^= 1
    path.write_bytes(data)


def test_damage_that_is_met_behind_a_digest_is_reported_as_without_one():
    paths = [write("run", rank, frames_of(rank)) for rank in steady_ranks(slow=2)]
    damage_the_middle(paths[2])
    quick, whole = both()
    assert digested(quick) == [0, 1, 2]
    assert quick.summary() == whole.summary()
    assert any("damaged" in warning for warning in quick.summary().warnings)
    assert digested(quick) == [0, 1]


def test_damage_that_is_never_read_leaves_the_true_numbers_and_read_all_finds_it():
    paths = [write("run", rank, frames_of(rank)) for rank in steady_ranks()]
    expected = Run("run", read_all=True).refresh().summary()
    damage_the_middle(paths[1])
    quick, whole = both()
    assert quick.summary() == expected
    assert any("damaged" in warning for warning in whole.summary().warnings)


def test_an_export_warns_of_events_that_are_missing_behind_a_digest():
    paths = [write("run", rank, frames_of(rank)) for rank in steady_ranks()]
    assert not invoke("export", "run").stderr
    damage_the_middle(paths[1])
    result = invoke("export", "run")
    assert '"GAP"' in result.stdout and "--read-all" in result.stderr


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: data[:-3],
        lambda data: data[:20],
        lambda data: data + b"\0",
        lambda data: b"\x09" + data[1:],
        lambda data: data.replace(b"[[0,{", b"[[1,{"),
    ],
    ids=["missing", "short", "cut", "long", "later_version", "other_attempt"],
)
def test_a_digest_that_cannot_be_used_changes_no_result(monkeypatch, spoil):
    ranks = steady_ranks(size=2, steps=60, slow=1)
    for rank in ranks:
        write("run", rank, frames_of(rank))
    expected = Run("run").refresh().summary()
    encode = digest.encode
    monkeypatch.setattr(digest, "encode", lambda found: spoil(encode(found)))
    for rank in ranks:
        write("run", rank, frames_of(rank))
    quick = Run("run").refresh()
    assert (quick.summary(), digested(quick)) == (expected, [])


def test_format_1_journals_give_the_same_summary():
    fixture = Path(__file__).parents[1] / "fixtures/journal-v1"
    (run_dir, *_) = sorted({path.parent for path in fixture.rglob("*.journal")})
    quick, whole = both(run_dir)
    assert quick.summary() == whole.summary()


def test_a_rollup_is_found_in_a_few_reads_where_the_journal_grew_unevenly(bytes_read, monkeypatch):
    monkeypatch.setattr(history, "_NEAR_BYTES", 12_000)
    rank = Rank(1, 2).steps(30).wait(12_000).steps(30, 60).end()
    size = write("run", rank, frames_of(rank)).stat().st_size
    (quick,), (whole,) = (run.processes for run in both())
    for steps in (5, 29, 31, 55):
        expected = whole.timeline.time_after(steps)
        bytes_read.append(0)
        assert quick.timeline.time_after(steps) == expected
        assert bytes_read[-1] < size / 3


def test_a_process_that_began_at_its_digest_can_be_sent_to_another():
    for rank in steady_ranks(size=2, steps=60):
        write("run", rank, frames_of(rank, is_closed=False))
    for process in Run("run").refresh().processes:
        assert pickle.loads(pickle.dumps(process.reader)).timeline.owns() == process.timeline.owns()
