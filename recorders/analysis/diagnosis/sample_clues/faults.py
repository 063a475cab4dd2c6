"""Clues from the errors that GPUs and InfiniBand ports counted."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from recorders._text import printable
from recorders.analysis.diagnosis.evidence import Clue, Strength
from recorders.analysis.diagnosis.exit_cause import GAVE_UP
from recorders.analysis.diagnosis.phrases import plural
from recorders.analysis.diagnosis.ranks import RankAttempt
from recorders.analysis.diagnosis.sample_clues.scene import Scene, gpu_name, host_name, readings_of

_XID = "gpu_xid_"
#: After these, NVIDIA's catalogue asks for a reset of the GPU, a reboot or a repair.
_HARDWARE_XIDS = {
    "48": "a double-bit memory error",
    "62": "its micro-controller halted",
    "64": "a memory row could not be remapped",
    "74": "an NVLink error",
    "79": "it fell off the bus",
    "95": "an uncontained memory error",
    "110": "a security fault",
    "119": "its firmware did not answer",
    "120": "a firmware error",
    "140": "an unrecovered memory error",
    "143": "it failed to initialise",
}
#: The fault is the hardware's, but this GPU may be used again. One broken NVLink is reported by
#: every host of its domain.
_BLAMELESS_XIDS = {
    "94": "a contained memory error",
    "144": "an NVLink error",
    "149": "an NVLink error",
}
#: A bad kernel or address causes these, and so does ending a process while its kernels run.
_PROGRAM_XIDS = frozenset(("13", "31", "32", "43", "45", "68"))
#: With more faulty GPUs than this, the rest are not listed.
_MAX_FAULTS = 8


class _Fault(NamedTuple):
    #: What the GPU did, to follow its name.
    words: str
    strength: Strength = Strength.FACT


def gpu_faults(scene: Scene) -> Iterator[Clue]:
    """Yield the errors of every GPU involved. The rank that failed first may only be a victim."""
    is_fatal = bool(scene.detection.ended) or scene.detection.finding.ongoing
    clues = []
    for attempt in scene.faulty:
        for uuid, fault in _faults_of(scene, attempt):
            sentence = f"{gpu_name(attempt, uuid)} {fault.words}."
            if fault.strength is Strength.FACT:
                clues.append(Clue(sentence))
                continue
            clue = Clue(
                sentence,
                "gpu_hardware",
                fault.strength,
                blames_host=is_fatal and fault.strength is Strength.DIRECT,
                culprit=attempt,
                gpu=uuid,
            )
            clues.append(clue)
    yield from sorted(clues, key=lambda clue: -clue.strength)[:_MAX_FAULTS]


def _faults_of(scene: Scene, attempt: RankAttempt) -> Iterator[tuple[str, _Fault]]:
    for (name, uuid), series in readings_of(attempt).series.items():
        if not name.startswith("gpu_"):
            continue
        count = scene.rise(attempt, series)
        if count <= 0:
            continue
        if name.startswith(_XID):
            yield uuid, _xid(name.removeprefix(_XID))
        elif name == "gpu_uncorrected_ecc_errors":
            errors = plural("error", count)
            yield uuid, _Fault(f"had {count} uncorrectable ECC {errors}", Strength.DIRECT)
        elif name == "gpu_lost":
            yield uuid, _Fault("was reported as lost by its driver", Strength.DIRECT)
        elif name == "gpu_remap_failed":
            # The flag may be far older than the job, so it does not show what ended it.
            yield uuid, _Fault("has a faulty memory row that could not be remapped")
        elif name == "gpu_remapped_rows":
            yield uuid, _Fault(f"remapped {count} faulty memory {plural('row', count)}")


def _xid(code: str) -> _Fault:
    words = f"reported Xid {printable(code)}"
    if code in _HARDWARE_XIDS:
        return _Fault(f"{words}: {_HARDWARE_XIDS[code]}", Strength.DIRECT)
    if code in _BLAMELESS_XIDS:
        return _Fault(f"{words}: {_BLAMELESS_XIDS[code]}", Strength.LIKELY)
    if code in _PROGRAM_XIDS:
        return _Fault(f"{words}, which is usually caused by the program and not by the hardware")
    return _Fault(words)


def link_faults(scene: Scene) -> Iterator[Clue]:
    """Yield the InfiniBand links that went down, and the samplers that stopped answering."""
    # A port may be one that the job does not use, so it explains only a wait for other ranks.
    is_waiting = scene.detection.finding.kind == "hang" or scene.culprit.ended_by(*GAVE_UP)
    for attempt in scene.faulty[:_MAX_FAULTS]:
        readings = readings_of(attempt)
        for port, series in readings.by_device("infiniband_link_downs").items():
            if scene.rise(attempt, series) > 0:
                sentence = (
                    f"The InfiniBand link {printable(port)} on {host_name(attempt)} went down."
                )
                yield Clue(sentence, "network", Strength.LIKELY) if is_waiting else Clue(sentence)
        for name, series in readings.by_device("sampler_blocked").items():
            points = scene.points(attempt, series)
            if points and points[-1].value:
                yield Clue(f"The sampler {printable(name)} on {host_name(attempt)} did not answer.")
    reader = scene.host_reader()
    for port, series in readings_of(reader).by_device("infiniband_errors").items():
        count = scene.rise(reader, series)
        if count > 0:
            yield Clue(
                f"The InfiniBand port {printable(port)} on {host_name(reader)} counted "
                f"{count:,} {plural('error', count)}."
            )
