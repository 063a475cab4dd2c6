"""The categories of time: the one table that advice, reports and backends read."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from recorders._text import printable
from recorders.events import PHASES, Event

#: Begins the category of a phase that the user named.
CUSTOM = "custom:"

_CUSTOM_EVENTS = (Event.START_CUSTOM_BADPUT_EVENT, Event.END_CUSTOM_BADPUT_EVENT)
_CUSTOM_COLORS = ("#a9805b", "#8f9f4a", "#5f7d8c", "#c9a98a")
_MAX_TITLE_NAME = 40


@dataclass(frozen=True, kw_only=True)
class Category:
    """One kind of time. Every instant of a run is in exactly one."""

    #: Its key in `Summary.seconds`.
    name: str
    #: The start and end that mark it, or None if the ledger works it out.
    events: tuple[Event, Event] | None = None
    #: A few words that can be the subject of a sentence.
    title: str
    description: str
    #: What usually reduces it. Empty for productive time.
    advice: str
    #: For charts, as `#rrggbb`.
    color: str
    #: Its `BadputType` in ml-goodput-measurement, or None if it is a custom event there.
    google_name: str | None = None
    #: True if it comes from a failure, and not from the job's design.
    is_failure: bool = False
    #: False if it is paid once for each start or failure, however long training then runs.
    is_in_training_loop: bool = True


_ROWS = (
    Category(
        name="productive",
        events=(Event.START_STEP, Event.END_STEP),
        title="Training",
        description="Training steps whose work was kept.",
        advice="",
        color="#2f9e77",
    ),
    Category(
        name="accelerator_init",
        events=PHASES["accelerator_init"],
        title="Starting the accelerators",
        description="Starting the devices and connecting the ranks.",
        advice="Look for a slow host or rendezvous.",
        color="#b9a6e6",
        google_name="TPU_INITIALIZATION",
        is_in_training_loop=False,
    ),
    Category(
        name="training_preparation",
        events=PHASES["training_preparation"],
        title="Preparing to train",
        description="Importing modules and building the model, optimizer and data pipeline.",
        advice="Cache what every start builds again.",
        color="#d79ad2",
        google_name="TRAINING_PREP",
        is_in_training_loop=False,
    ),
    Category(
        name="program_startup",
        events=PHASES["compilation"],
        title="Compiling and warming up",
        description="Compilation, and what a first step takes beyond a typical step.",
        advice="Keep a compilation cache, and fix shapes.",
        color="#8468c9",
        google_name="PROGRAM_STARTUP",
        is_in_training_loop=False,
    ),
    Category(
        name="data_loading",
        events=PHASES["data_loading"],
        title="Waiting for data",
        description="The training thread waiting for its next batch.",
        advice="Prefetch, or add loader workers.",
        color="#ecc14b",
        google_name="DATA_LOADING_SYNC",
    ),
    Category(
        name="checkpoint_save",
        events=PHASES["checkpoint_save"],
        title="Saving checkpoints",
        description="The training thread waiting for a checkpoint to be saved.",
        advice="Save in the background, or to faster storage.",
        color="#4f8fdb",
        google_name="UNPRODUCTIVE_CHECKPOINT_SAVE_TIME",
    ),
    Category(
        name="checkpoint_restore",
        events=PHASES["checkpoint_restore"],
        title="Restoring checkpoints",
        description="Loading a checkpoint.",
        advice="Keep a copy on faster or local storage.",
        color="#9cc4f0",
        google_name="UNPRODUCTIVE_CHECKPOINT_RESTORE_TIME",
        is_in_training_loop=False,
    ),
    Category(
        name="evaluation",
        events=PHASES["evaluation"],
        title="Evaluation",
        description="Evaluating the model while training waits.",
        advice="Evaluate less often, or in a separate job.",
        color="#57bccb",
    ),
    Category(
        name="stall",
        title="Stalls",
        description="Time in which the job hung or waited far longer than usual.",
        advice="Set abort_after_seconds, so that a hung job restarts sooner.",
        color="#f08a3c",
        is_failure=True,
        is_in_training_loop=False,
    ),
    Category(
        name="wasted_progress",
        title="Work lost to failures",
        description="Steps that were cut short, or done again after going back to a checkpoint.",
        advice="Saving checkpoints more often loses less.",
        color="#d6455d",
        google_name="WASTED_PROGRESS_FROM_DISRUPTION",
        is_failure=True,
    ),
    Category(
        name="restart",
        title="Downtime between attempts",
        description="From the end of one attempt until the next one's process began.",
        advice="Restart automatically, and keep spare hosts.",
        color="#7d2f4a",
        google_name="INFRASTRUCTURE_RECOVERY_FROM_DISRUPTION",
        is_failure=True,
        is_in_training_loop=False,
    ),
    Category(
        name="other",
        title="Unlabelled time",
        description="Time outside every step and phase.",
        advice="Mark it with measurement.phase() to see what it is.",
        color="#aab2bd",
        google_name="OTHER",
    ),
)

#: The categories that every summary has, by name and in the summary's order.
CATEGORY_TABLE: Mapping[str, Category] = {row.name: row for row in _ROWS}
#: Their names. In a summary they are followed by one `custom:<name>` for each custom phase.
CATEGORIES = tuple(CATEGORY_TABLE)

#: The custom phases of elastic training. They appear only in the runs that have them.
ELASTIC_WAIT = CUSTOM + "elastic_wait"
ELASTIC_SCALE_UP = CUSTOM + "elastic_scale_up"
ELASTIC_REINIT = CUSTOM + "elastic_reinit"
_ELASTIC = {
    ELASTIC_WAIT: Category(
        name=ELASTIC_WAIT,
        events=_CUSTOM_EVENTS,
        title="Waiting for capacity",
        description="An elastic job that has lost slices or workers, waiting for enough to go on.",
        advice="Keep spare capacity, or let the job go on with fewer workers.",
        color="#a8466b",
        google_name="ELASTIC_SLICE_DOWN",
        is_failure=True,
        is_in_training_loop=False,
    ),
    ELASTIC_SCALE_UP: Category(
        name=ELASTIC_SCALE_UP,
        events=_CUSTOM_EVENTS,
        title="Waiting to scale up",
        description="An elastic job that has stopped in order to take in more slices or workers.",
        advice="Scale up less often, and just after a checkpoint.",
        color="#b86286",
        google_name="ELASTIC_SCALE_UP",
        is_in_training_loop=False,
    ),
    ELASTIC_REINIT: Category(
        name=ELASTIC_REINIT,
        events=_CUSTOM_EVENTS,
        title="Re-initialising after a change of capacity",
        description="An elastic job setting itself up again on other slices or workers.",
        advice="Keep a compilation cache for each size, and change size less often.",
        color="#c77fa0",
        google_name="ELASTIC_REINITIALIZATION",
        is_failure=True,
        is_in_training_loop=False,
    ),
}


def category(name: str) -> Category:
    """Return the row for a category, making one up for a custom phase.

    Args:
        name: A key of `Summary.seconds`.
    """
    known = CATEGORY_TABLE.get(name) or _ELASTIC.get(name)
    if known:
        return known
    phase = printable(name.removeprefix(CUSTOM))
    if len(phase) > _MAX_TITLE_NAME:
        phase = phase[: _MAX_TITLE_NAME - 3] + "..."
    # A checksum gives a phase the same color in every run and process.
    color = _CUSTOM_COLORS[zlib.crc32(name.encode(errors="replace")) % len(_CUSTOM_COLORS)]
    return Category(
        name=name,
        events=_CUSTOM_EVENTS,
        title=f"The phase {phase}",
        description="A phase that the program named itself.",
        advice="Run it less often, or in the background.",
        color=color,
    )
