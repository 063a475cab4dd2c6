"""A JAX loop with Orbax checkpoints. Each run trains 100 more steps.

python examples/jax_orbax.py && recorders report runs/jax-example
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from trainer_hooks.jax import MeasurementHook


@jax.jit
def train_step(state, batch):
    def error(weights):
        return jnp.mean((batch @ weights - batch.sum(axis=1)) ** 2)

    loss, gradient = jax.value_and_grad(error)(state["weights"])
    return {"weights": state["weights"] - 0.05 * gradient}, loss


with MeasurementHook(run="jax-example") as hook:
    options = ocp.CheckpointManagerOptions(save_interval_steps=50)
    manager = ocp.CheckpointManager(Path("checkpoints/jax-example").absolute(), options=options)
    with hook.checkpointer(manager):
        state = {"weights": jnp.zeros(64)}
        if done := manager.latest_step() or 0:
            state = manager.restore(done, args=ocp.args.StandardRestore(state))

        step_function = hook.step(train_step, first_step=done + 1)
        batches = (np.random.normal(size=(256, 64)) for _ in range(100))
        for step, batch in enumerate(hook.data(batches), done + 1):
            state, loss = step_function(state, batch)
            hook.log(loss=loss)
            manager.save(step, args=ocp.args.StandardSave(state))
