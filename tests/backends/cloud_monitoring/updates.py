"""Updates with known contents."""

from dataclasses import replace

from recorders import Job, Summary
from recorders.summary import CATEGORIES, StepTimes, Window
from tests.backends.updates import make_update

LEADER = Job(run="llama", host="n1", world_size=4)
WORKER = replace(LEADER, rank=3, local_rank=1, leader=False)
STEPS = StepTimes(((1.0, 60), (2.0, 20)), count=80, total=100.0, recent=1.0, deviation=0.25)


def update(job=LEADER, seconds=None, *, final=False, deadline=None, counts=None, **fields):
    seconds = dict.fromkeys(CATEGORIES, 0.0) | (seconds or {"productive": 80.0, "restart": 20.0})
    elapsed = sum(seconds.values())
    goodput = seconds["productive"] / elapsed
    summary = Summary(
        job.run,
        whole_run=job.leader,
        outcome="completed" if final else "running",
        elapsed_seconds=elapsed,
        goodput=goodput,
        seconds=seconds,
        windows=(Window(86400, elapsed, goodput, seconds),),
        last_step=80,
        last_productive_step=79,
        step_time=STEPS,
        process_step_time=STEPS,
    )
    return make_update(
        replace(summary, **fields), job, counts=counts, final=final, deadline=deadline
    )


def dashboard_goodput(emulator):
    """Goodput as Google's dashboard computes it: from the last value of every series."""
    good = sum(series.value for series in emulator.series("goodput_time"))
    return good / (good + sum(series.value for series in emulator.series("badput_time")))
