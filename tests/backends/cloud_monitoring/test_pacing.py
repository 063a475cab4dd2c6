"""Order and spacing of points, on a clock that the tests move."""

import random
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from recorders import RecordersError
from recorders.gcp import CloudMonitoringRecorder
from recorders.summary import Attempt
from tests.backends.cloud_monitoring.updates import LEADER, WORKER, update

BEAT = "workload_process/heartbeat"


class Lives:
    """Successive processes of one rank. Each place has a temporary directory of its own."""

    def __init__(self, emulator, clock, monkeypatch, job=LEADER, **options):
        self.clock, self.monkeypatch, self.job = clock, monkeypatch, job
        self.options = {"emulator": emulator.address, **options}
        self.attempts = []
        self.productive = 0.0

    def start(self, host="n1", place=None):
        directory = Path(place or host).absolute()
        directory.mkdir(exist_ok=True)
        self.monkeypatch.setattr(tempfile, "tempdir", str(directory))
        self.job = replace(self.job, host=host)
        self.attempts.append(Attempt(self.clock.now, self.clock.now, 0, 0, "killed", host=host))
        self.recorder = CloudMonitoringRecorder(**self.options)

    def export(self, after=0.0, **fields):
        self.clock.now += after
        self.productive += 1
        self.attempts[-1] = replace(self.attempts[-1], end=self.clock.now)
        known = self.attempts if self.job.leader else self.attempts[-1:]
        seconds = {"productive": self.productive}
        self.recorder.export(update(self.job, seconds, attempts=tuple(known), **fields))

    def live(self, seconds, *, killed, interval=1.0):
        self.export()
        for _ in range(int(seconds / interval)):
            self.export(interval)
        if not killed:
            self.export(seconds % interval, final=True)
        self.recorder.close()


@pytest.fixture
def lives(emulator, clock, monkeypatch):
    yield lambda *args, **options: Lives(emulator, clock, monkeypatch, *args, **options)
    assert emulator.refusals == []


def offsets(series, start):
    return [round(point.end_ns / 1e9 - start, 2) for point in series.points]


def test_fast_exports_are_thinned_and_the_last_is_dated_ahead_without_waiting(
    lives, emulator, clock
):
    job, start = lives(), clock.now
    job.start()
    job.live(11.8, killed=False, interval=0.2)
    (series,) = emulator.series("goodput_time")
    assert offsets(series, start) == [0, 5.4, 10.8, 16.05]
    assert (series.value, clock.slept) == (job.productive, 0)


def test_a_stall_and_a_recovery_show_at_once(lives, emulator):
    job = lives()
    job.start()
    for stalled in (False, True, False):
        job.export(1, stalled=stalled)
        assert emulator.latest(BEAT) is not stalled
    job.export(1, final=True)
    assert emulator.latest(BEAT) is False


def test_a_flapping_heartbeat_stays_near_the_clock(lives, emulator, clock):
    job = lives(custom=False)
    job.start()
    for n in range(200):
        job.export(0.2, stalled=n % 2 == 1)
    assert offsets(emulator.series(BEAT)[0], clock.now)[-1] <= 30


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    ("hosts", "fresh_disk"), [(["n1"], False), (["n1"], True), (["n1", "n2", "n3"], False)]
)
def test_no_run_of_restarts_is_refused_and_every_last_total_arrives(
    lives, emulator, clock, hosts, fresh_disk, seed
):
    job, draw = lives(), random.Random(seed)
    for life in range(12):
        job.start(draw.choice(hosts), f"pod-{life}" if fresh_disk else None)
        killed = draw.random() < 0.4
        job.live(draw.choice([0, 0.5, 1, 4, 6, 11, 17]), killed=killed, interval=2)
        if not killed:
            assert emulator.latest("goodput_time") == job.productive
            assert emulator.latest("category_seconds", category="productive") == job.productive
        clock.now += draw.choice([0, 0.1, 1, 1, 7, 400])
    assert clock.slept == 0


def test_a_rank_without_history_restarts_on_its_host(lives, emulator, clock):
    job = lives(WORKER, all_ranks=True)
    for life in range(6):
        job.start()
        job.live(1, killed=life % 2 == 0)
        assert life % 2 == 0 or emulator.latest(BEAT) is False
        clock.now += 1
    assert clock.slept == 0


@pytest.mark.parametrize("killed", [True, False])
def test_a_rank_without_history_restarts_with_a_fresh_disk(lives, emulator, killed):
    job = lives(WORKER, all_ranks=True)
    for life in range(3):
        job.start(place=f"pod-{life}")
        job.live(22, killed=killed)
    assert emulator.latest(BEAT) is killed


def test_points_return_to_the_clock_after_quick_restarts(lives, emulator, clock):
    job = lives()
    for _ in range(4):
        job.start()
        job.live(0, killed=False)
    job.start()
    job.live(60, killed=True, interval=10)
    assert {offsets(series, clock.now)[-1] for series in emulator.series()} == {0}


@pytest.mark.slow
def test_only_a_crash_loop_that_has_used_every_time_ahead_waits(lives, emulator, clock):
    job = lives(custom=False)
    for life in range(50):
        job.start()
        job.live(0, killed=False)
        assert emulator.latest("goodput_time") == job.productive
        assert clock.slept == 0 or life > 35
    assert 0 < clock.slept < 15 * 5.5
    job.start()
    with pytest.raises(RecordersError, match="restarted faster"):
        job.export(final=True, deadline=clock.now + 1)


def test_a_watcher_on_the_same_host_is_never_refused(emulator, clock):
    recorders = [CloudMonitoringRecorder(emulator=emulator.address) for _ in range(2)]
    for turn in range(40):
        clock.now += 2
        recorders[turn % 2].export(update())
    assert emulator.refusals == []
    assert len(emulator.series("step_seconds")[0].points) == 14


def test_writing_resumes_when_a_clock_that_ran_ahead_is_corrected(emulator, clock, monkeypatch):
    recorder = CloudMonitoringRecorder(emulator=emulator.address)
    monkeypatch.setattr(clock, "time_ns", lambda: int((clock.now + 3600) * 1e9))
    with pytest.raises(RecordersError, match="in the future"):
        recorder.export(update())
    monkeypatch.delattr(clock, "time_ns")
    recorder.export(update())
    assert emulator.latest("goodput_time") == 80


@pytest.mark.parametrize("trap", ["link", "shared", "file"])
def test_notes_are_kept_only_in_a_private_directory(lives, emulator, trap):
    job = lives()
    job.start()
    job.export()
    (directory,) = Path("n1").iterdir()
    for note in directory.iterdir():
        note.unlink()
    directory.rmdir()
    Path("elsewhere").mkdir()
    if trap == "link":
        directory.symlink_to(Path("elsewhere").absolute())
    elif trap == "shared":
        directory.mkdir()
        directory.chmod(0o777)
    else:
        directory.touch()
    job.export(1, final=True)
    assert emulator.latest("goodput_time") == 2
    assert not list(Path().glob("elsewhere/*")) + list(Path().glob("n1/*/*"))
