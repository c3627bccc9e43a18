"""Loads, stores and atomics through tiles of pointers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from terrazzo.frontend.semantic.shapes import ShapeRules
from terrazzo.ir import Value, ops
from terrazzo.ir.ops.memory import ORDERINGS, SCOPES
from terrazzo.language import core as tl
from terrazzo.language.core import dtype, tensor

_LOAD_CACHES = ("", ".ca", ".cg", ".cv", ".cs")
_STORE_CACHES = ("", ".wb", ".cg", ".cs", ".wt")
_EVICTIONS = ("", "evict_first", "evict_last", "evict_normal")

#: Without a clock, `atomic_poll` counts attempts. On a GPU, none takes less than this.
_NANOSECONDS_PER_POLL = 16


def choice(name: str, given: Any, allowed: Sequence[str], default: str = "") -> str:
    """Check an option that is one of a few strings."""
    if (given or default) not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {given!r}")
    return given or default


class MemoryRules(ShapeRules):
    #: Whether the back end has `ops.clock`. A GPU has not: its threads would not agree on the time.
    has_clock = False

    def pointee(self, pointer: Any, writes: bool = False) -> dtype:
        type = pointer.dtype if isinstance(pointer, tensor) else None
        if not isinstance(type, tl.pointer_type):
            raise TypeError(f"expected a pointer or a tile of pointers, not {pointer!r}")
        if writes and type.const:
            raise ValueError("Cannot store to a constant pointer")
        return self.element_type(type.element_ty)

    def _access(self, pointer: tensor, values: Sequence[Any], mask: Any) -> list[Value]:
        """The operands of an access, in one shape, with `values` in the type that memory holds."""
        type = self.pointee(pointer)
        mask = self.to_tensor(True if mask is None else mask)
        if not mask.dtype.is_bool():
            raise TypeError(f"a mask must be boolean, not {mask.dtype}; compare it with zero")
        tiles = [self.cast(value, type) for value in values]
        tiles = [self.cast(tile, tl.int8) if type.is_bool() else tile for tile in tiles]
        operands = self.broadcast(pointer, *tiles, mask)
        if not pointer.handle.shape and operands[0].handle.type.size > 1:
            raise ValueError(
                f"a scalar pointer cannot take a value or mask of shape {list(operands[0].handle.shape)}; "
                "add a tile of offsets to it"
            )
        return [operand.handle for operand in operands]

    def _from_memory(self, value: Value, type: dtype) -> tensor:
        return self.to_bool(tensor(value, tl.int8)) if type.is_bool() else tensor(value, type)

    def load(
        self, pointer: Any, mask: Any, other: Any, cache: str = "", eviction: str = "", volatile: bool = False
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

    def store(self, pointer: Any, value: Any, mask: Any, cache: str = "", eviction: str = "") -> None:
        self.pointee(pointer, writes=True)
        self.builder.create(
            ops.store,
            self._access(pointer, [value], mask),
            cache=choice("cache_modifier", cache, _STORE_CACHES),
            eviction=choice("eviction_policy", eviction, _EVICTIONS),
        )

    def supports_atomic(self, update: str, type: dtype) -> bool:
        """Whether `tl.atomic_<update>` takes this element type."""
        if type.is_ptr() or (type.is_floating() and update in ("and", "or", "xor")):
            return False
        if type.primitive_bitwidth == 16:
            return update == "cas" or (update == "add" and type.is_floating())
        return type.primitive_bitwidth >= 32

    def _atomic_type(self, update: str, pointer: Any) -> dtype:
        type = self.pointee(pointer, writes=True)
        if not self.supports_atomic(update, type):
            raise TypeError(f"atomic_{update} does not support {type}")
        return type

    def _ordering(self, sem: Any, scope: Any, allowed: Sequence[str] = ORDERINGS) -> dict[str, str]:
        """The last of `allowed` is the default."""
        ordering = choice("sem", sem, allowed, allowed[-1])
        return {"ordering": ordering, "scope": choice("scope", scope, SCOPES, "gpu")}

    def atomic_rmw(self, update: str, pointer: Any, value: Any, mask: Any, sem: Any, scope: Any) -> tensor:
        type = self._atomic_type(update, pointer)
        operands = self._access(pointer, [value], mask)
        return tensor(
            self.builder.emit(ops.atomic_rmw, *operands, update=update, **self._ordering(sem, scope)), type
        )

    def atomic_cas(self, pointer: Any, expected: Any, value: Any, sem: Any, scope: Any) -> tensor:
        type = self._atomic_type("cas", pointer)
        operands = self._access(pointer, [expected, value], None)
        return tensor(self.builder.emit(ops.atomic_cas, *operands, **self._ordering(sem, scope)), type)

    def _update_bits(self, update: str, pointer: tensor, value: tensor, mask: Any, **ordering: str) -> tensor:
        """An integer atomic on elements of any type."""
        type = value.dtype
        bits = tl.get_int_dtype(max(type.primitive_bitwidth, 8), signed=True)
        value = self.cast(value, bits) if type.is_bool() else self.bitcast(value, bits)
        operands = self._access(self.cast(pointer, tl.pointer_type(bits)), [value], mask)
        old = tensor(self.builder.emit(ops.atomic_rmw, *operands, update=update, **ordering), bits)
        return self.to_bool(old) if type.is_bool() else self.bitcast(old, type)

    def atomic_load(self, pointer: Any, mask: Any, sem: Any, scope: Any) -> tensor:
        ordering = self._ordering(sem, scope, ("relaxed", "acquire"))
        return self._update_bits("or", pointer, self.constant(0, self.pointee(pointer)), mask, **ordering)

    def atomic_store(self, pointer: Any, value: Any, mask: Any, sem: Any, scope: Any) -> None:
        ordering = self._ordering(sem, scope, ("relaxed", "release"))
        self._update_bits(
            "xchg", pointer, self.cast(value, self.pointee(pointer, writes=True)), mask, **ordering
        )

    def atomic_poll(self, pointer: Any, expected: Any, sem: Any, scope: Any, timeout_ns: Any) -> tensor:
        type = self.pointee(pointer)
        if not type.is_int() or type.int_bitwidth < 16:
            raise TypeError(f"atomic_poll needs integers of 16 bits or more, not {type}")
        expected = self.broadcast_to(self.cast(expected, type), pointer.handle.shape)
        limit = self.cast(1 if timeout_ns is None else timeout_ns, tl.int64)
        start = self._now() if timeout_ns is not None and (self.has_clock or self.interpreting) else None

        def time_left(before: tensor) -> tensor:
            if start is not None:
                return limit - (self._now() - start)
            return before if timeout_ns is None else before - _NANOSECONDS_PER_POLL

        def unfinished(waiting: Value, left: Value) -> list[Value]:
            return [(tensor(waiting, tl.int1).reduce_or(None) & (tensor(left, tl.int64) >= 0)).handle]

        def attempt(waiting: Value, left: Value) -> list[Value]:
            # The time comes first, so that the last attempt is made after it is up.
            remaining, mask = time_left(tensor(left, tl.int64)), tensor(waiting, tl.int1)
            still = mask & (self.atomic_load(pointer, mask, sem, scope) != expected)
            return [still.handle, remaining.handle]

        carried = [
            self.constant(True, tl.int1, pointer.handle.shape).handle,
            self.maximum(limit, 0).handle,
        ]
        regions = [
            self.builder.region([value.type for value in carried], fill) for fill in (unfinished, attempt)
        ]
        return self.invert(tensor(self.builder.create(ops.while_, carried, regions)[0], tl.int1))

    def _now(self) -> tensor:
        return tensor(self.builder.emit(ops.clock), tl.int64)
