"""The grid, new tiles, and rearrangements."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any

from terrazzo.ir import OpKind, ops
from terrazzo.language.builtins.coercion import CoercionRules, listed
from terrazzo.language.builtins.core import ACTIVE, builtin_for, plain_builtin
from terrazzo.language.tile import tensor, tensor_method
from terrazzo.language.types import (
    int32,
)

if TYPE_CHECKING:
    from terrazzo.frontend import Semantic


class ShapeRules:
    def _grid(self: Semantic, kind: OpKind, axis: Any) -> tensor:
        axis = operator.index(axis)
        if axis not in (0, 1, 2):
            raise ValueError(f"{kind.name} axis must be 0, 1, or 2 but got {axis}")
        return self.emit(kind, int32, axis=axis)

    def program_id(self: Semantic, axis: Any) -> tensor:
        """This program's index along axis 0, 1 or 2 of the grid."""
        return self._grid(ops.program_id, axis)

    def num_programs(self: Semantic, axis: Any) -> tensor:
        """The grid's extent along axis 0, 1 or 2."""
        return self._grid(ops.num_programs, axis)

    def arange(self: Semantic, start: Any, end: Any) -> tensor:
        """The int32 values from `start` up to `end`, which are constexprs."""
        start, end = operator.index(start), operator.index(end)
        if end <= start or not (int32.holds(start) and int32.holds(end - 1)):
            raise ValueError(f"arange needs int32 bounds with start < end, not {start} and {end}")
        (size,) = self.shape([end - start])
        return self.add(self.emit(ops.iota, int32, size=size), start, sanitize_overflow=False)

    def full(self: Semantic, shape: Any, value: Any, dtype: Any) -> tensor:
        """A tile with the scalar `value` in every element."""
        shape, value, dtype = self.shape(shape), self.operand(value), self.element_type(dtype)
        if not isinstance(value, tensor):
            return self.constant(value, dtype, shape)
        if value.handle.type.size != 1:
            raise ValueError(f"full needs a scalar value, not {value}; use tl.broadcast_to")
        return self.broadcast_to(self.cast(self.reshape(value, ()), dtype), shape)

    def reshape(self: Semantic, input: Any, shape: Any) -> tensor:
        input, shape = self.to_tensor(input), self.shape(shape)
        if math.prod(shape) != input.handle.type.size:
            raise ValueError(f"cannot reshape {input} to {list(shape)}: the number of elements differs")
        return tensor(self.builder.reshape(input.handle, shape), input.dtype)

    def expand_dims(self: Semantic, input: Any, axis: Any) -> tensor:
        """Add an axis of size one at each given position of the result."""
        input = self.to_tensor(input)
        given = listed(axis)
        rank = len(input.handle.shape) + len(given)
        axes = [self.axis(axis, rank) for axis in given]
        if len(set(axes)) < len(axes):
            raise ValueError(f"expand_dims was given duplicate axes, normalized axes = {axes}")
        sizes = iter(input.handle.shape)
        return self.reshape(input, [1 if axis in axes else next(sizes) for axis in range(rank)])

    def squeeze(self: Semantic, x: Any, dim: Any) -> tensor:
        """Remove an axis of size one."""
        x = self.to_tensor(x)
        shape = list(x.handle.shape)
        if shape.pop(self.axis(dim, len(shape))) != 1:
            raise ValueError(f"cannot squeeze axis {dim} of {x}: its size is not one")
        return self.reshape(x, shape)

    def permute(self: Semantic, input: Any, order: Any) -> tensor:
        input = self.to_tensor(input)
        rank = len(input.handle.shape)
        axes = tuple(self.axis(axis, rank) for axis in order)
        if sorted(axes) != list(range(rank)):
            raise ValueError(f"{list(order)} is not a permutation of the axes of {input}")
        return self.emit(ops.permute, input.dtype, input, order=axes)

    def take(self: Semantic, input: tensor, axis: int, part: slice) -> tensor:
        """A constant slice along one axis."""
        indices = range(input.handle.shape[axis])[part]
        if not indices:
            raise ValueError(f"unsupported tensor index: the slice of axis {axis} of {input} is empty")
        if indices == range(input.handle.shape[axis]):
            return input
        attrs = {"axis": axis, "start": indices.start, "size": len(indices), "step": indices.step}
        return self.emit(ops.slice_, input.dtype, input, **attrs)

    def subscript(self: Semantic, input: tensor, index: Any) -> tensor:
        """NumPy's basic indexing with constants. A `:` beyond the last axis is ignored."""
        items = list(index) if isinstance(index, tuple) else [index]
        rank = len(input.handle.shape)
        for position, item in enumerate(items):
            if item is Ellipsis:
                named = sum(other is not None and other is not Ellipsis for other in items)
                items[position : position + 1] = [slice(None)] * (rank - named)
                break
        shape, axis = [], 0
        for item in items:
            if item is None:
                shape.append(1)
            elif axis < rank:
                input = self.take(input, axis, self._as_slice(item, input, axis))
                shape += [input.handle.shape[axis]] if isinstance(item, slice) else []
                axis += 1
            elif not isinstance(item, slice) or item != slice(None):
                raise ValueError(f"unsupported tensor index: {input} has no axis {axis}")
        return self.reshape(input, (*shape, *input.handle.shape[axis:]))

    def _as_slice(self: Semantic, item: Any, input: tensor, axis: int) -> slice:
        try:
            if isinstance(item, slice):
                bounds = (item.start, item.stop, item.step)
                return slice(*[None if bound is None else operator.index(bound) for bound in bounds])
            index, size = operator.index(item), input.handle.shape[axis]
        except TypeError:
            raise TypeError(
                f"unsupported tensor index {item!r}: use None, and integers and slices that are constexprs. "
                "For an index known only at run time, use tl.gather."
            ) from None
        if not -size <= index < size:
            raise ValueError(f"index {index} is out of range for axis {axis} of {input}")
        return slice(index % size, index % size + 1)

    def flip(self: Semantic, x: Any, dim: Any = None) -> tensor:
        """Reverse an axis, by default the last."""
        x = self.to_tensor(x)
        return self.take(x, self.axis(-1 if dim is None else dim, len(x.handle.shape)), slice(None, None, -1))

    def cat(self: Semantic, lhs: Any, rhs: Any, axis: Any) -> tensor:
        lhs, rhs = self.to_tensor(lhs), self.to_tensor(rhs)
        if lhs.dtype.is_int() and rhs.dtype.is_int() and lhs.dtype.int_bitwidth == rhs.dtype.int_bitwidth:
            rhs = self.bitcast(rhs, lhs.dtype)
        shape, other = list(lhs.handle.shape), list(rhs.handle.shape)
        axis = self.axis(axis, len(shape))
        same_elsewhere = (
            len(shape) == len(other) and shape[:axis] + shape[axis + 1 :] == other[:axis] + other[axis + 1 :]
        )
        if lhs.dtype != rhs.dtype:
            raise TypeError(f"only tiles of one type can be put together, not {lhs.dtype} and {rhs.dtype}")
        if not same_elsewhere:
            raise ValueError(f"cannot concatenate {lhs} and {rhs}: they may differ only along axis {axis}")
        shape[axis] += other[axis]
        self.shape(shape)
        return self.emit(ops.concat, lhs.dtype, lhs, rhs, axis=axis)

    def join(self: Semantic, a: Any, b: Any) -> tensor:
        """Pair two tiles along a new last axis of size two."""
        a, b = self.broadcast(a, b)
        return self.cat(self.expand_dims(a, -1), self.expand_dims(b, -1), -1)

    def split(self: Semantic, a: Any) -> tuple[tensor, tensor]:
        """The two halves of a last axis of size two: the reverse of `join`."""
        a = self.to_tensor(a)
        if a.handle.shape[-1:] != (2,):
            raise ValueError(f"split needs a last axis of size 2, not {a}")
        return self.subscript(a, (..., 0)), self.subscript(a, (..., 1))

    def gather(self: Semantic, src: Any, index: Any, axis: Any) -> tensor:
        """The elements of `src` at `index` along an axis. An index outside the tile reads zero."""
        src, index = self.to_tensor(src), self.to_tensor(index)
        shape = list(src.handle.shape)
        axis = self.axis(axis, len(shape))
        shape[axis : axis + 1] = index.handle.shape[axis : axis + 1]
        if not index.dtype.is_int() or index.dtype.is_bool():
            raise TypeError(f"gather needs integer indices, not {index.dtype}")
        if tuple(shape) != index.handle.shape or len(shape) != len(src.handle.shape):
            raise ValueError(f"the indices {index} may differ from the source {src} only along axis {axis}")
        return self.emit(ops.gather, src.dtype, src, index, axis=axis)


