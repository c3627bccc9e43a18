"""Loads, stores and atomics."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from terrazzo.ir import Value, ops
from terrazzo.ir.ops.memory import ORDERINGS, SCOPES
from terrazzo.language.builtins.block_access import BlockAccessRules
from terrazzo.language.builtins.coercion import choice
from terrazzo.language.builtins.core import ACTIVE, builtin_for, must_use_result, plain_builtin
from terrazzo.language.tile import method_of, tensor, tensor_method
from terrazzo.language.types import (
    dtype,
    get_int_dtype,
    int1,
    int8,
    int64,
    pointer_type,
)
from terrazzo.language.windows import block_pointer

if TYPE_CHECKING:
    from terrazzo.frontend import Semantic

_LOAD_CACHES = ("", ".ca", ".cg", ".cv", ".cs")
_STORE_CACHES = ("", ".wb", ".cg", ".cs", ".wt")
_EVICTIONS = ("", "evict_first", "evict_last", "evict_normal")

#: Without a clock, `atomic_poll` counts attempts. On a GPU, none takes less than this.
_NANOSECONDS_PER_POLL = 16


class MemoryRules:
    def pointee(self: Semantic, pointer: Any, writes: bool = False) -> dtype:
        type = pointer.dtype if isinstance(pointer, tensor) else None
        if not isinstance(type, pointer_type):
            raise TypeError(f"expected a pointer or a tile of pointers, not {pointer!r}")
        if writes and type.const:
            raise ValueError("Cannot store to a constant pointer")
        return self.element_type(type.element_ty)

    def _access(self: Semantic, pointer: tensor, values: Sequence[Any], mask: Any) -> list[Value]:
        """The operands of an access, in one shape, with `values` in the type that memory holds."""
        type = self.pointee(pointer)
        mask = self.to_tensor(True if mask is None else mask)
        if not mask.dtype.is_bool():
            raise TypeError(f"a mask must be boolean, not {mask.dtype}; compare it with zero")
        tiles = [self.cast(value, type) for value in values]
        tiles = [self.cast(tile, int8) if type.is_bool() else tile for tile in tiles]
        operands = self.broadcast(pointer, *tiles, mask)
        if not pointer.handle.shape and operands[0].handle.type.size > 1:
            raise ValueError(
                f"a scalar pointer cannot take a value or mask of shape {list(operands[0].handle.shape)}; "
                "add a tile of offsets to it"
            )
        return [operand.handle for operand in operands]

    def _from_memory(self: Semantic, value: Value, type: dtype) -> tensor:
        return self.to_bool(tensor(value, int8)) if type.is_bool() else tensor(value, type)

    def load(
        self: Semantic,
        pointer: Any,
        mask: Any,
        other: Any,
        cache: str = "",
        eviction: str = "",
        volatile: bool = False,
    ) -> tensor:
        type = self.pointee(pointer)
        if other is None or mask is None:
            other = self.constant(0, type)
        value = self.builder.emit(
            ops.load,
            *self._access(pointer, [other], mask),
            cache=choice("cache_modifier", cache, _LOAD_CACHES),
            eviction=choice("eviction_policy", eviction, _EVICTIONS),
            volatile=bool(volatile),
        )
        return self._from_memory(value, type)

    def store(
        self: Semantic, pointer: Any, value: Any, mask: Any, cache: str = "", eviction: str = ""
    ) -> None:
        self.pointee(pointer, writes=True)
        self.builder.create(
            ops.store,
            self._access(pointer, [value], mask),
            cache=choice("cache_modifier", cache, _STORE_CACHES),
            eviction=choice("eviction_policy", eviction, _EVICTIONS),
        )

    def _atomic_type(self: Semantic, update: str, pointer: Any) -> dtype:
        type = self.pointee(pointer, writes=True)
        if not self.supports_atomic(update, type):
            raise TypeError(f"atomic_{update} does not support {type}")
        return type

    def _ordering(self: Semantic, sem: Any, scope: Any, allowed: Sequence[str] = ORDERINGS) -> dict[str, str]:
        """An atomic's attributes. The last of the `allowed` orderings is the default."""
        ordering = choice("sem", sem, allowed, allowed[-1])
        return {"ordering": ordering, "scope": choice("scope", scope, SCOPES, "gpu")}

    def atomic_rmw(
        self: Semantic, update: str, pointer: Any, value: Any, mask: Any, sem: Any, scope: Any
    ) -> tensor:
        type = self._atomic_type(update, pointer)
        operands = self._access(pointer, [value], mask)
        return tensor(
            self.builder.emit(ops.atomic_rmw, *operands, update=update, **self._ordering(sem, scope)), type
        )

    def atomic_cas(
        self: Semantic, pointer: Any, cmp: Any, val: Any, sem: Any = None, scope: Any = None
    ) -> tensor:
        """Atomically write `val` where memory has the bits of `cmp`, and return what it held."""
        type = self._atomic_type("cas", pointer)
        operands = self._access(pointer, [cmp, val], None)
        return tensor(self.builder.emit(ops.atomic_cas, *operands, **self._ordering(sem, scope)), type)

    def _update_bits(
        self: Semantic, update: str, pointer: tensor, value: tensor, mask: Any, **ordering: str
    ) -> tensor:
        """An integer atomic on elements of any type."""
        type = value.dtype
        bits = get_int_dtype(max(type.primitive_bitwidth, 8), signed=True)
        value = self.cast(value, bits) if type.is_bool() else self.bitcast(value, bits)
        operands = self._access(self.cast(pointer, pointer_type(bits)), [value], mask)
        old = tensor(self.builder.emit(ops.atomic_rmw, *operands, update=update, **ordering), bits)
        return self.to_bool(old) if type.is_bool() else self.bitcast(old, type)

    def atomic_load(
        self: Semantic, pointer: Any, mask: Any = None, sem: Any = None, scope: Any = None
    ) -> tensor:
        """Read each element atomically, with "acquire" (the default) or "relaxed" ordering."""
        ordering = self._ordering(sem, scope, ("relaxed", "acquire"))
        return self._update_bits("or", pointer, self.constant(0, self.pointee(pointer)), mask, **ordering)

    def atomic_store(
        self: Semantic, pointer: Any, val: Any, mask: Any = None, sem: Any = None, scope: Any = None
    ) -> None:
        """Write each element atomically, with "release" (the default) or "relaxed" ordering."""
        ordering = self._ordering(sem, scope, ("relaxed", "release"))
        self._update_bits(
            "xchg", pointer, self.cast(val, self.pointee(pointer, writes=True)), mask, **ordering
        )

    def atomic_poll(
        self: Semantic,
        pointer: Any,
        expected_value: Any,
        sem: Any = None,
        scope: Any = None,
        timeout_ns: Any = None,
    ) -> tensor:
        """Spin until each element has been seen to equal `expected_value`, and return which ones were."""
        type = self.pointee(pointer)
        if not type.is_int() or type.int_bitwidth < 16:
            raise TypeError(f"atomic_poll needs integers of 16 bits or more, not {type}")
        expected_value = self.broadcast_to(self.cast(expected_value, type), pointer.handle.shape)
        limit = self.cast(1 if timeout_ns is None else timeout_ns, int64)
        start = self._now() if timeout_ns is not None and (self.has_clock or self.interpreting) else None

        def time_left(before: tensor) -> tensor:
            if start is not None:
                return limit - (self._now() - start)
            return before if timeout_ns is None else before - _NANOSECONDS_PER_POLL

        def unfinished(waiting: Value, left: Value) -> list[Value]:
            return [(tensor(waiting, int1).reduce_or(None) & (tensor(left, int64) >= 0)).handle]

        def attempt(waiting: Value, left: Value) -> list[Value]:
            # The clock is read before memory, so that the last attempt is made after the time is up.
            remaining, mask = time_left(tensor(left, int64)), tensor(waiting, int1)
            still = mask & (self.atomic_load(pointer, mask, sem, scope) != expected_value)
            return [still.handle, remaining.handle]

        carried = [
            self.constant(True, int1, pointer.handle.shape).handle,
            self.maximum(limit, 0).handle,
        ]
        regions = [
            self.builder.region([value.type for value in carried], fill) for fill in (unfinished, attempt)
        ]
        return self.invert(tensor(self.builder.create(ops.while_, carried, regions)[0], int1))

    def _now(self: Semantic) -> tensor:
        return tensor(self.builder.emit(ops.clock), int64)

    def debug_barrier(self: Semantic) -> None:
        """Make this program's earlier accesses visible to its later ones, on all of its threads."""
        self.builder.create(ops.barrier, [])


