import copy
import pickle
import signal
from pathlib import Path

import pytest

from recorders import ConfigError, measurement
from tests.support import python
from tests.trainer_hooks import checks, harness

lightning = pytest.importorskip("lightning")
import torch  # noqa: E402
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint, OnExceptionCheckpoint  # noqa: E402

from tests.trainer_hooks.jobs import tiny_torch  # noqa: E402
from tests.trainer_hooks.jobs.lightning_job import Module, loader, trainer  # noqa: E402
from trainer_hooks.lightning import MeasurementCallback  # noqa: E402

JOB = Path(__file__).parent / "jobs" / "lightning_job.py"
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class AtStepThree(lightning.Callback):
    def __init__(self, action):
        self.action = action

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if trainer.global_step == 2:
            self.action()


@pytest.mark.slow
def test_a_killed_and_resumed_job_has_the_injected_breakdown():
    summary = checks.killed_and_resumed(JOB)

    assert set(summary.values) == {"loss", "val_loss"}


@pytest.mark.slow
def test_forked_and_spawned_workers_record_nothing():
    harness.run(JOB, "workers")

    for method in ("fork", "spawn"):
        checks.recorded_once(6, run=method)


@pytest.mark.slow
def test_two_ranks_agree_on_the_run_and_show_the_straggler():
    harness.run(JOB, "ranks", env={"RECORDERS_RUN": ""})

    (run,) = [path.name for path in Path("runs").iterdir()]
    for rank in (0, 1):
        checks.recorded_once(40, rank, run)
    checks.waited_in_sync(0, 8, run)
    assert checks.straggler(run) == (1, "forward")


@pytest.mark.slow
def test_an_exception_in_a_spawned_rank_is_pinned_on_it():
    harness.run(JOB, "spawned", status=1)

    crash = harness.summary().findings[0]
    assert (crash.kind, crash.rank, crash.step) == ("crash", 1, 1)
    assert "boom" in crash.message
    assert checks.counts(1)["START_JOB"] == checks.counts(0)["START_JOB"] == 1


def test_the_weights_are_identical_and_no_tensor_is_read():
    results = []
    for callbacks in ([], [MeasurementCallback(run="job")]):
        module = Module()
        with tiny_torch.HostReads() as reads:
            trainer(callbacks, log_every_n_steps=2).fit(module, loader(3, shuffle=True), loader(2))
        results.append((module, reads.count))

    (plain, plain_reads), (hooked, hooked_reads) = results
    assert tiny_torch.same_weights(plain, hooked)
    assert hooked_reads == plain_reads
    assert checks.outcomes() == ["completed"]
    assert [entry.step for entry in harness.entries() if "loss" in entry.values] == [2, 3, 4, 6]
    assert "checkpoint_restore" not in harness.summary().phase_counts


def test_an_exception_arrives_unchanged_and_ends_the_job_as_failed():
    error = RuntimeError("boom")

    def fail():
        raise error

    job = trainer([MeasurementCallback(run="job"), AtStepThree(fail), OnExceptionCheckpoint(".")])
    with pytest.raises(RuntimeError) as raised:
        job.fit(Module(), loader())

    assert raised.value is error
    assert measurement.current() is None
    assert checks.outcomes() == ["failed"]
    assert checks.counts()["END_JOB"] == checks.counts()["END_CHECKPOINT_SAVE"] == 1
    assert harness.summary().kept_steps == 2
    assert "save_checkpoint" not in vars(job)


def test_sigterm_ends_the_job_as_terminated():
    terminate = AtStepThree(lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        trainer([MeasurementCallback(run="job"), terminate]).fit(Module(), loader())

    assert [(a.outcome, a.reason) for a in harness.summary().attempts] == [
        ("terminated", "SIGTERM")
    ]


@pytest.mark.slow
def test_a_loader_without_a_length_is_timed_too():
    class Stream:
        def __iter__(self):
            for batch in loader(3):
                harness.delay("data_loading", 0.3)
                yield batch

    with measurement.initialize(run="job"):
        trainer([MeasurementCallback()]).fit(Module(), Stream())

    checks.recorded_once(6)
    # Lightning fetches the very first batch while it prepares.
    assert harness.summary().seconds["data_loading"] >= 5 * 0.3


def test_with_manual_optimization_a_batch_is_a_step_across_a_resume():
    class Manual(Module):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch):
            for optimizer in self.optimizers():
                self.manual_backward(self.net(**batch)["loss"])
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(self.parameters(), lr=0.01) for _ in range(2)]

    saver = ModelCheckpoint("out", "{step}", every_n_train_steps=6, save_top_k=-1)
    trainer([MeasurementCallback(run="job"), saver], max_steps=8).fit(Manual(), loader())
    resumed = trainer([MeasurementCallback(run="job")], max_steps=12)
    resumed.fit(Manual(), loader(), ckpt_path="out/step=6.ckpt")

    assert harness.steps() == [1, 2, 3, 4, 4, 5, 6]


def test_the_callback_can_be_copied_before_and_during_training():
    callback = MeasurementCallback(run="job")
    copies = []

    def make_copies():
        copies.extend([copy.deepcopy(callback), pickle.loads(pickle.dumps(callback))])

    make_copies()
    assert measurement.current() is None
    assert not Path("runs").exists()
    module = Module()
    pickle_module = AtStepThree(lambda: copy.deepcopy(module))
    trainer([callback, AtStepThree(make_copies), pickle_module]).fit(module, loader())
    checks.recorded_once(6)

    trainer([copies[-1]]).fit(Module(), loader())
    assert checks.counts()["END_STEP"] == 12


def test_the_learning_rate_finder_s_steps_are_not_training():
    module = Module()
    module.lr = 0.1
    finder = LearningRateFinder(num_training_steps=20, early_stop_threshold=None)
    trainer([MeasurementCallback(run="job"), finder]).fit(module, loader())

    checks.recorded_once(6)
    assert checks.outcomes() == ["completed"]


def test_validation_alone_starts_no_job():
    trainer([MeasurementCallback(run="job")]).validate(Module(), loader(2), verbose=False)

    assert not Path("runs").exists()


def test_bad_configuration_is_refused_before_the_first_step():
    job = trainer([MeasurementCallback(recorder_type="nonesuch")])
    with pytest.raises(ConfigError, match="nonesuch"):
        job.fit(Module(), loader())

    assert job.global_step == 0


@pytest.mark.slow
def test_the_callback_works_under_the_name_pytorch_lightning():
    result = python(
        """
        import pytorch_lightning as pl
        from pytorch_lightning.demos.boring_classes import BoringModel
        from trainer_hooks.lightning import MeasurementCallback

        callbacks = [MeasurementCallback(run="job")]
        trainer = pl.Trainer(accelerator="cpu", max_steps=3, logger=False, callbacks=callbacks)
        trainer.fit(BoringModel())
        """,
        timeout=500,
    )

    assert result.returncode == 0, result.stderr
    checks.recorded_once(3)
