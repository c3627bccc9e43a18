"""A kernel's parameters are scalars. Each says which argument it comes from, and which part of it it is."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple


@dataclass(frozen=True)
class Parameter:
    name: str
    #: What the value is known to be a multiple of: bytes, for a pointer.
    divisibility: int = 1
    #: The Python parameter that it comes from. That is `name`, except within a tuple or a descriptor.
    argument: str = ""
    #: Within a tensor descriptor made on the host: "base", "shape", "stride" or "pads_with_nan".
    part: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "argument", self.argument or self.name)


class DescriptorPositions(NamedTuple):
    """Where the parts of a host's tensor descriptor stand among a kernel's parameters.

    With `base` 3 and `rank` 2, the shape is at 4 and 5, the strides at 6 and 7, and `pads_with_nan` at 8.
    """

    base: int
    rank: int

    @property
    def shape(self) -> range:
        return range(self.base + 1, self.base + 1 + self.rank)

    @property
    def strides(self) -> range:
        return range(self.shape.stop, self.shape.stop + self.rank)

    @property
    def pads_with_nan(self) -> int:
        return self.strides.stop

    @property
    def span(self) -> slice:
        return slice(self.base, self.pads_with_nan + 1)

    @property
    def parts(self) -> list[str]:
        """The `part` of each parameter in `span`."""
        return ["base", *["shape"] * self.rank, *["stride"] * self.rank, "pads_with_nan"]

    def names(self, descriptor: str) -> list[str]:
        """The `name` of each parameter in `span`."""
        per_axis = [f"{part}.{axis}" for part in ("shape", "stride") for axis in range(self.rank)]
        return [f"{descriptor}.{suffix}" for suffix in ("base", *per_axis, "pads_with_nan")]


def find_descriptors(parameters: Sequence[Parameter]) -> list[DescriptorPositions]:
    found = []
    for base in (k for k, parameter in enumerate(parameters) if parameter.part == "base"):
        rank = 0
        while base + 1 + rank < len(parameters) and parameters[base + 1 + rank].part == "shape":
            rank += 1
        found.append(DescriptorPositions(base, rank))
    return found


def structured_by_name(parameters: Sequence[Parameter]) -> list[Parameter]:
    """Version 1 of the text form has only names, such as `pair.0` and `a.stride.1`."""
    names = [parameter.name for parameter in parameters]
    parts: list[str | None] = [None] * len(names)
    for position, name in enumerate(names):
        if last_stride := re.fullmatch(r"(.+)\.stride\.([0-9]{1,2})", name):
            descriptor, rank = last_stride[1], int(last_stride[2]) + 1
            positions = DescriptorPositions(position - 2 * rank, rank)
            if names[positions.span] == positions.names(descriptor):
                parts[positions.span] = positions.parts
    return [
        replace(parameter, argument=parameter.name.partition(".")[0], part=part)
        for parameter, part in zip(parameters, parts, strict=True)
    ]
