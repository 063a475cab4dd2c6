"""A real PyTorch loop with steps of 10 ms, with and without the hook and `gcp`."""

from __future__ import annotations

import itertools
import math
import random
import time
from collections.abc import Iterable, Iterator
from statistics import mean, stdev
from typing import Any

from benchmarks import harness
from benchmarks.harness import Row, isolated

STEP_SECONDS = 0.010
#: Pairs of turns, and the steps in a turn. Turns are short so that the machine's drift cancels.
PAIRS, STEPS = 1200, 10


def differences(config: dict[str, Any]) -> list[list[float]]:
    """Pairs of step times: plain and measured. Then the CPU share of our threads.

    Both loops run in one process on the same weights, taking turns in random order. Our threads
    run during both, so their CPU time is measured apart, and charged as if it all held up training.
    """
    import torch

    from recorders import measurement
    from trainer_hooks.pytorch import measure

    torch.set_num_threads(1)

    def network() -> torch.nn.Module:
        layers = [(torch.nn.Linear(256, 256), torch.nn.ReLU()) for _ in range(4)]
        return torch.nn.Sequential(*itertools.chain(*layers))

    models = [network(), network()]
    for one, other in zip(*(model.parameters() for model in models), strict=True):
        other.data = one.data
    optimizers = [torch.optim.SGD(model.parameters(), lr=1e-4) for model in models]

    def turn(side: int, batches: Iterable[torch.Tensor]) -> float:
        model, optimizer = models[side], optimizers[side]
        started = time.perf_counter()
        for batch in itertools.islice(batches, STEPS):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return (time.perf_counter() - started) / STEPS

    batch = torch.randn(256, 256)
    for _ in range(6):
        seconds = min(turn(0, itertools.repeat(batch)) for _ in range(3))
        batch = torch.randn(round(len(batch) * STEP_SECONDS / seconds), 256)
    measured = measure(itertools.repeat(batch), optimizers[1], models[1], run="loop", **config)
    loaders = [itertools.repeat(batch), iter(measured)]
    for _ in range(40):  # The recorder's thread imports its SDK.
        turn(1, loaders[1])

    pairs, order = [], random.Random(0)
    started, others = time.perf_counter(), harness.background_seconds()
    for _ in range(PAIRS):
        times = {side: turn(side, loaders[side]) for side in order.sample([0, 1], 2)}
        pairs.append([times[0], times[1]])
    others = harness.background_seconds() - others
    share = others / (time.perf_counter() - started)
    running = measurement.current()
    assert running and running.summary().kept_steps >= PAIRS * STEPS
    return [*pairs, [share]]


def run() -> Iterator[Row]:
    with harness.gcp_config() as config:
        *pairs, (share,) = isolated(differences, config)
    plain = mean(pair[0] for pair in pairs)
    extra = [(measured - bare) / plain for bare, measured in pairs]
    margin = 1.96 * stdev(extra) / math.sqrt(len(extra))
    total = mean(extra) + share
    yield Row(
        f"a PyTorch loop with {plain * 1000:.1f} ms steps, hook and `gcp` on",
        f"{total:+.2%} (95% interval {total - margin:+.2%} to {total + margin:+.2%}), of which "
        f"{share:.2%} is the CPU time of background threads",
        "under 0.5%",
        total + margin < 0.005,
    )
