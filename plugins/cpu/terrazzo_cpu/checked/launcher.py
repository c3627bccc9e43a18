"""Give a checked kernel its table, and turn what it reports there into an error."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from terrazzo.errors import DeviceAssertionError, Span
from terrazzo.host.memory import mapped_ranges
from terrazzo.plugin import Grid, Metadata

from terrazzo_cpu.pool import LoadedKernel

#: Words of the `%Table` in `checks.ll`: the fault's, and the first of the extents.
_FAULT, EXTENTS = 8, 12
_UNKNOWN = (2**63 - 1, 0)
_NOTHING = array("q", _UNKNOWN)


class Site(NamedTuple):
    """An access in the kernel, whose elements are `width` bytes wide."""

    access: str
    width: int
    shape: tuple[int, ...]
    span: Span | None


class CheckedKernel:
    """A `Launcher` that also takes, for each argument, the memory that it may reach and its name."""

    def __init__(self, code: bytes, metadata: Metadata) -> None:
        self._kernel = LoadedKernel(code, metadata | {"parameters": [*metadata["parameters"], "*i64"]})
        self._is_pointer = [name.startswith("*") for name in metadata["parameters"]]
        self._sites, self._has_strays = metadata["sites"], metadata["has_strays"]

    def __call__(
        self,
        grid: Grid,
        stream: int,
        args: Sequence[Any],
        extents: Sequence[tuple[int, int] | None] = (),
        names: Sequence[str] = (),
    ) -> None:
        extents = extents or [None] * len(args)
        table = array("q", bytes(8 * _FAULT))
        needs_map = self._has_strays or None in itertools.compress(extents, self._is_pointer)
        maps = mapped_ranges() if needs_map else (_NOTHING, _NOTHING)
        for ranges in maps:
            address, words = ranges.buffer_info()
            table.extend((address, words // 2))
        for extent in (None, *extents):
            table.extend(extent or _UNKNOWN)
        try:
            self._kernel(grid, stream, [*args, table.buffer_info()[0]])
        except DeviceAssertionError:
            if not table[0]:
                raise
            raise self._error(table, [None, *extents], ["", *(names or map(str, range(len(args))))]) from None

    def _error(self, table: Sequence[int], extents: Sequence[Any], names: Sequence[str]) -> Exception:
        import numpy as np
        from terrazzo.interpreter import OutOfBoundsError

        number, position, x, y, z, origin, address, exact = table[:_FAULT]
        access, width, shape, span = self._sites[number - 1]
        lane, name, extent = (
            tuple(map(int, np.unravel_index(position, shape))),
            names[origin],
            extents[origin],
        )
        if address == exact:
            problem = OutOfBoundsError._describe(address % 2**64, name, extent, width, access != "load")
        else:
            source = f"the argument {name!r}" if name else "a pointer that was loaded or made from an integer"
            problem = (
                f"an int32 offset into {source} overflows, by {(exact - address) // width} elements; "
                "convert to tl.int64 before multiplying, as in `tl.program_id(0).to(tl.int64) * stride`"
            )
        return OutOfBoundsError._at(access, (x, y, z), lane, problem, Span._from_json(span))
