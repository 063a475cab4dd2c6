"""Finds the runs below a directory, by the same rules for every command."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from recorders.errors import JournalError
from recorders.journal import file_names
from recorders.journal.stores.base import Store
from recorders.journal.stores.locations import last_part

#: Runs are looked for this many levels below a directory.
MAX_DEPTH = 4


def is_hidden(store: Store) -> bool:
    """Say whether the directory's name begins with a dot."""
    return last_part(store.location).startswith(".")


def is_run(store: Store) -> bool:
    """Say whether the directory can be listed and holds a journal."""
    try:
        return any(map(file_names.parse_name, store.files()))
    except OSError:
        return False


def runs_below(
    root: Store,
    are_runs: Callable[[Sequence[Store]], Iterable[bool]],
    errors: dict[str, str],
    *,
    hidden_runs: bool = False,
) -> Iterator[tuple[str, Store]]:
    """Yield each run once, with its path below the root. No run or hidden folder is searched.

    Args:
        root: The directory to search.
        are_runs: Takes the directories of one level, and says for each whether it is a run.
        errors: Gets the message for each folder that cannot be listed, by location.
        hidden_runs: Whether a run that lies in the root itself counts even if it is hidden.

    Raises:
        JournalError: The root cannot be listed.
    """
    prefix = root.location.rstrip("/") + "/"
    seen = {root.location}
    folders = {root: ""}
    for depth in range(MAX_DEPTH):
        names = {}
        for folder, path in folders.items():
            try:
                children = folder.children()
            except OSError as error:
                message = f"Cannot list {folder.location}: {error}"
                if folder is root:
                    raise JournalError(message) from error
                errors[folder.location] = message
                continue
            for child in children:
                location = child.location
                if location in seen or (is_hidden(child) and (depth or not hidden_runs)):
                    continue
                seen.add(location)
                # A link may lead out of the root.
                is_below = location.startswith(prefix)
                names[child] = location[len(prefix) :] if is_below else path + last_part(location)
        folders = {}
        for (store, name), is_found in zip(names.items(), are_runs(list(names)), strict=True):
            if is_found:
                yield name, store
            elif not is_hidden(store):
                folders[store] = f"{name}/"


def holds_runs(root: Store) -> bool:
    """Say whether there is a run below the directory that can be listed. It may block."""
    try:
        return any(runs_below(root, lambda stores: map(is_run, stores), {}))
    except JournalError:
        return False
