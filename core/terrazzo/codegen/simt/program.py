"""A function on its way through the GPU passes, with the chip that it is compiled for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from terrazzo.codegen.simt.hardware import Hardware, WarpRole
from terrazzo.codegen.simt.layouts.layout import Layout, Packed
from terrazzo.errors import IRError
from terrazzo.ir import Function, Value


@dataclass
class Program:
    """It keeps no decision itself: those are in the function's types, its ops' notes and its attributes.

    docs/gpu-codegen.md lists the notes and the attributes.
    """

    function: Function
    hardware: Hardware
    #: For the loops that have no `num_stages` of their own.
    num_stages: int = 1

    def layout(self, value: Value) -> Layout:
        """The layout of a value that is in registers."""
        placement = value.type.placement
        if isinstance(placement, Layout):
            return placement
        if isinstance(placement, Packed):
            return placement.layout
        if placement is None and value.type.size == 1:
            return self.hardware.scalar_layout
        raise IRError(
            f"a value of type {value.type} has no layout in registers; "
            "a pass that copies a function through the builder must come before the pass 'layouts'",
            value.op.span if value.op else None,
        )

    def set_attrs(self, **attrs: Any) -> None:
        self.function = replace(self.function, attrs=self.function.attrs | attrs)

    def mark_applied(self, schedule: str) -> None:
        """Record that an optional schedule has found its condition met, and has changed the program."""
        self.set_attrs(applied=tuple(sorted({*self.function.attrs.get("applied", ()), schedule})))

    @property
    def shared_bytes(self) -> int:
        return self.function.attrs["shared_bytes"]

    @property
    def is_frugal(self) -> bool:
        """Whether shared memory has run out once, so that none is to be spent on saving registers or time."""
        return "frugal" in self.function.attrs

    def mark_lavish(self) -> None:
        """Record that a pass has spent shared memory so, and would not if the program were frugal."""
        self.set_attrs(lavish=True)

    @property
    def cluster_size(self) -> int:
        """The blocks that run one program. The function is that of one of them."""
        return self.function.attrs.get("cluster_size", 1)

    @property
    def roles(self) -> tuple[WarpRole, ...]:
        """The roles that have warps of their own, after the `num_warps` that hold the tiles."""
        return self.function.attrs.get("roles", ())

    @property
    def extra_warps(self) -> int:
        return sum(role.warps for role in self.roles)
