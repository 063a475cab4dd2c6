"""The Lightning callback with finders, trials and what follows `fit`."""

import os
import signal
import threading
import time
from pathlib import Path

import pytest

from recorders import measurement
from tests.support import eventually
from tests.trainer_hooks import checks, harness

lightning = pytest.importorskip("lightning")
import optuna  # noqa: E402
import torch  # noqa: E402
from lightning.pytorch import callbacks  # noqa: E402
from lightning.pytorch.plugins import TorchCheckpointIO  # noqa: E402
from lightning.pytorch.tuner import Tuner  # noqa: E402

from tests.trainer_hooks.jobs import tiny_torch  # noqa: E402
from tests.trainer_hooks.jobs.lightning_job import Module, loader, trainer  # noqa: E402
from trainer_hooks.lightning import MeasurementCallback  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]


@pytest.fixture
def callback():
    return MeasurementCallback(run="job")


class Tunable(Module):
    lr = 0.1
    batch_size = 1

    def train_dataloader(self):
        return loader(8, batch_size=self.batch_size)

    def val_dataloader(self):
        return loader(1)


class AfterStep(lightning.Callback):
    def __init__(self, step, action):
        self.step = step
        self.action = action

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            self.action()


def assert_clean_run_of(steps):
    summary = harness.summary()
    assert checks.outcomes() == ["completed"]
    assert (summary.kept_steps, summary.redone_steps) == (steps, 0)
    assert not summary.incidents and not summary.warnings
    return summary


def tune(job, module):
    Tuner(job).scale_batch_size(module, max_trials=2, steps_per_trial=1)
    Tuner(job).lr_find(module, num_training=5, early_stop_threshold=None, update_attr=False)


def test_a_tuner_alone_starts_no_job_and_the_fit_after_it_is_whole(callback):
    job = trainer([callback])
    module = Tunable()
    tune(job, module)
    assert not Path("runs").exists()
    job.fit(module)

    assert_clean_run_of(6)


def test_a_tuner_in_the_users_measurement_is_tuning():
    job = trainer([MeasurementCallback()])
    module = Tunable()
    with measurement.initialize(run="job"):
        tune(job, module)
        job.fit(module)

    summary = assert_clean_run_of(6)
    assert summary.seconds["custom:tuning"] > 0
    assert "checkpoint_save" not in summary.phase_counts


def test_a_finder_in_the_middle_of_training_is_tuning(callback):
    class Later(callbacks.LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                module.net.before_forward = lambda: harness.delay("tuning", 0.1)
                self.lr_find(trainer, module)
                module.net.before_forward = None

    finder = Later(num_training_steps=5, early_stop_threshold=None, update_attr=False)
    # After a validation, Lightning 2.6's finder loops for ever, with or without our callback.
    job = trainer([callback, finder], max_steps=20, limit_val_batches=0)
    job.fit(Tunable())

    summary = assert_clean_run_of(job.global_step)
    assert harness.steps() == list(range(1, 21))
    assert summary.seconds["custom:tuning"] >= harness.spent()["tuning"]


def test_the_batch_size_finders_steps_are_not_training(callback):
    trainer([callback, callbacks.BatchSizeFinder(max_trials=2, steps_per_trial=2)]).fit(Tunable())

    assert_clean_run_of(6)


def test_a_second_fit_of_the_same_trainer_counts_on(callback):
    job = trainer([callback], max_steps=-1, max_epochs=1)
    module = Module()
    job.fit(module, loader(3))
    job.fit_loop.max_epochs = 2
    job.fit(module, loader(3))

    assert harness.steps() == [1, 2, 3, 4, 5, 6]
    assert harness.summary().kept_steps == 6


def test_folds_in_the_users_measurement_all_count():
    with measurement.initialize(run="job"):
        for _ in range(3):
            trainer([MeasurementCallback()], max_steps=2).fit(Module(), loader())

    assert_clean_run_of(6)


def test_a_pruned_trial_is_no_crash(callback):
    def prune():
        raise optuna.TrialPruned

    with pytest.raises(optuna.TrialPruned):
        trainer([callback, AfterStep(3, prune)]).fit(Module(), loader())

    assert_clean_run_of(3)


def test_a_trial_on_another_thread_is_left_out_and_outlives_the_measured_one(callback, caplog):
    second_began = threading.Event()
    first_ended = threading.Event()

    def wait_for_first():
        second_began.set()
        first_ended.wait()

    second = trainer([MeasurementCallback(run="second"), AfterStep(1, wait_for_first)])
    thread = threading.Thread(target=second.fit, args=(Module(), loader(), loader(2)))

    def start_second():
        thread.start()
        assert second_began.wait(300)

    try:
        trainer([callback, AfterStep(2, start_second)], max_steps=4).fit(Module(), loader())
    finally:
        first_ended.set()
        thread.join()

    assert second.global_step == 6
    assert [path.name for path in Path("runs").iterdir()] == ["job"]
    assert_clean_run_of(4)
    assert "This training is not measured" in caplog.text


def test_early_stopping_completes_with_the_steps_that_were_trained(callback):
    job = trainer([callback, callbacks.EarlyStopping("val_loss", 1e9, patience=1)], max_steps=50)
    job.fit(Module(), loader(3), loader(1))

    assert job.global_step < 50
    assert_clean_run_of(job.global_step)


def test_batches_that_the_module_skips_are_no_steps(callback):
    class Skipping(Module):
        def on_train_batch_start(self, batch, index):
            return -1 if index == 2 else None

    job = trainer([callback], max_steps=-1, max_epochs=2)
    job.fit(Skipping(), loader(4))

    assert harness.summary().kept_steps == job.global_step == 4


def test_weight_averagings_last_pass_is_no_step(callback):
    class Normalized(Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(4)

    averaging = callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1, device=None)
    job = trainer([callback, averaging], max_steps=-1, max_epochs=2)
    job.fit(Normalized(), loader(3))

    assert harness.summary().kept_steps == job.global_step


def test_a_killed_loader_worker_fails_the_attempt(callback):
    class Dying(list):
        def __getitem__(self, index):
            if index == 3:
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__getitem__(index)

    data = torch.utils.data.DataLoader(Dying(list(tiny_torch.Data(8))), num_workers=1)
    with pytest.raises((RuntimeError, OSError, EOFError)):
        trainer([callback]).fit(Module(), data)

    assert checks.outcomes() == ["failed"]


def test_a_save_that_hangs_after_fit_is_found_and_its_error_fails_the_attempt():
    def hangs():
        return [f for f in harness.summary().findings if f.kind == "hang"]

    class Stuck(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            time.sleep(0.3)
            eventually(hangs)
            raise TimeoutError("the other ranks never came")

    callback = MeasurementCallback(run="job", stall_limits={"checkpoint_save": 0.2})
    job = trainer([callback], plugins=[Stuck()])
    job.fit(Module(), loader())
    with pytest.raises(TimeoutError):
        job.save_checkpoint("final.ckpt")

    assert checks.outcomes() == ["failed"]
    assert harness.summary().kept_steps == 6


def test_testing_after_fit_leaves_the_finished_attempt_as_it_was(callback):
    job = trainer([callback])
    module = Module()
    job.fit(module, loader())
    job.validate(module, loader(2), verbose=False)
    measurement.shutdown()

    assert "evaluation" not in assert_clean_run_of(6).phase_counts
