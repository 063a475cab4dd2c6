"""Prometheus's text format for the page of many runs.

prometheus-client checks and escapes every label of every sample. Here the names are known to be
valid, and most labels are the same for a whole run, so each is escaped once.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

from prometheus_client import Metric
from prometheus_client.utils import floatToGoString

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def encode_page(families: Iterable[Metric]) -> bytes:
    """Returns what prometheus-client does for the gauges and histograms of `Families`."""
    label_text = functools.cache(_label_text)
    number_text = functools.cache(floatToGoString)
    lines = []
    for family in families:
        lines.append(f"# HELP {family.name} {_escaped(family.documentation)}\n")
        lines.append(f"# TYPE {family.name} {family.type}\n")
        for sample in family.samples:
            labels = ",".join(map(label_text, sorted(sample.labels.items())))
            lines.append(f"{sample.name}{{{labels}}} {number_text(sample.value)}\n")
    return "".join(lines).encode()


def _label_text(label: tuple[str, str]) -> str:
    name, value = label
    text = _escaped(value).replace('"', r"\"")
    return f'{name}="{text}"'


def _escaped(text: str) -> str:
    return text.replace("\\", r"\\").replace("\n", r"\n")
