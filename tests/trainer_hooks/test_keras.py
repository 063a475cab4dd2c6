"""The Keras callback, with the real Keras: on JAX in this process, on torch too in scripts."""

import copy
import os
import pickle
import textwrap
import threading
from pathlib import Path

import numpy as np
import optuna
import pytest

from recorders import ConfigError, Event, measurement
from tests.support import ROOT
from tests.trainer_hooks import harness

os.environ["KERAS_BACKEND"] = "jax"

import keras

from trainer_hooks.keras import MeasurementCallback

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("train_keras.py")
X = np.random.default_rng(0).normal(size=(40, 4)).astype(np.float32)


class Data(keras.utils.PyDataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return X[index * 8 :][:8], X[index * 8 :][:8, 0]


@pytest.fixture
def callback():
    return MeasurementCallback(run=harness.RUN)


def build(optimizer="sgd", **options):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile(optimizer=optimizer, loss="mse", **options)
    return model


def fit(model, *callbacks, **options):
    """Five batches an epoch."""
    return model.fit(X, X[:, 0], batch_size=8, callbacks=list(callbacks), verbose=0, **options)


def count(event):
    return sum(entry.event is event for entry in harness.entries())


@pytest.mark.parametrize(("backend", "per_execution"), [("jax", 1), ("torch", 2)])
def test_a_killed_and_resumed_fit_has_the_breakdown_that_the_script_measured(
    backend, per_execution
):
    env = {"KERAS_BACKEND": backend}
    summary = harness.kill_and_resume(SCRIPT, per_execution, die_at=9, env=env)

    harness.assert_close(
        summary.seconds, "data_loading", "evaluation", "checkpoint_save", "checkpoint_restore"
    )
    assert harness.steps() == [*range(1, 10), *range(6, 16)]
    assert (summary.redone_steps, summary.kept_steps) == (4, 15)
    assert [attempt.outcome for attempt in summary.attempts] == ["killed", "completed"]
    assert summary.values["loss"] > 0 and summary.values["val_loss"] > 0


def test_weights_are_bit_identical_with_and_without_the_callback(callback):
    def train(*callbacks):
        keras.utils.set_random_seed(0)
        model = build("adam")
        fit(model, *callbacks, epochs=2, validation_split=0.2)
        return [weights.tobytes() for weights in model.get_weights()]

    assert train(callback) == train()


def test_on_torch_spawned_workers_change_no_weight_and_add_no_event():
    source = """
        import torch

        if __name__ == "__main__":
            import keras
            from trainer_hooks.keras import MeasurementCallback

            def train(*callbacks):
                keras.utils.set_random_seed(0)
                data = torch.utils.data.TensorDataset(torch.randn(40, 4), torch.randn(40))
                loader = torch.utils.data.DataLoader(
                    data, 8, shuffle=True, num_workers=1, multiprocessing_context="spawn",
                    persistent_workers=True,
                )
                model = keras.Sequential([keras.layers.Dropout(0.2), keras.layers.Dense(1)])
                model.compile(optimizer="adam", loss="mse")
                model.fit(loader, epochs=2, callbacks=list(callbacks), verbose=0, shuffle=False)
                return [weights.tobytes() for weights in model.get_weights()]

            assert train(MeasurementCallback()) == train()
    """
    Path("job.py").write_text(textwrap.dedent(source))
    harness.run("job.py", env={"KERAS_BACKEND": "torch"})

    assert harness.steps() == list(range(1, 11))
    assert count(Event.START_JOB) == count(Event.END_JOB) == 1


@pytest.mark.parametrize("per_execution", [1, 2, 8])
def test_every_batch_of_an_execution_is_a_step(callback, per_execution):
    model = build(steps_per_execution=per_execution)
    fit(model, callback, epochs=2)

    assert harness.steps() == list(range(1, 11))
    assert harness.summary().kept_steps == int(model.optimizer.iterations) == 10
    assert harness.summary().phase_counts["compilation"] > 0


@pytest.mark.parametrize("per_execution", [1, 2])
def test_with_accumulation_a_step_is_an_optimizer_step(callback, per_execution):
    optimizer = keras.optimizers.SGD(gradient_accumulation_steps=3)
    fit(build(optimizer, steps_per_execution=per_execution), callback, epochs=3)

    assert harness.steps() == [1, 2, 3, 4, 5]


def test_finding_the_end_of_a_generator_is_not_a_step(callback):
    build().fit((Data()[i] for i in range(5)), callbacks=[callback], verbose=0, shuffle=False)

    assert harness.steps() == [1, 2, 3, 4, 5]
    assert harness.summary().outcome == "completed"


def test_steps_go_on_from_a_loaded_model_or_from_initial_epoch(callback):
    model = build()
    fit(model, callback, keras.callbacks.ModelCheckpoint("model.keras"))
    fit(keras.saving.load_model("model.keras"), callback)
    fit(build(), callback, initial_epoch=2, epochs=3)

    assert harness.steps() == list(range(1, 16))
    assert count(Event.START_CHECKPOINT_SAVE) == 1


def test_saves_of_the_orbax_callback_are_seen(callback, tmp_path):
    fit(build(), keras.callbacks.OrbaxCheckpoint(str(tmp_path / "saved")), callback, epochs=2)

    assert count(Event.START_CHECKPOINT_SAVE) == 3  # And the wait for the last.


def test_batch_logs_stay_off_the_training_thread_as_without_the_callback(callback, monkeypatch):
    kind = type(keras.ops.ones(()))
    reads = []
    for name in ("block_until_ready", "__array__", "__float__", "__int__", "__bool__", "item"):
        original = getattr(kind, name)

        def spy(self, *args, _original=original, **kwargs):
            reads.append(threading.current_thread())
            return _original(self, *args, **kwargs)

        monkeypatch.setattr(kind, name, spy)
    converted = keras.src.utils.python_utils.pythonify_logs

    def pythonify(logs):
        reads.extend([threading.current_thread()] * bool(logs))
        return converted(logs)

    monkeypatch.setattr(keras.src.utils.python_utils, "pythonify_logs", pythonify)

    def reads_after_first_batch_begins(*callbacks):
        marker = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, logs: epoch or reads.clear()
        )
        fit(build(), *callbacks, marker, epochs=2)
        return reads.count(threading.current_thread())

    with measurement.initialize(run=harness.RUN):
        assert reads_after_first_batch_begins(callback) == reads_after_first_batch_begins() > 0


