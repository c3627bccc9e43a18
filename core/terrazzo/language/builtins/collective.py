"""Builtins that combine many elements, or that run a function for each."""

from __future__ import annotations

from typing import Any

from terrazzo.language.builtins.core import plain_builtin
from terrazzo.language.tile import tensor, tensor_method
from terrazzo.language.types import float32


@plain_builtin
def dot(
    input: Any,
    other: Any,
    acc: Any = None,
    input_precision: str | None = None,
    allow_tf32: bool | None = None,
    max_num_imprecise_acc: int | None = None,
    out_dtype: Any = None,
    _semantic: Any = None,
) -> tensor:
    """The matrix product over the last two axes, plus `acc`. Leading axes are a batch."""
    return _semantic.dot(input, other, acc, input_precision, allow_tf32, max_num_imprecise_acc, out_dtype)


@plain_builtin
def dot_scaled(
    lhs: Any,
    lhs_scale: Any,
    lhs_format: str,
    rhs: Any,
    rhs_scale: Any,
    rhs_format: str,
    acc: Any = None,
    fast_math: bool = False,
    lhs_k_pack: bool = True,
    rhs_k_pack: bool = True,
    out_dtype: Any = float32,
    _semantic: Any = None,
) -> tensor:
    """The product of microscaled matrices, in which groups of elements along K share a scale."""
    return _semantic.dot_scaled(
        lhs,
        lhs_scale,
        lhs_format,
        rhs,
        rhs_scale,
        rhs_format,
        acc,
        fast_math,
        lhs_k_pack,
        rhs_k_pack,
        out_dtype,
    )


@tensor_method
@plain_builtin
def reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: bool = False, _semantic: Any = None) -> Any:
    """Fold an axis, or all if it is None, of a tile or a tuple of tiles, in any order."""
    return _semantic.reduce(input, axis, combine_fn, keep_dims)


@tensor_method
@plain_builtin
def associative_scan(
    input: Any, axis: Any, combine_fn: Any, reverse: bool = False, _semantic: Any = None
) -> Any:
    """The inclusive prefixes along an axis of a tile or a tuple of tiles. `combine_fn` need not commute."""
    return _semantic.associative_scan(input, axis, combine_fn, reverse)


@tensor_method
@plain_builtin
def histogram(input: Any, num_bins: Any, mask: Any = None, _semantic: Any = None) -> tensor:
    """How many live elements of a row equal each of 0 to `num_bins - 1`."""
    return _semantic.histogram(input, num_bins, mask)


@plain_builtin
def map_elementwise(scalar_fn: Any, *args: Any, pack: int = 1, _semantic: Any = None) -> Any:
    """Call a function of scalars, which may branch, for each element, or each group of `pack` elements."""
    return _semantic.map_elementwise(scalar_fn, args, pack)


@plain_builtin
def inline_asm_elementwise(
    asm: str, constraints: str, args: Any, dtype: Any, is_pure: bool, pack: int, _semantic: Any = None
) -> Any:
    """Run the target's assembly on each group of `pack` elements. A tuple of types gives a tuple."""
    return _semantic.inline_asm(asm, constraints, args, dtype, is_pure, pack)


@plain_builtin
def extern_elementwise(
    lib_name: str, lib_path: str, args: Any, arg_type_symbol_dict: Any, is_pure: bool, _semantic: Any = None
) -> tensor:
    """Call an external function for each element. The dict maps argument types to `(symbol, result type)`."""
    return _semantic.extern_elementwise(args, arg_type_symbol_dict, is_pure)
