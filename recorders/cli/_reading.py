"""The options that say how runs are read: the cache, and local workers or a Ray cluster."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import TypeVar

import click

from recorders.runs.cache.files import Cache
from recorders.runs.reader import Reader
from recorders.runs.workers.base import Workers
from recorders.runs.workers.local import GC_THRESHOLD, LocalWorkers

_Command = TypeVar("_Command", bound=Callable[..., None])

_OPTIONS = (
    click.option(
        "--read-all",
        is_flag=True,
        help="Read every byte, to find damage anywhere. It uses neither digests nor the cache.",
    ),
    click.option("--no-cache", is_flag=True, help="Neither use nor keep the results of runs."),
    click.option(
        "--workers",
        "worker_count",
        type=click.IntRange(min=1),
        metavar="N",
        help="Read on at most N processes. By default, long work uses every CPU that it may.",
    ),
    click.option("--ray", metavar="ADDRESS", help="Read on this Ray cluster."),
)


def reading_options(function: _Command) -> _Command:
    """Add the options whose values `open_reader` takes."""
    for option in reversed(_OPTIONS):
        function = option(function)
    return function


@contextlib.contextmanager
def open_reader(
    *,
    read_all: bool,
    no_cache: bool,
    worker_count: int | None,
    ray: str | None,
    earlier_runs: int = 0,
) -> Iterator[Reader]:
    """Yield the reader that the options ask for."""
    workers: Workers
    if ray is None:
        workers = LocalWorkers(worker_count)
    elif worker_count is not None:
        raise click.UsageError("Give --workers or --ray, not both.")
    else:
        from recorders.runs.workers.ray import RayWorkers

        workers = RayWorkers(ray)
    cache = None if no_cache else Cache()
    reader = Reader(earlier_runs=earlier_runs, read_all=read_all, workers=workers, cache=cache)
    thresholds = gc.get_threshold()
    gc.set_threshold(GC_THRESHOLD)
    try:
        yield reader
    finally:
        reader.close()
        gc.set_threshold(*thresholds)
