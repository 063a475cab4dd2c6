"""Loops as people write them, through the real PyTorch hook, on a clock that the test moves."""

import contextlib
import copy
import itertools
import random
import threading
from dataclasses import dataclass

import pytest

from recorders import Event, measurement
from tests.trainer_hooks import harness
from tests.trainer_hooks.fake_time import fake_time
from trainer_hooks.pytorch import measure

torch = pytest.importorskip("torch")
import trainer_hooks._torch.observers  # noqa: E402, F401

BATCH = torch.ones(2, 4)


@pytest.fixture
def clock():
    with fake_time() as clock:
        yield clock
        measurement.shutdown()


class Batches:
    def __init__(self, clock, count, seconds=0.25):
        self.clock = clock
        self.count = count
        self.seconds = seconds
        self.category = "data_loading"

    def __iter__(self):
        for _ in range(self.count):
            self.clock.spend(self.category, self.seconds)
            yield BATCH


def parts(kind=torch.optim.Adam):
    model = torch.nn.Linear(4, 1)
    return kind(model.parameters(), lr=0.01), model


def backward(clock, model, seconds=1.0):
    model(BATCH).sum().backward()
    clock.spend("step", seconds)


def train(clock, optimizer, model):
    backward(clock, model)
    optimizer.step()
    optimizer.zero_grad()


def finished():
    measurement.shutdown()
    return harness.summary()


def seconds_of(summary):
    return {name: round(seconds, 3) for name, seconds in summary.seconds.items() if seconds > 1e-3}


def ended_steps(run=harness.RUN):
    return [entry.step for entry in harness.entries(run=run) if entry.event is Event.END_STEP]


@dataclass(frozen=True, kw_only=True)
class Habits:
    source: str
    gives_model: bool
    peeks: bool
    accumulation: int
    skips_updates: bool
    evaluation: str | None
    resumes: bool
    skips_seen_batches: bool
    rolls_back: bool
    epoch_batches: int

    @classmethod
    def drawn(cls, rng):
        source = rng.choice(["epochs", "cycle", "next", "marked_next", "get_batch"])
        gives_model = rng.random() < 0.7 or source == "cycle"
        return cls(
            source=source,
            gives_model=gives_model,
            peeks=rng.random() < 0.5,
            accumulation=rng.choice([1, 1, 2, 3]),
            skips_updates=rng.random() < 0.4,
            evaluation=rng.choice([None, "marked", "marked_on_the_loader", "unmarked"]),
            resumes=rng.random() < 0.5,
            skips_seen_batches=rng.random() < 0.5,
            rolls_back=rng.random() < 0.3,
            epoch_batches=rng.randint(7, 25),
        )


class GeneratedJob:
    """Trains to step 60 with those habits, and keeps the truth about its steps and its time."""

    LAST_STEP = 60

    def __init__(self, clock, rng, run):
        self.clock = clock
        self.rng = rng
        self.run = run
        self.habits = Habits.drawn(rng)
        #: The number and the length of every finished step.
        self.steps = []
        self.saved = None

    def run_to_the_end(self):
        if self.habits.resumes:
            with contextlib.suppress(OSError):
                self.attempt(dies_after=self.rng.randint(21, 29))
        self.attempt(dies_after=None)

    def attempt(self, dies_after):
        habits = self.habits
        optimizer, model = parts()
        self.data = Batches(self.clock, habits.epoch_batches)
        given = None if habits.source == "get_batch" else self.data
        with measure(given, optimizer, model if habits.gives_model else None, run=self.run) as hook:
            loader = self.data if given is None else hook
            if habits.peeks and given is not None:
                next(iter(loader))
                self.clock.spend("other", 3)
            done = self.restore(optimizer) if self.saved else 0
            batches = self.batches(loader)
            if done and habits.skips_seen_batches:
                list(itertools.islice(batches, 5))
            rolls_back_at = 45 if habits.rolls_back else None
            while done < self.LAST_STEP:
                done += 1
                self.step(done, batches, optimizer, model)
                if done % 10 == 0:
                    self.evaluate(loader, model)
                    with measurement.phase("checkpoint_save"):
                        self.clock.spend("checkpoint_save", 2)
                        self.saved = (done, copy.deepcopy(optimizer.state_dict()))
                if done == dies_after:
                    raise OSError("node lost")
                if done == rolls_back_at:
                    rolls_back_at = None
                    done = self.restore(optimizer)
            next(batches)  # The loop finds that it is done only at the top of its body.
            batches.close()
            self.clock.spend("other", 4)

    def batches(self, loader):
        source = self.habits.source
        if source == "cycle":
            yield from itertools.cycle(loader)
        while source == "epochs":
            yield from loader
            self.clock.spend("other", 2)
        iterator = iter(loader)
        while True:
            is_marked = source != "next"
            with measurement.phase("data_loading") if is_marked else contextlib.nullcontext():
                batch = next(iterator, None)
                if batch is None:
                    iterator = iter(loader)
                    batch = next(iterator)
            yield batch

    def step(self, number, batches, optimizer, model):
        before = self.clock.spent["step"]
        is_skipped = self.habits.skips_updates and number % 7 == 3
        for is_applied in [False, True] if is_skipped else [True]:
            for _ in range(self.habits.accumulation):
                next(batches)
                backward(self.clock, model, self.rng.uniform(0.9, 1.1))
            if is_applied:
                optimizer.step()
            optimizer.zero_grad()
        self.steps.append((number, self.clock.spent["step"] - before))

    def evaluate(self, loader, model):
        kind = self.habits.evaluation
        if kind == "unmarked":
            with torch.no_grad():
                model(BATCH)
            self.clock.spend("other", 5)
        elif kind is not None:
            with measurement.phase("evaluation"):
                self.data.category = "evaluation"
                for batch in loader if kind == "marked_on_the_loader" else [BATCH]:
                    model(batch)
                    self.clock.spend("evaluation", 0.5)
                self.data.category = "data_loading"

    def restore(self, optimizer):
        with measurement.phase("checkpoint_restore"):
            self.clock.spend("checkpoint_restore", 3)
            optimizer.load_state_dict(copy.deepcopy(self.saved[1]))
        return self.saved[0]

    def true_seconds(self):
        seconds = dict(self.clock.spent)
        seconds["productive"] = sum(dict(self.steps).values())
        seconds["wasted_progress"] = seconds.pop("step") - seconds["productive"]
        return seconds