program_id = builtin_for(ShapeRules.program_id, __name__)
num_programs = builtin_for(ShapeRules.num_programs, __name__)
to_tensor = builtin_for(CoercionRules.to_tensor, __name__)
arange = builtin_for(ShapeRules.arange, __name__)
full = builtin_for(ShapeRules.full, __name__)
expand_dims = tensor_method(builtin_for(ShapeRules.expand_dims, __name__))
squeeze = builtin_for(ShapeRules.squeeze, __name__)
join = builtin_for(ShapeRules.join, __name__)
split = tensor_method(builtin_for(ShapeRules.split, __name__))
flip = tensor_method(builtin_for(ShapeRules.flip, __name__))
gather = tensor_method(builtin_for(ShapeRules.gather, __name__))


def _sizes(args: tuple[Any, ...]) -> Any:
    """Accept both `f(x, 2, 3)` and `f(x, (2, 3))`."""
    return args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args


@plain_builtin
def zeros(shape: Any, dtype: Any, _semantic: Semantic = ACTIVE) -> tensor:
    """A tile of zeros."""
    return _semantic.full(shape, 0, dtype)


@plain_builtin
def zeros_like(input: Any, _semantic: Semantic = ACTIVE) -> tensor:
    """Zeros of the shape and type of `input`."""
    input = _semantic.to_tensor(input)
    return _semantic.full(input.shape, 0, input.dtype)


