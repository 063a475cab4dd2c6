"""How a built-in recorder serves all the runs of `recorders watch DIR` with one connection."""

from __future__ import annotations

import abc

from recorders.base import Recorder, Update


class ManyRunsRecorder(Recorder):
    """A recorder whose port, channel or queue can be shared between runs.

    The instance that the config made then exports nothing itself. It hands out a recorder for
    each run, and is closed after them all. Every call comes from one thread.
    """

    @abc.abstractmethod
    def for_run(self) -> Recorder:
        """Returns a recorder for one more run, which shares what this one has opened."""

    def flush(self, update: Update) -> None:
        """Sends what the runs' recorders have gathered. It may block or raise.

        It is called at the start, after any run's state has changed, every interval, and last.

        Args:
            update: It has no summary to speak of, and its `run_dir` is the watched directory.
        """
