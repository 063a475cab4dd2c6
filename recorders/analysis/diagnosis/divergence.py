"""Finds a logged loss that turned non-finite and stayed so, or went up and did not come back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median

from recorders._encoding import NO_STEP
from recorders._text import duration, printable
from recorders.analysis.diagnosis.evidence import Clue, Detection, RunView, Strength
from recorders.analysis.diagnosis.ranks import RankAttempt
from recorders.analysis.timeline.losses import GRADIENT_NORMS, Departure, LossTrack, words_in
from recorders.summary import Finding

#: A loss must be non-finite for this many values and steps. A loss scaler skips a step or two, and
#: a few dozen while it finds its scale at the start.
_NON_FINITE_VALUES = 3
_NON_FINITE_STEPS = 10
_NON_FINITE_STEPS_AT_START = 40
#: A jump must last this many values and steps.
_JUMP_VALUES = 12
_JUMP_STEPS = 100
#: Either must also last this many times as long as any that the same loss came back from.
_TIMES_LONGER = 2
#: A jump is on its way back if its last third has less than this share of the middle one's excess.
_FALLING_SHARE = 0.85
#: A loss has collapsed if it grew by this factor, and lost this share of what it had gained.
_COLLAPSE_FACTOR = 2
_COLLAPSE_SHARE_OF_PROGRESS = 0.5
#: It is recovering from that once it has steadily won back this share of its jump.
_RECOVERING_SHARE = 0.2
#: A rise must hold for this many blocks of values, and be this many times the earlier noise.
_RISE_BLOCKS = 2
_RISE_NOISES = 5
#: The loss must have fallen by the first factor before it rose, or else rise by the second.
_LEARNED_FACTOR = 1.25
_UNLEARNED_RISE_FACTOR = 10
#: A model that has collapsed does equally badly on all batches, so its noise is below this share.
_COLLAPSED_NOISE_SHARE = 0.15
#: A loss of any sign or noise has exploded once it is this many times its earlier size.
_EXPLOSION_FACTOR = 1000

#: The names of the whole loss, as sets of words, apart from the words after them.
_WHOLE_LOSS = {"loss"}
_NEUTRAL_WORDS = {"train", "training", "total", "step"}
#: These losses may rightly rise: an adversary's, a regulariser's, and reinforcement learning's.
_RISING_WORDS = frozenset(
    (
        *("g", "d", "gen", "generator", "disc", "discriminator", "gan", "adv", "adversarial"),
        *("kl", "kld", "aux", "z", "reg", "commit", "commitment", "vq", "router", "balancing"),
        *("policy", "pg", "actor", "critic", "value", "vf", "q", "qf", "td", "entropy", "alpha"),
    )
)
#: A job that logs a value with one of these words is reinforcement learning.
_REWARD_WORDS = frozenset(("reward", "rewards", "rew", "return", "returns"))


@dataclass(frozen=True, kw_only=True)
class _Divergence:
    """One loss that left its course in one attempt, and was still off it at the end."""

    attempt: RankAttempt
    name: str
    track: LossTrack
    departure: Departure
    step: int
    #: The level before it went up, or the last finite value.
    before: float | None
    #: The level that it has lately. None for a loss that is not finite.
    jumped_to: float | None = None

    @property
    def is_rise(self) -> bool:
        """Whether it was seen in blocks of values, so that its first step is approximate."""
        return self.departure is self.track.rise

    @property
    def return_limit(self) -> float | None:
        """The value below which a finite loss has come back."""
        if self.jumped_to is None or self.before is None:
            return None
        return (self.before + self.jumped_to) / 2 if self.is_rise else self.track.return_limit


def find_divergences(run: RunView) -> list[Detection]:
    """Return the divergences. One that goes on after a restart is still the same one."""
    attempts = _attempts_with_a_loss(run)
    detections = []
    first_levels: dict[str, float] = {}
    place = 0
    while place < len(attempts):
        losses = _since_first_step(attempts[place], first_levels)
        found = min(_divergences(attempts[place], losses), key=_precedence, default=None)
        place += 1
        if found is None:
            continue
        affected = [found.attempt]
        while place < len(attempts) and _is_still_off(found, attempts[place]):
            affected.append(attempts[place])
            place += 1
        following = attempts[place] if place < len(attempts) else None
        if following is None or not _has_come_back(found, following):
            detections.append(_detection(found, affected, is_unresolved=following is None))
    return detections


def _attempts_with_a_loss(run: RunView) -> list[RankAttempt]:
    """Return the leader's, or else those of the first rank that logs one, as a last stage does."""
    logging = (attempt for attempt in run.attempts if _losses(attempt))
    first = next(logging, None)
    return [first, *(attempt for attempt in logging if attempt.key == first.key)] if first else []


