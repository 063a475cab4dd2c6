"""What the watchdog inside a process and the diagnosis outside it agree on."""

from __future__ import annotations

from recorders._text import printable
from recorders.analysis.timeline import stall_rule
from recorders.analysis.timeline.settings import StallLimits
from recorders.analysis.timeline.state import OTHER, STEP
from recorders.job.model import Job

#: The section that means waiting for other ranks.
SYNC = "sync"
#: The reason that the watchdog gives when it ends a process begins with this.
ABORTED = "aborted after a stall"
#: What is written after faulthandler's timer has dumped the stacks, once Python runs again.
RESUMED = "Python ran again.\n"


def may_wait_for_leader(job: Job, limits: StallLimits, phase: str, own: int) -> bool:
    """Whether a rank that sees no other should keep calm: the leader may be saving a checkpoint."""
    longest = stall_rule.limit(limits, "checkpoint_save", [], first_step=False)
    return not job.leader and job.world_size > 1 and phase in (SYNC, STEP) and own <= longest


def place(step: int | None, phase: str, actor: str | None, endpoint: str | None) -> str:
    """Such as `in data_loading at step 7`."""
    if step is None:
        where = "before its first step"
        where = where if phase in (STEP, OTHER) else f"in {printable(phase)} {where}"
    elif phase in (STEP, OTHER):
        where = f"{'in' if phase == STEP else 'after'} step {step}"
    else:
        where = f"in {printable(phase)} at step {step}"
    if actor is None and endpoint is None:
        return where
    return f"{where} (actor {printable(actor)}, endpoint {printable(endpoint)})"
