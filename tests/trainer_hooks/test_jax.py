"""The JAX hook, with the real JAX and Orbax."""

import copy
import pickle
import socket
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from recorders import ConfigError, Event, measurement
from tests.support import ROOT, eventually
from tests.trainer_hooks import harness
from trainer_hooks.jax import MeasurementHook

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("train_jax.py")


@pytest.fixture
def hook():
    return MeasurementHook(run=harness.RUN)


@jax.jit
def heavy_step(matrix):
    """Tens of milliseconds of device work, launched in well under one."""
    matrix = jax.lax.fori_loop(0, 12, lambda _, m: jnp.tanh(m @ m), matrix)
    return matrix, matrix.mean()


@pytest.fixture
def matrix():
    return jax.block_until_ready(heavy_step(jnp.ones((384, 384))))[0]


def count(event):
    return sum(entry.event is event for entry in harness.entries())


@pytest.mark.parametrize("saving", ["sync", "async"])
def test_a_killed_and_resumed_run_has_the_breakdown_that_the_script_measured(saving):
    summary = harness.kill_and_resume(SCRIPT, saving, die_at=7)

    harness.assert_close(
        summary.seconds, "data_loading", "evaluation", "checkpoint_save", "checkpoint_restore"
    )
    assert summary.seconds["program_startup"] >= harness.spent()["program_startup"] >= 2
    assert harness.steps() == [*range(1, 8), *range(5, 13)]
    assert (summary.redone_steps, summary.kept_steps) == (3, 12)
    assert [attempt.outcome for attempt in summary.attempts] == ["killed", "completed"]
    assert summary.values["loss"] == float(Path("loss").read_text())


def test_weights_are_bit_identical_with_and_without_the_hook(hook):
    def train(wrap_step, wrap_data):
        @jax.jit
        def step(weights, key, batch):
            key, noise = jax.random.split(key)
            gradient = jax.grad(lambda w: jnp.mean((batch @ w - 1) ** 2))(weights)
            return weights - 0.1 * gradient + jax.random.normal(noise, (4,)), key

        np.random.seed(0)
        state, step = (jnp.zeros(4), jax.random.key(0)), wrap_step(step)
        for batch in wrap_data(np.random.normal(size=(8, 4)) for _ in range(20)):
            state = step(*state, batch)
        return np.asarray(state[0]).tobytes()

    with hook:
        measured = train(lambda step: hook.step(step, first_step=1), hook.data)

    assert harness.summary().kept_steps == 20
    assert measured == train(lambda step: step, iter)


def test_queued_steps_are_not_charged_to_whatever_waits_for_them(hook, matrix):
    launching = running = evaluating = 0.0
    with hook:
        step = hook.step(heavy_step, first_step=1)
        for _ in range(3):
            start = time.monotonic()
            for _ in range(10):
                matrix, loss = step(matrix)
            launching += time.monotonic() - start
            with hook.phase("evaluation"):
                loss.block_until_ready()
                ready = time.monotonic()
                time.sleep(0.5)
            running += ready - start
            evaluating += time.monotonic() - ready

    summary = harness.summary()
    assert launching < running / 2, "the hook made the host wait for the device"
    assert summary.seconds["evaluation"] == pytest.approx(evaluating, rel=0.1)
    assert summary.step_time.total == pytest.approx(running, rel=0.1)
    assert summary.step_time.p50 > running / 30 / 4


def test_loading_that_the_device_does_not_wait_for_costs_nothing(hook, matrix):
    with hook:
        step = hook.step(heavy_step, first_step=1)
        for _ in range(20):
            matrix, loss = step(matrix)
        hidden = 0.0
        for _ in hook.data(time.sleep(0.002) for _ in range(3)):
            hidden += 0.002
        assert not loss.is_ready()

    assert harness.summary().seconds["data_loading"] < hidden / 10


def test_the_device_is_followed_while_the_training_thread_is_blocked(hook, matrix):
    with hook:
        step = hook.step(heavy_step, first_step=1)
        for _ in range(5):
            matrix, _ = step(matrix)
        with hook.phase("checkpoint_save"):
            eventually(lambda: measurement.current().summary().phase == "checkpoint_save")
            assert measurement.current().summary().last_step == 5
    eventually(lambda: all(t.name != "recorders-device" for t in threading.enumerate()))


