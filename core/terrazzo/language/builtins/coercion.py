"""Constants, casts, broadcasting, and the checks of types, shapes and axes that every topic needs."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from terrazzo.errors import MissingCapability
from terrazzo.ir import OpKind, Shape
from terrazzo.language.tile import tensor
from terrazzo.language.types import dtype, float32, float64, int1, int32, int64, uint32, uint64
from terrazzo.language.values import unwrap

if TYPE_CHECKING:
    from terrazzo.frontend import Semantic


TRITON_MAX_TENSOR_NUMEL = 1 << 20

Operand = tensor | int | float

_FLOAT32_NORMAL = (2.0**-126, float.fromhex("0x1.fffffep127"))


def listed(items: Any) -> list[Any]:
    """Where a sequence is expected, one item may stand alone."""
    return list(items) if isinstance(items, list | tuple) else [items]


def choice(name: str, given: Any, allowed: Sequence[str], default: str = "") -> str:
    """Check an option that is one of a few strings."""
    if (given or default) not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {given!r}")
    return given or default


def literal_type(number: float) -> dtype:
    """The type of a Python number that stands alone."""
    if isinstance(number, bool):
        return int1
    if isinstance(number, float):
        fits = (
            number == 0
            or not math.isfinite(number)
            or _FLOAT32_NORMAL[0] <= abs(number) <= _FLOAT32_NORMAL[1]
        )
        return float32 if fits else float64
    for type in (int32, uint32, int64, uint64):
        if type.holds(number):
            return type
    raise ValueError(f"{number} is out of range for every integer type")


class CoercionRules:
    def emit(self: Semantic, kind: OpKind, type: dtype, /, *operands: tensor, **attrs: Any) -> tensor:
        """Build an op whose result has the element type `type`."""
        return tensor(self.builder.emit(kind, *[operand.handle for operand in operands], **attrs), type)

    def element_type(self: Semantic, type: Any) -> dtype:
        """Check a type that the user named."""
        if not isinstance(type, dtype) or type.is_void():
            raise TypeError(f"expected an element type such as tl.float32, not {type!r}")
        if self.capabilities is not None and type.scalar.ir in self.capabilities.missing_dtypes:
            raise MissingCapability(f"type {type.scalar} is not supported in this architecture")
        return type.scalar

    def shape(self: Semantic, sizes: Any) -> Shape:
        """Check a shape that the user gave, or that a builtin is about to make."""
        if not isinstance(sizes, list | tuple):
            raise TypeError(f"a shape must be a list or tuple of constexpr integers, not {sizes!r}")
        shape = tuple(map(operator.index, sizes))
        if any(size < 1 for size in shape):
            raise ValueError(f"every size in a shape must be positive, not {list(shape)}")
        limit = self.capabilities.max_tile_elements if self.capabilities else TRITON_MAX_TENSOR_NUMEL
        if math.prod(shape) > limit:
            raise MissingCapability(
                f"a tile of shape {list(shape)} has {math.prod(shape)} elements, which exceeds the maximum "
                f"of {limit}. Use smaller blocks and loop over them."
            )
        return shape

    def axis(self: Semantic, axis: Any, rank: int) -> int:
        """Check an axis, which counts from the end if it is negative."""
        axis = operator.index(axis)
        if not -rank <= axis < rank:
            raise ValueError(
                f"invalid axis {axis}: there {'is one axis' if rank == 1 else f'are {rank} axes'}"
            )
        return axis % rank

    def constant(self: Semantic, number: float, type: dtype, shape: Shape = ()) -> tensor:
        if type.is_ptr():
            return self.bitcast(self.constant(number, int64, shape), type)
        return tensor(self.builder.const(number, type.ir, shape), type)

    def to_tensor(self: Semantic, x: Any) -> tensor:
        """A Python number as a scalar of the first type that holds it."""
        if isinstance(x, tensor):
            return x
        x = self.operand(x)
        return x if isinstance(x, tensor) else self.constant(x, literal_type(x))

    def operand(self: Semantic, value: Any) -> Operand:
        """Check that `value` is a tensor or a number."""
        value = unwrap(value)
        if isinstance(value, tensor | int | float):
            return value
        raise TypeError(f"expected a tensor or a number, not {value!r} of type {type(value).__name__}")

    def to_bool(self: Semantic, value: Any) -> tensor:
        return self.cast(value, int1)

    def cast(self: Semantic, input: Any, type: Any, fp_downcast_rounding: str | None = None) -> tensor:
        input, target = self.to_tensor(input), self.element_type(type)
        source = input.dtype
        if source == target:
            return input
        if fp_downcast_rounding is not None:
            if fp_downcast_rounding not in ("rtne", "rtz"):
                raise ValueError(
                    f'fp_downcast_rounding must be "rtne" or "rtz", not {fp_downcast_rounding!r}'
                )
            floats = source.is_floating() and target.is_floating()
            if not floats or target.primitive_bitwidth > source.primitive_bitwidth:
                raise ValueError(
                    f"fp_downcast_rounding is for narrowing a float, not for {source} to {target}"
                )
        if source.is_ptr() or target.is_ptr():
            return self._cast_pointer(input, target)
        return tensor(self.builder.cast(input.handle, target.ir, fp_downcast_rounding or "rtne"), target)

    def _cast_pointer(self: Semantic, input: tensor, target: dtype) -> tensor:
        source = input.dtype
        if source.is_int():
            input = self.cast(input, int64)
        elif target.is_bool():
            return self.cast(self.cast(input, int64), target)
        elif source.is_floating() or target.is_floating() or target.primitive_bitwidth != 64:
            raise TypeError(f"cannot cast {source} to {target}: pointers convert to and from 64-bit integers")
        return tensor(self.builder.bitcast(input.handle, target.ir), target)

    def bitcast(self: Semantic, input: Any, type: Any) -> tensor:
        input, target = self.to_tensor(input), self.element_type(type)
        if input.dtype.is_ptr() or target.is_ptr():
            return self.cast(input, target)
        bits = input.dtype.primitive_bitwidth
        if bits != target.primitive_bitwidth:
            raise ValueError(
                f"cannot bitcast {input.dtype} of {bits} bits to {target} of {target.primitive_bitwidth} bits"
            )
        return tensor(self.builder.bitcast(input.handle, target.ir), target)

    def broadcast_to(self: Semantic, input: Any, shape: Any) -> tensor:
        input = self.to_tensor(input)
        if shape == input.handle.shape:
            return input
        shape, value = self.shape(shape), input.handle
        if value.shape:
            padded = (1,) * (len(shape) - len(value.shape)) + value.shape
            if len(padded) > len(shape) or any(a not in (1, b) for a, b in zip(padded, shape, strict=True)):
                raise ValueError(f"cannot broadcast a tile of shape {list(value.shape)} to {list(shape)}")
            value = self.builder.reshape(value, padded)
        return tensor(self.builder.broadcast(value, shape), input.dtype)

    def broadcast(self: Semantic, *operands: Any) -> list[tensor]:
        """Repeat tiles to their common shape, aligning their last axes as NumPy does."""
        tensors = [self.to_tensor(operand) for operand in operands]
        shapes = [operand.handle.shape for operand in tensors]
        if len(set(shapes)) == 1:
            return tensors
        rank = max(map(len, shapes))
        columns = list(zip(*[(1,) * (rank - len(shape)) + shape for shape in shapes], strict=True))
        if any(len({*sizes, 1}) > 2 for sizes in columns):
            given = " and ".join(str(list(shape)) for shape in shapes)
            raise ValueError(f"cannot broadcast the incompatible shapes {given} to a common one")
        return [self.broadcast_to(operand, tuple(map(max, columns))) for operand in tensors]
