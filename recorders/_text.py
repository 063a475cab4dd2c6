"""Makes users' text and our numbers fit to print, and guesses which name was meant."""

from __future__ import annotations

import re
from collections.abc import Collection

# Control characters, lone surrogates, and the marks that reorder or break a line.
_UNPRINTABLE = "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def printable(text: object, *, multiline: bool = False) -> str:
    """Spells out whatever a terminal would act on, such as an escape, as `\\x1b`."""
    kept = "\n\t" if multiline else ""
    if (plain := str(text)).isprintable():
        return plain
    return re.sub(
        _UNPRINTABLE, lambda found: found[0] if found[0] in kept else ascii(found[0])[1:-1], plain
    )


def duration(seconds: float) -> str:
    """A length of time in at most two units: `85 ms`, `4.2 s`, `3 min 05 s`, `2 d 04 h`."""
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms" if seconds >= 1e-6 else "0 s"
    if seconds < 59.95:
        return f"{seconds:.1f} s" if seconds else "0 s"
    if round(seconds) < 3600:
        return "{} min {:02} s".format(*divmod(round(seconds), 60))
    if round(seconds / 60) < 48 * 60:
        return "{} h {:02} min".format(*divmod(round(seconds / 60), 60))
    return "{} d {:02} h".format(*divmod(round(seconds / 3600), 24))


def size(size_bytes: float) -> str:
    """Returns a number of bytes in decimal units, to two or three digits: 20 MB, 1.5 GB."""
    units = ["B", "kB", "MB", "GB", "TB", "PB"]
    while abs(size_bytes) >= 999.5 and len(units) > 1:
        size_bytes /= 1000
        del units[0]
    number = f"{size_bytes:.2g}" if abs(size_bytes) < 9.95 else f"{size_bytes:.0f}"
    return f"{number} {units[0]}"


def did_you_mean(word: str, known: Collection[str]) -> str:
    """` Did you mean 'x'?`, or nothing if no known name is close."""
    import difflib

    meant = find_typo(word, known)
    close = [meant] if meant else difflib.get_close_matches(word[:100].lower(), list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def find_typo(word: str, known: Collection[str]) -> str | None:
    """The known name that the word is almost surely a slip for.

    It is used among a trainer's own keys, so it is far stricter than a suggestion: `run_dir` is
    not `ring_dir`, `overlap` is not `overlay`, and `log_interval_seconds` is the trainer's.
    """
    typed = _letters(word)
    for name in known:
        meant = _letters(name)
        allowed = 2 if len(meant) >= 12 else 1 if len(meant) >= 8 else 0
        if abs(len(typed) - len(meant)) <= allowed:
            edits = _edits(typed, meant)
            if edits <= allowed or (edits == 1 and sorted(typed) == sorted(meant)):
                return name
        if name.count("_") > 1 and name == f"{word}_seconds":
            return name
    return None


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", re.sub(r"_(s|secs?)$", "_seconds", name.lower()))


def _edits(one: str, other: str) -> int:
    """Letters added, dropped or changed, and neighbours swapped."""
    rows = [list(range(len(other) + 1))]
    for i, a in enumerate(one, 1):
        row = [i]
        for j, b in enumerate(other, 1):
            row.append(min(rows[-1][j] + 1, row[-1] + 1, rows[-1][j - 1] + (a != b)))
            if i > 1 and j > 1 and a == other[j - 2] and b == one[i - 2]:
                row[j] = min(row[j], rows[-2][j - 2] + 1)
        rows.append(row)
    return rows[-1][-1]
