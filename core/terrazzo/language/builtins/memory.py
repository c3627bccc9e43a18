"""Loads, stores and atomics, through pointer tiles, block pointers and tensor descriptors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from terrazzo.language.builtins.core import must_use_result, plain_builtin
from terrazzo.language.tile import tensor, tensor_method
from terrazzo.language.windows import block_pointer, tensor_descriptor


@plain_builtin
def load(
    pointer: Any,
    mask: Any = None,
    other: Any = None,
    boundary_check: Any = (),
    padding_option: str = "",
    cache_modifier: str = "",
    eviction_policy: str = "",
    volatile: bool = False,
    _semantic: Any = None,
) -> tensor:
    """Read memory. Where `mask` is false nothing is read, and the result is `other`, or zero.

    A block pointer takes `boundary_check`, the axes to keep in bounds, and `padding_option` instead.
    """
    hints = (cache_modifier, eviction_policy, volatile)
    if isinstance(pointer, block_pointer):
        if mask is not None or other is not None:
            raise ValueError("a block pointer takes boundary_check and padding_option, not mask and other")
        return _semantic.block_load(pointer, boundary_check, padding_option, *hints)
    if boundary_check or padding_option:
        raise ValueError("boundary_check and padding_option are for block pointers; use mask and other")
    return _semantic.load(pointer, mask, other, *hints)


@tensor_method
@plain_builtin
def store(
    pointer: Any,
    value: Any,
    mask: Any = None,
    boundary_check: Any = (),
    cache_modifier: str = "",
    eviction_policy: str = "",
    _semantic: Any = None,
) -> None:
    """Write `value`, converted to the pointer's element type, where `mask` is true."""
    if isinstance(pointer, block_pointer):
        if mask is not None:
            raise ValueError("a block pointer takes boundary_check, not mask")
        _semantic.block_store(pointer, value, boundary_check, cache_modifier, eviction_policy)
    elif boundary_check:
        raise ValueError("boundary_check is for block pointers; use mask")
    else:
        _semantic.store(pointer, value, mask, cache_modifier, eviction_policy)


@plain_builtin
def make_block_ptr(
    base: Any, shape: Any, strides: Any, offsets: Any, block_shape: Any, order: Any, _semantic: Any = None
) -> block_pointer:
    """A pointer to the block at `offsets` of a strided tensor. `order` is only a hint."""
    return _semantic.make_block_ptr(base, shape, strides, offsets, block_shape, order)


@must_use_result("advance returns a new block pointer, and leaves its argument as it is.")
@plain_builtin
def advance(base: Any, offsets: Any, _semantic: Any = None) -> block_pointer:
    """A block pointer moved by `offsets` elements along each axis."""
    return _semantic.advance(base, offsets)


@plain_builtin
def make_tensor_descriptor(
    base: Any, shape: Any, strides: Any, block_shape: Any, padding_option: str = "zero", _semantic: Any = None
) -> tensor_descriptor:
    """Describe a tensor whose last stride is 1. Reads outside it give "zero" or "nan"."""
    return _semantic.make_tensor_descriptor(base, shape, strides, block_shape, padding_option)


@plain_builtin
def load_tensor_descriptor(desc: Any, offsets: Any, _semantic: Any = None) -> tensor:
    """The same as `desc.load(offsets)`."""
    return _semantic.descriptor_load(desc, offsets)


@plain_builtin
def store_tensor_descriptor(desc: Any, offsets: Any, value: Any, _semantic: Any = None) -> None:
    """The same as `desc.store(offsets, value)`."""
    _semantic.descriptor_store(desc, offsets, value)


def _atomic(update: str, result: str) -> Callable[..., tensor]:
    def atomic(
        pointer: Any, val: Any, mask: Any = None, sem: Any = None, scope: Any = None, _semantic: Any = None
    ) -> tensor:
        return _semantic.atomic_rmw(update, pointer, val, mask, sem, scope)

    atomic.__name__ = atomic.__qualname__ = f"atomic_{update}"
    atomic.__doc__ = f"Atomically replace each live element with {result}, and return what it held."
    return tensor_method(plain_builtin(atomic))


atomic_add = _atomic("add", "its sum with `val`")
atomic_max = _atomic("max", "the greater of it and `val`")
atomic_min = _atomic("min", "the lesser of it and `val`")
atomic_and = _atomic("and", "its bitwise and with `val`")
atomic_or = _atomic("or", "its bitwise or with `val`")
atomic_xor = _atomic("xor", "its bitwise xor with `val`")
atomic_xchg = _atomic("xchg", "`val`")


@tensor_method
@plain_builtin
def atomic_cas(
    pointer: Any, cmp: Any, val: Any, sem: Any = None, scope: Any = None, _semantic: Any = None
) -> tensor:
    """Atomically write `val` where memory has the bits of `cmp`, and return what it held."""
    return _semantic.atomic_cas(pointer, cmp, val, sem, scope)


@tensor_method
@plain_builtin
def atomic_load(
    pointer: Any, mask: Any = None, sem: Any = None, scope: Any = None, _semantic: Any = None
) -> tensor:
    """Read each element atomically, with "acquire" (the default) or "relaxed" ordering."""
    return _semantic.atomic_load(pointer, mask, sem, scope)


@tensor_method
@plain_builtin
def atomic_store(
    pointer: Any, val: Any, mask: Any = None, sem: Any = None, scope: Any = None, _semantic: Any = None
) -> None:
    """Write each element atomically, with "release" (the default) or "relaxed" ordering."""
    _semantic.atomic_store(pointer, val, mask, sem, scope)


@tensor_method
@plain_builtin
def atomic_poll(
    pointer: Any,
    expected_value: Any,
    sem: Any = None,
    scope: Any = None,
    timeout_ns: Any = None,
    _semantic: Any = None,
) -> tensor:
    """Spin until each element has been seen to equal `expected_value`, and return which ones were."""
    return _semantic.atomic_poll(pointer, expected_value, sem, scope, timeout_ns)


@plain_builtin
def debug_barrier(_semantic: Any = None) -> None:
    """Make this program's earlier accesses visible to its later ones, on all of its threads."""
    _semantic.debug_barrier()
