"""The Hugging Face callback with trainers that start over, skip, search or train on the side."""

import gc
import sys
import threading
import time
import weakref

import pytest

from recorders import Event, measurement
from tests.trainer_hooks import checks, harness

transformers = pytest.importorskip("transformers")
import optuna  # noqa: E402
import torch  # noqa: E402

from tests.trainer_hooks.jobs import tiny_torch  # noqa: E402
from tests.trainer_hooks.jobs.transformers_job import Stream, trainer  # noqa: E402
from trainer_hooks.transformers import MeasurementCallback  # noqa: E402

pytestmark = pytest.mark.slow


@pytest.fixture
def callback():
    return MeasurementCallback(run="job")


class AfterStep(transformers.TrainerCallback):
    def __init__(self, step, action):
        self.step = step
        self.action = action

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            self.action()


class OutOfMemoryOnce(tiny_torch.Net):
    calls = 0

    def forward(self, x, labels):
        self.calls += 1
        if self.calls == 4:
            raise RuntimeError("CUDA out of memory.")
        return super().forward(x, labels)


@pytest.mark.parametrize("added_later", [False, True])
def test_a_batch_size_search_wastes_the_steps_of_the_size_that_failed(callback, added_later):
    job = trainer(
        [] if added_later else [callback],
        OutOfMemoryOnce(),
        tiny_torch.Data(64),
        auto_find_batch_size=True,
        per_device_train_batch_size=8,
    )
    if added_later:
        job.add_callback(callback)
    job.train()

    summary = harness.summary()
    assert harness.steps() == [1, 2, 3, 4, 1, 2, 3, 4, 5, 6]
    assert (summary.kept_steps, summary.redone_steps) == (6, 3)
    assert checks.outcomes() == ["completed"]


class PruneFirst(optuna.pruners.BasePruner):
    def prune(self, study, trial):
        return trial.number == 0


def search(callback):
    job = trainer([callback], eval_strategy="steps", eval_steps=3)
    job.model_init = lambda: tiny_torch.Net()
    job.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 1e-4, 1e-2)},
        n_trials=2,
        backend="optuna",
        pruner=PruneFirst(),
    )


def test_a_pruned_trial_is_no_crash(callback):
    search(callback)

    summary = harness.summary()
    assert not checks.counts()["FAILURE"]
    assert (summary.outcome, summary.disruptions, summary.kept_steps) == ("completed", 0, 6)


def test_trials_in_the_users_measurement_all_count_and_waste_nothing():
    with measurement.initialize(run="job"):
        search(MeasurementCallback())

    summary = harness.summary()
    assert checks.outcomes() == ["completed"]
    assert (summary.kept_steps, summary.redone_steps, summary.disruptions) == (9, 0, 0)


def test_loading_the_best_model_does_not_make_the_next_stage_a_rollback():
    best = {
        "eval_strategy": "steps",
        "eval_steps": 3,
        "save_strategy": "steps",
        "save_steps": 3,
        "load_best_model_at_end": True,
    }
    with measurement.initialize(run="job"):
        trainer([MeasurementCallback()], **best).train()
        trainer([MeasurementCallback()]).train()

    summary = harness.summary()
    assert (summary.kept_steps, summary.redone_steps) == (12, 0)
    assert not summary.warnings


def test_a_retry_from_a_checkpoint_in_the_same_process_wastes_the_later_steps(callback):
    def fail():
        raise ConnectionError("a peer left")

    saving = {"save_strategy": "steps", "save_steps": 3}
    with pytest.raises(ConnectionError):
        trainer([callback, AfterStep(5, fail)], **saving).train()
    trainer([callback], **saving).train(resume_from_checkpoint=True)

    summary = harness.summary()
    assert checks.outcomes() == ["failed", "completed"]
    assert (summary.kept_steps, summary.redone_steps) == (6, 2)


@pytest.mark.parametrize(("dispatch", "workers"), [(True, 0), (False, 0), (False, 1)])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_each_batch_that_is_skipped_after_a_resume_is_a_wait_of_its_own(dispatch, workers):
    options = {
        "save_strategy": "steps",
        "save_steps": 10,
        "accelerator_config": {"dispatch_batches": dispatch},
        "dataloader_num_workers": workers,
    }
    trainer([], data=Stream(0), max_steps=10, **options).train()
    job = trainer([MeasurementCallback(run="job")], data=Stream(0.05), max_steps=12, **options)
    job.train(resume_from_checkpoint=True)

    events = [entry.event for entry in harness.entries()]
    before_first_step = events[: events.index(Event.START_STEP)]
    assert before_first_step.count(Event.END_DATA_LOADING) >= 6
    assert harness.steps() == [11, 12]
    assert "_add_dataloader" not in vars(job.accelerator.gradient_state)