@plain_builtin
def broadcast(input: Any, other: Any, _semantic: Semantic = ACTIVE) -> list[tensor]:
    """Both tiles, repeated to their common shape."""
    return _semantic.broadcast(input, other)


@tensor_method
@plain_builtin
def broadcast_to(input: Any, *shape: Any, _semantic: Semantic = ACTIVE) -> tensor:
    """Repeat a tile along new leading axes and along its axes of size one."""
    return _semantic.broadcast_to(input, _sizes(shape))


@tensor_method
@plain_builtin
def permute(input: Any, *dims: Any, _semantic: Semantic = ACTIVE) -> tensor:
    """Reorder the axes: axis `k` of the result is axis `dims[k]` of `input`."""
    return _semantic.permute(input, _sizes(dims))


@tensor_method
@plain_builtin
def trans(input: Any, *dims: Any, _semantic: Semantic = ACTIVE) -> tensor:
    """`permute`, which by default swaps the last two axes."""
    order = _sizes(dims)
    if not order:
        rank = len(_semantic.to_tensor(input).shape)
        if rank < 2:
            raise ValueError(f"trans needs a tile of at least two axes, not {input}")
        order = (*range(rank - 2), rank - 1, rank - 2)
    return _semantic.permute(input, order)


@tensor_method
@plain_builtin
def reshape(input: Any, *shape: Any, can_reorder: bool = False, _semantic: Semantic = ACTIVE) -> tensor:
    """The same elements in another shape, always in row-major order."""
    return _semantic.reshape(input, _sizes(shape))


@tensor_method
@plain_builtin
def view(input: Any, *shape: Any, _semantic: Semantic = ACTIVE) -> tensor:
    """An older name for `reshape`."""
    return _semantic.reshape(input, _sizes(shape))


@tensor_method
@plain_builtin
def ravel(x: Any, can_reorder: bool = False, _semantic: Semantic = ACTIVE) -> tensor:
    """The elements as one row."""
    return _semantic.reshape(x, [_semantic.to_tensor(x).numel])


@tensor_method
@plain_builtin
def item(input: Any, _semantic: Semantic = ACTIVE) -> tensor:
    """The only element of a tile, as a scalar."""
    return _semantic.reshape(input, ())


@plain_builtin
def unsqueeze(x: Any, dim: Any, _semantic: Semantic = ACTIVE) -> tensor:
    """Add one axis of size one."""
    return _semantic.expand_dims(x, dim)


@plain_builtin
def cat(
    input: Any, other: Any, can_reorder: bool = False, dim: Any = 0, _semantic: Semantic = ACTIVE
) -> tensor:
    """`input` followed by `other` along an axis, always in that order."""
    return _semantic.cat(input, other, dim)


@plain_builtin
def interleave(a: Any, b: Any, _semantic: Semantic = ACTIVE) -> tensor:
    """Alternate the elements of two tiles along the last axis."""
    pairs = _semantic.join(a, b)
    shape = pairs.handle.shape
    return pairs if len(shape) == 1 else _semantic.reshape(pairs, (*shape[:-2], 2 * shape[-2]))
