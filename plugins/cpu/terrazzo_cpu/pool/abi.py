"""What the pool, the kernels and Python agree on."""

from __future__ import annotations

import ctypes
import enum
from ctypes import c_char_p, c_int64, c_uint32, c_uint64, c_void_p

from terrazzo.plugin import Metadata

#: The variables through which a kernel's long loops ask whether to stop, and say that they are waiting.
POLL, WAIT = "terrazzo.poll", "terrazzo.wait"
#: How a launch can fail. A positive status is the number of an assertion.
TOO_MANY_PROGRAMS, TOO_FEW_THREADS, NO_MEMORY, INTERRUPTED = -1, -2, -3, -4
#: An exported kernel was called on a processor that cannot run it.
OTHER_PROCESSOR = -100
#: The most extra threads of one launch: about as many programs as the largest GPUs keep resident.
MOST_HELPERS = 8192

_PAGE = 4096


class Turn(enum.IntEnum):
    """The z of the calls that run a lone program in chunks: see `passes/splitting.py`."""

    SCOUT = 1
    FIRST_CHUNK = 2


class Grid(ctypes.Structure):
    """The first word of the meeting place is the number of chunks."""

    _fields_ = (("extents", c_uint32 * 3), ("meeting_place", c_void_p))


class Kernel(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("cost", c_uint64),  # nanoseconds per program, as last measured
        ("scratch_bytes", c_uint64),  # for each thread
        ("meeting_bytes", c_uint64),  # 0 unless a lone program can run in chunks
        ("cooperative", c_int64),  # whether all programs must run at once
        ("ordered", c_int64),  # whether they must start in increasing order
        ("waits", c_int64),  # whether one may wait for any other, so that none may be set aside for later
        ("crash_message", c_char_p),
    )

    @classmethod
    def of(cls, metadata: Metadata) -> Kernel:
        """With neither pointer set. Until a kernel has been timed, it counts as slow."""
        ordered = metadata["ordered"] or metadata["cooperative"]
        waits = metadata.get("waits") or metadata["cooperative"]
        return cls(
            cost=1 << 40,
            scratch_bytes=-(-metadata["scratch"] // _PAGE) * _PAGE,
            meeting_bytes=0 if waits or ordered else metadata.get("meeting_bytes", 0),
            cooperative=metadata["cooperative"],
            ordered=ordered,
            waits=waits,
        )


class Settings(ctypes.Structure):
    """What Python sets. In a C program they stay null."""

    _fields_ = (
        # If OpenMP's threads are to be borrowed, `System.openmp_functions`. The first is set last.
        ("openmp", c_void_p * 4),
        # A function that is given the launch at each poll, and may set its status.
        ("on_poll", c_void_p),
        # The thread that runs Python's signal handlers.
        ("main_thread", c_uint64),
    )


#: The handler that each signal had before the pool's, by the signal's number.
PreviousHandlers = c_void_p * 32
