"""Tensor descriptors that a kernel takes as tensor maps, for the driver and the simulator to encode."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

#: As in `simt.engines`, which a launch must not have to import.
MAP_BYTES = 128


class Tensor(NamedTuple):
    """What a launch puts in a map. The innermost dimension is first, and it has no stride."""

    address: int
    shape: Sequence[int]
    stride_bytes: Sequence[int]
    pads_with_nan: bool


class MapParameter(NamedTuple):
    """A launch gives base, shape, strides and padding. The kernel takes the map, shape and strides."""

    #: Of the base, among the launch's numbers.
    position: int
    #: As `tensormap.replace` numbers them.
    element_type: int
    swizzle: int
    element_bytes: int
    #: Innermost first.
    box: tuple[int, ...]
    #: Whether the kernel takes the base too, in place of the last stride, which is always 1.
    with_address: bool = False

    @property
    def padding_position(self) -> int:
        return self.position + 2 * len(self.box) + 1

    @property
    def span(self) -> slice:
        return slice(self.position, self.padding_position + 1)

    def substitute(self, arguments: list[Any], map: object) -> None:
        """Put what the kernel takes in the place of what a launch gives, but for the padding."""
        if self.with_address:
            arguments[self.padding_position - 1] = arguments[self.position]
        arguments[self.position] = map

    def tensor(self, numbers: Sequence[Any]) -> Tensor:
        """From the numbers in its `span`."""
        address, *sizes, padding = numbers
        if padding and self.element_bytes == 1:
            raise ValueError('the copy engine cannot pad a descriptor of 8-bit floats with NaN; use "zero"')
        shape, strides = sizes[: len(self.box)], sizes[len(self.box) : -1]
        return Tensor(address, shape[::-1], [x * self.element_bytes for x in strides[::-1]], bool(padding))


def map_parameters(descriptors: Sequence[Mapping[str, Any] | None] | None) -> list[MapParameter]:
    """From a kernel's `tensordesc_meta`, where None stands for a descriptor that is passed as its numbers."""
    return [
        MapParameter(
            x["parameter"],
            x["elem_type"],
            x["swizzle"],
            x["elem_size"],
            (*x["block_size"][::-1],),
            with_address=x.get("with_address", False),
        )
        for x in descriptors or ()
        if x
    ]