def _losses(attempt: RankAttempt) -> dict[str, LossTrack]:
    tracks = attempt.ledger.state.loss_tracks
    return {name: track for name, track in tracks.items() if name not in GRADIENT_NORMS}


def _since_first_step(attempt: RankAttempt, first_levels: dict[str, float]) -> dict[str, LossTrack]:
    """Return an attempt's losses, each with the level at which training began.

    A resumed attempt begins with a loss that has already fallen. `first_levels` holds those of the
    earlier attempts by name, and is brought up to date.
    """
    state = attempt.ledger.state
    if (state.first_step or 0) <= 1 or state.stage_rows:
        first_levels.clear()
    losses = _losses(attempt)
    for name, track in losses.items():
        if track.first_level is not None:
            first_level = first_levels.setdefault(name, track.first_level)
            losses[name] = replace(track, first_level=first_level)
    return losses


def _precedence(found: _Divergence) -> tuple[bool, int, int]:
    """Put a non-finite loss before a jump, then the earliest, then the plainest name."""
    return found.jumped_to is not None, found.step, len(found.name)


def _divergences(attempt: RankAttempt, losses: dict[str, LossTrack]) -> Iterator[_Divergence]:
    # A part of the loss may rightly rise, or be undefined, while the whole is fine.
    if whole := [name for name in losses if words_in(name) - _NEUTRAL_WORDS == _WHOLE_LOSS]:
        plainest = min(whole, key=len)
        losses = {plainest: losses[plainest]}
    for name, track in losses.items():
        yield from _non_finite(attempt, name, track)
        for found in (*_jump(attempt, name, track), *_rise(attempt, name, track)):
            if not _may_rise(attempt, name) or _has_exploded(track, found.jumped_to or 0.0):
                yield found
        # Transformers' Trainer leaves non-finite losses out of its mean, and so logs 0.
        if track.finite == 0 and not track.non_finite:
            for norm in sorted(attempt.ledger.state.loss_tracks.keys() & set(GRADIENT_NORMS)):
                yield from _non_finite(attempt, norm, attempt.ledger.state.loss_tracks[norm])


def _non_finite(attempt: RankAttempt, name: str, track: LossTrack) -> Iterator[_Divergence]:
    departure = track.non_finite
    if departure is None:
        return
    values = max(_NON_FINITE_VALUES, _TIMES_LONGER * track.longest_non_finite)
    steps = _NON_FINITE_STEPS_AT_START if track.finite is None else _NON_FINITE_STEPS
    if departure.count >= values and _has_lasted(attempt, track, departure, steps):
        yield _Divergence(
            attempt=attempt,
            name=name,
            track=track,
            departure=departure,
            step=_first_step(attempt, departure),
            before=track.finite,
        )


