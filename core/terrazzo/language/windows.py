"""Block pointers and tensor descriptors: a strided tensor in memory, and the block that an access moves."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from terrazzo.language import types, values
from terrazzo.language.builtins.core import ACTIVE, plain_builtin
from terrazzo.language.tile import tensor

if TYPE_CHECKING:
    from terrazzo.frontend import Semantic


@dataclasses.dataclass(eq=False)
class window(values.composite):
    """`shape` and `strides` are tuples of scalars, and `block_shape` is a tuple of constexprs."""

    base: tensor
    shape: values.tuple
    strides: values.tuple
    block_shape: values.tuple

    def _parts(self) -> Sequence[Any]:
        return list(vars(self).values())

    def _with_parts(self, parts: Sequence[Any]) -> window:
        return type(self)(*parts)

    @property
    def block_type(self) -> types.block_type:
        pointer: Any = self.base.dtype
        return types.block_type(pointer.element_ty, self.block_shape)


@dataclasses.dataclass(eq=False)
class block_pointer(window):
    """What `tl.make_block_ptr` returns: a block that starts at `offsets`. It has `advance` and `store`."""

    offsets: values.tuple

    @property
    def dtype(self) -> types.dtype:
        return self.base.dtype

    @property
    def type(self) -> Any:
        kind: Any = super().type
        kind.element_ty, kind.scalar = self.block_type, self.dtype
        return kind


def _reduction(update: str) -> Callable[..., None]:
    def reduce(self: tensor_descriptor, offsets: Any, value: Any, _semantic: Semantic = ACTIVE) -> None:
        _semantic.descriptor_atomic(self, offsets, value, update)

    reduce.__name__ = f"atomic_{update}"
    reduce.__doc__ = f"Combine `value` into the block at `offsets` with an atomic {update}."
    return plain_builtin(reduce)


@dataclasses.dataclass(eq=False)
class tensor_descriptor(window):
    """A tensor that is accessed a block at a time. Reads outside it give padding; writes are dropped."""

    pads_with_nan: tensor

    @property
    def dtype(self) -> types.dtype:
        return self.block_type.element_ty

    @property
    def type(self) -> types.tensor_descriptor_type:
        return types.tensor_descriptor_type(self.block_type)

    @plain_builtin
    def load(self, offsets: Any, _semantic: Semantic = ACTIVE) -> tensor:
        """The block that starts at `offsets`."""
        return _semantic.descriptor_load(self, offsets)

    @plain_builtin
    def store(self, offsets: Any, value: Any, _semantic: Semantic = ACTIVE) -> None:
        """Write the block that starts at `offsets`."""
        _semantic.descriptor_store(self, offsets, value)

    @plain_builtin
    def gather(self, *args: Any, _semantic: Semantic = ACTIVE) -> tensor:
        """`gather(rows, column)`: one block of a single row for each of `rows`."""
        return _semantic.descriptor_gather(self, *args)

    @plain_builtin
    def scatter(self, value: Any, *args: Any, _semantic: Semantic = ACTIVE) -> None:
        """`scatter(value, rows, column)`: the reverse of `gather`."""
        _semantic.descriptor_scatter(self, value, *args)

    atomic_add, atomic_min, atomic_max = map(_reduction, ("add", "min", "max"))
    atomic_and, atomic_or, atomic_xor = map(_reduction, ("and", "or", "xor"))
