"""The same calls go to the real ml-goodput-measurement and to the drop-in."""

import inspect
import random
from datetime import datetime, timedelta, timezone

import ml_goodput_measurement as theirs
import pytest

from tests.peers.goodput_log import MemoryLog
from trainer_hooks import ml_goodput as ours

pytestmark = pytest.mark.slow
#: The calls carry times from this long ago, so the host must have been up for as long.
HISTORY = timedelta(seconds=100)
TOLERANCE_POINTS = 0.5


@pytest.fixture(autouse=True)
def _no_stall_since_the_past(monkeypatch):
    monkeypatch.setenv("RECORDERS_STALL_AFTER_SECONDS", "3600")


class Both:
    """Makes each call on both recorders, at a time that moves only when told."""

    def __init__(self, seed):
        self.start = datetime.now(timezone.utc) - HISTORY
        self.now = self.start
        self.chance = random.Random(seed)
        self.log = MemoryLog()
        self.build_recorders()

    def build_recorders(self):
        self.recorders = [
            library.goodput_elastic.ElasticGoodputRecorder("job", "log", True, self.log)
            for library in (theirs, ours)
        ]

    def call(self, what, *arguments):
        for recorder in self.recorders:
            getattr(recorder, f"record_{what}")(*arguments, self.now)

    def wait(self, seconds):
        self.now += timedelta(seconds=seconds * self.chance.uniform(0.98, 1.02))

    def phase(self, name, seconds, *arguments):
        self.call(f"{name}_start_time", *arguments)
        self.wait(seconds)
        self.call(f"{name}_end_time", *arguments)

    def set_up(self):
        self.phase("tpu_init", 2)
        self.phase("training_preparation", 3)

    def steps(self, first, last, saves=True):
        for step in range(first, last + 1):
            self.call("step_start_time", step)
            self.wait(0.2)
            if saves and step % 50 == 49:
                self.save(step)
            if step % 60 == 30:
                for edge in ("start", "end"):
                    for recorder in self.recorders:
                        method = getattr(recorder, f"record_custom_badput_event_{edge}_time")
                        method(self.now, "sdc_check")
                    self.wait(0.8 if edge == "start" else 0)

    def save(self, step):
        began = self.now.timestamp()
        self.wait(1)
        for recorder in self.recorders:
            recorder.record_checkpoint_save_stats(
                step=step,
                directory="checkpoints",
                checkpoint_manager_blocking_start_time=began,
                checkpoint_manager_blocking_duration_secs=self.now.timestamp() - began,
            )

    def retry(self, event_type, slices):
        """The order of MaxText's calls, which builds the recorder again."""
        self.call("elastic_wait_start_time", event_type)
        self.call("elastic_slice_counts", 0, 4, slices)
        self.wait(4)
        self.call("elastic_wait_end_time", event_type)
        self.call("elastic_reinit_start_time")
        self.call("elastic_slice_counts", slices, 4, slices)
        self.build_recorders()
        self.set_up()
        self.call("elastic_reinit_end_time")

    def calculators(self):
        return [
            library.goodput_elastic.ElasticGoodputCalculator(
                "job", "log", self.log, cache_dir=".", min_step_time=0.01
            )
            for library in (theirs, ours)
        ]


def job(seed, *, elastic):
    both = Both(seed)
    both.call("job_start_time")
    both.call("elastic_slice_counts", 4, 4, 4)
    both.set_up()
    both.phase("data_loading", 1)
    both.steps(0, 120)
    if elastic:
        both.retry("elastic_slice_down", 3)
        both.steps(100, 199)
        both.retry("elastic_scale_up", 4)
    both.steps(200 if elastic else 121, 245)
    both.call("job_end_time")
    return both


def flat(badput):
    shares = {kind.name: share for kind, share in badput.items()}
    custom = shares.pop("CUSTOM_BADPUT_EVENTS")
    return shares | {name.upper(): share for name, share in custom.items()}


def assert_agree(their_answer, our_answer):
    their_goodput, their_badput, their_step, *_ = their_answer
    goodput, badput, step, *_ = our_answer
    assert goodput == pytest.approx(their_goodput, abs=TOLERANCE_POINTS)
    assert flat(badput) == pytest.approx(flat(their_badput), abs=TOLERANCE_POINTS)
    assert step == their_step


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("elastic", [False, True], ids=["steady", "elastic"])
def test_goodput_badput_and_slice_efficiency_agree(seed, elastic):
    calculators = job(seed, elastic=elastic).calculators()
    assert_agree(*(c.get_job_goodput(include_badput_breakdown=True) for c in calculators))
    their_details, details = (c.get_job_goodput_details() for c in calculators)
    assert details.keys() == their_details.keys()
    for key in ("stepping_slice_efficiency", "available_slice_efficiency"):
        assert details[key] == pytest.approx(their_details[key], abs=TOLERANCE_POINTS / 100)
    assert details["total_elapsed_time"] == pytest.approx(their_details["total_elapsed_time"], 1e-3)
    assert details["ideal_step_time"] == pytest.approx(their_details["ideal_step_time"], 0.01)


@pytest.mark.parametrize("seed", range(3))
def test_goodput_without_excluded_intervals_agrees(seed):
    # With exclusions, that library counts saves as productive, so this job makes none.
    both = Both(seed)
    both.call("job_start_time")
    both.set_up()
    both.steps(0, 120, saves=False)
    paused = (both.now - both.start).total_seconds()
    both.now += timedelta(seconds=7)
    both.steps(121, 245, saves=False)
    both.call("job_end_time")
    seconds = [(1, 3), (paused, paused + 4), (paused + 2, paused + 7)]
    intervals = [tuple(both.start + timedelta(seconds=s) for s in pair) for pair in seconds]
    answers = [c.get_job_goodput_with_exclusions(intervals, True) for c in both.calculators()]
    assert_agree(*answers)
    assert [answer[3] for answer in answers] == pytest.approx([9, 9], abs=1e-3)


@pytest.mark.parametrize(
    "path",
    [
        "goodput.GoodputRecorder",
        "goodput.GoodputCalculator",
        "goodput_elastic.ElasticGoodputRecorder",
        "goodput_elastic.ElasticGoodputCalculator",
        "monitoring.GoodputMonitor",
        "monitoring.GCPOptions",
        "monitoring_elastic.ElasticGoodputMonitor",
    ],
)
def test_each_method_takes_the_same_arguments(path):
    def arguments(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.kind, p.default is p.empty) for p in parameters]

    module, name = path.split(".")
    their_class, our_class = (getattr(getattr(library, module), name) for library in (theirs, ours))
    for method, function in inspect.getmembers(their_class, inspect.isfunction):
        if method == "__init__" or not method.startswith("_"):
            assert arguments(getattr(our_class, method)) == arguments(function), method


@pytest.mark.parametrize("name", ["BadputType", "GoodputType", "MetricType", "IntervalMetricType"])
def test_each_enumeration_has_the_same_members(name):
    their_enum, our_enum = (getattr(library.goodput_utils, name) for library in (theirs, ours))
    assert {m.name: m.value for m in our_enum} == {m.name: m.value for m in their_enum}
