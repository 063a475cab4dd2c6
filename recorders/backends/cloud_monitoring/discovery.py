"""Finds what the options leave out: in the environment, the credentials, the metadata server."""

from __future__ import annotations

import http.client
import time
from collections.abc import Mapping

from recorders._threads.recorder_log import recorder_log
from recorders.backends.cloud_monitoring.client import Client, find_credentials
from recorders.backends.cloud_monitoring.limits import LOCATION
from recorders.backends.cloud_monitoring.series import FALLBACK_ZONE, Place
from recorders.errors import RecordersError

#: On GKE the metadata server may refuse a pod's first requests.
_GRACE_SECONDS = 15.0
_MAX_RETRY_SECONDS = 600.0
_TIMEOUT_SECONDS = 1.0

# Machine types and TPU types by how they begin. The names are those of Google's own library.
_ACCELERATORS = {
    "TPU-7x": ("tpu7x",),
    "TPU-v6e": ("ct6e", "v6e"),
    "TPU-v5p": ("ct5p", "v5p"),
    "TPU-v5e": ("ct5l", "v5lite", "v5e"),
    "TPU-v4p": ("ct4p", "v4-"),
    "TPU-v3": ("ct3", "v3-"),
    "NVIDIA-A100": ("a2-",),
    "NVIDIA-H100": ("a3-highgpu", "a3-megagpu", "a3-edgegpu"),
    "NVIDIA-H200": ("a3-ultragpu",),
    "NVIDIA-B200": ("a4-highgpu",),
    "NVIDIA-GB200": ("a4x-highgpu",),
    "NVIDIA-GB300": ("a4x-maxgpu",),
}


def _accelerator(kind: str) -> str:
    return next((name for name, starts in _ACCELERATORS.items() if kind.startswith(starts)), "")


def _zone(text: str) -> str:
    return text if LOCATION.fullmatch(text) else ""


def _from_environment(given: Place, environ: Mapping[str, str]) -> Place:
    """Adds what the variables of gcloud, Google's libraries and GKE's TPU pods say."""
    projects = ("GOOGLE_CLOUD_PROJECT", "GCLOUD_PROJECT", "CLOUDSDK_CORE_PROJECT")
    return given.filled(
        project=next(filter(None, map(environ.get, projects)), ""),
        zone=_zone(environ.get("CLOUDSDK_COMPUTE_ZONE", "")),
        accelerator_type=_accelerator(environ.get("TPU_ACCELERATOR_TYPE", "")),
    )


def _metadata_host(environ: Mapping[str, str]) -> str | None:
    if host := environ.get("GCE_METADATA_HOST") or environ.get("GCE_METADATA_ROOT"):
        return host
    return None if environ.get("NO_GCE_CHECK") == "true" else "metadata.google.internal"


def _read(host: str, path: str) -> str:
    """The last part of one value, or "" if the server has none. Raises if it cannot say."""
    # Not urllib, which would go through the user's proxy and follow redirects.
    connection = http.client.HTTPConnection(host, timeout=_TIMEOUT_SECONDS)
    try:
        headers = {"Metadata-Flavor": "Google"}
        connection.request("GET", f"/computeMetadata/v1/{path}", headers=headers)
        response = connection.getresponse()
        if response.status >= 500 or response.status == 429:
            raise http.client.HTTPException(f"status {response.status}")
        text = response.read(1024).decode(errors="replace") if response.status == 200 else ""
        return text.strip().rpartition("/")[2]
    finally:
        connection.close()


def _from_metadata(known: Place, host: str) -> Place:
    return known.filled(
        project=_read(host, "project/project-id"),
        zone=_zone(_read(host, "instance/zone")),
        instance_id=_read(host, "instance/id"),
        cluster_name=_read(host, "instance/attributes/cluster-name"),
        accelerator_type=_accelerator(_read(host, "instance/machine-type"))
        or _accelerator(_read(host, "instance/attributes/accelerator-type")),
    )


class Discovery:
    """Settles on a place once. Were it to change, dashboards would count the totals twice."""

    def __init__(self, given: Place, emulator: str | None, environ: Mapping[str, str]) -> None:
        self._known = _from_environment(given, environ)
        self._emulator = emulator
        self._host = None if self._known.project and self._known.zone else _metadata_host(environ)
        self._client: Client | None = None
        self._place: Place | None = None
        self._grace_ends_at = 0.0
        self._began = self._retry_at = time.monotonic()
        self._problem = ""

    def find(self, *, final: bool) -> tuple[Client, Place] | None:
        """The client and the place, or None while the metadata server may yet come up.

        Raises:
            RecordersError: There are no credentials, or no project.
        """
        if self._emulator:
            self._client = self._client or Client(emulator=self._emulator)
            return self._client, self._known.filled(project="emulator")
        # A search that fails takes seconds, so repeats grow rare and none holds up the exit.
        if self._problem and (final or time.monotonic() < self._retry_at):
            raise RecordersError(self._problem)
        self._problem = ""
        try:
            self._client = self._client or self._log_in()
            place = self._place = self._place or self._locate(final=final)
        except RecordersError as error:
            now = time.monotonic()
            self._problem = str(error)
            self._retry_at = now + min(now - self._began, _MAX_RETRY_SECONDS)
            raise
        return (self._client, place) if place else None

    def _log_in(self) -> Client:
        credentials, project = find_credentials()
        self._known = self._known.filled(project=project)
        self._grace_ends_at = time.monotonic() + _GRACE_SECONDS
        return Client(credentials=credentials)

    def _locate(self, *, final: bool) -> Place | None:
        place = self._known
        if self._host:
            try:
                place = _from_metadata(place, self._host)
            except (OSError, ValueError, http.client.HTTPException):
                if not final and time.monotonic() < self._grace_ends_at:
                    return None
        if not place.project:
            raise RecordersError(
                "no Google Cloud project was found. Set the option project=PROJECT_ID in "
                "recorder_spec, or the variable GOOGLE_CLOUD_PROJECT."
            )
        if not place.zone:
            recorder_log.warning(
                "gcp: no zone was found, so workload metrics are filed under %s. Set the option "
                "zone= in recorder_spec to choose where Google keeps them.",
                FALLBACK_ZONE,
            )
        return place
