"""A real PyTorch loop with steps of 11 ms, with and without the hook, `gcp` and the samplers.

The time of a matrix product wavers by a tenth on a shared machine, which would hide a cost of 0.5%
for an hour. Both loops run the very same layers, and no hook runs inside those. So the layers' own
time is measured in each step and taken out of the difference, and whole steps serve as a check.
"""

from __future__ import annotations

import itertools
import math
import random
import threading
import time
from collections.abc import Iterator, Sequence
from statistics import mean, median, stdev
from typing import Any, NamedTuple

from benchmarks import harness
from benchmarks.harness import Row, isolated

STEP_SECONDS = 0.011
TARGET = 0.005
#: Turns are short, so that the machine's drift cancels out.
STEPS_IN_TURN = 5
PAIRS_OF_TURNS = 1400
#: Meanwhile the recorder's thread imports its SDK.
WARM_UP_PAIRS = 80
WIDTH = 256


class Turn(NamedTuple):
    """The seconds a step of one turn."""

    whole: float
    outside_layers: float


class Loops:
    """Two training loops over the same layers, each with its own outermost module and optimizer."""

    def __init__(self) -> None:
        import torch

        #: The seconds that the layers have taken in this turn, forward and backward.
        self._layer_seconds = 0.0
        blocks = [(torch.nn.Linear(WIDTH, WIDTH), torch.nn.ReLU()) for _ in range(4)]
        layers = torch.nn.Sequential(*itertools.chain(*blocks))
        loops = self

        class StartBackward(torch.autograd.Function):
            @staticmethod
            def forward(context: Any, output: torch.Tensor) -> torch.Tensor:
                return output.view_as(output)

            @staticmethod
            def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
                loops._layer_seconds -= time.perf_counter()
                return gradient

        class Network(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.layers = layers

            def forward(self, batch: torch.Tensor) -> Any:
                loops._layer_seconds -= time.perf_counter()
                output = StartBackward.apply(self.layers(batch))
                loops._layer_seconds += time.perf_counter()
                return output

        blocks[0][0].weight.register_post_accumulate_grad_hook(self._end_backward)
        self.models = [Network(), Network()]
        self.optimizers = [torch.optim.SGD(each.parameters(), lr=1e-4) for each in self.models]

    def _end_backward(self, weight: object) -> None:
        self._layer_seconds += time.perf_counter()

    def turn(self, side: int, batches: Iterator[Any]) -> Turn:
        """Takes a few steps of one loop."""
        model = self.models[side]
        optimizer = self.optimizers[side]
        self._layer_seconds = 0.0
        started = time.perf_counter()
        for batch in itertools.islice(batches, STEPS_IN_TURN):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        seconds = time.perf_counter() - started
        return Turn(
            whole=seconds / STEPS_IN_TURN,
            outside_layers=(seconds - self._layer_seconds) / STEPS_IN_TURN,
        )


def take_turns(config: dict[str, Any], pair_count: int) -> dict[str, Any]:
    """Returns pairs of turns, plain and measured, and the CPU share of the library's threads."""
    import torch

    from recorders import measurement
    from trainer_hooks.pytorch import measure

    torch.set_num_threads(1)
    loops = Loops()
    batch = torch.randn(256, WIDTH)
    for _ in range(6):
        seconds = median(loops.turn(0, itertools.repeat(batch)).whole for _ in range(9))
        batch = torch.randn(math.ceil(len(batch) * STEP_SECONDS / seconds), WIDTH)
    batches = itertools.repeat(batch)
    measured = measure(batches, loops.optimizers[1], loops.models[1], run="loop", **config)
    loaders = [batches, iter(measured)]
    order = random.Random(0)

    def pair() -> list[Turn]:
        turns = {side: loops.turn(side, loaders[side]) for side in order.sample([0, 1], 2)}
        return [turns[0], turns[1]]

    for _ in range(WARM_UP_PAIRS):
        pair()
    started = time.perf_counter()
    before_seconds = harness.background_seconds()
    pairs = [pair() for _ in range(pair_count)]
    share = (harness.background_seconds() - before_seconds) / (time.perf_counter() - started)

    running = measurement.current()
    assert running and running.summary().kept_steps == (WARM_UP_PAIRS + pair_count) * STEPS_IN_TURN
    assert any("host" in thread.name for thread in threading.enumerate()), "no sampler ran"
    return {"pairs": pairs, "background_share": share}


def mean_and_margin(values: Sequence[float]) -> tuple[float, float]:
    """Returns the mean, and half the width of its 95% interval."""
    return mean(values), 1.96 * stdev(values) / math.sqrt(len(values))


def run() -> Iterator[Row]:
    with harness.gcp_config() as config:
        result = isolated(take_turns, config, PAIRS_OF_TURNS)
    pairs = [(Turn(*plain), Turn(*measured)) for plain, measured in result["pairs"]]
    # Our threads run during both turns, so they are charged apart, as if they held up training.
    background = result["background_share"]
    step_seconds = mean(plain.whole for plain, _ in pairs)
    # A machine that has slowed since the calibration does not make the target easier.
    base_seconds = min(step_seconds, STEP_SECONDS)

    extra, margin = mean_and_margin(
        [(ours.outside_layers - plain.outside_layers) / base_seconds for plain, ours in pairs]
    )
    total = extra + background
    yield Row(
        f"a PyTorch loop with {step_seconds * 1000:.1f} ms steps, hook, `gcp` and samplers on",
        f"{total:+.2%} (95% interval {total - margin:+.2%} to {total + margin:+.2%}), of which "
        f"{background:.2%} is the CPU time of background threads",
        f"under {TARGET:.1%}",
        total + margin < TARGET,
    )
    extra, margin = mean_and_margin(
        [(ours.whole - plain.whole) / base_seconds for plain, ours in pairs]
    )
    total = extra + background
    yield Row(
        "the same from whole steps, with the layers' noise left in",
        f"{total:+.2%} (95% interval {total - margin:+.2%} to {total + margin:+.2%})",
        f"reaches below {TARGET:.1%}",
        total - margin < TARGET,
    )
