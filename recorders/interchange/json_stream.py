"""Splits a file to import into JSON objects, however it was saved, holding little of it at once."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any

MAX_BYTES = 1 << 20
#: Metadata may nest 64 deep, inside a line.
MAX_DEPTH = 100
_TOO_LONG = "it is longer than 1 MiB"
_TOO_DEEP = f"its nesting is too deep: over {MAX_DEPTH} levels"
_BLANK = " \t\r\n\ufeff\xa0\x1a"
_SPACE = re.compile(f"[{_BLANK}]*")
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"?|[\[\]{}]', re.DOTALL)


class BadLine(ValueError):
    def __init__(self, line: int, cause: object) -> None:
        super().__init__(f"line {line}: {cause}")


class Digits(str):
    """A JSON number with a fraction, as written: a float cannot hold a time's nanoseconds."""

    __slots__ = ()


_decode = json.JSONDecoder(parse_float=Digits).raw_decode


def plain(value: Any) -> Any:
    """Returns the value as `json.loads` would have given it."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return float(value) if isinstance(value, Digits) else value


def depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)


class _Resumed(io.RawIOBase):
    """A stream with its first bytes put back. A pipe cannot seek."""

    def __init__(self, head: bytes, rest: IO[bytes] | gzip.GzipFile) -> None:
        self._head = head
        self._rest = rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head[: len(buffer)] or self._rest.read(len(buffer))
        self._head = self._head[len(data) :]
        buffer[: len(data)] = data
        return len(data)


def _text(stream: IO[bytes]) -> IO[str]:
    source: IO[bytes] | gzip.GzipFile = stream
    head = stream.read(4)
    if head.startswith(b"\x1f\x8b"):
        source = gzip.GzipFile(fileobj=io.BufferedReader(_Resumed(head, stream)))
        head = source.read(4)
    # PowerShell's `>` writes UTF-16.
    wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding, errors = ("utf-16", "surrogatepass") if wide else ("utf-8", "surrogateescape")
    return io.TextIOWrapper(io.BufferedReader(_Resumed(head, source), 1 << 16), encoding, errors)


def objects(stream: IO[bytes]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each object of JSON Lines or a JSON array, with its line's number. Raises BadLine."""
    number = 0
    try:
        text = _text(stream)
        first = True
        while line := text.readline(MAX_BYTES + 2):
            number += 1
            if not (content := line.strip(_BLANK)):
                if len(line) > MAX_BYTES + 1:
                    raise BadLine(number, _TOO_LONG)
                continue
            if first and (content[0] == "[" or content == "{"):
                for found in _spread(text, line, number):
                    number = found[0]
                    yield found
                return
            first = False
            if len(line) > 2 * MAX_DEPTH or not line.isascii():
                _check(line.removesuffix("\n"), number)
            try:
                value, end = _decode(content)
            except ValueError as error:
                raise BadLine(number, _not_json(error)) from None
            if end < len(content):
                raise BadLine(number, "it is not valid JSON: something follows the first value")
            yield number, _object(value, number)
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise BadLine(number + 1, f"the file is damaged or cut short ({error})") from None


def _object(value: Any, number: int) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadLine(number, 'it is not a JSON object, such as {"time": ..., "event": ...}')
    return value


def _not_json(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"it is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return "it has a number with too many digits"


def _check(text: str, number: int) -> None:
    try:
        size = len(text) if text.isascii() else len(text.encode())
    except UnicodeError:
        raise BadLine(number, "it is not UTF-8 text; save the file as UTF-8") from None
    if size > MAX_BYTES:
        raise BadLine(number, _TOO_LONG)
    if text.count("{") + text.count("[") > MAX_DEPTH:
        depth = 0
        for token in _TOKEN.finditer(text):
            depth += (token[0] in "[{") - (token[0] in "]}")
            if depth > MAX_DEPTH:
                raise BadLine(number, _TOO_DEEP)


def _spread(text: IO[str], data: str, number: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """Arrays and objects laid out over any number of lines. The limits hold for each object."""
    position = 0
    inside = False
    separated = True
    more = True
    while True:
        while more and len(data) - position <= MAX_BYTES:
            piece = text.read(MAX_BYTES)
            data = data[position:] + piece
            position = 0
            more = bool(piece)
        if position == len(data):
            if inside:
                raise BadLine(number, "the file ends before its closing ], so it was cut short")
            return
        start = position
        mark = data[position]
        if mark in _BLANK:
            position = _SPACE.match(data, position).end()  # type: ignore[union-attr]
        elif mark == ("]" if inside else "["):
            position += 1
            inside = not inside
            separated = True
        elif mark == "," and not separated:
            position += 1
            separated = True
        elif not separated:
            raise BadLine(number, "it is not valid JSON (a comma or ] is missing)")
        else:
            try:
                value, position = _decode(data, start)
            except RecursionError:
                raise BadLine(number, _TOO_DEEP) from None
            except ValueError as error:
                where = getattr(error, "pos", start)
                if more and (where - start >= MAX_BYTES or "Unterminated" in str(error)):
                    raise BadLine(number, _TOO_LONG) from None
                raise BadLine(number + data.count("\n", start, where), _not_json(error)) from None
            _check(data[start:position], number)
            separated = not inside
            yield number, _object(value, number)
        number += data.count("\n", start, position)
