"""Workers on a Ray cluster that is already running."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import itertools
import logging
import os
import pickle
import socket
import sys
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from recorders._text import printable
from recorders.errors import ConfigError
from recorders.runs.checksums import code_checksum
from recorders.runs.workers.base import ClusterError, Item, Result

_CONNECT_SECONDS = 10.0
#: Results wait in Ray's memory until they are fetched, so only this many are asked for at a time.
_MAX_PENDING = 1024


class RayWorkers:
    """A cluster whose nodes have the same recorders as this host.

    From its first use until it is closed, standard output goes to standard error. Ray prints
    notices there, as when a worker dies, and they must not end up in a report.
    """

    is_remote = True

    def __init__(self, address: str) -> None:
        """Check the address, which is `HOST:PORT`, `ray://HOST:PORT` or `auto`.

        Raises:
            ConfigError: Ray is not installed, or the address has another form.
            ClusterError: Nothing listens there.
        """
        if not importlib.util.find_spec("ray"):
            raise ConfigError(
                "--ray needs the extra 'ray', which is not installed. In a clone of recorders, "
                'run: pip install ".[ray]"'
            )
        self._address = address
        self._ray: Any = None
        self._connection = contextlib.ExitStack()
        if address != "auto":
            _check_address(address)

    def is_worthwhile(self, seconds: float, done: int, left: int) -> bool:
        """Return True, since the user has asked for the cluster."""
        return True

    def map(
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[tuple[int, Result]]:
        """See `Workers.map`. Ray gives the work of a worker that died to another.

        Raises:
            ClusterError: The cluster cannot be reached, or cannot do the work.
        """
        if not items:
            return
        ray = self._connect()
        task = ray.remote(_call_with_same_code).options(scheduling_strategy="SPREAD")
        waiting = enumerate(items)
        pending: dict[Any, int] = {}
        try:
            while True:
                for index, item in itertools.islice(waiting, _MAX_PENDING - len(pending)):
                    pending[task.remote(code_checksum(), pickle.dumps((function, item)))] = index
                if not pending:
                    return
                (ready,), _ = ray.wait(list(pending))
                result = pickle.loads(ray.get(ready))
                yield pending.pop(ready), result
        except (ray.exceptions.RayError, ConnectionError) as error:
            cause = getattr(error, "cause", error)
            if isinstance(cause, ClusterError):
                raise ClusterError(str(cause)) from None
            last_line = str(cause).strip().rpartition("\n")[2]
            raise ClusterError(
                f"The Ray cluster could not do the reading: {printable(last_line)}\n"
                "Check that it is up, and that every node has the same recorders as this host."
            ) from error

    def close(self) -> None:
        """Disconnect, which cancels the work that is left. The cluster stays up."""
        self._ray = None
        self._connection.close()

    def _connect(self) -> Any:
        if self._ray is None:
            # The first task that fails ends the work. Ray would add a traceback for each other one.
            os.environ.setdefault("RAY_IGNORE_UNHANDLED_ERRORS", "1")
            ray = importlib.import_module("ray")
            self._connection.enter_context(contextlib.redirect_stdout(sys.stderr))
            try:
                ray.init(address=self._address, log_to_driver=False, logging_level=logging.ERROR)
            except Exception as error:
                raise _unreachable(self._address, error) from error
            self._connection.callback(ray.shutdown)
            self._ray = ray
        return self._ray


def _check_address(address: str) -> None:
    """Refuse `local`, at which Ray would start a cluster, and a dead port, which it retries."""
    try:
        parts = urllib.parse.urlsplit(address if "://" in address else f"ray://{address}")
        port = parts.port
        if parts.scheme != "ray" or not parts.hostname or not port:
            raise ValueError
        socket.create_connection((parts.hostname, port), _CONNECT_SECONDS).close()
    except ValueError:
        raise ConfigError(
            f"--ray takes the address of a running cluster, not {address!r}. Give HOST:PORT or "
            "`auto` on one of its nodes, or ray://HOST:10001 from outside."
        ) from None
    except OSError as error:
        raise _unreachable(address, error) from error


def _unreachable(address: str, error: Exception) -> ClusterError:
    return ClusterError(
        f"Cannot reach a Ray cluster at {printable(address)}: {printable(str(error))}\n"
        "Check the address with `ray status`, or leave out --ray."
    )


def _call_with_same_code(wanted_checksum: str, call: bytes) -> bytes:
    if code_checksum() != wanted_checksum:
        raise ClusterError(
            f"The Ray node {socket.gethostname()} has another version of recorders, which could "
            "give other results. Install this host's on every node."
        )
    function, item = pickle.loads(call)
    return pickle.dumps(function(item))
