"""Checks a run's name, and names a run that was given none."""

from __future__ import annotations

import os
import re
import sys
import zlib

from recorders._text import printable
from recorders.errors import ConfigError
from recorders.job.launcher_env import Environ, env_int, env_str
from recorders.job.mpi import read_mpi

_MAX_LENGTH = 63  # The shortest limit on a label's value among the backends.
_LOCAL_RANK_FLAG = re.compile(r"--local[-_]rank=[0-9]+")


def check_run_name(name: str) -> None:
    """Raises `ConfigError` unless the name is that of one directory directly inside `dir`."""
    if name.strip() in ("", ".", ".."):
        problem = "is not a directory's name"
    elif "/" in name or "\\" in name:
        problem = "has a slash in it"
    elif printable(name) != name:
        problem = "has a control character in it"
    elif len(name.encode()) > 255:
        problem = "is longer than 255 bytes"
    else:
        return
    raise ConfigError(
        f"The run name {name[:80]!r} {problem}. A run is one directory inside `dir`: "
        "set `run` to a plain name such as 'llama-7b', and put any path in `dir`."
    )


def safe_name(name: str) -> str:
    """Returns the name as a directory's. Two names that clean up alike stay apart."""
    clean = re.sub(r"[^A-Za-z0-9._-]+", "-", name).strip(".-")
    if clean == name and 0 < len(name) <= _MAX_LENGTH:
        return name
    return f"{clean[: _MAX_LENGTH - 9] or 'run'}-{_digest(name)}"


def name_from_command(environ: Environ, world_size: int, host: str) -> str:
    """Names a job that has no id after its script and a checksum of what all its ranks share.

    The same command again is a restart, and another command is another job. Only the 32-bit
    checksum is kept, never an argument.
    """
    script = getattr(sys.modules.get("__main__"), "__file__", None) or "python"
    folder, file = os.path.split(script)
    stem = os.path.basename(folder) if file == "__main__.py" else os.path.splitext(file)[0]
    address = env_str(
        environ,
        "MASTER_ADDR",
        "JAX_COORDINATOR_ADDRESS",
        "MEGASCALE_COORDINATOR_ADDRESS",
        "TPU_WORKER_HOSTNAMES",
    )
    loopback = address == "localhost" or address.startswith("127.")
    one_host = loopback or env_int(environ, "LOCAL_WORLD_SIZE") == world_size
    shared = [stem]
    arguments = [word for word in sys.argv[1:] if not _LOCAL_RANK_FLAG.fullmatch(word)]
    # Arguments may differ between ranks unless one launcher on one host started them all.
    if world_size == 1 or (one_host and env_int(environ, "LOCAL_RANK") is not None):
        shared += [host, os.path.realpath(script), *arguments]
    elif not address and read_mpi(environ):
        # MPICH tells a process no job id, but it starts one command on every host.
        shared += [os.path.realpath(script), *arguments]
    # Lightning's first process learns the address only after it has started, so that cannot count.
    if address and ("RANK" in environ or len(shared) == 1):
        shared += [address, env_str(environ, "MASTER_PORT")]
    return safe_name(f"{stem}-{_digest(*shared)}")


def _digest(*parts: str) -> str:
    return f"{zlib.crc32(ascii(parts).encode()):08x}"
