"""The tests that checked kernels call when their own cannot prove an access safe."""

import functools
from ctypes import POINTER, c_uint64
from typing import Annotated

from terrazzo.codegen.llvm import clike as c
from terrazzo.codegen.llvm.clike import I32, I64, Value

from terrazzo_cpu.checked.table import Extent, Table

TablePointer = Annotated[Value, POINTER(Table)]


@c.function
def reaches(table: TablePointer, origin: I64, width: I64, writes: I64, lowest: I64, highest: I64) -> I32:
    """Whether a pointer of this origin may access the elements from `lowest` to `highest`."""
    extent = c.local(POINTER(Extent), table.extents[origin])
    with c.if_(extent.value.first > extent.value.end):  # find the last mapping that starts by `lowest`
        extent.value, left = table.maps[writes].sorted_extents, c.local(c_uint64, table.maps[writes].count)
        with c.loop():
            middle = extent.value + (half := left.value // 2)
            extent.value = c.select(middle.first <= lowest, middle, extent.value)
            left.value -= half
            c.break_if(left.value <= 1)
    return (lowest >= extent.value.first) & (highest <= extent.value.end - width)


@c.function
def admits(
    table: TablePointer,
    origin: I64,
    width: I64,
    writes: I64,
    live: I64,
    address: I64,
    exact: I64,
    site: I64,
    lane: I64,
    x: I64,
    y: I64,
    z: I64,
) -> I32:
    """Whether one lane may go ahead. The first of a launch that may not is recorded."""
    c.return_if(live == 0, True)
    is_sound = (reaches(table, origin, width, writes, address, address) != 0) & (address == exact)
    with c.if_(~is_sound), c.if_((fault := table.fault).at.site.compare_exchange(0, site, "monotonic")):
        fault.lane, fault.x, fault.y, fault.z = lane, x, y, z
        fault.origin, fault.address, fault.exact = origin, address, exact
    return is_sound


EXPORTS = c.prefixed("terrazzo.", reaches, admits)
module_text = functools.cache(lambda: c.write_module(EXPORTS))
