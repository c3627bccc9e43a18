"""The last parameter of a checked kernel: the memory that it may reach, and where it reports a fault."""

from __future__ import annotations

from ctypes import Structure, c_int64, c_void_p


class Fault(Structure):
    """`site` counts from 1. `exact` is what the address would be if no int32 on the way to it had wrapped."""

    _fields_ = tuple(
        (name, c_int64) for name in ("site", "lane", "x", "y", "z", "origin", "address", "exact")
    )


class Extent(Structure):
    """Addresses are compared as signed numbers. An extent that is unknown starts after its end."""

    _fields_ = (("first", c_int64), ("end", c_int64))


class MemoryMap(Structure):
    _fields_ = (("sorted_extents", c_void_p), ("count", c_int64))


class Table(Structure):
    _fields_ = (
        ("fault", Fault),  # the launch's first
        ("maps", MemoryMap * 2),  # the process's readable memory, and its writable memory
        ("extents", Extent * 0),  # of each origin
    )
