"""Makes users' text and our numbers fit to print."""

from __future__ import annotations

import re

# Control characters, lone surrogates, and the marks that reorder or break a line.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object, *, multiline: bool = False) -> str:
    """Spells out whatever a terminal would act on, such as an escape, as `\\x1b`."""
    kept = "\n\t" if multiline else ""
    return _UNPRINTABLE.sub(
        lambda found: found[0] if found[0] in kept else ascii(found[0])[1:-1], str(text)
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
