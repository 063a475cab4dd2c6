"""The names of the built-in plugins, and the form of `recorder_type` and `sampler_type`."""

from __future__ import annotations

from collections.abc import Mapping

#: Each built-in's module, and the modules that its extra, which has its name, installs.
BUILT_IN: Mapping[str, tuple[str, tuple[str, ...]]] = {
    "gcp": ("recorders.gcp", ("google.cloud.monitoring_v3", "grpc", "grpc_status")),
    "otel": (
        "recorders.backends.otel",
        ("opentelemetry.sdk", "opentelemetry.exporter.otlp.proto.common"),
    ),
    "prometheus": ("recorders.backends.prometheus", ("prometheus_client",)),
    "tensorboard": ("recorders.backends.tensorboard", ("tensorboard", "google_crc32c")),
    "mlflow": ("recorders.backends.mlflow", ("mlflow",)),
    "wandb": ("recorders.backends.wandb", ("wandb",)),
    "log": ("recorders.backends.log", ()),
    "webhook": ("recorders.backends.webhook", ()),
    "capture": ("recorders.testing.capturing", ()),
}
BUILT_IN_SAMPLERS: Mapping[str, tuple[str, tuple[str, ...]]] = {
    "host": ("recorders.samplers.host", ()),
    "nvidia": ("recorders.samplers.nvidia", ("pynvml",)),
}


def recorder_name(recorder_type: str) -> str:
    """The registered name in one item of `recorder_type`."""
    return recorder_type.rpartition(":")[2].strip()
