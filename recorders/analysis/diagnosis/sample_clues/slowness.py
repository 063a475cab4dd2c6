"""Clues from what held a slow rank back: a throttled GPU, garbage collection or a busy CPU.

A straggler is compared with its peers. A slowdown or a hang is compared with the time before it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from recorders.analysis.diagnosis.evidence import Clue, Strength
from recorders.analysis.diagnosis.ranks import RankAttempt
from recorders.analysis.diagnosis.sample_clues.scene import Scene, gpu_name, host_name, readings_of
from recorders.analysis.timeline.readings import Series
from recorders.summary.findings import RootCause

_MAX_PEERS = 8
#: A share of the time is worth a sentence if it is this far above the usual one.
_LEAST_EXCESS = 0.03
#: It is the cause if that excess is at least this share of the time that was lost.
_EXPLAINED_SHARE = 0.5
#: A GPU's throttling counts from this much more of the time than usual.
_THROTTLED_EXCESS = 0.25


class _Wait(NamedTuple):
    """A reading that is a share of the time in which a rank could not work."""

    name: str
    words: str
    root_cause: RootCause


_WAITS = (
    _Wait("gc_ratio", "in garbage collection", "garbage_collection"),
    _Wait("cpu_wait_ratio", "waiting for a CPU", "cpu_contention"),
)
#: What a GPU was, and whether that is a fault. A healthy, busy GPU is often at its power cap.
_THROTTLES = {
    "gpu_thermal_throttled": ("thermally throttled", True),
    "gpu_hardware_slowdown": ("slowed by its hardware protection", True),
    "gpu_power_capped": ("held back by its power limit", False),
}
#: These describe the whole host, and so may have nothing to do with the job.
_HOST_SHARES = {
    "cpu_throttled_ratio": "the CPU quota throttled the job",
    "memory_pressure_ratio": "some task was waiting for memory",
    "io_pressure_ratio": "some task was waiting for a disk",
}
_HOST_EXCESS = 0.2


class _Comparison(NamedTuple):
    own: float
    usual: float
    #: The two as a sentence's end: "12% of the time, against 1% for its peers".
    words: str

    @property
    def excess(self) -> float:
        return self.own - self.usual


def slowness(scene: Scene) -> Iterator[Clue]:
    """Yield what took more of the slow rank's time than is usual."""
    if scene.until_ns <= scene.since_ns:
        return
    peers = _compared_peers(scene)
    attempts = list(dict.fromkeys([scene.culprit, *scene.faulty]))[:_MAX_PEERS]
    throttled = [clue for attempt in attempts for clue in _throttling(scene, attempt, peers)]
    # If GPUs on several hosts are throttled, as in a hot room, no one of them is to blame.
    if len({clue.culprit.job.host for clue in throttled if clue.culprit}) > 1:
        throttled = [replace(clue, culprit=None, gpu=None) for clue in throttled]
    yield from throttled
    yield from _waits(scene, peers)
    reader = scene.host_reader()
    for name, words in _HOST_SHARES.items():
        found = _compare(scene, reader, (name, ""), [])
        if found and found.excess >= _HOST_EXCESS:
            yield Clue(f"On {host_name(reader)}, {words} {found.words}.")


def _compared_peers(scene: Scene) -> list[RankAttempt]:
    """Return a few of the ranks that a straggler is compared with, and none for anything else."""
    finding = scene.detection.finding
    if finding.kind != "straggler":
        return []
    job = scene.culprit.job
    peers = [attempt for attempt in scene.peers() if attempt.job.role == job.role]
    if finding.details.get("whole_host"):
        peers = [attempt for attempt in peers if attempt.job.host != job.host]
    return peers[:: len(peers) // _MAX_PEERS + 1]


def _throttling(scene: Scene, attempt: RankAttempt, peers: list[RankAttempt]) -> Iterator[Clue]:
    readings = readings_of(attempt)
    for name, (words, is_fault) in _THROTTLES.items():
        for uuid in readings.by_device(name):
            found = _compare(scene, attempt, (name, uuid), peers)
            if not found or found.excess < _THROTTLED_EXCESS:
                continue
            sentence = f"{gpu_name(attempt, uuid)} was {words} {found.words}."
            # Throttling slows a GPU, but does not stop it.
            if is_fault and scene.detection.finding.kind != "hang":
                yield Clue(sentence, "gpu_hardware", Strength.LIKELY, gpu=uuid, culprit=attempt)
            else:
                yield Clue(sentence)


def _waits(scene: Scene, peers: list[RankAttempt]) -> Iterator[Clue]:
    lost_share = min(1.0, scene.detection.finding.seconds * 1e9 / (scene.until_ns - scene.since_ns))
    compared = [(wait, _compare(scene, scene.culprit, (wait.name, ""), peers)) for wait in _WAITS]
    raised = [(wait, found) for wait, found in compared if found and found.excess >= _LEAST_EXCESS]
    for wait, found in sorted(raised, key=lambda item: -item[1].excess):
        sentence = f"{scene.who(scene.culprit)} was {wait.words} {found.words}."
        if found.excess >= _EXPLAINED_SHARE * lost_share:
            yield Clue(sentence, wait.root_cause, Strength.LIKELY)
        else:
            yield Clue(sentence)


def _compare(
    scene: Scene, attempt: RankAttempt, key: tuple[str, str], peers: list[RankAttempt]
) -> _Comparison | None:
    """Return a share of the scene's time beside the usual one, if both were read."""
    series = readings_of(attempt).get(*key)
    own = _mean(attempt, series, scene.since_ns, scene.until_ns)
    if own is None:
        return None
    if peers:
        others = [
            _mean(peer, other, scene.since_ns, scene.until_ns)
            for peer in peers
            for other in readings_of(peer).by_device(key[0]).values()
        ]
        known = [share for share in others if share is not None]
        usual = median(known) if known else None
        whose = "for its peers"
    else:
        usual = _mean(attempt, series, attempt.start_ns, scene.since_ns)
        whose = "before"
    if usual is None:
        return None
    return _Comparison(own, usual, f"{own:.0%} of the time, against {usual:.0%} {whose}")


def _mean(
    attempt: RankAttempt, series: Series | None, since_ns: int, until_ns: int
) -> float | None:
    if series is None:
        return None
    return series.mean(since_ns - attempt.shift_ns, until_ns - attempt.shift_ns)
