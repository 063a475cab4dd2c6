"""The rule for a step number that does not rise: is it a rollback, or a counter starting over?"""

from __future__ import annotations

from typing import Literal

from recorders.summary.categories import ELASTIC_REINIT

#: The phases in which a process sets training up again.
REINIT_PHASES = frozenset(("accelerator_init", "training_preparation", ELASTIC_REINIT))
#: After one of these phases the model may be an earlier one. Elastic training retries inside one
#: process by initialising again, often with no restore of its own.
RELOADING_PHASES = REINIT_PHASES | {"checkpoint_restore"}

StepKind = Literal["forward", "rollback", "reset", "repeat"]


def classify_step(step: int, previous: int, *, reloaded: bool) -> StepKind:
    """Say how a step follows the previous step of its attempt.

    Args:
        step: The number of the step that starts.
        previous: The number of the step that started before it.
        reloaded: Whether one of `RELOADING_PHASES` ran since the previous step started.
    """
    if step > previous:
        return "forward"
    if reloaded:
        return "rollback"
    return "repeat" if step == previous else "reset"
