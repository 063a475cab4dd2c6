"""Follows every run under a directory, and tells listeners what it finds."""

from __future__ import annotations

import heapq
import itertools
import queue
import time
from collections import deque
from collections.abc import Sequence
from functools import partial

from recorders.journal.stores.base import Store
from recorders.journal.stores.locations import is_url, last_part
from recorders.runs.watching.budget import Budget
from recorders.runs.watching.place import Look, Place, Settings
from recorders.runs.watching.status import Listener, RunStatus
from recorders.runs.watching.workers import Workers

#: A directory that has not answered for this long is reported, and `--once` ends without it.
_NO_ANSWER_SECONDS = 30.0
#: With CPU time to spare, all but the looks at live runs come this many intervals apart.
_SLOW_INTERVALS = 5
#: Every listing of a bucket is a request that costs money.
_IDLE_BUCKET_INTERVALS = 30
_BUCKET_LOOKS_AT_ONCE = 8
#: Runs that are going on come first, then places that have never been seen, then the rest.
_LIVE, _UNSEEN, _IDLE = range(3)


class Watcher:
    """Schedules the looks at a tree of directories. One thread drives it, and never blocks in it.

    Args:
        store: The directory.
        listeners: Who is told of the runs.
        interval_seconds: The time between two looks at a live run, when there is time to spare.
        keep_seconds: How long after its end a run is still followed.
        follows_entries: Whether the listeners want the leaders' entries.
    """

    def __init__(
        self,
        store: Store,
        listeners: Sequence[Listener],
        *,
        interval_seconds: float,
        keep_seconds: float,
        follows_entries: bool = False,
    ) -> None:
        self.location = store.location
        #: By location: the runs that are followed, and why any directory cannot be read.
        self.runs: dict[str, RunStatus] = {}
        self.errors: dict[str, str] = {}
        #: The locations of the runs that ended too long ago.
        self.old_runs: set[str] = set()
        is_bucket = is_url(self.location)
        slow_seconds = _SLOW_INTERVALS * interval_seconds
        idle_seconds = _IDLE_BUCKET_INTERVALS * interval_seconds if is_bucket else slow_seconds
        self._settings = Settings(
            keep_seconds=keep_seconds,
            follows_entries=follows_entries,
            active_runs=Budget(share=0.06, shortest_seconds=interval_seconds, longest_seconds=10),
            idle_runs=Budget(share=0.005, shortest_seconds=idle_seconds, longest_seconds=600),
            folders=Budget(share=0.005, shortest_seconds=slow_seconds, longest_seconds=120),
            summaries=Budget(
                share=0.04, shortest_seconds=slow_seconds, longest_seconds=60, is_first_typical=True
            ),
        )
        self._listeners = listeners
        self._began_epoch_ns = time.time_ns()
        self._workers = Workers("watch", _BUCKET_LOOKS_AT_ONCE if is_bucket else 1)
        self._results: queue.SimpleQueue[tuple[Place, Look]] = queue.SimpleQueue()
        self._places: dict[str, Place] = {}
        self._names: set[str] = set()
        self._children: dict[str, dict[str, Store]] = {}
        self._schedule: list[tuple[float, int, Place]] = []
        self._serials = itertools.count()
        self._unseen: set[Place] = set()
        self._looking: set[Place] = set()
        self._add(store, self.location, last_part(self.location), depth=0)

    @property
    def has_seen_all(self) -> bool:
        """Whether every directory has been looked at once, or has failed to answer."""
        return all(place.location in self.errors for place in self._unseen)

    @property
    def first_looks(self) -> tuple[int, int]:
        """How many directories have been looked at, and how many are known."""
        return len(self._places) - len(self._unseen), len(self._places)

    def advance(self, *, repeat: bool = True) -> None:
        """Passes on what the looks have found, and starts those that are due.

        Args:
            repeat: If False, no directory is looked at a second time.
        """
        has_new_children = False
        for _ in range(self._results.qsize()):
            has_new_children |= self._take(*self._results.get())
        if has_new_children:
            self._match_tree()
        now = time.monotonic()
        while repeat and self._schedule and self._schedule[0][0] <= now:
            place = heapq.heappop(self._schedule)[-1]
            if self._places.get(place.location) is place:
                status = self.runs.get(place.location)
                is_live = status is not None and status.ended_seconds_ago is None
                self._submit(place, _LIVE if is_live or not place.depth else _IDLE)
        self._workers.start_threads()
        for place in self._looking.copy():
            since = place.waiting_since
            is_followed = self._places.get(place.location) is place
            if is_followed and since is not None and now - since > _NO_ANSWER_SECONDS:
                self.errors[place.location] = f"{place.location} does not answer."

    def close(self) -> None:
        """Starts no more looks. One that hangs is left behind."""
        self._workers.cancel()

    def _submit(self, place: Place, priority: int) -> None:
        self._workers.submit(partial(self._look, place), priority)

    def _look(self, place: Place) -> None:
        self._looking.add(place)
        look = place.look()
        self._looking.discard(place)
        self._results.put((place, look))

    def _take(self, place: Place, look: Look) -> bool:
        """Acts on a look, and says whether the place's children have changed."""
        location = place.location
        if self._places.get(location) is not place:
            place.close()
            return False
        self._unseen.discard(place)
        due = time.monotonic() + look.pause_seconds
        heapq.heappush(self._schedule, (due, next(self._serials), place))
        if look.error:
            # Recorders are told nothing, so that old numbers do not pass for present ones.
            self.errors[location] = look.error
            return False
        self.errors.pop(location, None)
        if look.status:
            self.old_runs.discard(location)
            self.runs[location] = look.status
            for listener in self._listeners:
                listener.update(look.status, look.entries)
        elif look.is_old_run:
            self._drop_run(location, is_deleted=False)
            self.old_runs.add(location)
        else:
            self._drop_run(location, is_deleted=True)
        children = self._children.pop(location, {})
        if look.children:
            self._children[location] = look.children
        return children is not look.children and children.keys() != look.children.keys()

    def _drop_run(self, location: str, *, is_deleted: bool) -> None:
        was_followed = self.runs.pop(location, None) is not None
        if was_followed or (is_deleted and location in self.old_runs):
            self.old_runs.discard(location)
            for listener in self._listeners:
                listener.remove(location, is_deleted=is_deleted)

    def _match_tree(self) -> None:
        """Adds the places that listings have shown, and removes those that none shows any more."""
        reached = {self.location}
        parents = deque([self._places[self.location]])
        while parents:
            parent = parents.popleft()
            for location, store in self._children.get(parent.location, {}).items():
                if location in reached:
                    continue
                reached.add(location)
                if location not in self._places:
                    self._add(store, location, self._name_of(location, parent), parent.depth + 1)
                parents.append(self._places[location])
        for location in self._places.keys() - reached:
            place = self._places.pop(location)
            self._names.discard(place.name)
            self._unseen.discard(place)
            self._children.pop(location, None)
            self.errors.pop(location, None)
            self._drop_run(location, is_deleted=True)
            place.close()

    def _name_of(self, location: str, parent: Place) -> str:
        """Returns a name that no other place has: as a rule, the path below the directory."""
        name = location.removeprefix(self.location.rstrip("/") + "/")
        if name == location:  # A link leads out of the directory.
            name = last_part(location)
            name = f"{parent.name}/{name}" if parent.depth else name
        return location if name in self._names else name

    def _add(self, store: Store, location: str, name: str, depth: int) -> None:
        place = Place(
            store,
            location=location,
            name=name,
            depth=depth,
            settings=self._settings,
            since_epoch_ns=self._began_epoch_ns,
        )
        self._places[location] = place
        if depth:
            self._names.add(name)
        self._unseen.add(place)
        self._submit(place, _UNSEEN)
