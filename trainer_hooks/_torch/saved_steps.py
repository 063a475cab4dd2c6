"""Recognises which step a restored checkpoint holds, without adding anything to checkpoints.

At each save, a few values of the weights and of the optimizer's state are hashed, and the hashes
are noted with the step's number in the run's directory. The same values after a restore give the
number back. A note applies only to the values that it was made from, so it cannot go out of date.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from time import monotonic

import torch

from recorders import measurement
from trainer_hooks._torch.optimizers import parameters_of

#: A fingerprint is made of the first values of this many parameters, spread over the model.
_PARAMETERS = 8
_VALUES = 32
#: How many fingerprints are remembered, and how much of a file's end holds about that many.
_MAX_NOTES = 2048
_TAIL_BYTES = 64 * 1024
#: The run's directory may hang, so the training thread waits no longer than this for it.
_FILE_TIMEOUT_SECONDS = 1.0
_MAX_THREADS = 4

_Sample = list[torch.Tensor]


class SavedSteps:
    """The notes of one rank, and those of rank 0, which under DDP is the only one to save.

    Args:
        running: The measurement. If its run is in object storage, notes last only in this process.
    """

    def __init__(self, running: measurement.Measurement) -> None:
        job = running.job
        self._world_size = job.world_size
        #: By fingerprint. None if several steps had the same one.
        self._steps: dict[str, int | None] = {}
        self._threads: list[measurement.BackgroundThread] = []
        #: This rank's own file comes first.
        self._paths: list[Path] = []
        if "://" not in str(running.run_dir):
            role = _hash(job.role)[:8]
            for rank in dict.fromkeys([job.rank, 0]):
                self._paths.append(Path(running.run_dir, f".saved-steps-{role}-{rank}"))
            self._in_background(self._read)

    def note(self, optimizer: torch.optim.Optimizer, step: int) -> None:
        """Notes that the present values are those after that step. It waits for no device."""
        samples = _samples(optimizer)
        suffix = self._suffix(optimizer)

        def write() -> None:
            hashes = [_fingerprint(sample, suffix) for sample in samples]
            lines = [f"{each} {step}\n" for each in hashes if self._remember(each, step)]
            if lines and self._paths:
                self._paths[0].parent.mkdir(parents=True, exist_ok=True)
                with self._paths[0].open("a") as file:
                    file.write("".join(lines))

        self._in_background(write)

    def find(self, optimizers: Sequence[torch.optim.Optimizer]) -> int | None:
        """Returns the step after which their present values were saved, if that is known."""
        if not self._steps:
            return None
        for optimizer in optimizers:
            for sample in _samples(optimizer):
                step = self._steps.get(_fingerprint(sample, self._suffix(optimizer)))
                if step is not None:
                    return step
        return None

    def wait(self) -> None:
        """Gives the reading and writing that is under way a moment to finish."""
        deadline = monotonic() + _FILE_TIMEOUT_SECONDS
        for thread in self._threads:
            thread.join_until(deadline)

    def _suffix(self, optimizer: torch.optim.Optimizer) -> int:
        """Keeps rank 0 from being the only one to recognise its shard in a job of another size."""
        return self._world_size if is_sharded(optimizer) else 0

    def _remember(self, fingerprint: str, step: int) -> bool:
        """Returns whether that was news."""
        steps = self._steps
        if fingerprint in steps and steps[fingerprint] in (step, None):
            return False
        steps[fingerprint] = None if fingerprint in steps else step
        if len(steps) > _MAX_NOTES:
            steps.pop(next(iter(steps)), None)
        return True

    def _read(self) -> None:
        for path in self._paths:
            with contextlib.suppress(OSError), path.open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
                # What follows the last line break is a line that a kill cut short.
                for line in file.read().split(b"\n")[:-1]:
                    with contextlib.suppress(ValueError):
                        fingerprint, step = line.decode().split()
                        self._remember(fingerprint, int(step))

    def _in_background(self, work: Callable[[], None]) -> None:
        def run() -> None:
            # A device's error is the training code's to meet, and a lost note is only unknown.
            with contextlib.suppress(Exception):
                work()

        self._threads = [thread for thread in self._threads if thread.is_alive()]
        thread = measurement.BackgroundThread("saved-steps", run)
        if len(self._threads) < _MAX_THREADS and thread.try_start():
            self._threads.append(thread)


def is_sharded(optimizer: torch.optim.Optimizer) -> bool:
    """Returns whether FSDP gives each rank different values of its parameters."""
    return any(
        hasattr(tensor, "to_local") or hasattr(tensor, "_fsdp_flattened")
        for tensor in parameters_of(optimizer)
    )


def _samples(optimizer: torch.optim.Optimizer) -> list[_Sample]:
    """Returns copies of a few values of its state, if it has any, and of its parameters."""
    trained = [tensor for tensor in parameters_of(optimizer) if tensor.requires_grad]
    chosen = trained[:: -max(1, len(trained) // _PARAMETERS)]
    states = [optimizer.state.get(tensor, {}) for tensor in chosen]
    moments = [state[key] for state in states for key in sorted(state, key=str)]
    samples = [[_head(each) for each in group if _is_plain(each)] for group in (moments, chosen)]
    return [sample for sample in samples if any(map(len, sample))]


def _is_plain(value: object) -> bool:
    """Returns False for what has no values to read, and for quantized and other subclasses."""
    local = getattr(value, "_local_tensor", value)
    if not isinstance(local, torch.Tensor) or type(local).__torch_dispatch__ is not _PLAIN_DISPATCH:
        return False
    is_lazy = torch.nn.parameter.is_lazy(local)
    # Reading a tensor of a lazy device, such as XLA's, would compile a program.
    return not is_lazy and local.device.type in ("cpu", "cuda") and local.layout is torch.strided


_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


def _head(tensor: torch.Tensor) -> torch.Tensor:
    local = getattr(tensor, "_local_tensor", tensor).detach()
    if not local.untyped_storage().nbytes():  # FSDP frees the memory of gathered parameters.
        return torch.empty(0)
    return local.reshape(-1)[:_VALUES].clone()


def _fingerprint(sample: _Sample, suffix: int) -> str:
    return _hash(repr([suffix, *(tensor.tolist() for tensor in sample)]))


def _hash(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=10).hexdigest()
