"""The iterator of a measured loader, which tells a hook of each fetch and of the loop's end."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any, Protocol

from recorders import measurement
from trainer_hooks._common.loop_exit import loop_code, raised_in
from trainer_hooks._common.proxy import can_claim_class


class FetchListener(Protocol):
    """What a hook hears from its iterators. An `epoch` is a number that names one of them."""

    @property
    def iterator_type(self) -> type[MeasuredIterator]:
        """The class of its iterators."""

    def fetching(self) -> None:
        """The loop starts to wait for the loader."""

    def fetched(self, epoch: int, item: object) -> None:
        """The wait ended with an item."""

    def fetched_nothing(self) -> None:
        """The wait ended with a new iterator, with the loader's end or with an error."""

    def exhausted(self, epoch: int) -> None:
        """The iterator has run out."""

    def abandoned(self, epoch: int) -> None:
        """The loop has left the iterator part-way, and not through an exception."""


_epochs = itertools.count(1)


def measured_iterator(iterable: Iterable[Any], listener: FetchListener) -> Iterator[Any]:
    """Returns `iter(iterable)`, measured. It is made now, as it may draw random numbers."""
    listener.fetching()
    try:
        iterator = iter(iterable)
    finally:
        listener.fetched_nothing()
    kind = listener.iterator_type
    if hasattr(type(iterator), "__len__"):
        kind = _with_length(kind)  # type: ignore[arg-type]
    return kind(iterator, listener)


class MeasuredIterator:
    """Has the attributes of the loader's own iterator, and like it goes on after an error."""

    __slots__ = ("__weakref__", "_code", "_epoch", "_is_running", "_iterator", "_listener")

    def __init__(self, iterator: Iterator[Any], listener: FetchListener) -> None:
        self._iterator = iterator
        self._listener = listener
        self._epoch = next(_epochs)
        self._is_running = False
        self._code: CodeType | None = None

    def __iter__(self) -> MeasuredIterator:
        return self

    def __next__(self) -> Any:
        listener = self._listener
        listener.fetching()
        try:
            item = next(self._iterator)
        except BaseException as error:
            self._fetch_failed(error)
            raise
        if not self._is_running:
            self._is_running = True
            self._code = loop_code()
        listener.fetched(self._epoch, item)
        return item

    def _fetch_failed(self, error: BaseException) -> None:
        """Ends the wait. The caller raises the error again."""
        self._is_running = False
        self._listener.fetched_nothing()
        if isinstance(error, StopIteration):
            self._listener.exhausted(self._epoch)
            return
        # Passing through the measurement's own block is what names the phase in a finding.
        block = measurement.phase("data_loading")
        block.__enter__()
        block.__exit__(type(error), error, error.__traceback__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in MeasuredIterator.__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(self._iterator, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        kind = type(self._iterator)
        return kind if can_claim_class(kind) else type(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return iter, (self._iterator,)

    def close(self) -> None:
        """Ends the loop, as closing a generator does."""
        if self._is_running:
            self._is_running = False
            self._listener.abandoned(self._epoch)
        if hasattr(self._iterator, "close"):
            self._iterator.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # While the interpreter shuts down, any global may be gone, and the job has ended.
        # The step that an exception cuts short stays open: the attempt died in it.
        if not is_finalizing() and self._is_running and not raised_in(self._code):
            self._listener.abandoned(self._epoch)


@functools.cache
def _with_length(kind: type[MeasuredIterator]) -> type[MeasuredIterator]:
    """Returns the subclass for iterators that have a length."""
    body = {"__slots__": (), "__len__": lambda self: len(self._iterator)}
    return type(kind.__name__, (kind,), body)
