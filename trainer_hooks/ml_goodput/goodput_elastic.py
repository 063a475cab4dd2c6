"""The recorder and the calculator of a job whose number of slices changes."""

from __future__ import annotations

from datetime import datetime

from recorders import Summary
from trainer_hooks.ml_goodput._job import ELASTIC_REINIT
from trainer_hooks.ml_goodput._running import when_running
from trainer_hooks.ml_goodput.goodput import BadputType, GoodputCalculator, GoodputRecorder

__all__ = ["ElasticGoodputCalculator", "ElasticGoodputRecorder", "GoodputRecorder"]


class ElasticGoodputRecorder(GoodputRecorder):
    """Also records slice counts, waiting for slices, and re-initialising on them."""

    def record_elastic_slice_counts(
        self,
        active_slices: int,
        total_slices: int,
        available_slices: int,
        timestamp: datetime | None = None,
    ) -> None:
        """Records how many slices are training, are asked for, and could be used."""
        counts = (active_slices, total_slices, available_slices)
        if job := self._running_job():
            job.set_slices(*counts, timestamp)
        elif self._is_enabled:
            # MaxText gives the first counts before the job's start. They hold from that start.
            when_running(self.job_name, "slices", lambda job: job.set_slices(*counts, job.began_at))

    def record_elastic_wait_start_time(
        self, event_type: str, start_time: datetime | None = None
    ) -> None:
        """Starts a wait: for more slices if `event_type` has `scale_up`, else after a loss."""
        if job := self._job(start_time):
            job.end_open_phases(start_time)
            job.start_phase(_wait_phase(event_type), start_time)

    def record_elastic_wait_end_time(
        self, event_type: str, end_time: datetime | None = None
    ) -> None:
        """Ends the wait of that type."""
        self._end_phase(_wait_phase(event_type), end_time)

    def record_elastic_reinit_start_time(self, start_time: datetime | None = None) -> None:
        """Starts `elastic_reinit`, which takes in the set-up and the restore inside it."""
        self._start_phase(ELASTIC_REINIT, start_time)

    def record_elastic_reinit_end_time(self, end_time: datetime | None = None) -> None:
        """Ends `elastic_reinit`."""
        self._end_phase(ELASTIC_REINIT, end_time)


class ElasticGoodputCalculator(GoodputCalculator):
    """Also gives the elastic types of badput, and slice efficiency among the details."""

    _BADPUT_TYPES = tuple(BadputType)

    def _more_details(self, summary: Summary) -> dict[str, float]:
        return {f"{kind}_slice_efficiency": n for kind, n in summary.slice_efficiency.items()}


def _wait_phase(event_type: str) -> str:
    return "elastic_scale_up" if "scale_up" in str(event_type).lower() else "elastic_wait"
