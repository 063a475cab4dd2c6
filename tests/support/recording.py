"""Records through the public API, and reads back what the journal holds."""

import threading

import recorders
from recorders import Event, measurement

RUN = "runs/job"


def start(**keys):
    return measurement.initialize(**{"run": "job", **keys})


def entries(run_dir=RUN):
    """Ends the measurement, and returns its entries without the heartbeats."""
    measurement.shutdown()
    found = (entry for _, entry in recorders.read_entries(run_dir))
    return [entry for entry in found if entry.event is not Event.HEARTBEAT]


def only(event, run_dir=RUN):
    return [entry for entry in entries(run_dir) if entry.event is event]


def summary(run_dir=RUN):
    measurement.shutdown()
    return recorders.summarize(run_dir)


def train(steps, **values):
    for step in steps:
        measurement.record(Event.START_STEP, step)
        measurement.record(Event.END_STEP, step, **values)


class DeviceArray:
    """Stands for an array on an accelerator: reading it waits for the device."""

    def __init__(self, value, shape=(), ready=None):
        self.value, self.shape, self.ready = value, shape, ready
        self.read_by = []

    def __float__(self):
        self.read_by.append(threading.current_thread())
        if self.ready:
            self.ready.wait()
        return self.value

    item = __array__ = __int__ = __bool__ = __repr__ = block_until_ready = __float__
