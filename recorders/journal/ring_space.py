"""Keeps all our files in `ring_dir` within a tenth of it. Data loaders need the rest.

No lock is shared, so a stopped process holds up no other. A process first gives its empty file the
length it wants, which takes no memory yet, and then adds up the lengths of all our files. It fills
the file only if the sum fits. Of ranks that start together, the last to look sees every claim.
"""

from __future__ import annotations

import contextlib
import errno
import math
import mmap
import os
from functools import partial

from recorders.journal import ring_file
from recorders.journal.ring import FULL_TABLES, SMALL_TABLES, Layout, layout
from recorders.journal.ring_file import RingFile

_BUDGET_FRACTION = 0.1
#: A ring leaves room for this many like it, even if its job is smaller: jobs share hosts.
_USUAL_LOCAL_RANKS = 8
#: A ring is not shrunk below this.
_MIN_EVENTS = 2048


def create_ring(
    directory: str, name: str, events: int, label: bytes, *, local_ranks: int = 1
) -> RingFile:
    """Creates the largest ring that fits, compressing dead processes' rings if that helps.

    Args:
        directory: The `ring_dir`.
        name: The file's name without its suffix. It begins with `ring.file_prefix`.
        events: How many events the ring should hold if there is room.
        label: What to leave for whoever finds the ring.
        local_ranks: How many processes of the job run on this host, if that is known.

    Raises:
        OSError: The directory is missing, has no room for the smallest ring, or cannot lock or map.
    """
    budget = budget_bytes(directory)
    choices = _layouts_within(budget, events, label, local_ranks)
    path = os.path.join(directory, name + ring_file.RING)
    return RingFile(path, partial(_claim, directory, budget, choices))


def ring_sizes(directory: str, events: int) -> list[int]:
    """Returns the sizes in bytes that `create_ring` would try, largest first. Raises OSError."""
    choices = _layouts_within(budget_bytes(directory), events, b"", local_ranks=1)
    return sorted((_in_pages(choice.size) for choice in choices), reverse=True)


def budget_bytes(directory: str) -> float:
    """Returns how much all our files in the directory may take. Raises OSError."""
    info = os.statvfs(directory)
    # A tmpfs without a limit says that it has no blocks.
    return info.f_blocks * info.f_frsize * _BUDGET_FRACTION or math.inf


def used_bytes(directory: str) -> int:
    """Returns how much our files in the directory take or have claimed. Raises OSError."""
    return sum(_sizes(directory).values())


def has_room(directory: str, size: int) -> bool:
    """Says whether that many more bytes would fit the budget. Raises OSError."""
    return used_bytes(directory) + _in_pages(size) <= budget_bytes(directory)


def _layouts_within(budget: float, events: int, label: bytes, local_ranks: int) -> list[Layout]:
    """Returns the layouts that fit one process's share of the budget, or else the smallest."""
    share = budget / max(local_ranks, _USUAL_LOCAL_RANKS)
    choices = _layouts(events, label)
    return [choice for choice in choices if _in_pages(choice.size) <= share] or choices[-1:]


def _layouts(events: int, label: bytes) -> list[Layout]:
    """Returns the layout that was asked for, and then ever smaller ones."""
    choices = [layout(events, label, FULL_TABLES), layout(events, label, SMALL_TABLES)]
    while events > _MIN_EVENTS:
        events = max(events // 2, _MIN_EVENTS)
        choices += [layout(events, label, FULL_TABLES), layout(events, label, SMALL_TABLES)]
    return choices


def _claim(directory: str, budget: float, choices: list[Layout], descriptor: int) -> Layout:
    claimed = math.inf
    for choice in choices:
        # A claim never grows: another process may have counted on its present size.
        if choice.size > claimed:
            continue
        claimed = choice.size
        os.ftruncate(descriptor, choice.size)
        if _make_room(directory, budget):
            return choice
    raise OSError(
        errno.ENOSPC,
        f"another ring would take recorders' files beyond {budget / 2**20:.1f} MiB, which is a "
        "tenth of that file system",
    )


def _make_room(directory: str, budget: float) -> bool:
    """Compresses dead rings until our files fit the budget, and says whether they do."""
    sizes = _sizes(directory)
    if sum(sizes.values()) <= budget:
        return True
    for path in sorted(sizes, key=sizes.__getitem__, reverse=True):
        with contextlib.suppress(OSError):
            compressed = path.endswith(ring_file.RING) and ring_file.compress_if_dead(path)
            if compressed and used_bytes(directory) <= budget:
                return True
    # Other ranks may have made room meanwhile.
    return used_bytes(directory) <= budget


def _sizes(directory: str) -> dict[str, int]:
    """Returns the sizes of our files by path, other users' included."""
    sizes = {}
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.name.startswith(ring_file.PREFIX):
                with contextlib.suppress(FileNotFoundError):
                    sizes[entry.path] = _in_pages(entry.stat(follow_symlinks=False).st_size)
    return sizes


def _in_pages(size: int) -> int:
    """Rounds a size up to whole pages, as tmpfs does."""
    return math.ceil(size / mmap.PAGESIZE) * mmap.PAGESIZE
