"""Writes the stacks of all threads without the GIL, in a way that cannot crash the job.

Without the GIL nothing keeps a thread from changing its stack while it is read, and the reader may
then follow a stale pointer. So the reader is a child process that shares the job's memory, as the
child of `posix_spawn` does. If it crashes or blocks, it ends alone. It sends no SIGCHLD, and
`os.wait` does not see it.

Python 3.10's reader also writes: it changes the reference count of each frame's code, which races
with a running thread. There the child gets a copy of the memory, as the child of `fork` does.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import signal
import sys

from recorders.capture.native_calls import Call, CallList, NativeMemory, signal_handler

_STDERR = 2
_SIGACTION_BYTES = 256
_MAX_CALLS = 8
_START_STACK_BYTES = 16 * 1024
#: A directory that has stalled holds up an abort for this long at most.
_TIMEOUT_SECONDS = 10
#: From `<sched.h>` and `<sys/wait.h>`.
_CLONE_VM = 0x100
_CLONE_VFORK = 0x4000
_WCLONE = 0x80000000
_WNOTHREAD = 0x20000000
#: Sharing is preferred, since a copy of a large job's page tables takes time and memory.
_MEMORY_FLAG = _CLONE_VM if sys.version_info >= (3, 11) else 0


def _unused_signal() -> int:
    """Returns a real-time signal that has no handler, in Python or in native code."""
    taken = 0
    with contextlib.suppress(OSError), open("/proc/self/status", "rb") as status:
        for line in status:
            if line.startswith((b"SigCgt:", b"SigIgn:")):
                taken |= int(line.split()[1], 16)
    # Runtimes and debuggers take theirs from either end.
    for number in range(signal.SIGRTMAX - 8, signal.SIGRTMIN + 8, -1):
        if not taken >> (number - 1) & 1 and signal.getsignal(number) == signal.SIG_DFL:
            return number
    raise OSError("no real-time signal is free")


class StackWriter:
    """The C function in faulthandler that writes the stacks.

    faulthandler gives it out only as the handler of a signal. That signal is never sent: the
    handler is called directly, so it does not matter who resets the signal later.
    """

    def __init__(self) -> None:
        """Raises OSError if there is no signal to spare."""
        self.signal = _unused_signal()
        self.descriptor = -1
        faulthandler.register(self.signal, _STDERR, all_threads=True)
        self._is_registered = True
        self.address = signal_handler(self.signal)

    def write_to(self, descriptor: int) -> None:
        """Sets the file for the stacks."""
        faulthandler.register(self.signal, descriptor, all_threads=True)
        self.descriptor = descriptor

    def release(self) -> None:
        """Gives the signal back, unless someone has set a handler for it since."""
        if self._is_registered and signal_handler(self.signal) in (self.address, 0):
            faulthandler.unregister(self.signal)
        self._is_registered = False


class Dump:
    """One dump, which begins with a heading and sets a flag that `shared_byte` made."""

    def __init__(
        self, memory: NativeMemory, writer: StackWriter, heading: bytes, flag: ctypes.c_ubyte
    ) -> None:
        self._memory = memory
        self._writer = writer
        self._flag = flag
        self._heading = memory.allocate(len(heading))
        self._heading_bytes = len(heading)
        ctypes.memmove(self._heading, heading, len(heading))
        self._child_calls = CallList(memory, _MAX_CALLS)
        self._start_stack_top = memory.allocate(_START_STACK_BYTES) + _START_STACK_BYTES
        # A `struct sigaction` begins with its handler, and 0 is the default action.
        self._default_action = memory.allocate(_SIGACTION_BYTES)
        self._exit_action = memory.allocate(_SIGACTION_BYTES)
        ctypes.c_void_p.from_address(self._exit_action).value = memory.address_of("_exit")

    def prepare(self) -> list[Call]:
        """Returns the calls that make the dump once, and wait for it."""
        writer = self._writer
        if writer.descriptor < 0:
            return []
        child_calls: list[Call] = [
            # The default action dumps core, which on older kernels kills all who share the memory.
            ("sigaction", signal.SIGSEGV, self._exit_action, 0),
            ("sigaction", signal.SIGBUS, self._exit_action, 0),
            ("sigaction", signal.SIGALRM, self._default_action, 0),
            ("alarm", _TIMEOUT_SECONDS),
            ("write", writer.descriptor, self._heading, self._heading_bytes),
            ("memset", ctypes.addressof(self._flag), 1, 1),
            (writer.address, writer.signal),
            ("_exit", 0),
        ]
        self._child_calls.load(child_calls, then=0, unblocked=[signal.SIGALRM])
        start = self._memory.address_of("setcontext")
        flags = _MEMORY_FLAG | _CLONE_VFORK
        return [
            ("clone", start, self._start_stack_top, flags, self._child_calls.start),
            ("waitpid", -1, 0, _WCLONE | _WNOTHREAD),
        ]