def test_the_training_thread_never_reads_or_waits_for_an_array(hook, matrix, monkeypatch):
    touched = []
    kind = type(matrix)
    for name in ("block_until_ready", "__array__", "__float__", "__bool__", "__int__", "item"):
        original = getattr(kind, name)

        def spy(self, *args, _original=original, **kwargs):
            touched.append(threading.current_thread())
            return _original(self, *args, **kwargs)

        monkeypatch.setattr(kind, name, spy)
    with hook:
        step = hook.step(heavy_step, first_step=1)
        for _ in hook.data(range(5)):
            matrix, loss = step(matrix)
            hook.log(loss=loss)
        assert threading.current_thread() not in touched
    float(loss)
    assert threading.current_thread() in touched


def test_a_step_that_donates_all_its_results_is_still_timed(hook, matrix):
    donating = jax.jit(lambda m: heavy_step(m)[0], donate_argnums=0)
    matrix = donating(matrix).block_until_ready()
    with hook:
        step = hook.step(donating, first_step=1)
        start = time.monotonic()
        for _ in range(20):
            matrix = step(matrix)
        matrix.block_until_ready()
        running = time.monotonic() - start

    assert harness.summary().step_time.total == pytest.approx(running, rel=0.1)


def test_a_later_recompile_is_compilation_and_is_counted_once(hook):
    @jax.jit
    def inner(x):
        time.sleep(0.5)
        return x + 1

    with hook:
        step = hook.step(jax.jit(lambda x: inner(x).sum()), first_step=1)
        with harness.timed("program_startup"):
            step(np.ones(2))
        for _ in range(6):
            step(np.ones(2))
        with harness.timed("program_startup"):
            step(np.ones(3))

    harness.assert_close(harness.summary().seconds, "program_startup")
    assert count(Event.START_COMPILATION) == 6  # Trace, lower and compile, twice.


def test_saves_that_the_manager_skips_are_not_saves(hook, tmp_path):
    options = ocp.CheckpointManagerOptions(should_save_fn=lambda step, latest: step == 20)
    with hook:
        manager = hook.checkpointer(ocp.CheckpointManager(tmp_path / "saved", options=options))
        saved = [manager.save(n, args=ocp.args.StandardSave({"w": np.ones(2)})) for n in range(30)]
    manager.close()

    assert saved == [n == 20 for n in range(30)]
    assert 1 <= count(Event.START_CHECKPOINT_SAVE) <= 3  # A loaded machine may stretch a skip.
    assert measurement.current() is None


@pytest.mark.parametrize("api", ["checkpointer", "v1"])
def test_other_orbax_classes_are_timed_too(hook, tmp_path, api):
    state = {"w": np.ones(2)}
    with hook, harness.timed("all"):
        if api == "v1":
            with hook.checkpointer(ocp.v1.training.Checkpointer(tmp_path / "saved")) as saver:
                saver.save(1, state)
                restored = saver.load(1)
        else:
            with hook.checkpointer(ocp.StandardCheckpointer()) as saver:
                saver.save(tmp_path / "saved", state)
                saver.wait_until_finished()
                restored = saver.restore(tmp_path / "saved", state)

    assert list(restored["w"]) == [1, 1]
    assert count(Event.START_CHECKPOINT_SAVE) >= 1
    assert count(Event.START_CHECKPOINT_RESTORE) == 1


def test_going_back_to_a_checkpoint_in_the_same_process_wastes_the_later_steps(hook):
    with hook:
        step = hook.step(jax.jit(jnp.sin), first_step=1)
        for _ in range(5):
            step(1.0)
        with hook.phase("checkpoint_restore"):
            hook.next_step = 4
        for _ in range(3):
            step(1.0)

    assert harness.summary().redone_steps == 2


def test_an_exception_passes_through_and_fails_the_attempt(hook, matrix):
    error = RuntimeError("diverged")
    with pytest.raises(RuntimeError) as raised, hook:
        step = hook.step(heavy_step, first_step=1)
        for _ in range(3):
            matrix, _ = step(matrix)
        raise error

    assert raised.value is error
    (attempt,) = harness.summary().attempts
    assert (attempt.outcome, attempt.last_step) == ("failed", 3)


