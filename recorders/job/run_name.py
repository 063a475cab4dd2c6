"""Names a run that was given no name."""

from __future__ import annotations

import os
import re
import sys
import zlib

from recorders.job.launcher_env import Environ, env_int, env_str
from recorders.job.mpi import read_mpi

_MAX_LENGTH = 63  # The shortest limit on a label's value among the backends.
_LOCAL_RANK_FLAG = re.compile(r"--local[-_]rank=[0-9]+")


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