def _jump(attempt: RankAttempt, name: str, track: LossTrack) -> Iterator[_Divergence]:
    jump = track.jump
    if jump is None or track.limit is None:
        return
    if jump.count < max(_JUMP_VALUES, _TIMES_LONGER * track.longest_jump):
        return
    # If it was climbing already, the divergence began before the jump.
    is_climbing = track.levels[-1] - min(track.levels) > median(track.noises)
    rise = track.rise if is_climbing and track.rise and track.rise.count else None
    before = track.best_level if rise and track.best_level is not None else track.level
    third = max(1, len(jump.values) // 3)
    latest = median(jump.values[-third:])
    earlier = median(jump.values[-2 * third : -third] or jump.values)
    is_falling = latest - track.level < _FALLING_SHARE * (earlier - track.level)
    # After a restart of the learning rate or a change of data, the model goes on learning.
    first = median(jump.values[:third])
    least_fall = median(track.noises)
    if _has_collapsed(track, before, latest):
        least_fall = max(least_fall, _RECOVERING_SHARE * (first - before))
    is_learning = latest < earlier < first and first - latest > least_fall
    if is_learning and latest < (track.first_level or 0.0):
        return
    if latest > track.limit and not is_falling and _has_lasted(attempt, track, jump, _JUMP_STEPS):
        yield _Divergence(
            attempt=attempt,
            name=name,
            track=track,
            departure=rise or jump,
            step=_first_step(attempt, rise or jump),
            before=before,
            jumped_to=latest,
        )


def _rise(attempt: RankAttempt, name: str, track: LossTrack) -> Iterator[_Divergence]:
    """Yield a collapse that came too gradually, or from too much noise, to be a jump."""
    rise = track.rise
    best = track.best_level
    if rise is None or not rise.count or best is None or len(track.levels) <= _RISE_BLOCKS:
        return
    level = min(track.levels[-_RISE_BLOCKS:])
    latest = track.levels[-1]
    has_learned = (track.first_level or 0.0) >= _LEARNED_FACTOR * best
    has_collapsed = (
        not track.is_signed
        and _has_collapsed(track, best, level)
        and level - best > _RISE_NOISES * track.best_noise
        and (has_learned or level >= _UNLEARNED_RISE_FACTOR * best)
        and track.noises[-1] <= _COLLAPSED_NOISE_SHARE * latest
    )
    is_falling = latest - best < _FALLING_SHARE * (track.levels[0] - best)
    if is_falling or not (has_collapsed or _has_exploded(track, level)):
        return
    if _has_lasted(attempt, track, rise, _JUMP_STEPS):
        yield _Divergence(
            attempt=attempt,
            name=name,
            track=track,
            departure=rise,
            step=_first_step(attempt, rise),
            before=best,
            jumped_to=latest,
        )


def _has_collapsed(track: LossTrack, before: float, after: float) -> bool:
    """Return whether the loss went up by more than a change of data usually explains."""
    progress = (track.first_level or 0.0) - before
    has_lost_progress = after - before >= _COLLAPSE_SHARE_OF_PROGRESS * progress
    return has_lost_progress and after >= _COLLAPSE_FACTOR * before > 0


def _has_exploded(track: LossTrack, level: float) -> bool:
    size = max(abs(track.first_level or 0.0), abs(track.best_level or 0.0), track.best_noise)
    # A loss that began near zero, as a warmed-up term does, has no size to go by.
    return level > _EXPLOSION_FACTOR * max(size, 1.0)


def _may_rise(attempt: RankAttempt, name: str) -> bool:
    """Return whether healthy training can make this loss go up and stay there."""
    logged = attempt.ledger.timeline.state.values
    has_rewards = any(words_in(other) & _REWARD_WORDS for other in logged)
    return has_rewards or bool(words_in(name) & _RISING_WORDS)


def _first_step(attempt: RankAttempt, departure: Departure) -> int:
    if departure.step != NO_STEP:
        return departure.step
    # A tensor that was logged without a step belongs to the step that had last finished.
    ledger = attempt.ledger
    return ledger.step_at(max(ledger.start.rows, ledger.at(departure.mono_ns).rows - 1))


def _has_lasted(attempt: RankAttempt, track: LossTrack, departure: Departure, steps: int) -> bool:
    if NO_STEP not in (track.step, departure.step) and track.step - departure.step + 1 >= steps:
        return True
    # Step numbers may be missing, or may have begun again.
    ledger = attempt.ledger
    return ledger.at(departure.latest_ns).rows - ledger.at(departure.mono_ns).rows + 1 >= steps


def _is_still_off(found: _Divergence, later: RankAttempt) -> bool:
    """Return whether a later attempt was off the course from its first value to its last."""
    track = later.ledger.state.loss_tracks.get(found.name)
    if track is None:
        return False
    if track.finite is None:
        return True
    limit = found.return_limit
    has_resumed = (later.ledger.state.first_step or 0) > found.step
    return limit is not None and has_resumed and _latest_level(track) > limit


def _has_come_back(found: _Divergence, later: RankAttempt) -> bool:
    """Return whether a jump proved to be a spike, in an attempt that carried on from it."""
    return found.jumped_to is not None and (later.ledger.state.first_step or 0) > found.step


def _latest_level(track: LossTrack) -> float:
    return track.levels[-1] if track.levels else median(track.block or [0.0])


def _checkpoint(found: _Divergence) -> int | None:
    """Return the step of the last checkpoint before the first bad step, if one is known."""
    saved = (step for step in reversed(found.departure.saved_steps) if step < found.step)
    return next(saved, None)


def _detection(
    found: _Divergence, affected: Sequence[RankAttempt], *, is_unresolved: bool
) -> Detection:
    ledger = found.attempt.ledger
    checkpoint = _checkpoint(found)
    start_ns = found.departure.mono_ns
    lost_ns = max(0, ledger.progress - start_ns)
    lost_ns += sum(later.ledger.progress - later.ledger.start.time for later in affected[1:])
    finding = Finding(
        kind="divergence",
        id=f"divergence/{found.attempt.id}",
        message="",
        step=found.step,
        seconds=lost_ns / 1e9,
        time=ledger.timeline.epoch(start_ns),
        ongoing=is_unresolved and affected[-1].is_running,
        details={
            "name": found.name,
            "non_finite": found.jumped_to is None,
            "first_step": found.step,
            "last_step": affected[-1].step,
            "checkpoint_step": checkpoint,
            "before": found.before,
            "after": found.jumped_to,
            "resolved": not is_unresolved,
        },
    )
    # A jump may be meant, as with new data, so it is no reason to stop a job.
    if is_unresolved and found.jumped_to is None:
        finding = replace(finding, action="stop")
    message = _message(found, finding)
    return Detection(
        finding=finding, describe=lambda _: message, clues=list(_clues(found, finding))
    )


def _message(found: _Divergence, finding: Finding) -> str:
    subject = "The loss" if found.name == "loss" else f"The value {printable(found.name)}"
    if found.jumped_to is None:
        stayed = "has stayed" if finding.ongoing else "stayed"
        opening = f"{subject} turned NaN or infinite at step {found.step}, and {stayed} so"
    else:
        stayed = "has not come" if finding.ongoing else "did not come"
        levels = f"from {found.before:.3g} to {found.jumped_to:.3g}"
        change = f"rose {levels} after about" if found.is_rise else f"jumped {levels} at"
        opening = f"{subject} {change} step {found.step}, and {stayed} back"
    first_step = found.attempt.ledger.state.first_step or 0
    if finding.details["checkpoint_step"] is not None:
        saved = (
            f"The last checkpoint before it is that of step {finding.details['checkpoint_step']}"
        )
    elif first_step > 1:
        saved = f"No checkpoint was seen between its attempt's first step, {first_step}, and it"
    else:
        saved = "No checkpoint was seen before it"
    return f"{opening} for {duration(finding.seconds)}. {saved}."


def _clues(found: _Divergence, finding: Finding) -> Iterator[Clue]:
    departure = found.departure
    track = found.track
    name = printable(found.name)
    previous = departure.previous_step
    if found.jumped_to is None:
        sentence = f"The last {departure.count:,} values of {name} were all NaN or infinite."
        yield Clue(sentence, "numerical", Strength.DIRECT)
        if track.finite is not None and previous != NO_STEP:
            yield Clue(f"Its last finite value was {track.finite:.4g}, at step {previous}.")
        if found.name in GRADIENT_NORMS:
            yield Clue("The loss is logged as 0, which is how some trainers hide a non-finite one.")
        if track.jump and found.name not in GRADIENT_NORMS and track.jump.step != NO_STEP:
            yield Clue(f"It had already jumped from {track.level:.3g} at step {track.jump.step}.")
    else:
        sentence = (
            f"Before the jump, {name} varied by about {median(track.noises):.2g} from one value "
            f"to the next. It then stayed high for {departure.count:,} values."
        )
        if found.is_rise:
            sentence = f"{name} began at {track.first_level:.3g}, and fell to {found.before:.3g}."
        after = found.jumped_to
        if _has_collapsed(track, found.before or 0.0, after) or _has_exploded(track, after):
            yield Clue(sentence, "numerical", Strength.LIKELY)
        else:
            yield Clue(sentence)
            yield Clue("New data or a higher learning rate can cause a rise of this size too.")
    checkpoint = finding.details["checkpoint_step"]
    # A loss that jumped before it turned non-finite has had no good value since the jump.
    last_good = (departure if found.is_rise else track.jump or departure).previous_step
    if checkpoint is not None and last_good != NO_STEP and checkpoint >= last_good:
        yield Clue("No good value was logged after that checkpoint, so it may be affected too.")
