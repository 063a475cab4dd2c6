"""Chooses the clock for the device that a PyTorch model is on."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterable
from typing import Any

import torch

from trainer_hooks._common.device_clock import DeviceClock, OpaqueClock, TimedClock
from trainer_hooks._common.steps import StepTracker

_CAPTURE_MODE_RELAXED = 2


class _CudaStream:
    """The current stream of one CUDA device."""

    def __init__(self, device: torch.device) -> None:
        self._index = torch.cuda.current_device() if device.index is None else device.index
        # The generic classes are faster, but came with `torch.accelerator` in PyTorch 2.6.
        self._is_generic = hasattr(torch, "accelerator")

    def is_usable(self) -> bool:
        # Touching an event would spoil a CUDA graph that is being captured.
        return not torch.cuda.is_current_stream_capturing()

    def record_event(self, spare: Any | None) -> Any:
        cuda: Any = torch.cuda
        if self._is_generic:
            event = spare or torch.Event("cuda", enable_timing=True)
            event.record(torch.accelerator.current_stream(self._index))
        else:
            event = spare or cuda.Event(enable_timing=True)
            event.record(cuda.current_stream(self._index))
        return event

    def prepare_thread(self) -> None:
        # In the default mode, a query on this thread fails another thread's capture of a graph.
        mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
        with contextlib.suppress(OSError, AttributeError):  # ROCm's devices are called cuda too.
            ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        # A new thread would otherwise make a context on device 0, which takes its memory.
        torch.cuda.set_device(self._index)


def clock_for(devices: Iterable[torch.device]) -> DeviceClock | None:
    """Returns the clock of the first accelerator among the devices, or None for the CPU."""
    device = next((device for device in devices if device.type not in ("cpu", "meta")), None)
    if device is None:
        return None
    return TimedClock(_CudaStream(device)) if device.type == "cuda" else OpaqueClock()


def steps_on(devices: Iterable[torch.device], number: int = 1) -> StepTracker:
    """Returns a step tracker for those devices, whose first step has that number."""
    return StepTracker(clock_for(devices), number)
