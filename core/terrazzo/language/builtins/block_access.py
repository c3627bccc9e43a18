"""Block pointers and tensor descriptors. Both become strided pointers with an interval mask for each axis."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from terrazzo.ir import constant_of, ops
from terrazzo.language import values
from terrazzo.language.builtins.coercion import choice, listed
from terrazzo.language.tile import tensor
from terrazzo.language.types import (
    dtype,
    int1,
    int32,
    int64,
)
from terrazzo.language.windows import block_pointer, tensor_descriptor, window

if TYPE_CHECKING:
    from terrazzo.frontend import Semantic


class BlockAccessRules:
    def _scalars(self: Semantic, name: str, items: Any, rank: int, type: dtype) -> values.tuple:
        scalars = [self.to_tensor(item) for item in listed(items)]
        if len(scalars) != rank or not all(x.dtype.is_int() and x.handle.type.size == 1 for x in scalars):
            raise ValueError(f"{name} must be {rank} integer scalars, one for each axis, not {scalars}")
        return values.tuple([self.cast(self.reshape(scalar, ()), type) for scalar in scalars])

    def _window(
        self: Semantic, base: Any, shape: Any, strides: Any, block_shape: Any, size_type: dtype
    ) -> list[Any]:
        self.pointee(base)
        if base.handle.shape:
            raise ValueError(f"base must be a single pointer, not {base}")
        block = self.shape(listed(block_shape))
        shape = self._scalars("shape", shape, len(block), size_type)
        strides = self._scalars("strides", strides, len(block), int64)
        return [base, shape, strides, values.tuple(map(values.constexpr, block))]

    def _block(
        self: Semantic, view: window, offsets: Any, checked_axes: Iterable[int]
    ) -> tuple[tensor, tensor]:
        """The pointers of the block at `offsets`, and the mask of those inside the tensor."""
        block = self.shape(view.block_shape)
        offsets = self._scalars("offsets", offsets, len(block), int64)
        corner, mask = view.base, self.constant(True, int1, block)
        for offset, stride in zip(offsets, view.strides, strict=True):
            corner = self.add(corner, self.mul(offset, stride))
        for axis in checked_axes:
            edges = (self.minus(offsets[axis]), self.sub(view.shape[axis], offsets[axis]))
            bounds = [self.cast(self.clamp(edge, 0, block[axis]), int32) for edge in edges]
            inside = self.emit(ops.interval, int1, *bounds, size=block[axis])
            mask = self.and_(mask, tensor(self.builder.spread(inside.handle, axis, block), int1))
        return self.emit(ops.strided, corner.dtype, corner, *view.strides, shape=block), mask

    def _pads_with_nan(self: Semantic, padding: Any, type: dtype) -> bool:
        nan = choice("padding_option", padding, ("zero", "nan"), "zero") == "nan"
        if nan and not type.is_floating():
            raise ValueError(f'padding_option "nan" is not supported for {type} blocks')
        return nan

    def make_block_ptr(
        self: Semantic, base: Any, shape: Any, strides: Any, offsets: Any, block_shape: Any, order: Any
    ) -> block_pointer:
        """A pointer to the block at `offsets` of a strided tensor. `order` is only a hint."""
        base, shape, strides, block = self._window(base, shape, strides, block_shape, int64)
        if sorted(map(operator.index, listed(order))) != list(range(len(block))):
            raise ValueError(f"order must be a permutation of the {len(block)} axes, not {order}")
        return block_pointer(
            base, shape, strides, block, self._scalars("offsets", offsets, len(block), int64)
        )

    def advance(self: Semantic, base: Any, offsets: Any) -> block_pointer:
        """A block pointer moved by `offsets` elements along each axis."""
        if not isinstance(base, block_pointer):
            raise TypeError(f"advance needs a block pointer, not {base!r}")
        steps = self._scalars("offsets", offsets, len(base.offsets), int64)
        return dataclasses.replace(base, offsets=values.tuple(map(self.add, base.offsets, steps)))

    def _checked_block(self: Semantic, pointer: block_pointer, boundary_check: Any) -> tuple[tensor, tensor]:
        given = () if boundary_check is None else listed(boundary_check)
        axes = {self.axis(axis, len(pointer.offsets)) for axis in given}
        return self._block(pointer, pointer.offsets, sorted(axes))

    def block_load(
        self: Semantic, pointer: block_pointer, boundary_check: Any, padding: Any, *hints: Any
    ) -> tensor:
        other = math.nan if self._pads_with_nan(padding, self.pointee(pointer.base)) else None
        return self.load(*self._checked_block(pointer, boundary_check), other, *hints)

    def block_store(
        self: Semantic, pointer: block_pointer, value: Any, boundary_check: Any, *hints: Any
    ) -> None:
        pointers, mask = self._checked_block(pointer, boundary_check)
        self.store(pointers, self.broadcast_to(value, pointers.handle.shape), mask, *hints)

    def make_tensor_descriptor(
        self: Semantic, base: Any, shape: Any, strides: Any, block_shape: Any, padding_option: str = "zero"
    ) -> tensor_descriptor:
        """Describe a tensor whose last stride is 1. Reads outside it give "zero" or "nan"."""
        base, shape, strides, block = self._window(base, shape, strides, block_shape, int32)
        type = self.pointee(base)
        if not 1 <= len(block) <= 5:
            raise ValueError(f"a tensor descriptor has 1 to 5 axes, not {len(block)}")
        if (row_bytes := int(block[-1]) * max(type.itemsize, 1)) < 16:
            raise ValueError(
                f"Descriptor block shape must have at least 16 bytes along its last axis, not {row_bytes}"
            )
        if (last := constant_of(strides[-1].handle)) not in (1, None):
            raise ValueError(f"the last stride of a tensor descriptor must be 1, not {last}")
        return tensor_descriptor(
            base, shape, strides, block, self.to_tensor(self._pads_with_nan(padding_option, type))
        )

    def _descriptor_block(self: Semantic, descriptor: Any, offsets: Any) -> tuple[tensor, tensor]:
        if not isinstance(descriptor, tensor_descriptor):
            raise TypeError(f"expected a tensor descriptor, not {descriptor!r}")
        rank = len(descriptor.block_shape)
        corner = self._scalars("offsets", offsets, rank, int64)
        pointers, mask = self._block(descriptor, list(corner), range(rank))
        return self._marked(pointers, descriptor, *corner), mask

    def _marked(self: Semantic, pointers: tensor, descriptor: tensor_descriptor, *corner: tensor) -> tensor:
        fields = descriptor.base, descriptor.pads_with_nan, *descriptor.shape, *descriptor.strides, *corner
        return tensor(self.described(pointers.handle, [x.handle for x in fields]), pointers.dtype)

    def _padding(self: Semantic, descriptor: tensor_descriptor) -> tensor | None:
        type = descriptor.dtype
        if not type.is_floating():
            return None
        return self.where(descriptor.pads_with_nan, self.constant(math.nan, type), self.constant(0, type))

    def _filling(self: Semantic, value: Any, pointers: tensor) -> tensor:
        value = self.to_tensor(value)
        if value.handle.shape != pointers.handle.shape:
            raise ValueError(f"the value {value} must have the block's shape, {list(pointers.handle.shape)}")
        return value

    def descriptor_load(self: Semantic, descriptor: Any, offsets: Any) -> tensor:
        return self.load(*self._descriptor_block(descriptor, offsets), self._padding(descriptor))

    def descriptor_store(self: Semantic, descriptor: Any, offsets: Any, value: Any) -> None:
        pointers, mask = self._descriptor_block(descriptor, offsets)
        self.store(pointers, self._filling(value, pointers), mask)

    def descriptor_atomic(self: Semantic, descriptor: Any, offsets: Any, value: Any, update: str) -> None:
        pointers, mask = self._descriptor_block(descriptor, offsets)
        if descriptor.dtype not in (allowed := self.descriptor_atomic_types(update)):
            names = ", ".join(map(str, allowed))
            raise TypeError(f"a descriptor's atomic_{update} supports {names}, but not {descriptor.dtype}")
        self.atomic_rmw(update, pointers, self._filling(value, pointers), mask, "relaxed", None)

    def _descriptor_rows(
        self: Semantic, descriptor: tensor_descriptor, rows: Any, column: Any
    ) -> tuple[tensor, tensor]:
        rows = self.to_tensor(rows)
        if len(descriptor.block_shape) != 2 or descriptor.block_shape[0] != 1:
            raise ValueError(f"gather and scatter need a block of one row, not {descriptor.block_type}")
        if len(rows.handle.shape) != 1 or not rows.dtype.is_int():
            raise ValueError(f"the rows to gather or scatter must be a 1-d tile of integers, not {rows}")
        _, column = self._scalars("offsets", [0, column], 2, int64)
        first_row, in_row = self._block(descriptor, [0, column], [1])
        wide = self.cast(rows, int64)[:, None]
        pointers = first_row + wide * descriptor.strides[0]
        marked = self._marked(
            pointers, descriptor, self.broadcast_to(rows[:, None], pointers.handle.shape), column
        )
        return marked, in_row & (wide >= 0) & (wide < descriptor.shape[0])

    def descriptor_gather(self: Semantic, descriptor: tensor_descriptor, rows: Any, column: Any) -> tensor:
        return self.load(*self._descriptor_rows(descriptor, rows, column), self._padding(descriptor))

    def descriptor_scatter(
        self: Semantic, descriptor: tensor_descriptor, value: Any, rows: Any, column: Any
    ) -> None:
        pointers, mask = self._descriptor_rows(descriptor, rows, column)
        self.store(pointers, self._filling(value, pointers), mask)
