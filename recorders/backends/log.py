"""Prints a progress line."""

from __future__ import annotations

import logging
import sys

from recorders._text import duration, printable
from recorders._threads.recorder_log import is_stderr_full
from recorders.base import Recorder, Update
from recorders.job.model import Job
from recorders.registry import register_recorder
from recorders.summary import CUSTOM, Summary

_MAX_VALUES = 6


@register_recorder("log")
class LogRecorder(Recorder):
    """Prints a progress line: the step, its time, goodput and the loop's values.

    The line goes to the logger `recorders` if that shows INFO messages, and otherwise to stderr.

    Args:
        all_ranks: Print from every process, and not only from the leader.
    """

    reads_entries = False

    def __init__(self, *, all_ranks: bool = False) -> None:
        self._all_ranks = all_ranks

    def export(self, update: Update) -> None:
        if not (update.job.leader or self._all_ranks) or is_stderr_full():
            return
        line = printable(f"{_who(update.job)}: {', '.join(_facts(update.summary, update.job))}")
        logger = logging.getLogger("recorders")
        if logger.isEnabledFor(logging.INFO) and logger.hasHandlers():
            logger.info("%s", line)
        elif sys.stderr is not None:
            # One write, so that the lines of several ranks do not mix.
            sys.stderr.write(f"[recorders] {line}\n")
            sys.stderr.flush()


def _who(job: Job) -> str:
    return job.run if job.leader else f"{job.run} {job.role} rank {job.rank}"


def _facts(summary: Summary, job: Job) -> list[str]:
    facts: list[str] = []
    if summary.outcome != "running":
        facts.append(summary.outcome)
    elif summary.stalled:
        facts.append(f"STALLED in {summary.phase}" if summary.phase else "STALLED")
    elif summary.last_step is None:
        facts.append("starting")
    if summary.last_step is not None:
        facts.append(f"step {summary.last_step}")
    for finding in summary.findings:
        if finding.ongoing and finding.kind in ("slowdown", "divergence"):
            facts.append(f"{finding.title.upper()} since step {finding.step}")
    if summary.step_time.recent is not None:
        facts.append(f"{duration(summary.step_time.recent)}/step")
    facts += [f"{name} {value:.4g}" for name, value in list(summary.values.items())[:_MAX_VALUES]]
    if rate := summary.throughput.get("tokens_per_second"):
        facts.append(f"{rate:,.0f} tokens/s")
    if job.leader and summary.whole_run and summary.last_step is not None:
        facts.append(_goodput(summary))
    if summary.whole_run and summary.disruptions:
        noun = "disruption" if summary.disruptions == 1 else "disruptions"
        facts.append(f"{summary.disruptions} {noun}")
    return facts


def _goodput(summary: Summary) -> str:
    text = f"goodput {summary.goodput:.1%} of {duration(summary.elapsed_seconds)}"
    name, seconds = next(iter(summary.largest_losses()), ("", 0.0))
    if seconds > summary.elapsed_seconds / 100:
        text += f" (most lost: {name.removeprefix(CUSTOM)} {seconds / summary.elapsed_seconds:.1%})"
    if summary.slow_step_seconds:
        lost = duration(summary.slow_step_seconds)
        text += f", effective goodput {summary.effective_goodput:.1%} (slow steps cost {lost})"
    return text
