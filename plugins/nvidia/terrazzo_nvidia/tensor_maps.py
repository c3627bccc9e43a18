"""Tensor descriptors that a kernel takes as tensor maps, for the driver and the simulator to encode."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from terrazzo.ir import DescriptorPositions

MAP_BYTES = 128


def put_map(arguments: list[Any], positions: DescriptorPositions, map: object, with_address: bool) -> None:
    """Turn what a launch gives for a descriptor into what the kernel takes, with None for what is not passed.

    As in Triton, the map takes the place of the base, and holds the padding. `with_address` passes the base
    too, in place of the last stride, which is always 1.
    """
    if with_address:
        arguments[positions.strides[-1]] = arguments[positions.base]
    arguments[positions.base], arguments[positions.pads_with_nan] = map, None


class Tensor(NamedTuple):
    """What a launch puts in a map. The innermost dimension is first, and it has no stride."""

    address: int
    shape: Sequence[int]
    stride_bytes: Sequence[int]
    pads_with_nan: bool


class MapParameter(NamedTuple):
    """A descriptor that a kernel takes as a tensor map, with what the compiler has fixed of that map."""

    positions: DescriptorPositions
    #: As `tensormap.replace` numbers them.
    element_type: int
    swizzle: int
    element_bytes: int
    #: Innermost first.
    box: tuple[int, ...]
    with_address: bool

    def tensor(self, numbers: Sequence[Any]) -> Tensor:
        """From the numbers in `positions.span`."""
        address, *sizes, padding = numbers
        if padding and self.element_bytes == 1:
            raise ValueError('TMA cannot pad a descriptor of 8-bit floats with NaN; use "zero"')
        shape, strides = sizes[: len(self.box)], sizes[len(self.box) : -1]
        return Tensor(address, shape[::-1], [x * self.element_bytes for x in strides[::-1]], bool(padding))


def map_parameters(descriptors: Sequence[Mapping[str, Any] | None] | None) -> list[MapParameter]:
    """From a kernel's `tensordesc_meta`, where None stands for a descriptor that is passed as its numbers."""
    return [
        MapParameter(
            DescriptorPositions(x["parameter"], len(x["block_size"])),
            x["elem_type"],
            x["swizzle"],
            x["elem_size"],
            (*x["block_size"][::-1],),
            with_address=x.get("with_address", False),
        )
        for x in descriptors or ()
        if x
    ]
