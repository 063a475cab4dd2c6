"""Trains a small network to tell spirals apart: `python -m recorders.cli.demo.trainer CONFIG.json`.

It knows nothing of any cloud. Its config's `recorder_type` decides where measurements go.
"""

from __future__ import annotations

import json
import sys
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recorders import Event, measurement

Array = NDArray[Any]

_SPIRALS = 3
_WIDTHS = (2, 256, 256, _SPIRALS)
_BATCH = 512
_LEARNING_RATE = 0.25


@dataclass(frozen=True)
class TrainerConfig:
    """A trainer's own config, which is handed whole to `measurement.initialize`."""

    steps: int
    checkpoint: str
    checkpoint_every: int
    recorder_type: str
    recorder_spec: dict[str, str]
    run: str
    dir: str
    metadata: dict[str, str]
    #: Long enough for a busy machine to load a recorder's SDK after a short run.
    shutdown_seconds: float = 60.0


def load_batch(seed: int, size: int = _BATCH) -> tuple[Array, Array]:
    """Points on noisy spirals, and the spiral that each belongs to."""
    random = np.random.default_rng(seed)
    spirals, radius = random.integers(_SPIRALS, size=size), random.uniform(0.1, 1, size)
    angle = 2 * np.pi * spirals / _SPIRALS + 7 * radius + random.normal(0, 0.3, size)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1), spirals


def new_model() -> list[Array]:
    """One matrix a layer. The last row of each is its bias."""
    random = np.random.default_rng(0)
    return [random.normal(0, (2 / n) ** 0.5, (n + 1, m)) for n, m in pairwise(_WIDTHS)]


def forward(model: list[Array], points: Array) -> tuple[list[Array], Array]:
    """Each layer's input, and the probability of each spiral."""
    inputs = [points]
    for layer in model[:-1]:
        inputs.append(np.maximum(inputs[-1] @ layer[:-1] + layer[-1], 0))
    logits = inputs[-1] @ model[-1][:-1] + model[-1][-1]
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return inputs, odds / odds.sum(axis=1, keepdims=True)


def train_step(model: list[Array], points: Array, spirals: Array) -> float:
    """One step of gradient descent, in place. Returns the loss before it."""
    inputs, probabilities = forward(model, points)
    loss = -np.log(probabilities[np.arange(len(spirals)), spirals] + 1e-12).mean()
    error = (probabilities - np.eye(_SPIRALS)[spirals]) / len(spirals)
    for layer, given in zip(reversed(model), reversed(inputs), strict=True):
        gradient = np.vstack([given.T @ error, error.sum(axis=0)])
        error = (error @ layer[:-1].T) * (given > 0)
        layer -= _LEARNING_RATE * gradient
    return float(loss)


def evaluate(model: list[Array]) -> float:
    """The accuracy on points that training never sees."""
    points, spirals = load_batch(seed=0, size=8 * _BATCH)
    return float((forward(model, points)[1].argmax(axis=1) == spirals).mean())


def save(path: Path, model: list[Array], step: int) -> None:
    """Writes beside the checkpoint and renames, so that a kill cannot leave half of one."""
    partial = path.with_suffix(".partial.npz")
    np.savez(partial, *model, step=step)
    partial.replace(path)


def restore(path: Path) -> tuple[list[Array], int]:
    """The model, and the last step that it was trained on."""
    with np.load(path) as saved:
        return [saved[f"arr_{n}"] for n in range(len(_WIDTHS) - 1)], int(saved["step"])


def train(config: TrainerConfig) -> None:
    """Resumes from the checkpoint if there is one. Prints a JSON line for each step."""
    checkpoint = Path(config.checkpoint)
    with measurement.initialize(config, rank=0, world_size=1):
        with measurement.phase("training_preparation"):
            model, done = new_model(), 0
        if checkpoint.exists():
            with measurement.phase("checkpoint_restore"):
                model, done = restore(checkpoint)
        for step in range(done + 1, config.steps + 1):
            with measurement.phase("data_loading"):
                points, spirals = load_batch(seed=step)
            measurement.record(Event.START_STEP, step)
            loss = train_step(model, points, spirals)
            measurement.record(Event.END_STEP, step, loss=loss, samples=len(points))
            if step % config.checkpoint_every == 0 or step == config.steps:
                with measurement.phase("evaluation"):
                    measurement.record(Event.VALUES, step, accuracy=evaluate(model))
                with measurement.phase("checkpoint_save"):
                    save(checkpoint, model, step)
            print(json.dumps({"step": step, "loss": loss}), flush=True)


if __name__ == "__main__":
    train(TrainerConfig(**json.loads(Path(sys.argv[1]).read_text())))
