"""`tl.standard`: the library that is built from other builtins."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from terrazzo.language import core, math
from terrazzo.language.builtins.core import ACTIVE, plain_builtin
from terrazzo.language.builtins.shapes import flip, interleave, ravel, squeeze, unsqueeze, zeros, zeros_like
from terrazzo.language.function import constexpr_function, device_function
from terrazzo.language.sorting import bitonic_merge, sort, topk
from terrazzo.language.tile import tensor, tensor_method

if TYPE_CHECKING:
    from terrazzo.frontend import Semantic


@constexpr_function
def _log2(i: int) -> int:
    return (i | 1).bit_length() - 1


@constexpr_function
def _is_power_of_two(i: int) -> bool:
    return i > 0 and i.bit_count() == 1


@tensor_method
@plain_builtin
def cdiv(x: Any, div: Any, _semantic: Semantic = ACTIVE) -> Any:
    """`x / div` rounded up, for `x` that is not negative. Two constexprs give a constexpr."""
    return (x + (div - 1)) // div


@tensor_method
@plain_builtin
def sigmoid(x: Any, _semantic: Semantic = ACTIVE) -> tensor:
    """`1 / (1 + exp(-x))`."""
    return 1 / (1 + math.exp(-x))


@tensor_method
@plain_builtin
def softmax(
    x: Any, dim: Any = None, keep_dims: Any = None, ieee_rounding: bool = False, _semantic: Semantic = ACTIVE
) -> tensor:
    """The softmax along an axis, by default the first. `keep_dims` is ignored."""
    axis = 0 if dim is None else dim
    weights = math.exp(x - max(x, axis, keep_dims=True))
    return math.fdiv(weights, sum(weights, axis, keep_dims=True), ieee_rounding)


@plain_builtin
def swizzle2d(i: Any, j: Any, size_i: Any, size_j: Any, size_g: Any, _semantic: Semantic = ACTIVE) -> Any:
    """Map row-major indices to an order that walks down each column of `size_g` rows before the next."""
    position, per_group = i * size_j + j, size_g * size_j
    top = position // per_group * size_g
    height = core.minimum(size_i - top, size_g)
    within = position % per_group
    return top + within % height, within // height


@device_function
def _sum_combine(a: Any, b: Any) -> Any:
    return a + b


@device_function
def _prod_combine(a: Any, b: Any) -> Any:
    return a * b


@device_function
def _elementwise_max(a: Any, b: Any) -> Any:
    return core.maximum(a, b)


@device_function
def _elementwise_min(a: Any, b: Any) -> Any:
    return core.minimum(a, b)


def _wrapping_add(a: tensor, b: tensor) -> tensor:
    return core.add(a, b, sanitize_overflow=False)


def _wrapping_mul(a: tensor, b: tensor) -> tensor:
    return core.mul(a, b, sanitize_overflow=False)


def _accumulate(collective: Any, input: Any, dtype: Any, *args: Any) -> tensor:
    """Narrow integers widen unless a type is asked for. Narrow floats are rounded only at the end."""
    input = core.to_tensor(input)
    if dtype is None and input.dtype.is_int() and input.dtype.int_bitwidth < 32:
        dtype = core.get_int_dtype(32, input.dtype.is_int_signed())
    input = input if dtype is None else input.to(dtype)
    narrow = input.dtype.is_floating() and input.dtype.primitive_bitwidth < 32
    return collective(input.to(core.float32) if narrow else input, *args).to(input.dtype)


def _extreme(input: Any, axis: Any, choose: Any, with_index: bool, keep_dims: bool) -> Any:
    """The index is that of the first extreme. Two plain reductions vectorise better than one of pairs."""
    input = core.to_tensor(input)
    if not with_index:
        if input.dtype.primitive_bitwidth < 32:
            input = input.to(core.float32 if input.dtype.is_floating() else core.int32)
        return core.reduce(input, axis, choose, keep_dims)
    if axis is None:
        flat = _extreme(ravel(input), 0, choose, True, False)
        return tuple(core.reshape(part, [1] * len(input.shape)) for part in flat) if keep_dims else flat
    best = core.reduce(input, axis, choose, keep_dims=True)
    size = input.shape[axis]
    index = core.arange(0, size).reshape(size, *[1] * len(input.shape[axis:][1:]))
    first = core.reduce(core.where(input == best, index, size), axis, core.minimum, keep_dims)
    if input.dtype.is_floating():  # if all are NaN, none equals `best`, and all tie
        first = core.where(first < size, first, 0)
    return best if keep_dims else squeeze(best, axis), first


@tensor_method
@plain_builtin
def max(
    input: Any,
    axis: Any = None,
    return_indices: bool = False,
    return_indices_tie_break_left: bool = True,
    keep_dims: bool = False,
    _semantic: Semantic = ACTIVE,
) -> Any:
    """The greatest element along an axis, or of all, skipping NaN; with `return_indices`, its index too."""
    return _extreme(input, axis, core.maximum, return_indices, keep_dims)


@tensor_method
@plain_builtin
def min(
    input: Any,
    axis: Any = None,
    return_indices: bool = False,
    return_indices_tie_break_left: bool = True,
    keep_dims: bool = False,
    _semantic: Semantic = ACTIVE,
) -> Any:
    """The least element along an axis, or of all, skipping NaN; with `return_indices`, its index too."""
    return _extreme(input, axis, core.minimum, return_indices, keep_dims)


@tensor_method
@plain_builtin
def argmax(
    input: Any, axis: Any, tie_break_left: bool = True, keep_dims: bool = False, _semantic: Semantic = ACTIVE
) -> tensor:
    """The index of the first greatest element along an axis."""
    return _extreme(input, axis, core.maximum, True, keep_dims)[1]


@tensor_method
@plain_builtin
def argmin(
    input: Any, axis: Any, tie_break_left: bool = True, keep_dims: bool = False, _semantic: Semantic = ACTIVE
) -> tensor:
    """The index of the first least element along an axis."""
    return _extreme(input, axis, core.minimum, True, keep_dims)[1]


@tensor_method
@plain_builtin
def sum(
    input: Any, axis: Any = None, keep_dims: bool = False, dtype: Any = None, _semantic: Semantic = ACTIVE
) -> tensor:
    """The sum along an axis, or of all, computed in `dtype`."""
    return _accumulate(core.reduce, input, dtype, axis, _wrapping_add, keep_dims)


@tensor_method
@plain_builtin
def xor_sum(input: Any, axis: Any = None, keep_dims: bool = False, _semantic: Semantic = ACTIVE) -> tensor:
    """The bitwise xor of integers along an axis, or of all."""
    return core.reduce(input, axis, tensor.__xor__, keep_dims)


@tensor_method
@plain_builtin
def reduce_or(input: Any, axis: Any, keep_dims: bool = False, _semantic: Semantic = ACTIVE) -> tensor:
    """The bitwise or of integers along an axis."""
    return core.reduce(input, axis, tensor.__or__, keep_dims)


@tensor_method
@plain_builtin
def cumsum(
    input: Any, axis: Any = 0, reverse: bool = False, dtype: Any = None, _semantic: Semantic = ACTIVE
) -> tensor:
    """The running sum along an axis, computed in `dtype`."""
    return _accumulate(core.associative_scan, input, dtype, axis, _wrapping_add, reverse)


@tensor_method
@plain_builtin
def cumprod(
    input: Any, axis: Any = 0, reverse: bool = False, dtype: Any = None, _semantic: Semantic = ACTIVE
) -> tensor:
    """The running product along an axis, computed in `dtype`."""
    return _accumulate(core.associative_scan, input, dtype, axis, _wrapping_mul, reverse)
