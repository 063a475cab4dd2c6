"""A process's identity and metadata, in OpenTelemetry's semantic conventions."""

from __future__ import annotations

import re

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.version import __version__

from recorders.backends.labels import LabelNamer, label_value
from recorders.base import Update

_MAX_METADATA = 64


def describe(update: Update) -> Resource:
    """`OTEL_SERVICE_NAME` and `OTEL_RESOURCE_ATTRIBUTES` win over what is known of the job."""
    job = update.job
    keys = LabelNamer("otel", lambda name: re.sub(r"[^A-Za-z0-9_.]", "_", name))
    texts = {
        "service.name": job.run,
        # The same after a restart, so that a backend continues the series.
        "service.instance.id": f"{job.run}/{job.role}/{job.rank}",
        "host.name": job.host,
        "k8s.job.name": job.variables.get("RECORDERS_JOB_NAME", ""),
        "telemetry.sdk.language": "python",
        "telemetry.sdk.name": "opentelemetry",
        "telemetry.sdk.version": __version__,
        "recorders.run": job.run,
        "recorders.role": job.role,
        "recorders.job_id": job.job_id,
    }
    numbers = {
        "process.pid": job.pid,
        "recorders.rank": job.rank,
        "recorders.local_rank": job.local_rank,
        "recorders.replica": job.replica,
        "recorders.world_size": job.world_size,
    }
    metadata = keys.metadata(update, limit=_MAX_METADATA)
    ours = {
        **{key: label_value(text) for key, text in texts.items() if text},
        **numbers,
        **{f"recorders.metadata.{key}": text for key, text in metadata.items()},
    }
    # Not `Resource.create`: its thread pool is joined at exit, and refused once exit has begun.
    return Resource(ours).merge(OTELResourceDetector().detect())  # type: ignore[arg-type, unused-ignore]
