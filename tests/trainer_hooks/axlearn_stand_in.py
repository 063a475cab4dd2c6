"""The least of AXLearn that its recorders meet: the registry, and its trainer's order of events.

AXLearn's release on PyPI has no measurement module, so tests put this one in its place. Run as a
script, it trains with known delays; the arguments are `--recorder_spec` values.
"""

import enum
import importlib
import sys
import types
from pathlib import Path

import jax
import numpy as np

from tests.trainer_hooks.harness import delay, die_at, timed

_SPANS = ["JOB", "ACCELERATOR_INIT", "TRAINING_PREPARATION", "DATA_LOADING", "CUSTOM_BADPUT_EVENT"]
Event = enum.Enum("Event", ["START_STEP", *(f"{e}_{s}" for s in _SPANS for e in ("START", "END"))])
EventType = enum.Enum("EventType", ["STEP", *_SPANS])
registry = {}


class Recorder:
    def __init__(self, cfg):
        self.config = cfg

    @classmethod
    def default_config(cls):
        return types.SimpleNamespace(set=types.SimpleNamespace)


def register_recorder(name):
    return lambda cls: registry.setdefault(name, cls)


def create(*spec, recorder_type="trainer_hooks.axlearn:recorders"):
    """Does what AXLearn does with its two flags."""
    for name in ("axlearn", "axlearn.common"):
        sys.modules[name] = types.ModuleType(name)
    sys.modules["axlearn.common.measurement"] = sys.modules[__name__]
    module, name = recorder_type.split(":")
    importlib.import_module(module)
    return registry[name].from_flags(fv=types.SimpleNamespace(recorder_spec=list(spec)))


def launch(recorder, **options):
    with timed("accelerator_init"):
        recorder.start_monitoring()
        recorder.record(Event.START_JOB)
    trainer = Trainer(recorder, **options)
    try:
        trainer.run()
    finally:
        recorder.record(Event.END_JOB)


class Trainer:
    def __init__(self, recorder, max_step=12, pause=delay, train_step=None):
        self.recorder, self.max_step, self.pause = recorder, max_step, pause
        self.train_step = train_step or (lambda: jax.device_put(np.float32(0.5)))
        self.checkpointer = types.SimpleNamespace(stop=lambda: None)
        self.step, self.compiled = 0, False
        with timed("accelerator_init"):  # The measurement starts in this call.
            recorder.record(Event.START_ACCELERATOR_INIT)
        pause("accelerator_init", 0.5)
        recorder.record(Event.END_ACCELERATOR_INIT)
        pause("training_preparation", 0.2)

    def run(self):
        with self.recorder.maybe_monitor_all():
            if not self._prepare_training():
                return
            while self.step < self.max_step:
                self.recorder.record(Event.START_DATA_LOADING)
                self.pause("data_loading", 0.1)
                self.recorder.record(Event.END_DATA_LOADING)
                self.step += 1
                self.recorder.record(Event.START_STEP, self.step)
                self._run_step()
            self.checkpointer.stop()

    def _prepare_training(self):
        self.recorder.record(Event.START_TRAINING_PREPARATION)
        self.restore_checkpoint()
        if not self.step:
            self._badput("EVAL", lambda: None)
        self.pause("training_preparation", 0.5)
        if self.step >= self.max_step:
            return False
        self.recorder.record(Event.END_TRAINING_PREPARATION)
        return True

    def _run_step(self):
        if not self.compiled:
            self._badput("COMPILATION_NO_XSC", lambda: self.pause("program_startup", 1.0))
            self.compiled = True
        outputs = {"loss": self.train_step()}
        self._badput("EVAL", lambda: self.step % 5 or self._evaluate(outputs["loss"]))
        die_at(self.step)
        self.save_checkpoint()

    def _evaluate(self, loss):
        loss.block_until_ready()
        self.pause("evaluation", 0.4)

    def _badput(self, name, work):
        self.recorder.record(Event.START_CUSTOM_BADPUT_EVENT, custom_badput_event_type=name)
        work()
        self.recorder.record(Event.END_CUSTOM_BADPUT_EVENT, custom_badput_event_type=name)

    def save_checkpoint(self):
        if self.step % 4 == 0:
            self.pause("checkpoint_save", 0.3)
            Path("checkpoint").write_text(str(self.step))

    def restore_checkpoint(self):
        if Path("checkpoint").exists():
            self.pause("checkpoint_restore", 0.5)
            self.step = int(Path("checkpoint").read_text())


if __name__ == "__main__":
    bridge = create(*sys.argv[1:])
    with timed("accelerator_init"):
        jax.devices()
    launch(bridge)
