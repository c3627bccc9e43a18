"""What a `NativeEntry`'s function is given."""

from __future__ import annotations

from ctypes import Structure, c_int64, c_uint64


class LaunchRecord(Structure):
    _fields_ = (
        ("grid", c_uint64 * 3),
        ("setting", c_uint64),  # what the entry's `setting` returned
        ("detail", c_int64),  # what the function leaves for the entry's `fail`
        ("arguments", c_int64 * 0),  # each at the start of its own word
    )
