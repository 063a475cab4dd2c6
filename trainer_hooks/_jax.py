"""What the hooks of trainers built on JAX share: its rank, its arrays and its compiler's events."""

from __future__ import annotations

import atexit
import functools
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from recorders import RecordersError
from trainer_hooks._common.device_clock import Done, PolledClock
from trainer_hooks._common.event_queue import EventQueue, PendingEvent
from trainer_hooks._common.session import Session, guarded
from trainer_hooks._common.steps import StepTracker

_COMPILER_EVENTS = "/jax/core/compile/"
_WATCHED_ARRAYS = 8


class JaxJob:
    """A session and its step tracker, started as soon as JAX can be asked for the rank.

    Asking starts JAX's backend, after which `jax.distributed.initialize` fails. Events from before
    the start keep their times. A copy keeps only the session's arguments.
    """

    def __init__(self, session: Session) -> None:
        self.steps = StepTracker(PolledClock(), held=True)
        self.events = self.steps.events
        self.ended = False
        self._started = False
        self._session = session
        self._begin_ns = time.monotonic_ns()

    def __reduce__(self) -> tuple[Any, ...]:
        return JaxJob, (self._session,)

    def successor(self) -> JaxJob:
        """Returns a job with the same arguments, to follow this one."""
        return JaxJob(self._session)

    def prepare(self) -> None:
        """Listens to the compiler, and starts if that does not start the backend."""
        if not self._started:
            watch_compiler(self.events, self._start_quietly)
            if backend_is_up():
                self.start()

    def start(self, *, ask_jax: bool = True) -> None:
        """Starts now, for code that is about to use the backend. Raises `ConfigError`."""
        if self._started:
            return
        known = {}
        if ask_jax:
            if not backend_is_up():
                with self.events.phase("accelerator_init"):
                    _jax().devices()
            known = placement()
        self._session.start(self._begin_ns, **known)
        self._started = True
        watch_compiler(self.events)
        self.steps.release()
        # Registered after the measurement's own handler, so it runs before it.
        atexit.register(self.steps.close)

    def end(self, error: BaseException | None = None) -> None:
        """Records the outcome. Later calls, such as a manager's `close`, start nothing."""
        if not self._started and error is not None:
            with suppress(RecordersError):  # The error in hand is the one to report.
                self.start(ask_jax=backend_is_up())
        if self._started:
            atexit.unregister(self.steps.close)
            self.steps.close(error)
            self._session.end(error)
        unwatch_compiler(self.events)
        self._started = True
        self.ended = True
        self.steps.release()

    def _start_quietly(self) -> None:
        if backend_is_up():
            # This is deep inside JAX. The hook's next call tries again, and raises.
            with suppress(RecordersError):
                self.start()


@functools.cache
def _jax() -> Any:
    import jax

    return jax


def backend_is_up() -> bool:
    bridge = sys.modules.get("jax._src.xla_bridge")  # JAX has no public way to ask.
    return bool(getattr(bridge, "backends_are_initialized", bool)())


def placement() -> dict[str, int]:
    """Returns what JAX knows of this process, as keys of `initialize`. Starts the backend."""
    jax = _jax()
    known: dict[str, int] = {}
    # One process says nothing: the launcher may know of others that JAX does not.
    if jax.process_count() > 1:
        known.update(rank=jax.process_index(), world_size=jax.process_count())
    if jax.default_backend() != "cpu":
        known.update(accelerators_per_rank=jax.local_device_count())
    return known


class Outputs:
    """Picks, from each result of one function, a few small arrays that tell when it has run."""

    def __init__(self) -> None:
        self._leaf_count = -1
        self._picked: list[int] = []

    def done(self, result: Any) -> Done:
        leaves = _jax().tree_util.tree_leaves(result)
        if len(leaves) != self._leaf_count:
            self._leaf_count = len(leaves)
            self._picked = _smallest(leaves)
        return functools.partial(_all_ready, [leaves[index] for index in self._picked])


def _smallest(leaves: list[Any]) -> list[int]:
    # Holding a large array would hold its memory. Several are kept, from both ends, because those
    # of the training state are donated to the next step and can then no longer be asked.
    array = _jax().Array
    sizes = {index: leaf.size for index, leaf in enumerate(leaves) if isinstance(leaf, array)}
    least = max(min(sizes.values(), default=1), 1)
    small = [index for index, size in sizes.items() if 0 < size <= least]
    keep = _WATCHED_ARRAYS // 2 if least == 1 else 1
    return sorted({*small[:keep], *small[-keep:]})


def _all_ready(arrays: list[Any]) -> bool:
    return all(array.is_deleted() or array.is_ready() for array in arrays)


class _Compiling(threading.local):
    #: Tracing one function traces those it calls; only the outermost is recorded.
    depth = 0
    span: tuple[EventQueue, PendingEvent] | None = None


_compiling = _Compiling()
#: The last one gets the compiler's events, and its function is called before each.
_watchers: dict[EventQueue, Callable[[], None] | None] = {}


def watch_compiler(events: EventQueue, notify: Callable[[], None] | None = None) -> None:
    """Records tracing, lowering and compiling as `compilation`, until `unwatch_compiler`."""
    _listen()
    _watchers[events] = notify


def unwatch_compiler(events: EventQueue) -> None:
    _watchers.pop(events, None)


@functools.cache
def _listen() -> None:
    # An old JAX announces only the ends. Its compile time then shows as the first step's excess.
    monitoring = _jax().monitoring
    if hasattr(monitoring, "register_scalar_listener"):
        monitoring.register_scalar_listener(_on_start)
        monitoring.register_event_duration_secs_listener(_on_end)


@guarded
def _on_start(event: str, value: float, **_: str | int) -> None:
    if not event.startswith(_COMPILER_EVENTS):
        return
    _compiling.depth += 1
    watchers = list(_watchers.items())
    if _compiling.depth == 1 and watchers:
        events, notify = watchers[-1]
        if notify is not None:
            notify()
        _compiling.span = (events, events.start("compilation"))


@guarded
def _on_end(event: str, duration_secs: float, **_: str | int) -> None:
    if not (event.startswith(_COMPILER_EVENTS) and _compiling.depth):
        return
    _compiling.depth -= 1
    if not _compiling.depth and _compiling.span is not None:
        events, start = _compiling.span
        _compiling.span = None
        events.end(start)
