"""Seeded jobs with noise, heavy tails, a warm-up and recurring work, and a known slowdown."""

import math
import random
from dataclasses import dataclass

from recorders.events import Event
from tests.support.timelines import Process

SHAPES = ("sudden", "passing", "creeping")


@dataclass(frozen=True, kw_only=True)
class PacedJob:
    process: Process
    #: The first slow step and the time that the slowdown added. None and 0 in a healthy job.
    first_step: int | None
    lost_seconds: float
    habits: dict


def paced_job(seed, shape=None, by=0.1):
    """Returns a job whose steps become longer by that share. A creep reaches twice as much."""
    rng = random.Random(seed)
    steps = round(math.exp(rng.uniform(math.log(800), math.log(6000))))
    habits = {
        "steps": steps,
        "seconds": math.exp(rng.uniform(math.log(0.2), math.log(5))),
        "noise": rng.uniform(0.01, 0.1),
        "memory": rng.choice((0, 0, 0.5, 0.8)),
        "tails": rng.choice((0, 0.01, 0.03, 0.05)),
        "warm_up": rng.choice((0, 5, 20, 50)),
        "period": rng.choice((0, 7, 10, 16, 25, 50, 100)),
        "burst": rng.choice((0, 0, 0, 10, 30)),
        "tokens": rng.choice(("none", "steady", "varying", "growing")),
        "speed_up": not shape and rng.random() < 0.15,
    }
    first = round(steps * rng.uniform(0.25, 0.6))
    last = first + round(steps * 0.25) if shape == "passing" else steps
    process = Process()
    lost = 0.0
    noise = 0.0
    for step in range(1, steps + 1):
        noise = habits["memory"] * noise + math.sqrt(1 - habits["memory"] ** 2) * rng.gauss(0, 1)
        work = _work(habits, step, rng)
        seconds = habits["seconds"] * work * math.exp(habits["noise"] * noise)
        if habits["speed_up"] and step > first:
            seconds *= 0.8
        added = 0.0
        if shape and first <= step <= last:
            added = (
                seconds * by * (2 * (step - first) / (last - first) if shape == "creeping" else 1)
            )
        lost += added
        values = {"loss": (2 + 8 * step**-0.5) * math.exp(rng.gauss(0, habits["noise"]))}
        if habits["tokens"] != "none":
            values["tokens"] = round(4096 * work)
        process.record(Event.START_STEP, step).wait(seconds + added + _extra(habits, step, rng))
        process.record(Event.END_STEP, step, values=values)
        if step % 200 == 0:
            process.phase("checkpoint_save", 3 * habits["seconds"])
    return PacedJob(
        process=process.end(), first_step=first if shape else None, lost_seconds=lost, habits=habits
    )


def _work(habits, step, rng):
    if habits["tokens"] == "growing":
        return 1 + 4 * step // habits["steps"] / 2
    return rng.uniform(0.7, 1.3) if habits["tokens"] == "varying" else 1


def _extra(habits, step, rng):
    """Returns the seconds that a healthy job also loses now and then."""
    share = 0.0
    if rng.random() < habits["tails"]:
        share += min(8, 0.3 * rng.paretovariate(1.3))
    if habits["warm_up"]:
        share += 2 * math.exp(-step / habits["warm_up"])
    if habits["period"] and step % habits["period"] == 0:
        share += 1.5
    # A checkpoint that is uploaded in the background slows the steps after it.
    if step > 200 and step % 200 < habits["burst"]:
        share += 0.3
    return share * habits["seconds"]
