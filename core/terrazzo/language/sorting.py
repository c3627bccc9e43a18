"""Sorting, as a bitonic network over whole rows.

Each step pairs element `i` with element `i ^ distance`. Floats are sorted as integers of the same order, so
that the result is always a permutation, with NaN as the greatest value.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from terrazzo.language import core
from terrazzo.language.builtins.core import ACTIVE, plain_builtin
from terrazzo.language.tile import tensor, tensor_method

if TYPE_CHECKING:
    from terrazzo.frontend import Semantic


def _merge_runs(keys: tensor, run: int) -> tensor:
    """Sort each bitonic run of `run` elements: the even runs upward and the odd ones downward."""
    index = core.arange(0, keys.shape[-1])
    downward = (index & run) != 0
    distance = run // 2
    while distance:
        partners = core.gather(keys, (index ^ distance).broadcast_to(keys.shape), -1)
        keeps_greater = ((index & distance) != 0) ^ downward
        keys = core.where(keeps_greater, core.maximum(keys, partners), core.minimum(keys, partners))
        distance //= 2
    return keys


def _least(keys: tensor, count: int) -> tensor:
    """The `count` least keys of each row, in order."""
    *batch, size = keys.handle.shape
    padded, kept = (1 << (number - 1).bit_length() for number in (size, count))
    if padded > size:
        padding = core.full([*batch, padded - size], keys.dtype.get_int_max_value(), keys.dtype)
        keys = core.cat(keys, padding, dim=-1)
    for stage in range(1, kept.bit_length()):
        keys = _merge_runs(keys, 1 << stage)
    while padded > kept:
        # The minimum of an upward and a downward run is bitonic, and holds the lesser half of both.
        padded //= 2
        pairs = keys.reshape(*batch, padded // kept, 2, kept)
        keys = _merge_runs(core.minimum(pairs[..., 0, :], pairs[..., 1, :]).reshape(*batch, padded), kept)
    return keys[..., :count]


def _order_bits(bits: tensor) -> tensor:
    """Turn a float's bits into a signed integer of the same order, or back.

    A negative float has all but its sign inverted: in f16, -1.0 is 0xBC00 and -2.0 is 0xC000, which become
    0xC3FF (-15361) and 0xBFFF (-16385).
    """
    return bits ^ ((bits >> (bits.dtype.int_bitwidth - 1)) & bits.dtype.get_int_max_value())


def _arrange(
    x: Any, dim: Any, descending: Any, network: Callable[[tensor], tensor], semantic: Semantic
) -> tensor:
    """Apply a network that sorts integers upward along the last axis."""
    x = semantic.to_tensor(x)
    dtype, order = x.dtype, list(range(len(x.shape)))
    axis = semantic.axis(-1 if dim is None else dim, len(order))
    order[axis], order[-1] = order[-1], order[axis]
    keys = x.permute(order)
    if dtype.is_floating():
        keys = keys.to(core.float16) if dtype.is_fp8() else keys
        floats, integers = keys.dtype, core.get_int_dtype(keys.dtype.primitive_bitwidth, signed=True)
        keys = _order_bits(core.where(keys != keys, abs(keys), keys).to(integers, bitcast=True))
    keys = ~network(~keys) if descending else network(keys)
    if dtype.is_floating():
        keys = _order_bits(keys).to(floats, bitcast=True).to(dtype)
    return keys.permute(order)


@tensor_method
@plain_builtin
def sort(x: Any, dim: Any = None, descending: Any = core.CONSTEXPR_0, _semantic: Semantic = ACTIVE) -> tensor:
    """Sort along an axis, by default the last."""
    return _arrange(x, dim, descending, lambda keys: _least(keys, keys.handle.shape[-1]), _semantic)


@plain_builtin
def topk(x: Any, k: Any, dim: Any = None, descending: Any = True, _semantic: Semantic = ACTIVE) -> tensor:
    """The `k` greatest elements along an axis, greatest first; or the least, if not `descending`."""

    def network(keys: tensor) -> tensor:
        if not 0 < operator.index(k) <= keys.handle.shape[-1]:
            raise ValueError(f"k must be between 1 and the axis's size, {keys.handle.shape[-1]}, not {k}")
        return _least(keys, operator.index(k))

    return _arrange(x, dim, descending, network, _semantic)


@plain_builtin
def bitonic_merge(
    x: Any, dim: Any = None, descending: Any = core.CONSTEXPR_0, _semantic: Semantic = ACTIVE
) -> tensor:
    """Sort rows that first rise and then fall, or the reverse, in fewer steps than `sort`."""

    def network(keys: tensor) -> tensor:
        size = keys.handle.shape[-1]
        return _merge_runs(keys, size) if size.bit_count() == 1 else _least(keys, size)

    return _arrange(x, dim, descending, network, _semantic)
