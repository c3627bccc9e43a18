"""The grid, new tiles, and rearrangements."""

from __future__ import annotations

import math
import operator
from typing import Any

from terrazzo.frontend.semantic.arithmetic import ArithmeticRules
from terrazzo.frontend.semantic.conversion import listed
from terrazzo.ir import OpKind, ops
from terrazzo.language import core as tl
from terrazzo.language.core import tensor


class ShapeRules(ArithmeticRules):
    def _grid(self, kind: OpKind, axis: Any) -> tensor:
        axis = operator.index(axis)
        if axis not in (0, 1, 2):
            raise ValueError(f"{kind.name} axis must be 0, 1, or 2 but got {axis}")
        return self.emit(kind, tl.int32, axis=axis)

    def program_id(self, axis: Any) -> tensor:
        return self._grid(ops.program_id, axis)

    def num_programs(self, axis: Any) -> tensor:
        return self._grid(ops.num_programs, axis)

    def arange(self, start: Any, end: Any) -> tensor:
        start, end = operator.index(start), operator.index(end)
        if end <= start or not (tl.int32.holds(start) and tl.int32.holds(end - 1)):
            raise ValueError(f"arange needs int32 bounds with start < end, not {start} and {end}")
        (size,) = self.shape([end - start])
        return self.add(self.emit(ops.iota, tl.int32, size=size), start, sanitize_overflow=False)

    def full(self, shape: Any, value: Any, type: Any) -> tensor:
        shape, value, type = self.shape(shape), self.operand(value), self.element_type(type)
        if not isinstance(value, tensor):
            return self.constant(value, type, shape)
        if value.handle.type.size != 1:
            raise ValueError(f"full needs a scalar value, not {value}; use tl.broadcast_to")
        return self.broadcast_to(self.cast(self.reshape(value, ()), type), shape)

    def reshape(self, input: Any, shape: Any) -> tensor:
        input, shape = self.to_tensor(input), self.shape(shape)
        if math.prod(shape) != input.handle.type.size:
            raise ValueError(f"cannot reshape {input} to {list(shape)}: the number of elements differs")
        return tensor(self.builder.reshape(input.handle, shape), input.dtype)

    def expand_dims(self, input: Any, axis: Any) -> tensor:
        input = self.to_tensor(input)
        given = listed(axis)
        rank = len(input.handle.shape) + len(given)
        axes = [self.axis(axis, rank) for axis in given]
        if len(set(axes)) < len(axes):
            raise ValueError(f"expand_dims was given duplicate axes, normalized axes = {axes}")
        sizes = iter(input.handle.shape)
        return self.reshape(input, [1 if axis in axes else next(sizes) for axis in range(rank)])

    def squeeze(self, input: Any, axis: Any) -> tensor:
        input = self.to_tensor(input)
        shape = list(input.handle.shape)
        if shape.pop(self.axis(axis, len(shape))) != 1:
            raise ValueError(f"cannot squeeze axis {axis} of {input}: its size is not one")
        return self.reshape(input, shape)

    def permute(self, input: Any, order: Any) -> tensor:
        input = self.to_tensor(input)
        rank = len(input.handle.shape)
        axes = tuple(self.axis(axis, rank) for axis in order)
        if sorted(axes) != list(range(rank)):
            raise ValueError(f"{list(order)} is not a permutation of the axes of {input}")
        return self.emit(ops.permute, input.dtype, input, order=axes)

    def take(self, input: tensor, axis: int, part: slice) -> tensor:
        """A constant slice along one axis."""
        indices = range(input.handle.shape[axis])[part]
        if not indices:
            raise ValueError(f"unsupported tensor index: the slice of axis {axis} of {input} is empty")
        if indices == range(input.handle.shape[axis]):
            return input
        attrs = {"axis": axis, "start": indices.start, "size": len(indices), "step": indices.step}
        return self.emit(ops.slice_, input.dtype, input, **attrs)

    def subscript(self, input: tensor, index: Any) -> tensor:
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

    def _as_slice(self, item: Any, input: tensor, axis: int) -> slice:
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

    def flip(self, input: Any, axis: Any) -> tensor:
        input = self.to_tensor(input)
        return self.take(input, self.axis(axis, len(input.handle.shape)), slice(None, None, -1))

    def cat(self, lhs: Any, rhs: Any, axis: Any) -> tensor:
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

    def join(self, lhs: Any, rhs: Any) -> tensor:
        lhs, rhs = self.broadcast(lhs, rhs)
        return self.cat(self.expand_dims(lhs, -1), self.expand_dims(rhs, -1), -1)

    def split(self, input: Any) -> tuple[tensor, tensor]:
        input = self.to_tensor(input)
        if input.handle.shape[-1:] != (2,):
            raise ValueError(f"split needs a last axis of size 2, not {input}")
        return self.subscript(input, (..., 0)), self.subscript(input, (..., 1))

    def gather(self, source: Any, index: Any, axis: Any) -> tensor:
        source, index = self.to_tensor(source), self.to_tensor(index)
        shape = list(source.handle.shape)
        axis = self.axis(axis, len(shape))
        shape[axis : axis + 1] = index.handle.shape[axis : axis + 1]
        if not index.dtype.is_int() or index.dtype.is_bool():
            raise TypeError(f"gather needs integer indices, not {index.dtype}")
        if tuple(shape) != index.handle.shape or len(shape) != len(source.handle.shape):
            raise ValueError(
                f"the indices {index} may differ from the source {source} only along axis {axis}"
            )
        return self.emit(ops.gather, source.dtype, source, index, axis=axis)
