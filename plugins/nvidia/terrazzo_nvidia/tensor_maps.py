"""The tensor maps that a kernel takes as parameters, for the driver and the simulator to encode."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from terrazzo.ir import DescriptorPositions

MAP_BYTES = 128
#: What a tensor's address, its strides and the start of a box's rows are multiples of, in bytes.
ALIGNMENT = 16
#: A map's strides are below this many bytes.
STRIDE_LIMIT = 1 << 40
#: The most arguments in a `Formula`.
MOST_FACTORS = 3
#: A kernel's metadata lists its maps under these. None stands for a descriptor that is passed as its numbers.
MAP_KEYS = "tensordesc_meta", "derived_maps"


def put_map(arguments: list[Any], positions: DescriptorPositions, map: object, with_address: bool) -> None:
    """Turn what a launch gives for a descriptor into what the kernel takes, with None for what is not passed.

    As in Triton, the map takes the place of the base, and holds the padding. `with_address` passes the base
    too, in place of the last stride, which is always 1.
    """
    if with_address:
        arguments[positions.strides[-1]] = arguments[positions.base]
    arguments[positions.base], arguments[positions.pads_with_nan] = map, None


class Formula(NamedTuple):
    """A constant times the launch's arguments at `positions`, wrapped round to a signed number of `bits`."""

    constant: int
    positions: Sequence[int]
    bits: int

    def of(self, arguments: Sequence[Any]) -> int:
        half = 1 << self.bits - 1
        return (self.constant * math.prod(int(arguments[k]) for k in self.positions) + half) % (
            2 * half
        ) - half


class Tensor(NamedTuple):
    """What a launch puts in a map. The innermost dimension is first, and it has no stride."""

    address: int
    shape: Sequence[int]
    stride_bytes: Sequence[int]
    pads_with_nan: bool

    def encodable(self) -> Tensor:
        """The nearest that a map can hold. A kernel reads no element through a map that this has changed."""
        strides = [x & STRIDE_LIMIT - ALIGNMENT for x in self.stride_bytes]
        address = self.address & -ALIGNMENT or ALIGNMENT
        return Tensor(address, [max(x, 1) for x in self.shape], strides, self.pads_with_nan)


class MapParameter(NamedTuple):
    """A tensor map that a kernel takes, with what the compiler has fixed of it."""

    #: The descriptor that it stands for. Without one it is *derived*, and follows the other parameters.
    positions: DescriptorPositions | None
    #: For the address, the sizes, the strides and whether it pads with NaN.
    formulas: tuple[Formula, ...]
    #: As `tensormap.replace` numbers them.
    element_type: int
    swizzle: int
    element_bytes: int
    #: Innermost first.
    box: tuple[int, ...]
    with_address: bool

    def numbers(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """The values of its formulas."""
        return arguments[self.positions.span] if self.positions else [x.of(arguments) for x in self.formulas]

    def tensor(self, numbers: Sequence[Any]) -> Tensor:
        address, *sizes, padding = numbers
        if padding and self.element_bytes == 1:
            raise ValueError('TMA cannot pad a descriptor of 8-bit floats with NaN; use "zero"')
        shape, strides = sizes[: len(self.box)], sizes[len(self.box) : -1]
        tensor = Tensor(address, shape[::-1], [x * self.element_bytes for x in strides[::-1]], bool(padding))
        return tensor if self.positions else tensor.encodable()


def map_parameters(metadata: Mapping[str, Any]) -> list[MapParameter]:
    return [_parameter(fields) for key in MAP_KEYS for fields in metadata.get(key) or () if fields]


def _parameter(fields: Mapping[str, Any]) -> MapParameter:
    positions, box = None, tuple(fields["block_size"][::-1])
    if "formulas" in fields:
        formulas = tuple(Formula(constant, tuple(at), bits) for constant, at, bits in fields["formulas"])
    else:
        positions = DescriptorPositions(fields["parameter"], len(box))
        formulas = tuple(Formula(1, (k,), 64) for k in range(positions.span.start, positions.span.stop))
    fixed = fields["elem_type"], fields["swizzle"], fields["elem_size"], box
    return MapParameter(positions, formulas, *fixed, with_address=fields.get("with_address", False))


def with_maps(
    arguments: Sequence[Any], parameters: Sequence[MapParameter], maps: Sequence[object]
) -> list[Any]:
    """What a kernel takes before its two hidden pointers, with None for each argument that is not passed."""
    taken = list(arguments)
    for parameter, map in zip(parameters, maps, strict=True):
        if parameter.positions:
            put_map(taken, parameter.positions, map, parameter.with_address)
        else:
            taken.append(map)
    return taken
