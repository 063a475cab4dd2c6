"""Reads and rewrites a journal's rollups as bytes, with no help from the code under test."""

import json
import struct
import zlib
from typing import NamedTuple

from tests.support import cli

_ROLLUP_KIND = b"\xabRJR"
#: Kind, the payload's length and CRC-32, and the CRC-32 of those twelve bytes.
_FRAME = struct.Struct("<4sIII")
#: The version, the CRC-32 of the frames it stands for, and the lengths of the index and state.
_ROLLUP = struct.Struct("<IIII")


class Rollup(NamedTuple):
    version: int
    covered: int
    index: bytes
    state: bytes
    columns: bytes


def _frames(data):
    position = 0
    while position < len(data):
        kind, size, _, _ = _FRAME.unpack_from(data, position)
        end = position + _FRAME.size + size
        yield kind, data[position:end]
        position = end


def _decode(frame):
    version, covered, index_size, state_size = _ROLLUP.unpack_from(frame, _FRAME.size)
    body = frame[_FRAME.size + _ROLLUP.size :]
    state_end = index_size + state_size
    return Rollup(version, covered, body[:index_size], body[index_size:state_end], body[state_end:])


def _encode(rollup):
    payload = _ROLLUP.pack(rollup.version, rollup.covered, len(rollup.index), len(rollup.state))
    payload += rollup.index + rollup.state + rollup.columns
    front = struct.pack("<4sII", _ROLLUP_KIND, len(payload), zlib.crc32(payload))
    return front + struct.pack("<I", zlib.crc32(front)) + payload


def read_rollups(journal):
    return [_decode(frame) for kind, frame in _frames(journal.read_bytes()) if kind == _ROLLUP_KIND]


def rewrite_rollups(journal, change):
    """Replaces each rollup in the file with `change(rollup)`."""
    frames = [
        _encode(change(_decode(frame))) if kind == _ROLLUP_KIND else frame
        for kind, frame in _frames(journal.read_bytes())
    ]
    journal.write_bytes(b"".join(frames))


def rollups_of(events, run_dir):
    """Returns the rollups that this release writes when it imports one process's events."""
    source = run_dir.with_suffix(".jsonl")
    source.write_text("".join(json.dumps(event) + "\n" for event in events))
    result = cli("import", source, "--into", run_dir)
    assert result.returncode == 0, result.stderr
    (journal,) = run_dir.glob("*.journal")
    return read_rollups(journal)
