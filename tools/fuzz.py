"""Coverage-guided fuzzing of everything that parses a file, with atheris (pip install atheris).

    python -m tools.fuzz TARGET [-max_total_time=120] [libFuzzer's other flags]
    python -m tools.fuzz TARGET crash-FILE        # runs one input again

An exception other than the documented refusal, ten seconds on one input, or 2 GB is a finding.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["recorders"]):
    from recorders import RecordersError
    from recorders.interchange import jsonl
    from recorders.interchange.importer import convert
    from recorders.job.slurm.commands import Address
    from recorders.job.slurm.describe import description
    from recorders.job.slurm.parse import parse_jobs
    from recorders.journal import format
    from tests.job import test_slurm_shapes as slurm_shapes
    from tests.support import journals

NAME = journals.name_of(journals.header())
FRAMES = journals.frames_of(journals.header(), journals.story(steps=6))
KINDS = (format.HEADER, format.BATCH, format.ROLLUP)
#: Parts the frames in the input of `frames`, which has no checksums for a mutation to break.
SEPARATOR = b"\n--\n"


def journal(data):
    journals.exercise({NAME: data})


def frames(data):
    pieces = [(KINDS[piece[0] % 3], piece[1:]) for piece in data.split(SEPARATOR) if piece]
    journal(journals.checksummed(pieces))


def imported(data):
    """Whatever an importer accepts must be readable, and without damage."""
    try:
        files = convert(data)
    except RecordersError:
        return
    run = journals.exercise(files)
    assert run and not [warning for process in run.processes for warning in process.warnings()]


def slurm(data):
    with contextlib.suppress(RecordersError):
        records = parse_jobs(data)
        for address in map(Address.parse, ("7", "7_2", "7_*", "7+0")):
            if selected := address.select(records):
                json.dumps(description(address, selected).to_dict(), allow_nan=False)


def frames_seeds():
    pieces = [bytes([KINDS.index(frame[:4])]) + frame[16:] for frame in FRAMES]
    batches = [piece for piece in pieces if piece[0] != KINDS.index(format.ROLLUP)]
    return [SEPARATOR.join(chosen) for chosen in (pieces, pieces[:4], batches)]


def jsonl_seeds():
    (process,) = journals.read({NAME: b"".join(FRAMES)}).processes
    exported = "".join(jsonl.lines(process.timeline, process.entries()))
    by_hand = [
        {"time": "2026-01-01T00:00:00+01:00", "event": "start_job", "rank": "1", "host": "n1"},
        {"time": 1767225600.25, "event": "START_STEP", "step": 7, "role": "trainer"},
        {"time": 1767225601.5, "event": "START_CUSTOM_BADPUT_EVENT", "name": "sdc_check"},
        {"time": 1767225603, "event": "END_STEP", "step": 7, "values": {"loss": 2.31}},
    ]
    return [exported.encode(), "\n".join(map(json.dumps, by_hand)).encode()]


def goodput_seeds():
    payloads = [
        {"job_start_time": 1767225600.0},
        {"tpu_init_start_time": 1767225601.0},
        {"tpu_init_end_time": 1767225602.0},
        {"step_count": 1, "step_start_time": 1767225603.0},
        {"custom_badput_event_type": "sdc", "custom_badput_event_start_time": 1767225604.0},
        {"custom_badput_event_type": "sdc", "custom_badput_event_end_time": 1767225605.0},
        {"step_count": 1, "step_start_time": 1767225700.0},
        {"job_end_time": 1767225800.0},
    ]
    entries = [
        {"jsonPayload": {"job_name": "job", **payload}, "timestamp": "2026-01-01T00:00:00Z"}
        for payload in payloads
    ]
    return [json.dumps(entries).encode(), json.dumps(entries[:4], indent=2).encode()]


def slurm_seeds():
    return [
        json.dumps({"jobs": [make(version)]}).encode()
        for version in slurm_shapes.VERSIONS
        for make in (slurm_shapes.queued, slurm_shapes.accounted)
    ]


TARGETS = {
    "journal": (journal, lambda: [b"".join(FRAMES)]),
    "frames": (frames, frames_seeds),
    "jsonl": (imported, jsonl_seeds),
    "goodput": (imported, goodput_seeds),
    "slurm": (slurm, slurm_seeds),
}


def main(program, name="", *arguments):
    if name not in TARGETS:
        sys.exit(f"{__doc__}\nThe targets are {', '.join(TARGETS)}.")
    target, seeds = TARGETS[name]
    flags = ["-timeout=10", "-rss_limit_mb=2048", *arguments]
    if all(argument.startswith("-") for argument in arguments):
        # Kept between runs, so that each goes on from the last.
        corpus = Path(tempfile.gettempdir(), f"recorders-fuzz-{name}")
        corpus.mkdir(mode=0o700, exist_ok=True)
        for number, seed in enumerate(seeds()):
            (corpus / f"seed-{number}").write_bytes(seed)
        flags.append(str(corpus))
    atheris.Setup([program, *flags], target)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv)