@pytest.mark.slow
@pytest.mark.parametrize("first_seed", range(0, 60, 20))
def test_generated_loops_have_exact_steps_and_categories_within_2_points(first_seed, request):
    count = 20
    seeds = range(first_seed, first_seed + count)
    if request.config.getoption("--long"):
        seeds = range(first_seed * 10, (first_seed + count) * 10)
    worst_points = 0
    for seed in seeds:
        with fake_time() as clock:
            job = GeneratedJob(clock, random.Random(seed), f"job{seed}")
            job.run_to_the_end()
        summary = harness.summary(job.run)
        truth = job.true_seconds()
        context = (seed, job.habits, truth, seconds_of(summary))

        assert ended_steps(job.run) == [number for number, _ in job.steps], context
        assert (summary.kept_steps, summary.redone_steps) == (60, len(job.steps) - 60), context
        assert not summary.warnings, context
        for name in {*truth, *summary.seconds}:
            error = abs(summary.seconds.get(name, 0) - truth.get(name, 0))
            worst_points = max(worst_points, 100 * error / sum(truth.values()))
            assert worst_points < 2, (name, context)
    print(f"{len(seeds)} loops, off by {worst_points:.2f} points at most")


def test_a_dry_run_before_the_restore_wastes_no_earlier_step(clock):
    saved = None
    for _ in range(2):
        optimizer, model = parts()
        with (
            contextlib.suppress(OSError),
            measure(Batches(clock, 5), optimizer, model, run="job") as loader,
        ):
            model(next(iter(loader)))
            if saved:
                optimizer.load_state_dict(saved)
            for _ in loader:
                train(clock, optimizer, model)
            saved = optimizer.state_dict()
            raise OSError("node lost")

    assert (harness.summary().kept_steps, harness.summary().redone_steps) == (10, 0)


def test_an_unmarked_evaluation_at_the_top_of_the_body_is_not_productive(clock):
    optimizer, model = parts()
    for index, _ in enumerate(measure(Batches(clock, 6), optimizer, model, run="job")):
        if index == 3:
            with torch.no_grad():
                model.eval()(BATCH)
            clock.spend("other", 100)
            model.train()
        train(clock, optimizer, model)

    assert seconds_of(finished()) == {"productive": 6, "data_loading": 1.5, "other": 100}


def test_a_model_that_is_trained_in_evaluation_mode_has_steps(clock):
    optimizer, model = parts()
    for _ in measure(Batches(clock, 6), optimizer, model.eval(), run="job"):
        train(clock, optimizer, model)

    assert seconds_of(finished()) == {"productive": 6, "data_loading": 1.5}


def test_a_new_iterator_for_every_batch_gives_every_step(clock):
    optimizer, model = parts()
    loader = measure(Batches(clock, 6), optimizer, model, run="job")
    for _ in range(6):
        next(iter(loader))
        train(clock, optimizer, model)

    assert seconds_of(finished()) == {"productive": 6, "data_loading": 1.5}


