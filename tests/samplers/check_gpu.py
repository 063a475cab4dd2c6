"""The `nvidia` sampler and NCCL's flight recorder on a real GPU. No test run collects this file:

python -m pytest -s tests/samplers/check_gpu.py
"""

import subprocess
import threading
import time

import pytest
import torch

from recorders import Event, measurement
from recorders.analysis.diagnosis.hangs import snapshots
from tests.support import python
from tests.trainer_hooks import harness

SAMPLE_SECONDS = 0.5
#: About a second of the device's time.
CYCLES = 2 * 10**9


def nvidia_smi(field):
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(command, text=True).splitlines()[0]


def test_the_readings_agree_with_nvidia_smi():
    x = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    with measurement.initialize(run="job", sample_seconds=SAMPLE_SECONDS) as running:
        began = time.monotonic()
        step = 0
        while time.monotonic() - began < 8:
            measurement.record(Event.START_STEP, step)
            for _ in range(50):
                x @ x
            torch.cuda.synchronize()
            step += 1
        for _ in range(1000):
            x @ x
        celsius, watts = map(float, nvidia_smi("temperature.gpu,power.draw").split(","))
        running.flush()
        readings = running.summary().readings
        (thread,) = [t for t in threading.enumerate() if "nvidia" in t.name]
        clock = time.pthread_getcpuclockid(thread.ident)
        before = time.clock_gettime(clock)
        time.sleep(10 * SAMPLE_SECONDS)
        print(readings, f"a sample takes {(time.clock_gettime(clock) - before) * 100:.2f} ms")

    uuid = nvidia_smi("uuid")
    assert readings["gpu_temperature_celsius"] == {uuid: pytest.approx(celsius, abs=10)}
    assert readings["gpu_power_watts"] == {uuid: pytest.approx(watts, rel=0.3)}
    assert readings["device_memory_bytes"]["cuda:0"] >= x.nbytes


def test_the_samplers_never_initialise_cuda():
    result = python(f"""
        import ctypes, time, torch
        from recorders import measurement
        spec = ["nvidia.gpus={nvidia_smi("uuid")}"]
        with measurement.initialize(run="job", sampler_spec=spec, sample_seconds=0.2) as running:
            time.sleep(3)
            running.flush()
            assert running.summary().readings["gpu_temperature_celsius"]
        not_initialized = 3
        assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(bytes(4)) == not_initialized
    """)
    assert result.returncode == 0, result.stderr


def test_a_pending_nccl_collective_is_saved(tmp_path):
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    x = torch.ones(1024, device="cuda")
    with measurement.initialize(run="job", stall_after_seconds=4):
        for step in range(5):
            measurement.record(Event.START_STEP, step)
            if step == 4:
                torch.cuda._sleep(12 * CYCLES)
            torch.distributed.all_reduce(x)
            torch.cuda.synchronize()
    torch.distributed.destroy_process_group()

    saved = [(entry.details or {}).get(snapshots.SNAPSHOT) for entry in harness.entries()]
    snapshot = [found for found in saved if found][-1]
    print(snapshot)
    (pending,) = [operation for operation in snapshot["operations"] if operation["is_pending"]]
    assert (pending["backend"], pending["name"]) == ("nccl", "all_reduce")
    assert (pending["number"], pending["elements"]) == (5, 1024)
