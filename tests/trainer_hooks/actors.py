"""A Monarch controller. The first argument names the scenario to run."""

import asyncio
import os
import pickle
import signal
import sys

import monarch.actor
from monarch.actor import Actor, concurrent_endpoint, current_rank, endpoint, this_host

from trainer_hooks.monarch import measured, watched


class Base(Actor):
    @endpoint
    def inherited(self, fail):
        if fail:
            raise KeyError("missing")
        return current_rank().rank


@measured()
class Trainer(Base):
    def __init__(self, factor=1):
        self.factor, self.rank = factor, current_rank().rank

    @endpoint
    def scale(self, number):
        return self.factor * number

    @endpoint
    def crash(self):
        if current_rank().rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    @endpoint
    def ask(self, other):
        return other.add.call_one(2, 3).get()

    def __cleanup__(self, error):
        with open(f"cleaned-{self.rank}", "w"):
            pass


@measured()
class Server(Actor):
    def __init__(self):
        self.opened = asyncio.Event()

    @endpoint
    async def add(self, a, b):
        return a + b

    @endpoint(explicit_response_port=True)
    async def echo(self, port, text):
        port.send(text)

    @concurrent_endpoint
    async def wait_then_fail(self):
        await self.opened.wait()
        raise ValueError("late")

    @endpoint
    async def open(self):
        self.opened.set()


def outcome(future):
    try:
        return future.get()
    except BaseException as error:
        print("raised", type(error).__name__, file=sys.stderr)
        return type(error).__name__


def calls():
    procs = this_host().spawn_procs(per_host={"gpus": 2})
    trainers = watched(procs.spawn("trainer", Trainer, 3))
    second = trainers.slice(gpus=1)
    assert len(trainers) == 2
    assert list(trainers.scale.call(2).get().values()) == [6, 6]
    assert sorted(future.get() for future in trainers.inherited.stream(False)) == [0, 1]
    assert outcome(second.inherited.call_one(True)) == "ActorError"

    server = watched(procs.spawn("server", Server)).slice(gpus=0)
    assert second.ask.call_one(server).get() == 5
    assert server.echo.call_one("hello").get() == "hello"
    assert pickle.loads(pickle.dumps(Trainer)) is Trainer

    async def concurrently():
        waiting = server.wait_then_fail.call_one()
        await server.open.call_one()
        try:
            await waiting
        except monarch.actor.ActorError as error:
            return error.exception

    assert isinstance(asyncio.run(concurrently()), ValueError)
    procs.stop().get()


def left_running():
    procs = this_host().spawn_procs(per_host={"gpus": 2})
    procs.spawn("trainer", Trainer).scale.call(1).get()


def killed():
    monarch.actor.unhandled_fault_hook = lambda failure: None
    procs = this_host().spawn_procs(per_host={"gpus": 2})
    trainers = watched(procs.spawn("trainer", Trainer))
    trainers.scale.call(1).get()
    assert outcome(trainers.crash.call()) == "SupervisionError"


if __name__ == "__main__":
    globals()[sys.argv[1]]()
