"""Runs a list of C library calls on one thread, without ever needing the GIL.

`ctypes` gives up the GIL for one call and needs it back before the next. glibc's `makecontext`
prepares a call together with the one that follows it, so a whole list can run as a single call.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from collections.abc import Sequence
from typing import Any

#: Room for a `ucontext_t`, on the machines where it begins as `_ContextHead` says.
_CONTEXT_BYTES = {"x86_64": 2048, "aarch64": 5120}
#: Where its signal mask is.
_MASK_OFFSETS = {"x86_64": 296, "aarch64": 40}
_SIGACTION_WORDS = 32
_MAP_FAILED = -1
#: What turns on shadow stacks in `GLIBC_TUNABLES`. `makecontext` would then leak one each time.
_SHADOW_STACK_TUNABLES = ("shstk", "aarch64_gcs")
#: Room for a call, and for a signal handler that interrupts it.
_STACK_BYTES = 128 * 1024
#: The calls share one stack. Each begins this much higher than the one before it, and so
#: overwrites only what belongs to calls that are over.
_STACK_STEP_BYTES = 256

#: A function, by its address or its name in the C library, and then its arguments as integers.
Call = tuple[Any, ...]


class _ContextHead(ctypes.Structure):
    _fields_ = (
        ("flags", ctypes.c_ulong),
        ("link", ctypes.c_void_p),
        ("stack", ctypes.c_void_p),
        ("stack_flags", ctypes.c_int),
        ("stack_bytes", ctypes.c_size_t),
    )


def is_supported() -> bool:
    """Says whether this is 64-bit Linux with glibc, on a machine whose layout is known."""
    try:
        has_glibc = bool(os.confstr("CS_GNU_LIBC_VERSION"))
    except (ValueError, OSError):
        return False
    tunables = os.environ.get("GLIBC_TUNABLES", "").lower()
    if any(name in tunables for name in _SHADOW_STACK_TUNABLES):
        return False
    is_64_bit = ctypes.sizeof(ctypes.c_void_p) == 8
    return sys.platform == "linux" and has_glibc and is_64_bit and _machine() in _CONTEXT_BYTES


def signal_handler(number: int) -> int:
    """Returns the address of a signal's handler, whoever set it. 0 is the default action."""
    # A `struct sigaction` begins with it.
    action = (ctypes.c_size_t * _SIGACTION_WORDS)()
    ctypes.PyDLL(None).sigaction(number, None, action)
    return int(action[0])


def _machine() -> str:
    return os.uname().machine


class NativeMemory:
    """Hands out memory that stays until `free`, whatever Python collects, even as it exits."""

    def __init__(self) -> None:
        #: Its calls keep the GIL.
        self.libc = ctypes.PyDLL(None)
        self.libc.calloc.restype = ctypes.c_void_p
        self.libc.calloc.argtypes = (ctypes.c_size_t, ctypes.c_size_t)
        self.libc.mmap.restype = ctypes.c_ssize_t
        self._blocks: list[int] = []
        self._shared_pages: list[int] = []

    def allocate(self, size: int) -> int:
        """Returns the address of that many zero bytes."""
        address: int | None = self.libc.calloc(1, size)
        if not address:
            raise MemoryError
        self._blocks.append(address)
        return address

    def new(self, kind: Any) -> Any:
        """Returns a zeroed value of a `ctypes` type."""
        return kind.from_address(self.allocate(ctypes.sizeof(kind)))

    def shared_byte(self) -> ctypes.c_ubyte:
        """Returns a zero byte that a child can set even if the rest of its memory is a copy."""
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        flags = mmap.MAP_SHARED | mmap.MAP_ANONYMOUS
        address = self.libc.mmap(None, ctypes.c_size_t(1), protection, flags, -1, ctypes.c_long(0))
        if address == _MAP_FAILED:
            raise OSError("no shared page could be mapped")
        self._shared_pages.append(address)
        return ctypes.c_ubyte.from_address(address)

    def new_contexts(self, count: int) -> range:
        """Returns the addresses of that many `ucontext_t`."""
        size = _CONTEXT_BYTES[_machine()]
        start = self.allocate(size * count)
        return range(start, start + size * count, size)

    def address_of(self, function: str) -> int:
        """Returns the address of a function of the C library."""
        return ctypes.cast(getattr(self.libc, function), ctypes.c_void_p).value or 0

    def errno_address(self) -> int:
        """Returns the address of the calling thread's `errno`."""
        locate = self.libc["__errno_location"]
        locate.restype = ctypes.c_void_p
        return int(locate())

    def free(self) -> None:
        while self._blocks:
            self.libc.free(ctypes.c_void_p(self._blocks.pop()))
        while self._shared_pages:
            self.libc.munmap(ctypes.c_void_p(self._shared_pages.pop()), ctypes.c_size_t(1))


class CallList:
    """Calls that run in order. It must be loaded anew for each run, and never while it runs."""

    def __init__(self, memory: NativeMemory, capacity: int) -> None:
        self._memory = memory
        self._contexts = memory.new_contexts(capacity)
        self._stack = memory.allocate(_STACK_BYTES + capacity * _STACK_STEP_BYTES)
        #: The context of the first call.
        self.start = self._contexts[0]

    def load(self, calls: Sequence[Call], then: int, unblocked: Sequence[int] = ()) -> None:
        """Prepares the calls, which run with the signal mask of the thread that loads them.

        Args:
            calls: At most `capacity` of them.
            then: The context to go on with after the last.
            unblocked: Signals to take out of that mask.
        """
        libc = self._memory.libc
        for index, (function, *arguments) in enumerate(calls):
            context = ctypes.c_void_p(self._contexts[index])
            libc.getcontext(context)
            head = _ContextHead.from_address(self._contexts[index])
            head.link = self._contexts[index + 1] if index + 1 < len(calls) else then
            head.stack = self._stack
            head.stack_bytes = _STACK_BYTES + index * _STACK_STEP_BYTES
            mask = ctypes.c_void_p(self._contexts[index] + _MASK_OFFSETS[_machine()])
            for number in unblocked:
                libc.sigdelset(mask, number)
            if isinstance(function, str):
                function = self._memory.address_of(function)
            address = ctypes.c_void_p(function)
            libc.makecontext(context, address, len(arguments), *map(ctypes.c_long, arguments))

    def jump_if(self, flag: ctypes.c_size_t, context: int) -> Call:
        """Returns a call that goes on with `context` unless the flag is 0.

        `lfind` passes its key to a function once for each element, and the flag is their number.
        """
        jump = self._memory.address_of("setcontext")
        return ("lfind", context, context, ctypes.addressof(flag), 0, jump)

    def run(self, home: int) -> None:
        """Runs the calls without the GIL, and returns when they go on with the context `home`."""
        ctypes.CDLL(None).swapcontext(ctypes.c_void_p(home), ctypes.c_void_p(self.start))