def test_a_loader_that_raises_is_named_in_the_failure(hook):
    with pytest.raises(ZeroDivisionError), hook:
        list(hook.data(1 / n for n in (1, 0)))

    (failure,) = [entry for entry in harness.entries() if entry.event is Event.FAILURE]
    assert failure.details["phase"] == "data_loading"


def test_the_jax_hook_joins_a_measurement_that_is_running_and_leaves_it_running():
    with measurement.initialize(run=harness.RUN) as running:
        with MeasurementHook() as hook:
            hook.step(jax.jit(jnp.sin), first_step=7)(1.0)
        assert measurement.current() is running
    assert harness.steps() == [7]


def test_a_copy_made_before_or_after_the_start_is_unstarted_and_works(hook):
    copies = [pickle.loads(pickle.dumps(hook)), copy.deepcopy(hook)]
    with hook:
        hook.step(jax.jit(jnp.sin), first_step=1)(1.0)
        copies += [pickle.loads(pickle.dumps(hook)), copy.deepcopy(hook)]
    assert measurement.current() is None

    for first_step, again in enumerate([*copies, hook], 2):
        with again:
            again.step(jax.jit(jnp.sin), first_step=first_step)(1.0)
    assert harness.steps() == [1, 2, 3, 4, 5, 6]


def test_bad_arguments_say_what_to_give(hook):
    with pytest.raises(ConfigError, match="first_step must be a whole number, not None"):
        hook.step(jnp.sin, first_step=None)
    with pytest.raises(ConfigError, match="no save method"):
        hook.checkpointer("checkpoints")
    with pytest.raises(ConfigError, match="recorder_typo"), MeasurementHook(recorder_typo="x") as h:
        h.step(jnp.sin, first_step=1)(1.0)


def test_two_processes_take_their_ranks_from_jax_with_the_hook_made_first():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    source = """
        import sys, time, jax, numpy as np
        from jax.experimental import multihost_utils
        from trainer_hooks.jax import MeasurementHook

        with MeasurementHook() as hook:
            step = hook.step(multihost_utils.process_allgather, first_step=1)
            time.sleep(0.5)
            address, rank = sys.argv[1], int(sys.argv[2])
            jax.distributed.initialize(
                address, 2, rank, coordinator_bind_address=address,
                cluster_detection_method="deactivate",
            )
            for batch in hook.data(range(4)):
                assert len(step(np.float32(batch))) == 2
    """
    Path("job.py").write_text(textwrap.dedent(source))
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda rank: harness.run("job.py", address, rank), range(2)))

    assert harness.steps(rank=0) == harness.steps(rank=1) == [1, 2, 3, 4]
    summary = harness.summary()
    assert [(a.outcome, a.world_size) for a in summary.attempts] == [("completed", 2)]
    assert summary.seconds["other"] >= 0.5, "the job starts when the hook is made"
    assert summary.seconds["accelerator_init"] > 0


@pytest.mark.parametrize(("status", "outcome"), [(0, "completed"), (1, "failed")])
def test_without_a_with_block_exiting_with_steps_queued_ends_one_attempt(status, outcome):
    source = """
        import sys, jax, jax.numpy as jnp
        from trainer_hooks.jax import MeasurementHook

        step = MeasurementHook().step(jax.jit(lambda m: jnp.tanh(m @ m)), first_step=1)
        matrix = jnp.ones((700, 700))
        for _ in range(10):
            matrix = step(matrix)
        assert sys.argv[1] == "0"
    """
    Path("job.py").write_text(textwrap.dedent(source))
    harness.run("job.py", status, status=status)

    assert [attempt.outcome for attempt in harness.summary().attempts] == [outcome]
    assert status or harness.summary().kept_steps == 10


def test_the_example_runs_and_resumes():
    for _ in range(2):
        harness.run(ROOT / "examples" / "jax_orbax.py")
    summary = harness.summary("jax-example")
    assert (summary.kept_steps, summary.redone_steps) == (200, 0)
    assert summary.seconds["checkpoint_restore"] > 0
