"""What Cloud Monitoring accepts, as Google documents it."""

from __future__ import annotations

import re
from collections.abc import Mapping

MAX_SERIES_PER_REQUEST = 200
MAX_LABELS = 30
MAX_LABEL_BYTES = 1024
MAX_AHEAD_SECONDS = 300
#: A project's default quota.
REQUESTS_PER_SECOND = 500

LABEL_KEY = re.compile(r"[a-z][a-z0-9_]{0,99}")
#: The short form of a region or a zone.
LOCATION = re.compile(r"[a-z]+-[a-z]+[0-9]+(-[a-z0-9]+)?")

WORKLOAD = "compute.googleapis.com/Workload"
WORKLOAD_PROCESS = "compute.googleapis.com/WorkloadProcess"

#: The resources that custom metrics may use, with the labels each needs besides `project_id`.
CUSTOM_RESOURCES: Mapping[str, tuple[str, ...]] = {
    "generic_task": ("location", "namespace", "job", "task_id"),
    "generic_node": ("location", "namespace", "node_id"),
    "global": (),
    "gce_instance": ("zone", "instance_id"),
    "k8s_container": ("location", "cluster_name", "namespace_name", "pod_name", "container_name"),
    "k8s_pod": ("location", "cluster_name", "namespace_name", "pod_name"),
    "k8s_node": ("location", "cluster_name", "node_name"),
    "k8s_cluster": ("location", "cluster_name"),
    "gke_container": (
        "zone",
        "cluster_name",
        "namespace_id",
        "instance_id",
        "pod_id",
        "container_name",
    ),
    "gae_instance": ("location", "module_id", "version_id", "instance_id"),
    "dataflow_job": ("region", "job_name"),
    "aws_ec2_instance": ("region", "instance_id", "aws_account"),
}