class BadData(Data):
    armed = False

    def __getitem__(self, index):
        if self.armed and index == 3:
            raise OSError("boom")
        return super().__getitem__(index)


@pytest.mark.parametrize("place", ["callback", "loader", "validation", "model"])
def test_an_exception_that_the_caller_catches_still_fails_the_attempt(callback, place):
    class Exploding(keras.layers.Layer):
        def call(self, x, training=False):
            if place == "model" and bad.armed:
                raise OSError("boom")
            return x

    def explode(*_):
        if place == "callback":
            raise OSError("boom")

    bad = BadData()
    model = keras.Sequential([keras.Input((4,)), Exploding(), keras.layers.Dense(1)])
    model.compile(optimizer="sgd", loss="mse")
    other = keras.callbacks.LambdaCallback(
        on_train_begin=lambda logs: setattr(bad, "armed", True), on_epoch_end=explode
    )
    with pytest.raises(OSError, match="boom"):
        model.fit(
            bad if place == "loader" else Data(),
            validation_data=bad if place == "validation" else None,
            callbacks=[other, callback],
            verbose=0,
        )

    assert [(a.outcome, a.reason) for a in harness.summary().attempts] == [("failed", "OSError")]
    assert measurement.current() is None
    assert not {"evaluate", "save", "save_weights", "load_weights"} & set(vars(model))


def test_a_failed_restore_that_a_callback_handles_is_no_failure(callback):
    model = build()

    def try_to_restore(logs):
        with pytest.raises(OSError):
            model.load_weights("missing.weights.h5")

    fit(model, keras.callbacks.LambdaCallback(on_train_begin=try_to_restore), callback)

    assert (harness.summary().outcome, harness.summary().kept_steps) == ("completed", 5)


def test_two_fits_in_the_users_measurement_are_one_attempt():
    model = build()
    with measurement.initialize(run=harness.RUN):
        fit(model, MeasurementCallback())
        fit(model, keras.callbacks.EarlyStopping("loss"), MeasurementCallback())

    assert harness.steps() == list(range(1, 11))
    assert len(harness.summary().attempts) == 1


