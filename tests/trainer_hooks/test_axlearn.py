"""The AXLearn bridge, against a stand-in that replays AXLearn's order of events on the real JAX."""

import copy
import json
import pickle
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from recorders import ConfigError, measurement
from tests.trainer_hooks import axlearn_stand_in as axlearn
from tests.trainer_hooks import harness


@pytest.fixture
def bridge():
    return axlearn.create(f"name={harness.RUN}")


def no_pause(category, seconds):
    pass


@pytest.mark.slow
def test_a_killed_and_resumed_run_has_the_breakdown_that_the_trainer_measured():
    summary = harness.kill_and_resume(axlearn.__file__, die_at=7)

    # The second process's imports are preparation too, and come before the trainer's stopwatch.
    imports = summary.attempts[1].launch_seconds
    assert imports > 0
    preparation = summary.seconds["training_preparation"] - imports
    harness.assert_close(
        {**summary.seconds, "training_preparation": preparation},
        *("accelerator_init", "training_preparation", "program_startup", "data_loading"),
        *("evaluation", "checkpoint_save", "checkpoint_restore"),
    )
    assert harness.steps() == [*range(1, 8), *range(5, 13)]
    assert (summary.redone_steps, summary.kept_steps) == (3, 12)
    assert [attempt.outcome for attempt in summary.attempts] == ["killed", "completed"]
    assert not [name for name in summary.seconds if name.startswith("custom:")]
    assert summary.values["loss"] == 0.5
    # Of 16 EVAL events, three evaluated. A loaded machine may stretch an empty one.
    assert 3 <= summary.phase_counts["evaluation"] <= 5


@pytest.mark.slow
def test_an_evaluation_is_not_charged_for_the_steps_queued_before_it(bridge):
    step = jax.jit(lambda m: jax.lax.fori_loop(0, 20, lambda _, m: jnp.tanh(m @ m), m).mean())
    matrix = jnp.ones((384, 384))
    step(matrix).block_until_ready()

    def pause(category, seconds):
        if category == "evaluation":
            harness.delay(category, seconds)

    axlearn.launch(bridge, max_step=10, pause=pause, train_step=lambda: step(matrix))

    harness.assert_close(harness.summary().seconds, "evaluation")


def test_the_job_is_dated_from_the_flags_but_starts_only_with_the_trainer(bridge):
    jax.devices()  # Starting the backend would be one more accelerator_init.
    time.sleep(0.3)
    assert measurement.current() is None
    axlearn.launch(bridge, pause=no_pause)

    summary = harness.summary()
    assert summary.seconds["accelerator_init"] >= 0.3
    assert summary.phase_counts["accelerator_init"] == 1
    assert summary.phase_counts["training_preparation"] == 1


def test_the_keys_of_axlearns_own_goodput_recorder_are_accepted():
    bridge = axlearn.create(
        "name=job",
        "upload_dir=summaries",
        "upload_interval=30",
        "rolling_window_size=86400,604800",
        "jax_backend=cpu",
        "recorder_type=log",
    )
    bridge.record(axlearn.Event.START_ACCELERATOR_INIT)
    config = measurement.current().config
    axlearn.launch(bridge, pause=no_pause)

    assert config.recorder_type == ("log", "tensorboard")
    assert (config.interval_seconds, config.window_seconds) == (30, (86400, 604800))
    assert list(Path("summaries").rglob("events.out.tfevents.*"))


def test_an_upload_dir_that_cannot_be_used_is_refused_with_the_fix():
    with pytest.raises(ConfigError, match="gs://BUCKET/PATH"):
        axlearn.launch(axlearn.create("name=job", "upload_dir=memory://bucket/x"), pause=no_pause)


def test_an_upload_dir_leaves_the_recorders_of_a_config_file_selected():
    Path("settings.json").write_text(json.dumps({"recorder_type": "log"}))
    bridge = axlearn.create("config=settings.json", "upload_dir=summaries")
    bridge.record(axlearn.Event.START_ACCELERATOR_INIT)
    config = measurement.current().config
    bridge.record(axlearn.Event.END_JOB)

    assert config.recorder_type == ("log",)


def test_an_exception_fails_the_attempt_though_the_end_comes_from_a_finally(bridge):
    with pytest.raises(ZeroDivisionError):
        axlearn.launch(bridge, pause=no_pause, train_step=lambda: 1 / 0)

    (attempt,) = harness.summary().attempts
    assert (attempt.outcome, attempt.reason) == ("failed", "ZeroDivisionError")


@pytest.mark.slow
def test_an_early_return_with_preparation_left_open_completes(bridge):
    axlearn.launch(bridge, max_step=0)

    assert harness.summary().outcome == "completed"
    harness.assert_close(harness.summary().seconds, "training_preparation")


@pytest.mark.slow
def test_the_newer_blocks_and_other_custom_badput_are_recorded(bridge):
    kinds = axlearn.EventType
    with bridge.record_event(kinds.JOB):
        with bridge.record_event(kinds.STEP, 3):
            pass
        with bridge.record_event(kinds.CUSTOM_BADPUT_EVENT, custom_badput_event_type="SDC"):
            harness.delay("custom:SDC", 0.5)

    assert harness.steps() == [3]
    harness.assert_close(harness.summary().seconds, "custom:SDC")


def test_the_spec_carries_keys_metadata_a_file_and_recorder_options():
    Path("settings.json").write_text(json.dumps({"run": "from-file"}))
    spec = "config=settings.json", "recorder_type=log", " stall_after_seconds = 5", "metadata.a=b=c"
    bridge = axlearn.create(*spec)
    bridge.record(axlearn.Event.START_ACCELERATOR_INIT)
    config = measurement.current().config
    bridge.record(axlearn.Event.END_JOB)

    assert (config.run, config.recorder_type) == ("from-file", ("log",))
    assert (config.limits.stall_after_seconds, config.metadata) == (5, {"a": "b=c"})


@pytest.mark.parametrize("item", ["log.colour=red", "recorder_spec=colour=red", "colour=red"])
def test_a_misspelt_key_or_option_raises_before_training(item):
    with pytest.raises(ConfigError, match="colour"):
        axlearn.launch(axlearn.create("recorder_type=log", item), pause=no_pause)
    assert not Path("checkpoint").exists()


def test_a_spec_with_no_key_is_refused_without_being_shown():
    with pytest.raises(ConfigError, match="number 2 is not KEY=VALUE") as raised:
        axlearn.create("name=x", "made-up-token")
    assert "made-up-token" not in str(raised.value)


def test_a_copy_keeps_the_spec(bridge):
    for step, again in enumerate([pickle.loads(pickle.dumps(bridge)), copy.deepcopy(bridge)], 1):
        axlearn.launch(again, max_step=4 * step, pause=no_pause)

    assert harness.steps() == list(range(1, 9))
