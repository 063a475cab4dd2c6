"""A recorder in AXLearn's own registry, which hands its trainer's events to `recorders`.

    --recorder_type=trainer_hooks.axlearn:recorders --recorder_spec=recorder_type=gcp:gcp

Importing this module registers it, which is how AXLearn's `module:name` form works.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import axlearn.common.measurement as theirs  # type: ignore[import-not-found]

from recorders import ConfigError, Event
from trainer_hooks._common.event_queue import PendingEvent
from trainer_hooks._common.patches import Patches
from trainer_hooks._common.session import Session, guarded
from trainer_hooks._jax import JaxJob, Outputs

__all__ = ["Bridge"]

_CUSTOM_PHASES = {
    "COMPILATION_NO_XSC": "compilation",
    "COMPILATION_WITH_XSC": "compilation",
    "EVAL": "evaluation",
}
#: How many frames may lie between the trainer's code and this module's.
_NEARBY_FRAMES = 16
#: Keys of AXLearn's own goodput recorder, and ours for the same setting.
_GOODPUT_KEYS = {
    "name": "run",
    "upload_interval": "interval_seconds",
    "rolling_window_size": "window_seconds",
}
_INIT = "accelerator_init"
_PREPARATION = "training_preparation"


@theirs.register_recorder("recorders")
class Bridge(theirs.Recorder):  # type: ignore[misc]
    """Each `--recorder_spec=KEY=VALUE` is a key of `measurement.initialize`.

    It also takes `config` for a file, `metadata.KEY`, `RECORDER.OPTION`, and the keys of
    AXLearn's own goodput recorder.
    AXLearn creates it before JAX knows the rank, so the measurement starts, and bad values raise
    `ConfigError`, when the trainer is about to be built.
    """

    def __init__(self, cfg: Any, job: JaxJob | None = None) -> None:
        super().__init__(cfg)
        self._job = job or JaxJob(Session())
        self._patches = Patches()
        self._outputs = Outputs()
        self._open: dict[str, PendingEvent] = {}
        self._error: BaseException | None = None
        # AXLearn creates its recorder first, and then connects the hosts.
        self._start_phase(_INIT)

    @classmethod
    def from_flags(cls, fv: Any) -> Bridge:
        keys = _parse(fv.recorder_spec or ())
        return cls._for(JaxJob(Session(keys.pop("config", None), **keys)))

    @classmethod
    def _for(cls, job: JaxJob) -> Bridge:
        return cls(cls.default_config().set(name="recorders"), job)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._for, (self._job,)

    def start_monitoring(self, **kwargs: Any) -> None:
        self._job.prepare()

    @contextmanager
    def maybe_monitor_all(self) -> Iterator[None]:
        # END_JOB follows, from a `finally` that does not say how training ended.
        try:
            yield
        except BaseException as error:
            self._error = error
            raise

    def record(self, event: Any, *args: Any, **kwargs: Any) -> None:
        if event.name == "START_JOB":
            if self._job.ended:
                self._job = self._job.successor()
                self._start_phase(_INIT)
            self._job.prepare()
        elif event.name == "END_JOB":
            self._end_job(self._error)
        else:
            self._job.start()
            self._translate(event.name, args, kwargs)

    @contextmanager
    def record_event(self, event: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
        """Records AXLearn's newer form, a block for each of its `EventType`s."""
        self.record(Event[f"START_{event.name}"], *args, **kwargs)
        try:
            yield
        except BaseException as error:
            if event.name == "JOB":
                self._error = error
            raise
        finally:
            if event.name != "STEP":  # The block only launches the step.
                self.record(Event[f"END_{event.name}"], *args, **kwargs)

    def _end_job(self, error: BaseException | None) -> None:
        self._patches.undo()
        self._open.clear()
        self._error = None
        self._job.end(error)

    @guarded
    def _translate(self, event: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if event == "START_STEP":
            self._start_step(args[0] if args else kwargs["step"])
            return
        edge, _, phase = event.lower().partition("_")
        if phase == "custom_badput_event":
            label = kwargs.get("custom_badput_event_type") or (args[0] if args else "unnamed")
            phase = _CUSTOM_PHASES.get(label, label)
        if edge == "end":
            self._end_phase(phase)
            if phase == _INIT:  # The trainer is being built, so the next moment is preparation.
                self._start_phase(_PREPARATION)
            return
        if phase == _INIT:
            self._end_phase(_PREPARATION)
        elif phase == _PREPARATION:
            self._end_phase(_INIT)
            self._watch_checkpoints()
        elif phase == "evaluation":
            self._finish_step()
        self._start_phase(phase)

    def _start_phase(self, phase: str) -> None:
        if phase not in self._open:
            # EVAL is recorded every step, whether or not an evaluation is due.
            self._open[phase] = self._job.events.start(phase, doubtful=phase == "evaluation")

    def _end_phase(self, phase: str) -> None:
        if (start := self._open.pop(phase, None)) is not None:
            self._job.events.end(start)

    def _start_step(self, step: int) -> None:
        self._end_phase(_INIT)
        self._end_phase(_PREPARATION)
        steps = self._job.steps
        steps.finish()  # If its loss was not found, the step before lasts until now.
        steps.renumber(step)
        steps.begin()

    def _finish_step(self) -> None:
        """Ends the step when its loss is ready. No event carries it, but the caller holds it."""
        frame = _trainer_frame("_run_step")
        outputs = frame.f_locals.get("outputs") if frame is not None else None
        if self._job.steps.open and isinstance(outputs, dict) and "loss" in outputs:
            values = {"loss": outputs["loss"]}
            self._job.steps.finish(self._outputs.done(values), values)

    def _watch_checkpoints(self) -> None:
        """Times the trainer's own methods, since no event marks a save or a restore."""
        self._patches.undo()
        if (frame := _trainer_frame("_prepare_training")) is None:
            return
        trainer = frame.f_locals["self"]
        restore = functools.partial(self._timed, "checkpoint_restore", False)
        save = functools.partial(self._timed, "checkpoint_save", True)
        self._patches.add(trainer, "restore_checkpoint", restore)
        self._patches.add(trainer, "save_checkpoint", save)
        self._patches.add(trainer.checkpointer, "stop", save)

    def _timed(
        self, phase: str, doubtful: bool, method: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        with self._job.events.phase(phase, doubtful=doubtful):
            return method(*args, **kwargs)


def _trainer_frame(function: str) -> FrameType | None:
    frame = sys._getframe().f_back
    for _ in range(_NEARBY_FRAMES):
        if frame is None or frame.f_code.co_name == function:
            return frame
        frame = frame.f_back
    return None


def _parse(spec: Iterable[str]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for index, item in enumerate(spec, 1):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not equals or not key:
            # The item is not shown, since it may be a secret.
            raise ConfigError(
                f"--recorder_spec number {index} is not KEY=VALUE. Write, for example,"
                " --recorder_spec=recorder_type=gcp:gcp --recorder_spec=gcp.project=my-project."
            )
        group, dot, member = key.partition(".")
        if key == "recorder_spec":
            keys.setdefault(key, []).append(value)
        elif dot and group in ("metadata", "stall_limits"):
            keys.setdefault(group, {})[member] = value
        elif dot:
            keys.setdefault("recorder_spec", []).append(f"{key}={value}")
        else:
            keys[_GOODPUT_KEYS.get(key, key)] = value
    keys.pop("jax_backend", None)  # JAX is asked instead.
    if upload_dir := keys.pop("upload_dir", None):
        _add_tensorboard(keys, upload_dir)
    return keys


def _add_tensorboard(keys: dict[str, Any], directory: str) -> None:
    """Selects the recorder that writes TensorBoard files into AXLearn's `upload_dir`."""
    keys["recorder_spec"] = [f"tensorboard.logdir={directory}", *keys.get("recorder_spec", ())]
    selected = keys.get("recorder_type") or os.environ.get("RECORDERS_RECORDER_TYPE")
    if not selected and ("config" in keys or os.environ.get("RECORDERS_CONFIG")):
        return  # The file selects the recorders, and a key here would replace its choice.
    names = [name.strip() for name in selected.split(",")] if selected else []
    if "none" not in names and "tensorboard" not in names:
        keys["recorder_type"] = [*names, "tensorboard"]
