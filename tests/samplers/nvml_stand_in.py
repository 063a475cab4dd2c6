"""A stand-in for NVIDIA's driver. The real pynvml gives the constants and the errors."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml


@dataclass
class Gpu:
    """A value that is an exception is raised by its query, and one that is a function is called."""

    uuid: str
    name: str = "H100"
    reasons: object = 0x1
    ecc_errors: object = 3
    remapped_rows: object = (0, 0, 0, 0)
    celsius: object = 61
    milliwatts: object = 350_000
    millijoules: object = 9_000_000
    megahertz: object = 1980
    xids: list = field(default_factory=list)


def install(monkeypatch, *gpus):
    """Puts these GPUs behind pynvml, and returns the list of calls to init and shutdown."""
    calls = []

    def query(name):
        def answer(gpu, *arguments):
            value = getattr(gpu, name)
            if isinstance(value, Exception):
                raise value
            return value() if callable(value) else value

        return answer

    def wait(events, milliseconds):
        if not events[0].xids:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)
        return SimpleNamespace(eventData=events[0].xids.pop(0))

    functions = {
        "nvmlInit": lambda: calls.append("init"),
        "nvmlShutdown": lambda: calls.append("shutdown"),
        "nvmlDeviceGetCount": lambda: len(gpus),
        "nvmlDeviceGetHandleByIndex": gpus.__getitem__,
        "nvmlDeviceGetHandleByUUID": {gpu.uuid: gpu for gpu in gpus}.__getitem__,
        "nvmlDeviceGetIndex": gpus.index,
        "nvmlDeviceGetUUID": query("uuid"),
        "nvmlDeviceGetName": query("name"),
        "nvmlDeviceGetCurrentClocksEventReasons": query("reasons"),
        "nvmlDeviceGetTotalEccErrors": query("ecc_errors"),
        "nvmlDeviceGetRemappedRows": query("remapped_rows"),
        "nvmlDeviceGetTemperatureV": query("celsius"),
        "nvmlDeviceGetPowerUsage": query("milliwatts"),
        "nvmlDeviceGetTotalEnergyConsumption": query("millijoules"),
        "nvmlDeviceGetClockInfo": query("megahertz"),
        "nvmlEventSetCreate": list,
        "nvmlDeviceRegisterEvents": lambda gpu, kinds, events: events.append(gpu),
        "nvmlEventSetWait_v2": wait,
        "nvmlEventSetFree": list.clear,
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, name, function)
    return calls
