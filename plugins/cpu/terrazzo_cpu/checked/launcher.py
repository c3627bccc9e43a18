"""Give a checked kernel its table, and turn what it reports there into an error."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Sequence
from typing import Any

from terrazzo.errors import DeviceAssertionError, Span
from terrazzo.host.memory import mapped_ranges
from terrazzo.plugin import Grid, Metadata

from terrazzo_cpu.checked.table import Fault, Table
from terrazzo_cpu.launcher import LoadedKernel

_UNKNOWN = (2**63 - 1, 0)
_NOTHING = array("q", _UNKNOWN)


class CheckedKernel:
    """A `Launcher` that also takes, for each argument, the memory that it may reach and its name."""

    def __init__(self, code: bytes, metadata: Metadata) -> None:
        self._kernel = LoadedKernel(code, metadata | {"parameters": [*metadata["parameters"], "*i64"]})
        self._is_pointer = [name.startswith("*") for name in metadata["parameters"]]
        self._sites, self._has_unknown_origins = metadata["sites"], metadata["has_unknown_origins"]

    def __call__(
        self,
        grid: Grid,
        stream: int,
        args: Sequence[Any],
        extents: Sequence[tuple[int, int] | None] = (),
        names: Sequence[str] = (),
        thread_count: int = 0,
    ) -> None:
        extents = extents or [None] * len(args)
        memory = array("q", bytes(Table.extents.offset))
        for extent in (None, *extents):
            memory.extend(extent or _UNKNOWN)
        table = Table.from_buffer(memory)
        needs_map = self._has_unknown_origins or None in itertools.compress(extents, self._is_pointer)
        maps = mapped_ranges() if needs_map else (_NOTHING, _NOTHING)
        for entry, ranges in zip(table.maps, maps, strict=True):
            entry.sorted_extents, entry.count = ranges.buffer_info()[0], len(ranges) // 2
        try:
            self._kernel(grid, stream, [*args, memory.buffer_info()[0]], thread_count)
        except DeviceAssertionError:
            if not table.fault.site:
                raise
            origins = ["", *(names or map(str, range(len(args))))]
            raise self._error(table.fault, [None, *extents], origins) from None

    def _error(self, fault: Fault, extents: Sequence[Any], names: Sequence[str]) -> Exception:
        import numpy as np
        from terrazzo.interpreter import OutOfBoundsError

        access, width, shape, span = self._sites[fault.site - 1]
        address, exact, name, extent = fault.address, fault.exact, names[fault.origin], extents[fault.origin]
        lane = tuple(map(int, np.unravel_index(fault.lane, shape)))
        if address == exact:
            problem = OutOfBoundsError._describe(address % 2**64, name, extent, width, access != "load")
        else:
            source = f"the argument {name!r}" if name else "a pointer that was loaded or made from an integer"
            problem = (
                f"an int32 offset into {source} overflows, by {(exact - address) // width} elements; "
                "convert to tl.int64 before multiplying, as in `tl.program_id(0).to(tl.int64) * stride`"
            )
        return OutOfBoundsError._at(access, (fault.x, fault.y, fault.z), lane, problem, Span._from_json(span))
