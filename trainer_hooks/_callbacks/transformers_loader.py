"""Times the loader of Hugging Face's trainer, also while it skips batches after a resume."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from trainer_hooks._common.patches import Patches
from trainer_hooks._common.session import guarded

if TYPE_CHECKING:
    from trainer_hooks._torch.callback_base import Training

#: Skipped batches that come faster than this are recorded together, so that the ring keeps up.
_SHORTEST_SKIP_NS = 20_000_000


class LoaderTimer:
    """Records the waits for batches of one call of `train`.

    Since transformers 4.46 the trainer fetches in `get_batch_samples`, which is wrapped. Before,
    it fetches in the head of a loop, so a wait is the time from the end of one pass to the next.
    """

    def __init__(self, training: Training) -> None:
        self._training = training
        self._is_waiting = False
        self._in_epoch = False
        self._skip_patches = Patches()
        self._is_skipping = False
        self._skipped_ns = 0
        trainer = training.trainer
        self._infers_waits = not hasattr(trainer, "get_batch_samples")
        if self._infers_waits:
            training.patches.add(trainer, "training_step", self._before_micro_batch)
            training.patches.add(trainer, "_maybe_log_save_evaluate", self._after_step)
        else:
            training.patches.add(trainer, "get_batch_samples", self._get_batches)

    def begin_epoch(self) -> None:
        self._in_epoch = True
        self.expect_batch()

    def end_epoch(self) -> None:
        self._in_epoch = False
        self.end_wait(has_batch=False)

    def expect_batch(self) -> None:
        """Says that an old trainer is about to fetch."""
        if self._infers_waits and self._in_epoch:
            self.start_wait()

    def start_wait(self) -> None:
        if not self._is_waiting:
            self._is_waiting = True
            self._training.steps.fetching()

    def end_wait(self, *, has_batch: bool) -> None:
        if self._is_waiting:
            self._is_waiting = False
            self._training.steps.fetched(begin=has_batch)
        if has_batch and self._is_skipping:
            self.close()

    @guarded
    def watch_skipping(self) -> None:
        """Records each batch that is read and dropped before the first step as a wait of its own.

        Skipping takes as long as loading those batches did. As one wait it would pass for a hang,
        and `abort_after_seconds` would end every resumed attempt there.
        """
        self._is_skipping = True
        # The trainer makes the skipping loader itself. It announces itself here when it starts.
        state = self._training.trainer.accelerator.gradient_state
        self._skip_patches.add(state, "_add_dataloader", self._on_loader_start)

    def close(self) -> None:
        self._is_skipping = False
        self._skip_patches.undo()

    def _on_loader_start(self, announce: Callable[..., Any], loader: Any) -> Any:
        if getattr(loader, "skip_batches", 0):
            if hasattr(loader, "_fetch_batches"):  # One rank reads, and sends to the others.
                self._skip_patches.add(loader, "_fetch_batches", self._skip_batch)
            else:
                source = vars(loader).get("base_dataloader", loader)
                self._skip_patches.add(source, "_get_iterator", self._watch_iterator)
        return announce(loader)

    def _watch_iterator(self, get_iterator: Callable[[], Any]) -> Any:
        iterator = get_iterator()
        self._skip_patches.add(iterator, "_next_data", self._skip_batch)
        return iterator

    def _skip_batch(self, fetch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        batch = fetch(*args, **kwargs)
        now_ns = time.monotonic_ns()
        if self._is_waiting and now_ns - self._skipped_ns >= _SHORTEST_SKIP_NS:
            self._skipped_ns = now_ns
            self.end_wait(has_batch=False)
            self.start_wait()
        return batch

    def _get_batches(
        self, method: Callable[..., Any], iterator: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        # Only the iterator is timed: the method also waits for other ranks.
        return method(_TimedIterator(iterator, self), *args, **kwargs)

    def _before_micro_batch(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.end_wait(has_batch=True)
        return method(*args, **kwargs)

    def _after_step(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        self.expect_batch()
        return result


class _TimedIterator:
    def __init__(self, iterator: Iterator[Any], timer: LoaderTimer) -> None:
        self._iterator = iterator
        self._timer = timer

    def __iter__(self) -> _TimedIterator:
        return self

    def __next__(self) -> Any:
        has_batch = False
        self._timer.start_wait()
        try:
            batch = next(self._iterator)
            has_batch = True
            return batch
        finally:
            self._timer.end_wait(has_batch=has_batch)
