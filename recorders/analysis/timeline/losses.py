"""Follows a logged loss in a few numbers, to note where it turned non-finite or went up.

It only measures: the diagnosis decides whether that was a divergence. `follow` runs once for each
logged value, so its usual path is short. Rollups store these classes by their field names.
"""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from recorders._dataclasses import light_dataclass
from recorders._encoding import NO_STEP

#: The names under which trainers log the norm of the gradient.
GRADIENT_NORMS = ("grad_norm", "gradient_norm", "train/grad_norm")
#: An attempt follows the first of its losses, up to this many.
MAX_TRACKS = 8

_LOSS_WORDS = frozenset(("loss", "nll", "xent", "crossentropy"))
#: A name with one of these words is a held-out loss, a summary of a loss, or a setting.
_OTHER_WORDS = frozenset(
    (
        *("val", "valid", "validation", "eval", "evaluation", "test", "dev"),
        *("best", "min", "max", "std", "var", "sum", "count", "delta", "diff", "tokens"),
        *("scale", "scaler", "scaled", "weight", "coef", "coeff", "time", "seconds", "ms"),
    )
)
#: The level and noise of a loss are measured anew from each block of this many values.
_BLOCK_VALUES = 16
#: The first block is shorter, so that a loss that is seldom logged soon has a level.
_FIRST_BLOCK_VALUES = 8
_KEPT_BLOCKS = 3
#: A block is as good as the best if it is within this share of it, or this many times the noise.
_BEST_SHARE = 0.05
_BEST_NOISES = 1.5
#: A jump rises by this share of the level, by this many times the noise, and by this share of
#: what the loss had fallen since its first block.
_JUMP_SHARE = 0.4
_JUMP_NOISES = 5.0
_JUMP_SHARE_OF_PROGRESS = 0.1
#: A loss whose noise or drift is a larger share of its level says nothing by jumping.
_MAX_NOISE_SHARE = 0.25
#: A jump is over after this many values in a row that are less than half a jump above the level.
_VALUES_TO_RETURN = 3
_KEPT_JUMP_VALUES = 24
#: Stored numbers stay finite and below this.
_MAX_LOSS = 1e30


@dataclass(slots=True, kw_only=True)
class Departure:
    """The values since a loss left its course."""

    #: When the first was logged, its step or `NO_STEP`, and the step of the value before it.
    mono_ns: int
    step: int
    previous_step: int
    #: The steps of the attempt's latest checkpoints at that time.
    saved_steps: list[int]
    count: int = 0
    #: When the latest was logged.
    latest_ns: int = 0
    #: For a jump: every `stride`-th value, and how many in a row have been back near the level.
    values: list[float] = field(default_factory=list)
    stride: int = 1
    returned: int = 0


@light_dataclass(slots=True, kw_only=True)
class LossTrack:
    """One loss in one attempt."""

    #: The latest finite value, and the step of the latest value of any kind.
    finite: float | None = None
    step: int = NO_STEP
    #: The values of the unfinished block, and the medians and noises of the latest finished ones.
    block: list[float] = field(default_factory=list)
    levels: list[float] = field(default_factory=list)
    noises: list[float] = field(default_factory=list)
    first_level: float | None = None
    #: Whether it has been negative, as the losses of reinforcement learning are.
    is_signed: bool = False
    #: A value above this begins a jump. None while the loss is too young or too noisy.
    limit: float | None = None
    jump: Departure | None = None
    non_finite: Departure | None = None
    #: The most values that a jump, and a series of non-finite values, had before they ended.
    longest_jump: int = 0
    longest_non_finite: int = 0
    #: The lowest level so far, and the noise at that time.
    best_level: float | None = None
    best_noise: float = 0.0
    #: The first value of the unfinished block.
    block_start: Departure | None = None
    #: It begins with the latest block that was on course, and counts the values after that block.
    #: This shows a rise that is too gradual, or a loss that is too noisy, for `jump`.
    rise: Departure | None = None

    @property
    def level(self) -> float:
        """The usual value lately, or before the jump. There must be a finished block."""
        return _median(self.levels)

    @property
    def return_limit(self) -> float:
        """The value below which the loss has come back from its jump."""
        return (self.level + (self.limit or 0.0)) / 2


@functools.lru_cache(maxsize=1024)
def is_followed(name: str) -> bool:
    """Return whether a value is a training loss, such as `train/lm_loss`, or a gradient norm."""
    words = words_in(name)
    return name in GRADIENT_NORMS or (bool(words & _LOSS_WORDS) and not words & _OTHER_WORDS)


