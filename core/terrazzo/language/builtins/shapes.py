"""Making tiles, and moving their elements about."""

from __future__ import annotations

from typing import Any

from terrazzo.language.builtins.core import plain_builtin
from terrazzo.language.tile import tensor, tensor_method


def _sizes(args: tuple[Any, ...]) -> Any:
    """Accept both `f(x, 2, 3)` and `f(x, (2, 3))`."""
    return args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args


@plain_builtin
def program_id(axis: Any, _semantic: Any = None) -> tensor:
    """This program's index along axis 0, 1 or 2 of the grid."""
    return _semantic.program_id(axis)


@plain_builtin
def num_programs(axis: Any, _semantic: Any = None) -> tensor:
    """The grid's extent along axis 0, 1 or 2."""
    return _semantic.num_programs(axis)


@plain_builtin
def to_tensor(x: Any, _semantic: Any = None) -> tensor:
    """A Python number as a scalar of the first type that holds it."""
    return _semantic.to_tensor(x)


@plain_builtin
def arange(start: Any, end: Any, _semantic: Any = None) -> tensor:
    """The int32 values from `start` up to `end`, which are constexprs."""
    return _semantic.arange(start, end)


@plain_builtin
def full(shape: Any, value: Any, dtype: Any, _semantic: Any = None) -> tensor:
    """A tile with the scalar `value` in every element."""
    return _semantic.full(shape, value, dtype)


@plain_builtin
def zeros(shape: Any, dtype: Any, _semantic: Any = None) -> tensor:
    """A tile of zeros."""
    return _semantic.full(shape, 0, dtype)


@plain_builtin
def zeros_like(input: Any, _semantic: Any = None) -> tensor:
    """Zeros of the shape and type of `input`."""
    input = _semantic.to_tensor(input)
    return _semantic.full(input.shape, 0, input.dtype)


@plain_builtin
def broadcast(input: Any, other: Any, _semantic: Any = None) -> tuple[tensor, tensor]:
    """Both tiles, repeated to their common shape."""
    return _semantic.broadcast(input, other)


@tensor_method
@plain_builtin
def broadcast_to(input: Any, *shape: Any, _semantic: Any = None) -> tensor:
    """Repeat a tile along new leading axes and along its axes of size one."""
    return _semantic.broadcast_to(input, _sizes(shape))


@tensor_method
@plain_builtin
def permute(input: Any, *dims: Any, _semantic: Any = None) -> tensor:
    """Reorder the axes: axis `k` of the result is axis `dims[k]` of `input`."""
    return _semantic.permute(input, _sizes(dims))


@tensor_method
@plain_builtin
def trans(input: Any, *dims: Any, _semantic: Any = None) -> tensor:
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
def reshape(input: Any, *shape: Any, can_reorder: bool = False, _semantic: Any = None) -> tensor:
    """The same elements in another shape, always in row-major order."""
    return _semantic.reshape(input, _sizes(shape))


@tensor_method
@plain_builtin
def view(input: Any, *shape: Any, _semantic: Any = None) -> tensor:
    """An older name for `reshape`."""
    return _semantic.reshape(input, _sizes(shape))


@tensor_method
@plain_builtin
def ravel(x: Any, can_reorder: bool = False, _semantic: Any = None) -> tensor:
    """The elements as one row."""
    return _semantic.reshape(x, [_semantic.to_tensor(x).numel])


@tensor_method
@plain_builtin
def item(input: Any, _semantic: Any = None) -> tensor:
    """The only element of a tile, as a scalar."""
    return _semantic.reshape(input, ())


@tensor_method
@plain_builtin
def expand_dims(input: Any, axis: Any, _semantic: Any = None) -> tensor:
    """Add an axis of size one at each given position of the result."""
    return _semantic.expand_dims(input, axis)


@plain_builtin
def unsqueeze(x: Any, dim: Any, _semantic: Any = None) -> tensor:
    """Add one axis of size one."""
    return _semantic.expand_dims(x, dim)


@plain_builtin
def squeeze(x: Any, dim: Any, _semantic: Any = None) -> tensor:
    """Remove an axis of size one."""
    return _semantic.squeeze(x, dim)


@plain_builtin
def cat(input: Any, other: Any, can_reorder: bool = False, dim: Any = 0, _semantic: Any = None) -> tensor:
    """`input` followed by `other` along an axis, always in that order."""
    return _semantic.cat(input, other, dim)


@plain_builtin
def join(a: Any, b: Any, _semantic: Any = None) -> tensor:
    """Pair two tiles along a new last axis of size two."""
    return _semantic.join(a, b)


@tensor_method
@plain_builtin
def split(a: Any, _semantic: Any = None) -> tuple[tensor, tensor]:
    """The two halves of a last axis of size two: the reverse of `join`."""
    return _semantic.split(a)


@plain_builtin
def interleave(a: Any, b: Any, _semantic: Any = None) -> tensor:
    """Alternate the elements of two tiles along the last axis."""
    pairs = _semantic.join(a, b)
    shape = pairs.handle.shape
    return pairs if len(shape) == 1 else _semantic.reshape(pairs, (*shape[:-2], 2 * shape[-2]))


@tensor_method
@plain_builtin
def flip(x: Any, dim: Any = None, _semantic: Any = None) -> tensor:
    """Reverse an axis, by default the last."""
    return _semantic.flip(x, -1 if dim is None else dim)


@tensor_method
@plain_builtin
def gather(src: Any, index: Any, axis: Any, _semantic: Any = None) -> tensor:
    """The elements of `src` at `index` along an axis. An index outside the tile reads zero."""
    return _semantic.gather(src, index, axis)