make_block_ptr = builtin_for(BlockAccessRules.make_block_ptr, __name__)
advance = method_of(block_pointer)(builtin_for(BlockAccessRules.advance, __name__))
must_use_result(advance, "advance returns a new block pointer, and leaves its argument as it is.")
make_tensor_descriptor = builtin_for(BlockAccessRules.make_tensor_descriptor, __name__)
atomic_cas = tensor_method(builtin_for(MemoryRules.atomic_cas, __name__))
atomic_load = tensor_method(builtin_for(MemoryRules.atomic_load, __name__))
atomic_store = tensor_method(builtin_for(MemoryRules.atomic_store, __name__))
atomic_poll = tensor_method(builtin_for(MemoryRules.atomic_poll, __name__))
debug_barrier = builtin_for(MemoryRules.debug_barrier, __name__)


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
    _semantic: Semantic = ACTIVE,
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


@method_of(block_pointer)
@tensor_method
@plain_builtin
def store(
    pointer: Any,
    value: Any,
    mask: Any = None,
    boundary_check: Any = (),
    cache_modifier: str = "",
    eviction_policy: str = "",
    _semantic: Semantic = ACTIVE,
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
def load_tensor_descriptor(desc: Any, offsets: Any, _semantic: Semantic = ACTIVE) -> tensor:
    """The same as `desc.load(offsets)`."""
    return _semantic.descriptor_load(desc, offsets)


@plain_builtin
def store_tensor_descriptor(desc: Any, offsets: Any, value: Any, _semantic: Semantic = ACTIVE) -> None:
    """The same as `desc.store(offsets, value)`."""
    _semantic.descriptor_store(desc, offsets, value)


def _atomic(update: str, result: str) -> Callable[..., tensor]:
    def atomic(
        pointer: Any,
        val: Any,
        mask: Any = None,
        sem: Any = None,
        scope: Any = None,
        _semantic: Semantic = ACTIVE,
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