@pytest.mark.parametrize("gives", ["a list", "one at a time"])
@pytest.mark.parametrize("second_every", [1, 3])
def test_several_optimizers_share_a_step(clock, gives, second_every):
    (first, critic), (second, actor) = parts(), parts()
    if gives == "a list":
        loader = measure(Batches(clock, 6), [second, first], critic, run="job")
    else:
        loader = measure(measure(Batches(clock, 6), first, run="job"), second)
    for index, _ in enumerate(loader):
        train(clock, first, critic)
        if index % second_every == 0:
            train(clock, second, actor)
        clock.spend("other", 0.5)

    seconds = finished().seconds
    assert ended_steps() == [1, 2, 3, 4, 5, 6]
    assert seconds["productive"] + seconds["program_startup"] == clock.spent["step"]


def test_a_loop_with_no_loader_has_steps_from_its_forward_passes(clock):
    optimizer, model = parts()
    hook = measure(None, optimizer, model, run="job")
    for _ in range(6):
        with measurement.phase("rollout"), torch.no_grad():
            model(BATCH)
            clock.spend("rollout", 2)
        clock.spend("other", 0.5)
        train(clock, optimizer, model)
        hook.log(loss=hook.step)

    summary = finished()
    assert seconds_of(summary) == {"productive": 6, "custom:rollout": 12, "other": 3}
    assert (summary.values, summary.warnings) == ({"loss": 6}, ())


def test_with_only_an_optimizer_steps_are_counted_and_the_report_says_what_is_unknown(clock):
    optimizer, model = parts()
    measure(None, optimizer, run="job")
    for _ in range(6):
        train(clock, optimizer, model)

    summary = finished()
    assert (summary.kept_steps, seconds_of(summary)) == (6, {"productive": 6})
    assert ["cannot tell where steps start" in warning for warning in summary.warnings] == [True]


def test_an_optimizer_that_never_steps_is_reported(clock):
    optimizer, model = parts()
    for _ in measure(Batches(clock, 12), optimizer, model, run="job"):
        backward(clock, model)

    summary = finished()
    assert summary.kept_steps == 0
    assert any("no optimizer.step()" in warning for warning in summary.warnings)


def test_an_update_with_no_gradients_is_no_step(clock):
    optimizer, model = parts()
    loader = measure(Batches(clock, 3), optimizer, model, run="job")
    optimizer.step()
    for _ in loader:
        train(clock, optimizer, model)

    finished()
    assert ended_steps() == [1, 2, 3]


def test_a_warm_up_from_a_rate_of_zero_counts_its_first_step(clock):
    optimizer, model = parts()
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
    for _ in measure(Batches(clock, 3), optimizer, run="job"):
        train(clock, optimizer, model)
        schedule.step()

    finished()
    assert ended_steps() == [1, 2, 3]


@pytest.mark.parametrize("dummy_in_first_attempt", [False, True])
def test_the_dummy_update_of_dcp_shifts_no_number(clock, dummy_in_first_attempt):
    from torch.distributed.checkpoint import state_dict

    saved = None
    for _ in range(2):
        optimizer, model = parts()
        with measure(Batches(clock, 3), optimizer, model, run="job") as loader:
            if saved or dummy_in_first_attempt:
                state_dict.get_optimizer_state_dict(model, optimizer)
            if saved:
                state_dict.set_optimizer_state_dict(model, optimizer, saved)
            for _ in loader:
                train(clock, optimizer, model)
            saved = copy.deepcopy(state_dict.get_optimizer_state_dict(model, optimizer))

    assert ended_steps() == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("logs_first", [False, True])
def test_the_tokens_of_micro_batches_add_up(clock, logs_first):
    optimizer, model = parts()
    loader = measure(Batches(clock, 12), optimizer, model, run="job")
    for done, _ in enumerate(loader, 1):
        if logs_first:
            loader.log(tokens=100)
        backward(clock, model)
        if done % 4 == 0:
            optimizer.step()
        if not logs_first:
            loader.log(tokens=100)

    assert finished().throughput["tokens_per_second"] == pytest.approx(100)
    assert [entry.step for entry in harness.entries() if entry.values] == sorted([1, 2, 3] * 4)


def test_a_loader_that_another_thread_reads_is_background_work(clock):
    optimizer, model = parts()
    loader = measure(Batches(clock, 4), optimizer, model, run="job")
    batches = []
    reader = threading.Thread(target=lambda: batches.extend(loader))
    reader.start()
    reader.join()
    for _ in batches:
        train(clock, optimizer, model)

    summary = finished()
    assert (summary.kept_steps, summary.seconds["productive"]) == (4, 4)
    assert summary.background_seconds == {"data_loading": 1}


def test_batches_that_are_skipped_after_a_resume_are_no_stall(clock):
    optimizer, model = parts()
    loader = measure(Batches(clock, 503, seconds=10), optimizer, model, run="job")
    for _ in itertools.islice(loader, 500, None):
        train(clock, optimizer, model)

    summary = finished()
    assert seconds_of(summary) == {"productive": 3, "data_loading": 5030}
    assert not summary.findings
