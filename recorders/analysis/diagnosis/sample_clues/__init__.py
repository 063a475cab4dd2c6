"""Turns what the samplers read into clues about a crash, a hang, a straggler or a slowdown."""

from __future__ import annotations

from collections.abc import Iterator

from recorders.analysis.diagnosis.evidence import Clue, Detection, RunView
from recorders.analysis.diagnosis.sample_clues.faults import gpu_faults, link_faults
from recorders.analysis.diagnosis.sample_clues.scene import scene_of
from recorders.analysis.diagnosis.sample_clues.shortages import full_disks, memory_shortage
from recorders.analysis.diagnosis.sample_clues.slowness import slowness


def sample_clues(detection: Detection, run: RunView) -> Iterator[Clue]:
    """Yield what was read on the hosts and devices of a detection while it happened."""
    scene = scene_of(detection, run)
    if scene is None:
        return
    kind = detection.finding.kind
    if kind in ("crash", "hang"):
        yield from gpu_faults(scene)
        yield from memory_shortage(scene)
        yield from full_disks(scene)
        yield from link_faults(scene)
    if kind in ("hang", "straggler", "slowdown"):
        yield from slowness(scene)
