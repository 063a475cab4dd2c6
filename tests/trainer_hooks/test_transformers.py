import copy
import pickle
import signal
from pathlib import Path

import pytest

from recorders import ConfigError, measurement
from tests.support import eventually
from tests.trainer_hooks import checks, harness

transformers = pytest.importorskip("transformers")
from tests.trainer_hooks.jobs import tiny_torch  # noqa: E402
from tests.trainer_hooks.jobs.transformers_job import trainer  # noqa: E402
from trainer_hooks.transformers import MeasurementCallback  # noqa: E402

JOB = Path(__file__).parent / "jobs" / "transformers_job.py"


class AtStepThree(transformers.TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_pre_optimizer_step(self, args, state, control, **kwargs):
        if state.global_step == 2:
            self.action()


@pytest.mark.slow
def test_a_killed_and_resumed_job_has_the_injected_breakdown():
    summary = checks.killed_and_resumed(JOB)

    assert {"loss", "learning_rate", "eval_loss"} <= set(summary.values)
    assert summary.phase_counts["checkpoint_save"] == 3


@pytest.mark.slow
def test_forked_and_spawned_workers_record_nothing():
    harness.run(JOB, "workers")

    for method in ("fork", "spawn"):
        checks.recorded_once(6, run=method)


@pytest.mark.slow
def test_two_ranks_show_the_straggler():
    harness.run(JOB, "ranks", ranks=2)

    for rank in (0, 1):
        checks.recorded_once(40, rank)
    checks.waited_in_sync(0, 8)
    assert checks.straggler() == (1, "forward")


@pytest.mark.slow
def test_the_weights_are_identical_and_no_tensor_is_read():
    results = []
    for callbacks in ([], [MeasurementCallback(run="job")]):
        job = trainer(callbacks, logging_steps=2, eval_strategy="steps", eval_steps=3)
        with tiny_torch.HostReads() as reads:
            job.train()
        results.append((job.model, reads.count))

    (plain, plain_reads), (hooked, hooked_reads) = results
    assert tiny_torch.same_weights(plain, hooked)
    assert hooked_reads == plain_reads
    assert checks.outcomes() == ["completed"]
    assert "checkpoint_restore" not in harness.summary().phase_counts


@pytest.mark.slow
@pytest.mark.parametrize("added_later", [False, True])
def test_an_exception_arrives_unchanged_and_ends_the_job_as_failed(added_later):
    error = RuntimeError("boom")

    def fail():
        raise error

    callback = MeasurementCallback(run="job")
    job = trainer([AtStepThree(fail)] + [callback] * (not added_later))
    if added_later:
        job.add_callback(callback)
    with pytest.raises(RuntimeError) as raised:
        job.train()

    assert raised.value is error
    assert measurement.current() is None
    assert checks.outcomes() == ["failed"]
    assert (checks.counts()["END_JOB"], harness.summary().kept_steps) == (1, 2)
    assert "evaluate" not in vars(job)


@pytest.mark.slow
def test_a_checkpoint_on_sigterm_ends_the_job_as_terminated():
    def terminate():
        manager.kill_wait = 0
        signal.raise_signal(signal.SIGTERM)
        eventually(lambda: manager.is_checkpoint_requested)

    job = trainer(
        [MeasurementCallback(run="job"), AtStepThree(terminate)], enable_jit_checkpoint=True
    )
    (manager,) = [
        c.jit_manager for c in job.callback_handler.callbacks if hasattr(c, "jit_manager")
    ]
    job.train()

    summary = harness.summary()
    assert [(a.outcome, a.reason) for a in summary.attempts] == [("terminated", "SIGTERM")]
    assert summary.phase_counts["checkpoint_save"] == 1


@pytest.mark.slow
def test_the_callback_can_be_copied_before_and_during_training():
    callback = MeasurementCallback(run="job")
    copies = []

    def make_copies():
        copies.extend([copy.deepcopy(callback), pickle.loads(pickle.dumps(callback))])

    make_copies()
    job = trainer([callback, AtStepThree(make_copies)])
    assert measurement.current() is None
    assert not Path("runs").exists()
    job.train()
    checks.recorded_once(6)

    trainer([copies[-1]]).train()
    assert checks.counts()["END_STEP"] == 12


@pytest.mark.slow
def test_a_trainer_with_the_callback_can_be_pickled():
    # After a failed run, Accelerate's own global state cannot be pickled.
    pytest.importorskip("accelerate").state.GradientState._reset_state()
    twin = pickle.loads(pickle.dumps(trainer([MeasurementCallback(run="job")])))
    twin.train()

    checks.recorded_once(6)


@pytest.mark.slow
def test_the_callback_joins_a_running_measurement_and_leaves_it_running():
    with measurement.initialize(run="job") as running:
        trainer([MeasurementCallback()]).train()
        assert measurement.current() is running

    checks.recorded_once(6)


@pytest.mark.slow
def test_a_removed_callback_records_nothing():
    job = trainer([MeasurementCallback(run="job")])
    job.remove_callback(MeasurementCallback)
    job.train()

    assert not Path("runs").exists()


def test_bad_configuration_is_refused_before_the_first_step():
    job = trainer([MeasurementCallback(recorder_type="nonesuch")])
    with pytest.raises(ConfigError, match="nonesuch"):
        job.train()

    assert job.state.global_step == 0
