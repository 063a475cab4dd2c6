"""Format 2: a finished journal's bytes, in independently compressed chunks.

docs/journal.md describes it. A resuming job reads it, so it needs only the standard library, and
only zlib of that: some builds of Python lack lzma.
"""
