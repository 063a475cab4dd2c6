"""A compacted run, whose first attempt has had events dropped. Never make it again.

Nothing is left of those events but their rollups, so every later release must read these rollups.
"""

import hashlib
import json
import re
import struct
import zlib

import pytest

import recorders
from recorders import Event
from tests.support import ROOT, compacted_runs

RUN = ROOT / "tests/fixtures/journal-v2"
#: The names that the first release opens. It passes over any other.
FIRST_RELEASE_READS = re.compile(r"[\w-]+\.\d+\.[0-9a-f]+-[0-9a-f]+\.journal")


def test_a_format_2_run_gives_back_the_same_bytes():
    journals = compacted_runs.contents(RUN)
    assert [hashlib.sha256(journals[name]).hexdigest() for name in sorted(journals)] == [
        "bb4db912cd1a1d240b7e5a636e309949b13f634ac5b4391440097138a0b6a7bc",
        "7acb8c316495014cd31a6f5799792acdfae2f99c288cf1c41acbfb6ed78314a8",
    ]


def test_a_format_2_run_gives_the_summary_that_it_had_with_all_its_events():
    summary = recorders.summarize(RUN)
    assert {name: spent_ns for name, spent_ns in summary.nanoseconds.items() if spent_ns} == {
        "productive": 330214485259,
        "data_loading": 28423701460,
        "wasted_progress": 50021942984,
        "restart": 131152877201,
    }
    assert (summary.kept_steps, summary.redone_steps) == (330, 50)
    assert summary.values == {"loss": 2.00390625, "grad_norm": 41.125, "odd": 0.25}
    assert [finding.kind for finding in summary.findings] == ["crash"]
    # The second journal was torn before it was compacted.
    (warning,) = summary.warnings
    assert "4 byte(s) were skipped" in warning


def test_a_format_2_run_gives_the_same_entries():
    entries = [entry for _, entry in recorders.read_entries(RUN)]
    gaps = [entry.details for entry in entries if entry.event is Event.GAP]
    assert len(entries) == 1210 and gaps == [{"events": 360, "dropped": True}] * 3


@pytest.mark.parametrize("segments", [0, 2], ids=["whole", "segments"])
def test_the_first_release_meets_a_later_format_for_every_compacted_journal(segments, tmp_path):
    """That release refuses a run when a file that it reads has a header of a format above 1."""
    scripts = [compacted_runs.attempt(range(100), rank=rank, ranks=2) for rank in range(2)]
    run_dir = compacted_runs.write(tmp_path / "job", *scripts, segments=segments)
    journals = sorted(compacted_runs.contents(run_dir))
    compacted_runs.compact(run_dir)
    read = sorted(path for path in run_dir.iterdir() if FIRST_RELEASE_READS.fullmatch(path.name))
    assert [path.name for path in read] == journals
    for data in (path.read_bytes() for path in read):
        kind, length, check, front_check = struct.unpack_from("<4sIII", data)
        assert (kind, length) == (b"\xabRJH", len(data) - 16)
        assert (check, front_check) == (zlib.crc32(data[16:]), zlib.crc32(data[:12]))
        assert json.loads(data[16:])["format"] == 2
