"""Two Monarch actors, one of which raises. Both sides name the actor and the endpoint.

python examples/monarch_actors.py && recorders report runs/monarch-example
"""

import time

from monarch.actor import Actor, ActorError, current_rank, endpoint, this_host

from recorders import Event, measurement
from trainer_hooks.monarch import measured, watched


@measured(run="monarch-example")
class Trainer(Actor):
    @endpoint
    def train(self, step):
        measurement.record(Event.START_STEP, step)
        time.sleep(0.05)
        measurement.record(Event.END_STEP, step)

    @endpoint
    def evaluate(self):
        if current_rank().rank == 1:
            raise FileNotFoundError("no evaluation data on this host")


if __name__ == "__main__":
    procs = this_host().spawn_procs(per_host={"gpus": 2})
    trainers = watched(procs.spawn("trainer", Trainer))
    for step in range(1, 11):
        trainers.train.call(step).get()
    try:
        trainers.evaluate.call().get()
    except ActorError:
        print("Going on without an evaluation.")
    procs.stop().get()
