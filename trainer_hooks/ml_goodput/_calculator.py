"""`GoodputCalculator`: a run's summary in the shapes that ml-goodput-measurement returns."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, ClassVar

from recorders import JournalError, Summary, measurement, read_entries, summarize
from recorders.measurement import locate_run
from recorders.summary import CUSTOM, category
from trainer_hooks.ml_goodput._step_times import ideal_seconds, seconds_by_step
from trainer_hooks.ml_goodput.goodput_utils import BadputType, GoodputType

Badput = dict[BadputType, Any]
_log = logging.getLogger("recorders")


class GoodputCalculator:
    """Reads a run from its directory, from inside the job or outside it.

    Goodput and badput are percentages, and the details are seconds. A run with nothing recorded
    raises ValueError.

    Args:
        job_name: The run's name.
        logger_name: Not used, like the other arguments that concern Cloud Logging and its cache.
        min_step_time: Shorter steps, in seconds, are left out of the ideal step time.
    """

    #: The types that a breakdown has even if they are zero.
    _BADPUT_TYPES: ClassVar[tuple[BadputType, ...]] = tuple(
        kind for kind in BadputType if not kind.name.startswith("ELASTIC_")
    )

    def __init__(
        self,
        job_name: str,
        logger_name: str,
        cloud_logger: object = None,
        using_pathways: bool = False,
        max_logs_retention_period: timedelta | None = None,
        gcs_path: str | None = None,
        cache_dir: str = "/tmp",
        *,
        min_step_time: float = 1.0,
        read_overlap_seconds: float = 300.0,
        read_lag_seconds: float = 0.0,
    ) -> None:
        self.job_name = job_name
        self._min_step_seconds = min_step_time
        self._configured_ideal_seconds: float | None = None
        running = measurement.current()
        is_running_here = running is not None and running.job.run == job_name
        self._run_dir = running.run_dir if running and is_running_here else locate_run(run=job_name)

    def sync_to_gcs(self) -> None:
        """Does nothing. There is no cache to keep, because the journal is the history."""

    def has_job_end_entry(self) -> bool:
        """Returns whether the job has completed."""
        try:
            return self._summary().outcome == "completed"
        except ValueError:
            return False

    def get_job_goodput(
        self,
        include_badput_breakdown: bool = False,
        configured_ideal_step_time: float | None = None,
    ) -> tuple[float, Badput, int]:
        """Returns the goodput, the badput by type if it is asked for, and the last kept step."""
        return self.get_job_goodput_with_exclusions(
            (), include_badput_breakdown, configured_ideal_step_time
        )[:3]

    def get_job_goodput_with_exclusions(
        self,
        exclusion_intervals: Sequence[tuple[datetime, datetime]],
        include_badput_breakdown: bool = False,
        configured_ideal_step_time: float | None = None,
    ) -> tuple[float, Badput, int, float]:
        """Returns what `get_job_goodput` does without those intervals, and the seconds left out."""
        self._configured_ideal_seconds = configured_ideal_step_time
        summary = self._summary(exclude=exclusion_intervals)
        badput = self._badput_percentages(summary) if include_badput_breakdown else {}
        return 100 * summary.goodput, badput, _last_step(summary), summary.excluded_seconds

    def get_job_goodput_interval(
        self, interval_start: datetime, interval_end: datetime
    ) -> tuple[float, Badput, int, float, int]:
        """Returns an interval's goodput, badput, last kept step, seconds and disruptions."""
        summary = self._summary(since=interval_start, until=interval_end)
        return (
            100 * summary.goodput,
            self._badput_percentages(summary),
            _last_step(summary),
            summary.elapsed_seconds,
            summary.disruptions,
        )

    def get_step_deviation(
        self, configured_ideal_step_time: float | None = None
    ) -> dict[int, float]:
        """Returns, by step, how many seconds its time is from the ideal."""
        self._summary()
        self._configured_ideal_seconds = configured_ideal_step_time
        ideal, deviations = self._ideal_and_deviations()
        if ideal is None:
            raise ValueError(
                f"No step of {self.job_name!r} took min_step_time, {self._min_step_seconds:g} s. "
                "Lower it, or give configured_ideal_step_time."
            )
        return deviations

    def get_job_goodput_details(self) -> dict[str, Any]:
        """Returns the whole run's figures, under the values of `MetricType`."""
        summary = self._summary_or_empty()
        is_empty = not summary.elapsed_seconds
        ideal, deviations = (None, {}) if is_empty else self._ideal_and_deviations()
        return {
            "goodput_time": {} if is_empty else {GoodputType.TOTAL: summary.seconds["productive"]},
            "badput_time": {} if is_empty else self._badput(summary, scale=1.0),
            "max_productive_step": _last_step(summary),
            "total_elapsed_time": summary.elapsed_seconds,
            "disruption_count": summary.disruptions,
            "step_time_deviation": deviations,
            "ideal_step_time": ideal or 0.0,
            "total_excluded_time": summary.excluded_seconds,
            **self._more_details(summary),
        }

    def get_interval_metric_details(
        self, interval_start: datetime, interval_end: datetime
    ) -> dict[str, Any]:
        """Returns an interval's percentages, under the values of `IntervalMetricType`."""
        summary = self._summary_or_empty(since=interval_start, until=interval_end)
        is_empty = not summary.elapsed_seconds
        return {
            "interval_goodput": {} if is_empty else {GoodputType.TOTAL: 100 * summary.goodput},
            "interval_badput": {} if is_empty else self._badput_percentages(summary),
            "interval_size": int((interval_end - interval_start).total_seconds()),
            **self._more_details(summary),
        }

    def _more_details(self, summary: Summary) -> dict[str, float]:
        return {}

    def _summary(self, **arguments: Any) -> Summary:
        try:
            summary = summarize(self._run_dir, **arguments)
        except JournalError as error:
            raise ValueError(str(error)) from error
        if not summary.elapsed_seconds and not summary.excluded_seconds:
            raise ValueError(f"The run in {self._run_dir} has no time in the period asked for.")
        return summary

    def _summary_or_empty(self, **arguments: Any) -> Summary:
        try:
            return self._summary(**arguments)
        except ValueError as error:
            _log.warning("There are no goodput details. %s", error)
            return Summary(self.job_name)

    def _ideal_and_deviations(self) -> tuple[float | None, dict[int, float]]:
        seconds = seconds_by_step(read_entries(self._run_dir))
        ideal = self._configured_ideal_seconds
        if ideal is None:
            ideal = ideal_seconds(seconds.values(), self._min_step_seconds)
        if ideal is None:
            return None, {}
        return ideal, {step: abs(took - ideal) for step, took in seconds.items()}

    def _badput_percentages(self, summary: Summary) -> Badput:
        if not summary.elapsed_seconds:
            return {}
        return self._badput(summary, scale=100 / summary.elapsed_seconds)

    def _badput(self, summary: Summary, scale: float) -> Badput:
        """Returns seconds times `scale`. A category that Google lacks is a custom event."""
        custom: dict[str, float] = {}
        badput: Badput = dict.fromkeys(self._BADPUT_TYPES, 0.0)
        badput[BadputType.CUSTOM_BADPUT_EVENTS] = custom
        for name, seconds in summary.seconds.items():
            if name == "productive" or not seconds:
                continue
            if google_name := category(name).google_name:
                badput[BadputType[google_name]] = seconds * scale
            else:
                custom[name.removeprefix(CUSTOM).upper()] = seconds * scale
        return badput


def _last_step(summary: Summary) -> int:
    return summary.last_productive_step or 0
