"""A JAX loop with Orbax and known delays. With the argument `async`, it saves in a thread."""

import os
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from tests.trainer_hooks.harness import delay, die_at, timed
from trainer_hooks.jax import MeasurementHook

STEPS, SAVE_EVERY = 12, 4


class SlowManager(ocp.CheckpointManager):
    def save(self, step, **kwargs):
        if step % SAVE_EVERY:
            return super().save(step, **kwargs)
        with timed("checkpoint_save"):
            delay("-", 0.2)
            return super().save(step, **kwargs)

    def restore(self, step, **kwargs):
        with timed("checkpoint_restore"):
            delay("-", 0.5)
            return super().restore(step, **kwargs)


def batches(first):
    for step in range(first, STEPS + 1):
        delay("data_loading", 0.1)
        yield step, np.random.default_rng(step).normal(size=(8, 4)).astype(np.float32)


def train_step(weights, batch):
    delay("program_startup", 1.0)  # This line runs only while JAX traces.
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean((batch @ w - 1) ** 2))(weights)
    return weights - 0.1 * gradient, loss


def main(hook):
    options = ocp.CheckpointManagerOptions(
        should_save_fn=lambda step, latest: step % SAVE_EVERY == 0,
        enable_async_checkpointing="async" in sys.argv,
    )
    manager = SlowManager(os.path.abspath("checkpoints"), options=options)
    hook.checkpointer(manager)
    state = {"weights": jax.device_put(np.zeros(4, np.float32))}
    if done := manager.latest_step() or 0:
        state = manager.restore(done, args=ocp.args.StandardRestore(state))
    weights = state["weights"]

    step_function = hook.step(jax.jit(train_step), first_step=done + 1)
    for step, batch in hook.data(batches(done + 1)):
        weights, loss = step_function(weights, batch)
        loss.block_until_ready()
        hook.log(loss=loss)
        die_at(step)
        if step % 3 == 0:
            with hook.phase("evaluation"):
                delay("evaluation", 0.2)
        manager.save(step, args=ocp.args.StandardSave({"weights": weights}))
        if step % SAVE_EVERY == 1:  # So that the kill finds the last save complete.
            with timed("checkpoint_save"):
                manager.wait_until_finished()
    with timed("checkpoint_save"):
        manager.close()
    Path("loss").write_text(repr(float(loss)))


with MeasurementHook() as hook:
    main(hook)
