"""Checks the `overlay` option: changes to custom series, in the shape of a `TimeSeries`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from recorders._text import did_you_mean
from recorders.backends.cloud_monitoring.limits import CUSTOM_RESOURCES, LABEL_KEY, MAX_LABEL_BYTES
from recorders.backends.cloud_monitoring.series import MAX_EXTRA_LABELS, OWN_LABELS, Overlay
from recorders.backends.labels import label_value
from recorders.config.overlay import apply_overlay
from recorders.errors import ConfigError
from recorders.registry import importing_sdk

_TASK = "generic_task"
_FIELDS = ("metric.labels", "resource.type", "resource.labels")


def check_overlay(overlay: Mapping[str, Any] | None) -> Overlay:
    """Raises `ConfigError`, naming the path, for whatever the service would refuse."""
    if not overlay:
        return Overlay({}, _TASK, {})
    # The values are found later; they stand here for their types.
    task_labels = dict.fromkeys(CUSTOM_RESOURCES[_TASK], "")
    base = {"metric": {"labels": {}}, "resource": {"type": _TASK, "labels": task_labels}}
    merged = apply_overlay(base, overlay, "overlay")
    resource = merged.get("resource")
    if isinstance(resource, dict) and resource.get("type") != _TASK:
        # Another resource has no use for the labels of the default one.
        base["resource"] = {"type": _TASK, "labels": {}}
        merged = apply_overlay(base, overlay, "overlay")
    metric, resource = _parse(merged)
    _check_metric_labels(metric.labels)
    _check_resource(resource.type, resource.labels)
    given = {key: text for key, text in resource.labels.items() if text or resource.type != _TASK}
    return Overlay(dict(metric.labels), resource.type, given)


def _parse(merged: dict[Any, Any]) -> tuple[Any, Any]:
    """The request's own `Metric` and `MonitoredResource`, which load without the heavy client."""
    with importing_sdk("gcp"):
        from google.api import metric_pb2, monitored_resource_pb2  # type: ignore[import-untyped]
        from google.protobuf import json_format

    messages = {
        "metric": metric_pb2.Metric(),
        "resource": monitored_resource_pb2.MonitoredResource(),
    }
    for part, fields in merged.items():
        if part not in messages or not isinstance(fields, dict):
            raise _not_allowed(str(part))
        for field, value in fields.items():
            if f"{part}.{field}" not in _FIELDS:
                raise _not_allowed(f"{part}.{field}")
            # One label at a time, since protobuf's errors do not name the key.
            pieces = (
                {f"{field}.{key}": {key: item} for key, item in value.items()}
                if isinstance(value, dict)
                else {field: value}
            )
            for path, piece in pieces.items():
                try:
                    json_format.ParseDict({field: piece}, parsed := type(messages[part])())
                except (json_format.ParseError, TypeError, ValueError):
                    raise ConfigError(
                        f"overlay.{part}.{path} does not fit Google's {type(parsed).__name__} "
                        "message. Labels map text to text: put a number in quotes."
                    ) from None
                messages[part].MergeFrom(parsed)
    return messages["metric"], messages["resource"]


def _not_allowed(path: str) -> ConfigError:
    return ConfigError(
        f"overlay.{path} cannot be set.{did_you_mean(path, [*_FIELDS, 'metric', 'resource'])} "
        f"An overlay may set {', '.join(_FIELDS)}."
    )


def _check_metric_labels(labels: Mapping[str, str]) -> None:
    if len(labels) > MAX_EXTRA_LABELS:
        raise ConfigError(
            f"overlay.metric.labels has {len(labels)} labels. Keep it to {MAX_EXTRA_LABELS}."
        )
    for key in labels:
        if key in OWN_LABELS:
            raise ConfigError(f"overlay.metric.labels.{key} is set by recorders. Rename it.")
        if not LABEL_KEY.fullmatch(key):
            raise ConfigError(
                f"overlay.metric.labels.{key} is not a label key. Use up to 100 lower-case "
                "letters, digits and underscores, starting with a letter."
            )
    _check_lengths("metric", labels)


def _check_resource(kind: str, labels: Mapping[str, str]) -> None:
    if kind not in CUSTOM_RESOURCES:
        raise ConfigError(
            f"overlay.resource.type is {kind!r}.{did_you_mean(kind, list(CUSTOM_RESOURCES))} "
            f"Custom metrics may use {', '.join(CUSTOM_RESOURCES)}."
        )
    needed = CUSTOM_RESOURCES[kind]
    wrong = [f"lacks {key}" for key in needed if key not in labels]
    wrong += [f"has {key}" for key in sorted(labels) if key not in needed]
    if wrong:
        raise ConfigError(
            f"overlay.resource.labels {' and '.join(wrong)}. "
            f"Give {kind} exactly these labels: {', '.join(needed) or 'none'}."
        )
    _check_lengths("resource", labels)


def _check_lengths(part: str, labels: Mapping[str, str]) -> None:
    for key, text in labels.items():
        if label_value(text, MAX_LABEL_BYTES) != text:
            raise ConfigError(
                f"overlay.{part}.labels.{key} is over {MAX_LABEL_BYTES} bytes. Shorten it."
            )
