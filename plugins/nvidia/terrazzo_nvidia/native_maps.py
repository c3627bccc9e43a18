"""What `map_code` knows of a kernel's tensor maps. It has no pointers, so it can be exported as it is."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import c_int32, c_int64, c_uint32

from terrazzo_nvidia.libcuda import MapType
from terrazzo_nvidia.tensor_maps import MOST_FACTORS, Formula, MapParameter, with_maps

MOST_AXES = 5
#: Up to CUDA 13.1, the driver may set this bit of a map's second word, and Blackwell then reads past a
#: tensor of less than so many bytes.
LARGE_BIT, SMALL_TENSOR_BYTES, LAST_FAULTY_DRIVER = 1 << 21, 128 * 1024, 13010


class NativeFormula(ctypes.Structure):
    """A `Formula`. What is narrow has 32 bits, and the rest of its word means nothing."""

    _fields_ = (
        ("constant", c_int64),
        ("is_narrow", c_int64),
        ("count", c_int64),
        ("positions", c_int64 * MOST_FACTORS),
        ("is_narrow_argument", c_int64 * MOST_FACTORS),
    )


class NativeMap(ctypes.Structure):
    """A `MapParameter`."""

    _fields_ = (
        ("formulas", NativeFormula * (2 * MOST_AXES + 2)),
        ("box", c_uint32 * MOST_AXES),
        *((name, c_int32) for name in ("rank", "type", "swizzle", "element_bytes", "is_derived")),
    )


def native_maps(maps: Sequence[MapParameter], types: Sequence[str]) -> ctypes.Array[NativeMap]:
    """`types` are those of the kernel's arguments."""

    def formula(each: Formula) -> NativeFormula:
        narrow = tuple(types[k] == "i32" for k in each.positions)
        return NativeFormula(each.constant, each.bits == 32, len(narrow), tuple(each.positions), narrow)

    def native(each: MapParameter) -> NativeMap:
        fixed = [*MapType][each.element_type], each.swizzle, each.element_bytes, not each.positions
        return NativeMap(tuple(map(formula, each.formulas)), each.box, len(each.box), *fixed)

    return (NativeMap * len(maps))(*map(native, maps))


def parameter_order(maps: Sequence[MapParameter], count: int) -> ctypes.Array[c_int64]:
    """For each of a kernel's parameters, an index into `count` arguments, two hidden pointers and `maps`."""
    taken = with_maps(range(count), maps, range(count + 2, count + 2 + len(maps)))
    order = [*(index for index in taken if index is not None), count, count + 1]
    return (c_int64 * len(order))(*order)