def words_in(name: str) -> set[str]:
    """Return the words of a value's name, in lower case."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return set(re.findall("[a-z]+", re.sub("cross.entropy", "crossentropy", spaced)))


def follow(
    track: LossTrack, value: float, mono_ns: int, step: int, saved_steps: Sequence[int]
) -> None:
    """Take the next value of a loss.

    Args:
        track: The loss.
        value: Its value.
        mono_ns: When that was logged.
        step: Its step, or `NO_STEP`.
        saved_steps: The steps of the latest checkpoints.
    """
    is_finite = math.isfinite(value)
    if is_finite:
        if abs(value) > _MAX_LOSS:
            value = math.copysign(_MAX_LOSS, value)
        track.finite = value
        if track.non_finite:
            track.longest_non_finite = max(track.longest_non_finite, track.non_finite.count)
            track.non_finite = None
        if not track.jump and (track.limit is None or value <= track.limit):
            if not track.block:
                track.block_start = _departure(track, mono_ns, step, saved_steps)
            track.step = step
            track.block.append(value)
            if len(track.block) >= (_BLOCK_VALUES if track.levels else _FIRST_BLOCK_VALUES):
                _finish_block(track, mono_ns)
            return
    departure = track.jump if is_finite else track.non_finite
    departure = departure or _departure(track, mono_ns, step, saved_steps)
    track.step = step
    departure.count += 1
    departure.latest_ns = mono_ns
    if is_finite:
        track.jump = departure
        _follow_jump(track, departure, value)
    else:
        track.non_finite = departure


def follow_many(
    track: LossTrack,
    *,
    values: list[float],
    times_ns: Sequence[int],
    steps: Sequence[int],
    saved_steps: Sequence[int],
) -> None:
    """Do what `follow` does for each value, filling a block at once while all is well."""
    are_ordinary = sum(map(abs, values)) < _MAX_LOSS
    done = 0
    while done < len(values):
        room = (_BLOCK_VALUES if track.levels else _FIRST_BLOCK_VALUES) - len(track.block)
        rest = values[done : done + room]
        is_on_course = are_ordinary and rest and not (track.jump or track.non_finite)
        if not is_on_course or (track.limit is not None and max(rest) > track.limit):
            follow(track, values[done], times_ns[done], steps[done], saved_steps)
            done += 1
            continue
        if not track.block:
            track.block_start = _departure(track, times_ns[done], steps[done], saved_steps)
        done += len(rest)
        track.block += rest
        track.finite = rest[-1]
        track.step = steps[done - 1]
        if len(rest) == room:
            _finish_block(track, times_ns[done - 1])


def name_step(track: LossTrack, mono_ns: int, step: int) -> None:
    """Give its step to the value that was logged at that time. Values precede their event."""
    for departure in (track.jump, track.non_finite, track.block_start):
        if departure and departure.mono_ns == mono_ns:
            departure.step = step


def from_json(data: Any) -> LossTrack:
    """Return a track from a snapshot. Raises ValueError or TypeError if it is malformed."""
    track = LossTrack(**data)
    for name in ("jump", "non_finite", "block_start", "rise"):
        if data.get(name) is not None:
            setattr(track, name, Departure(**data[name]))
    has_level = track.levels and track.noises and track.limit is not None
    if (track.jump or track.limit is not None) and not has_level:
        raise ValueError("bad loss")
    if track.jump and (track.jump.stride < 1 or not track.jump.values):
        raise ValueError("bad loss")
    if track.rise and not (track.levels and track.noises):
        raise ValueError("bad loss")
    return track


def _departure(track: LossTrack, mono_ns: int, step: int, saved_steps: Sequence[int]) -> Departure:
    return Departure(
        mono_ns=mono_ns, step=step, previous_step=track.step, saved_steps=list(saved_steps)
    )


def _finish_block(track: LossTrack, mono_ns: int) -> None:
    block = track.block
    ordered = sorted(block)
    level = ordered[len(ordered) // 2]
    changes = sorted(map(abs, map(operator.sub, block[1:], block)))
    # For normal noise, three quarters of the changes are below 1.63 standard deviations.
    noise = changes[len(changes) * 3 // 4] / 1.63
    _follow_rise(track, level, mono_ns)
    track.block = []
    if ordered[0] < 0:
        track.is_signed = True
    track.levels.append(level)
    track.noises.append(noise)
    del track.levels[:-_KEPT_BLOCKS], track.noises[:-_KEPT_BLOCKS]
    if track.first_level is None:
        track.first_level = level
    level = _median(track.levels)
    noise = _median(track.noises)
    if track.best_level is None or level < track.best_level:
        track.best_level = level
        track.best_noise = noise
    track.limit = None
    if level > 0 and not track.is_signed and noise <= _MAX_NOISE_SHARE * level:
        track.limit = level + max(
            _JUMP_SHARE * level,
            _JUMP_NOISES * noise,
            _JUMP_SHARE_OF_PROGRESS * (track.first_level - level),
        )


def _follow_rise(track: LossTrack, level: float, mono_ns: int) -> None:
    """Take the median of a finished block, before it is added to the track's levels."""
    best = level if track.best_level is None else track.best_level
    is_near_best = level - best <= max(_BEST_SHARE * abs(best), _BEST_NOISES * track.best_noise)
    # A loss may also settle somewhat above its best, as it does on harder data.
    if (
        track.rise is None
        or is_near_best
        or (level < (1 + _JUMP_SHARE) * best and level <= min(track.levels, default=level))
    ):
        track.rise = track.block_start
    else:
        track.rise.count += len(track.block)
        track.rise.latest_ns = mono_ns
    track.block_start = None


def _follow_jump(track: LossTrack, jump: Departure, value: float) -> None:
    if (jump.count - 1) % jump.stride == 0:
        jump.values.append(value)
        if len(jump.values) > _KEPT_JUMP_VALUES:
            jump.values = jump.values[::2]
            jump.stride *= 2
    jump.returned = jump.returned + 1 if value < track.return_limit else 0
    # One high value is an outlier, and must not pass for the start of a jump that follows it.
    if jump.returned >= min(_VALUES_TO_RETURN, jump.count - jump.returned):
        track.longest_jump = max(track.longest_jump, jump.count)
        track.jump = None


def _median(values: Sequence[float]) -> float:
    return sorted(values)[len(values) // 2]