def test_early_stopping_completes_with_the_steps_that_were_trained(callback):
    job = trainer(
        [callback, transformers.EarlyStoppingCallback(1, early_stopping_threshold=1e9)],
        max_steps=50,
        eval_strategy="steps",
        eval_steps=2,
        eval_on_start=True,
        save_strategy="steps",
        save_steps=2,
        load_best_model_at_end=True,
        metric_for_best_model="loss",
    )
    job.train()

    assert harness.summary().kept_steps == job.state.global_step < 50
    assert checks.outcomes() == ["completed"]


def test_evaluating_and_predicting_alone_start_no_job(callback):
    job = trainer([callback])
    job.evaluate()
    job.predict(tiny_torch.Data(2))

    assert measurement.current() is None


@pytest.mark.parametrize("where", ["nested", "nested with the same callback", "thread"])
def test_training_on_the_side_is_left_out_with_a_warning(callback, where, caplog):
    side = trainer([callback if "same" in where else MeasurementCallback(run="side")], max_steps=2)

    def train_in_thread():
        thread = threading.Thread(target=side.train)
        thread.start()
        thread.join()

    trainer([callback, AfterStep(3, train_in_thread if where == "thread" else side.train)]).train()

    assert side.state.global_step == 2
    checks.recorded_once(6)
    assert caplog.text.count("This training is not measured") == 1


def test_trainers_in_sequence_have_the_runs_that_they_name():
    trainer([MeasurementCallback(run="a")], max_steps=2).train()
    trainer([MeasurementCallback(run="b")], max_steps=3).train()

    checks.recorded_once(2, run="a")
    checks.recorded_once(3, run="b")


def test_an_uncaught_exception_after_train_fails_the_attempt(callback):
    trainer([callback]).train()
    assert checks.outcomes() == ["completed"]

    error = OSError("the upload failed")
    sys.excepthook(OSError, error, None)
    measurement.shutdown()

    assert [(a.outcome, a.reason) for a in harness.summary().attempts] == [("failed", "OSError")]


def test_the_final_save_belongs_to_the_attempt(callback):
    job = trainer([callback])
    job.train()
    job.save_model("final")

    summary = harness.summary()
    assert checks.outcomes() == ["completed"]
    assert summary.phase_counts["checkpoint_save"] == 1
    assert not summary.incidents and not summary.warnings


def test_a_callback_that_is_kept_does_not_keep_a_finished_model_in_memory(callback):
    job = trainer([callback])
    job.train()
    model = weakref.ref(job.model)
    del job
    gc.collect()

    assert model() is None


def test_a_method_that_the_user_replaces_during_training_stays_replaced(callback):
    def evaluate():
        return {}

    job = trainer([callback, AfterStep(2, lambda: setattr(job, "evaluate", evaluate))])
    job.train()

    assert job.evaluate is evaluate


class Text(tiny_torch.Net):
    main_input_name = "x"


class CountingLikeTrl(transformers.Trainer):
    _total_train_tokens = 0

    def compute_loss(self, model, inputs, **kwargs):
        self._total_train_tokens += 3
        return super().compute_loss(model, inputs, **kwargs)


def tokens_per_step():
    summary = harness.summary()
    tokens = summary.throughput["tokens_per_second"] * summary.seconds["productive"]
    return tokens / summary.kept_steps


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"include_num_input_tokens_seen": "all"}, 8), ({"kind": CountingLikeTrl}, 6)],
)
def test_tokens_come_from_the_trainers_count_also_after_a_resume(callback, options, expected):
    options = {**options, "gradient_accumulation_steps": 2, "save_strategy": "steps"}
    trainer([callback], Text(), max_steps=3, **options).train()
    trainer([callback], Text(), **options).train(resume_from_checkpoint=True)

    assert harness.summary().kept_steps == 6
    assert tokens_per_step() == pytest.approx(expected)


def test_configured_tokens_win_over_the_trainers_count():
    callback = MeasurementCallback(run="job", tokens_per_step=100)
    trainer([callback], Text(), include_num_input_tokens_seen="all").train()

    assert tokens_per_step() == pytest.approx(100)


def test_a_trainer_that_counts_no_tokens_gives_no_throughput(callback):
    trainer([callback]).train()

    assert "tokens_per_second" not in harness.summary().throughput


def test_a_model_that_is_copied_to_several_devices_counts_them_all(callback):
    class Copied(transformers.Trainer):
        def _prepare_for_training(self, *args, **kwargs):
            result = super()._prepare_for_training(*args, **kwargs)
            # With no GPU it copies nothing, so the list of devices is made up.
            self.model_wrapped = torch.nn.DataParallel(self.model)
            self.model_wrapped.device_ids = [0, 1, 2, 3]
            return result

    trainer([callback], tiny_torch.Net(lambda: time.sleep(0.01)), kind=Copied).train()

    (capacity,) = [entry for entry in harness.entries() if entry.event is Event.CAPACITY]
    assert capacity.details == {"accelerators_per_rank": 4}