@pytest.mark.parametrize("initial_epoch", [0, 1, 2])
def test_steps_count_on_after_a_second_compile(callback, initial_epoch):
    model = build()
    fit(model, callback, epochs=2)
    model.compile(optimizer="adam", loss="mse")
    fit(model, callback, initial_epoch=initial_epoch, epochs=initial_epoch + 1)
    fit(model, callback)

    assert harness.steps() == list(range(1, 21))
    assert (harness.summary().kept_steps, harness.summary().redone_steps) == (20, 0)


def test_steps_are_still_seen_after_a_callback_has_compiled_the_model_anew(callback):
    def recompile(epoch, logs):
        model.make_train_function(force=True)

    model = build()
    fit(model, callback, keras.callbacks.LambdaCallback(on_epoch_end=recompile), epochs=2)

    assert harness.steps() == list(range(1, 11))


def test_trials_in_the_users_measurement_all_count():
    with measurement.initialize(run=harness.RUN):
        for _ in range(2):
            fit(build(), MeasurementCallback())

    summary = harness.summary()
    assert (summary.kept_steps, summary.redone_steps) == (10, 0)
    assert not summary.warnings


@pytest.mark.parametrize("shared", [False, True])
def test_a_fit_inside_a_callback_is_left_out_with_a_warning(callback, shared, caplog):
    def train_probe(epoch, logs):
        if epoch == 0:
            fit(build(), callback if shared else MeasurementCallback())

    fit(build(), keras.callbacks.LambdaCallback(on_epoch_end=train_probe), callback, epochs=2)

    assert harness.steps() == list(range(1, 11))
    assert [attempt.outcome for attempt in harness.summary().attempts] == ["completed"]
    assert caplog.text.count("This training is not measured") == 1


def test_a_pruned_trial_is_no_crash(callback):
    def prune(epoch, logs):
        raise optuna.TrialPruned

    with pytest.raises(optuna.TrialPruned):
        fit(build(), callback, keras.callbacks.LambdaCallback(on_epoch_end=prune), epochs=2)

    assert (harness.summary().outcome, harness.summary().kept_steps) == ("completed", 5)


def test_a_retry_from_a_backup_in_the_same_process_wastes_the_later_steps(callback):
    def fail_once(epoch, logs):
        if epoch == 1 and not Path("failed").exists():
            Path("failed").touch()
            raise ConnectionError("a peer left")

    model = build()
    failing = keras.callbacks.LambdaCallback(on_epoch_end=fail_once)
    with pytest.raises(ConnectionError):
        fit(model, failing, keras.callbacks.BackupAndRestore("backup"), callback, epochs=3)
    fit(model, failing, keras.callbacks.BackupAndRestore("backup"), callback, epochs=3)

    assert (harness.summary().kept_steps, harness.summary().redone_steps) == (15, 5)


def test_a_callback_list_of_the_users_own_works(callback):
    model = build()
    callbacks = keras.callbacks.CallbackList([callback], add_history=True, model=model)
    model.fit(Data(), callbacks=callbacks, verbose=0)

    assert (harness.summary().outcome, harness.summary().kept_steps) == ("completed", 5)


def test_evaluate_and_predict_alone_start_nothing(callback):
    model = build()
    model.evaluate(Data(), callbacks=[callback], verbose=0)
    model.predict(X, callbacks=[callback], verbose=0)

    assert not Path("runs").exists()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_loader_workers_add_no_event(callback):
    data = Data(workers=2, use_multiprocessing=True)
    build().fit(data, epochs=2, callbacks=[callback], verbose=0)

    assert harness.steps() == list(range(1, 11))
    assert count(Event.START_JOB) == count(Event.END_JOB) == 1


def test_the_callback_can_be_pickled_and_copied_before_and_during_a_fit(callback):
    def make_copies(*_):
        copies.extend([pickle.loads(pickle.dumps(callback)), copy.deepcopy(callback)])

    copies, model = [], build()
    make_copies()
    fit(model, callback, keras.callbacks.LambdaCallback(on_epoch_end=make_copies))
    for again in copies:
        fit(model, again)

    assert harness.steps() == list(range(1, 26))


def test_bad_configuration_raises_before_the_first_step():
    model = build()
    with pytest.raises(ConfigError, match="no_such_recorder"):
        fit(model, MeasurementCallback(recorder_type="no_such_recorder"))
    assert int(model.optimizer.iterations) == 0


def test_the_example_runs():
    harness.run(ROOT / "examples" / "keras_fit.py", env={"KERAS_BACKEND": "jax"})
    assert harness.summary("keras-example").kept_steps == 100
