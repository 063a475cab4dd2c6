"""The `nvidia` sampler, against a stand-in for the driver."""

import pynvml
import pytest

from recorders import ConfigError
from recorders.samplers.frameworks import Device
from recorders.samplers.nvidia import NvidiaSampler
from tests.samplers.nvml_stand_in import Gpu, install


def read(sampler):
    return {reading.name: reading.value for reading in sampler.sample()}


def test_faults_are_counted_from_the_first_sample(monkeypatch):
    gpu = Gpu("GPU-b")
    install(monkeypatch, Gpu("GPU-a"), gpu)
    sampler = NvidiaSampler(gpus=("GPU-b",))
    assert {name: value for name, value in read(sampler).items() if value} == {
        "gpu_index": 1,
        "gpu_temperature_celsius": 61,
        "gpu_power_watts": 350,
        "gpu_clock_mhz": 1980,
    }
    gpu.reasons = 0x40
    gpu.ecc_errors += 2
    gpu.millijoules += 5000
    gpu.remapped_rows = (0, 1, 1, 0)
    gpu.xids += [48, 45, 45]
    assert read(sampler).items() >= {
        ("gpu_thermal_throttled", 1),
        ("gpu_power_capped", 0),
        ("gpu_uncorrected_ecc_errors", 2),
        ("gpu_energy_joules", 5),
        ("gpu_remapped_rows", 1),
        ("gpu_remap_pending", 1),
        ("gpu_xid_48", 1),
        ("gpu_xid_45", 2),
    }


@pytest.mark.parametrize(
    ("code", "lost"), [(pynvml.NVML_ERROR_NOT_SUPPORTED, 0), (pynvml.NVML_ERROR_GPU_IS_LOST, 1)]
)
def test_a_query_fails_alone_and_a_lost_gpu_is_a_reading(monkeypatch, code, lost):
    install(monkeypatch, Gpu("GPU-a", ecc_errors=pynvml.NVMLError(code)))
    found = read(NvidiaSampler(gpus=("GPU-a",)))
    assert "gpu_uncorrected_ecc_errors" not in found
    assert (found["gpu_power_watts"], found["gpu_lost"]) == (350, lost)


def test_nvml_is_not_loaded_in_a_process_that_uses_no_gpu(monkeypatch):
    calls = install(monkeypatch, Gpu("GPU-a"))
    sampler = NvidiaSampler()
    assert read(sampler) == {}
    sampler.close()
    assert calls == []


@pytest.mark.parametrize(
    ("uuid", "environment", "last_model", "expected"),
    [
        ("GPU-c3", {"CUDA_VISIBLE_DEVICES": "0,1"}, "A100", "GPU-c3"),
        ("GPU-of-a-mig-instance", {}, "H100", None),
        (None, {}, "H100", "GPU-b2"),
        (None, {"CUDA_VISIBLE_DEVICES": "2,0"}, "H100", "GPU-a1"),
        (None, {"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-c"}, "A100", "GPU-c3"),
        (None, {"CUDA_VISIBLE_DEVICES": "MIG-a,MIG-c"}, "H100", None),
        (None, {}, "A100", None),
        (None, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "A100", "GPU-b2"),
    ],
)
def test_the_ranks_own_gpu_is_read_or_none_if_that_is_uncertain(
    monkeypatch, uuid, environment, last_model, expected
):
    calls = install(monkeypatch, Gpu("GPU-a1"), Gpu("GPU-b2"), Gpu("GPU-c3", name=last_model))
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    device = Device(name="cuda:1", cuda_ordinal=1, uuid=uuid)
    monkeypatch.setattr("recorders.samplers.nvidia.devices_in_use", lambda: [device])
    sampler = NvidiaSampler()
    assert {reading.device for reading in sampler.sample()} == {expected} - {None}
    sampler.close()
    assert calls == ["init", "shutdown"]


def test_an_index_in_place_of_a_uuid_is_refused():
    with pytest.raises(ConfigError, match="nvidia-smi -L"):
        NvidiaSampler(gpus=("0",))
