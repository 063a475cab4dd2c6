"""Compiles the C writer for this Python. It needs only the standard library and a C compiler.

As a script it builds in the checkout, unless the extension there is up to date. Where it cannot, it
says why and still succeeds, since the Python writer takes over. CC and CFLAGS are honoured.
"""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zlib
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1] / "recorders" / "capture"
SOURCES = PACKAGE / "csrc"
#: A free-threaded Python has no stable ABI, so it gets an extension for its own version.
IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
FILE_NAME = "_c_writer" + (
    sysconfig.get_config_var("EXT_SUFFIX") if IS_FREE_THREADED else ".abi3.so"
)
_FLAGS = [
    "-O2",
    "-std=gnu11",
    "-Wall",
    "-Wextra",
    "-fPIC",
    "-fno-plt",
    "-fvisibility=hidden",
    "-pthread",
]
_LINK_FLAGS = (
    ["-bundle", "-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-shared"]
)


class BuildError(Exception):
    """The extension cannot be built here."""


def source_checksum() -> str:
    """Returns what the extension carries to show its sources. `hot_path` computes the same."""
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.glob("[a-z]*.[ch]")))
    return f"crc32:{zlib.crc32(sources):08x}"


def find_compiler() -> list[str]:
    """Returns CC if it is set, or else the compiler that built Python, or any other."""
    chosen = shlex.split(os.environ.get("CC", ""))
    usual = [*shlex.split(sysconfig.get_config_var("CC") or "")[:1], "cc", "gcc", "clang"]
    for command in [chosen] if chosen else [[name] for name in usual]:
        if shutil.which(command[0]):
            return command
    raise BuildError(f"CC names {chosen[0]}, which is missing" if chosen else "no C compiler found")


def build(directory: Path) -> Path:
    """Compiles the extension into the directory, and returns its path."""
    if sys.implementation.name != "cpython" or os.name != "posix":
        raise BuildError("it needs CPython on a POSIX system")
    headers = [sysconfig.get_path("include"), sysconfig.get_path("platinclude")]
    if not Path(headers[0], "Python.h").exists():
        raise BuildError(f"Python.h is not in {headers[0]} (on Debian, install python3-dev)")
    command = [
        *find_compiler(),
        *_FLAGS,
        *shlex.split(os.environ.get("CFLAGS", "")),
        *(f"-I{path}" for path in [SOURCES, *headers]),
        f'-DSOURCE_CHECKSUM="{source_checksum()}"',
        *_LINK_FLAGS,
    ]
    # As one unit, so that calls between the files are inlined.
    unit = "".join(f'#include "{path.name}"\n' for path in sorted(SOURCES.glob("[a-z]*.c")))
    try:
        # A running job may have the old file mapped, so it is replaced and not written over.
        with tempfile.TemporaryDirectory(dir=directory, prefix=".build-") as scratch:
            built = Path(scratch, FILE_NAME)
            done = subprocess.run(
                [*command, "-o", str(built), "-x", "c", "-"],
                input=unit,
                capture_output=True,
                text=True,
                errors="replace",
            )
            if done.returncode:
                raise BuildError(f"{command[0]} failed:\n{done.stderr.strip()}")
            return built.replace(directory / FILE_NAME)
    except OSError as error:
        raise BuildError(str(error)) from error


def build_in_place() -> None:
    """Compiles the extension into the checkout, unless it is there and up to date."""
    path = PACKAGE / FILE_NAME
    if not (path.exists() and source_checksum().encode() in path.read_bytes()):
        build(PACKAGE)


def explain(error: BuildError) -> str:
    """Returns what to tell the user when the build fails."""
    return f"The C writer was not built, so recorders will use its slower Python writer: {error}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--force", action="store_true", help="always build, and fail if that fails")
    is_forced = parser.parse_args().force
    try:
        if is_forced:
            build(PACKAGE)
        else:
            build_in_place()
    except BuildError as error:
        print(explain(error), file=sys.stderr)
        sys.exit(int(is_forced))


if __name__ == "__main__":
    main()
