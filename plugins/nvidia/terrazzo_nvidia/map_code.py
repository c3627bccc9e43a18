"""The native code that encodes a launch's tensor maps, as `tensor_maps` and `launcher` do in Python."""

from ctypes import POINTER, c_char, c_int32, c_int64, c_uint32, c_void_p
from typing import Annotated

from terrazzo.codegen.llvm import clike as c
from terrazzo.codegen.llvm.clike import I32, I64, Bool, Pointer, Value

from terrazzo_nvidia.libcuda import MapOption
from terrazzo_nvidia.native_maps import LARGE_BIT, MOST_AXES, SMALL_TENSOR_BYTES, NativeFormula, NativeMap
from terrazzo_nvidia.tensor_maps import ALIGNMENT, MAP_BYTES, STRIDE_LIMIT

Words = Annotated[Value, POINTER(c_int64)]


def _wrapped(number: Value, is_narrow: Value) -> Value:
    return c.select(is_narrow, number.cast(c_int32).cast(c_int64), number)


@c.function
def evaluate(formula: Annotated[Value, POINTER(NativeFormula)], arguments: Words) -> I64:
    product = c.local(c_int64, formula.constant)
    with c.for_(0, formula.count) as k:
        product.value *= _wrapped(arguments[formula.positions[k]], formula.is_narrow_argument[k])
    return _wrapped(product.value, formula.is_narrow)


@c.function
def encode_map(
    map: Words,
    known: Annotated[Value, POINTER(NativeMap)],
    arguments: Words,
    encode: Pointer,
    is_faulty: Bool,
) -> I32:
    """`encode` is the driver's function, and `is_faulty` tells whether it may set `LARGE_BIT` wrongly."""

    def field(number: Value | int) -> Value:
        return evaluate(known.formulas + number, arguments)

    def encodable(given: Value, nearest: Value) -> Value:
        return c.select(known.is_derived, nearest, given)

    rank, reach = known.rank, c.local(c_int64, known.element_bytes)
    shape, strides = (c.local(c_int64 * MOST_AXES) for _ in range(2))
    gaps = c.local(c_uint32 * MOST_AXES)
    with c.for_(0, rank) as k:
        size, stride = field(rank - k), field(rank * 2 - k) * known.element_bytes
        shape[k], gaps[k] = encodable(size, c.maximum(size, 1)), 1
        strides[k] = encodable(stride, stride & STRIDE_LIMIT - ALIGNMENT)
        step = c.select(k == 0, known.element_bytes, strides[k])
        reach.value += c.minimum(shape[k] - 1, SMALL_TENSOR_BYTES) * step
    address = field(0)
    address = encodable(address, c.maximum(address & -ALIGNMENT, ALIGNMENT))
    fill = (field(rank * 2 + 1) != 0).cast(c_int32) * int(MapOption.FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA)
    options = int(MapOption.INTERLEAVE_NONE), known.swizzle, int(MapOption.L2_PROMOTION_L2_128B), fill
    status = encode(map, known.type, rank, address, shape, strides + 1, known.box, gaps, *options)
    with c.if_(is_faulty & (reach.value < SMALL_TENSOR_BYTES)):
        map[1] &= ~LARGE_BIT
    return status


def with_encoded_maps(
    addresses: Value,
    count: Value | int,
    maps: tuple[Value, Value | int],
    order: tuple[Value, Value | int],
    encoder: tuple[Value, Value | bool],
) -> tuple[Value, Value]:
    """The driver's status, and the parameters of a kernel that takes tensor maps.

    `addresses` are those of `count` arguments, which are words in a row, and of the two hidden pointers.
    `maps` and `order` are a kernel's `native_maps` and `parameter_order`, each with its length.
    """
    (known, map_count), (indices, length) = maps, order
    room = c.stack_array(c_char, (map_count + 1) * MAP_BYTES).cast(c_int64)
    first, status = room + MAP_BYTES - 1 & -MAP_BYTES, c.local(c_int32, 0)
    with c.for_(0, map_count) as k, c.if_(status.value == 0):
        map = (first + k * MAP_BYTES).cast(c_void_p)
        status.value = encode_map(map, known + k, addresses[0], *encoder)
    parameters = c.stack_array(c_int64, length)
    with c.for_(0, length) as k, c.if_(indices[k] < count + 2) as else_:
        parameters[k] = addresses[indices[k]].cast(c_int64)
        else_()
        parameters[k] = first + (indices[k] - (count + 2)) * MAP_BYTES
    return status.value, parameters
