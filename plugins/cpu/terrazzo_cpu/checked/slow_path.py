"""The tests that checked kernels call when their own cannot prove an access safe."""

import functools
from ctypes import POINTER, c_uint64
from typing import Annotated

from terrazzo.codegen.llvm.clike import (
    I32,
    I64,
    Value,
    break_if,
    function,
    if_,
    local,
    loop,
    prefixed,
    return_if,
    select,
    write_module,
)

from terrazzo_cpu.checked.table import Extent, Table

TablePointer = Annotated[Value, POINTER(Table)]


@function
def reaches(table: TablePointer, origin: I64, width: I64, writes: I64, lowest: I64, highest: I64) -> I32:
    """Whether a pointer of this origin may access the elements from `lowest` to `highest`."""
    extent = local(POINTER(Extent), table.extents[origin])
    with if_(extent.value.first > extent.value.end):  # find the last mapping that starts by `lowest`
        extent.value, left = table.maps[writes].sorted_extents, local(c_uint64, table.maps[writes].count)
        with loop():
            middle = extent.value + (half := left.value // 2)
            extent.value = select(middle.first <= lowest, middle, extent.value)
            left.value -= half
            break_if(left.value <= 1)
    return (lowest >= extent.value.first) & (highest <= extent.value.end - width)


@function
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
    return_if(live == 0, True)
    is_sound = (reaches(table, origin, width, writes, address, address) != 0) & (address == exact)
    with if_(~is_sound), if_((fault := table.fault).at.site.compare_exchange(0, site, "monotonic")):
        fault.lane, fault.x, fault.y, fault.z = lane, x, y, z
        fault.origin, fault.address, fault.exact = origin, address, exact
    return is_sound


EXPORTS = prefixed("terrazzo.", reaches, admits)
module_text = functools.cache(lambda: write_module(EXPORTS))
