"""Shapes and strides: broadcasting, the memory format of a result, and the fewest axes that cover a call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from terrazzo._ufunc.elements import Element

Sizes = tuple[int, ...]


class Layout(NamedTuple):
    """A tensor without its address. Strides count elements."""

    element: Element
    shape: Sizes
    strides: Sizes

    def broadcast_strides(self, shape: Sizes) -> Sizes:
        own = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return (0,) * (len(shape) - len(own)) + tuple(own)


def broadcast_shape(name: str, layouts: Sequence[Layout]) -> Sizes:
    shape = [1] * max((len(layout.shape) for layout in layouts), default=0)
    for layout in layouts:
        for axis, size in enumerate(layout.shape, len(shape) - len(layout.shape)):
            if shape[axis] == 1:
                shape[axis] = size
            elif size != 1 and size != shape[axis]:
                shapes = " and ".join(str(tuple(layout.shape)) for layout in layouts)
                raise ShapeError(f"{name} cannot broadcast the shapes {shapes} to a common one")
    return tuple(shape)


class ShapeError(ValueError, RuntimeError):
    """For operands or an `out` that do not fit. NumPy's users catch the first, and torch's the second."""


def axis_order(shape: Sizes, layouts: Sequence[Layout], first_decides: bool) -> list[int]:
    """The axes from the one that moves fastest in memory. One that is broadcast has no say.

    Where operands disagree, torch follows the first, and NumPy keeps C's order.
    """
    strides = [layout.broadcast_strides(shape) for layout in layouts]

    def is_faster(axis: int, other: int) -> bool | None:
        votes = [abs(each[axis]) < abs(each[other]) for each in strides if each[axis] and each[other]]
        return (bool(votes[0]) if first_decides else all(votes)) if votes else None

    order: list[int] = []
    for axis in reversed(range(len(shape))):
        place = len(order)
        for position in reversed(range(len(order))):
            verdict = is_faster(axis, order[position])
            if verdict:
                place = position
            elif verdict is not None:
                break
        order.insert(place, axis)
    return order


def dense_strides(shape: Sizes, order: Sequence[int]) -> Sizes:
    strides, step = [0] * len(shape), 1
    for axis in order:
        strides[axis] = step
        step = step * (shape[axis] or 1)
    return tuple(strides)


class Axis(NamedTuple):
    """One loop of a kernel, with the stride of each tensor."""

    size: int
    strides: Sizes


def collapse(shape: Sizes, layouts: Sequence[Layout], order: Sequence[int]) -> list[Axis]:
    """At least one axis, the fastest first. Two merge if every tensor steps through them as through one."""
    strides = [layout.broadcast_strides(shape) for layout in layouts]
    axes: list[Axis] = []
    for axis in order:
        if shape[axis] == 1:
            continue
        steps = tuple(each[axis] for each in strides)
        if axes and steps == tuple(stride * axes[-1].size for stride in axes[-1].strides):
            axes[-1] = Axis(axes[-1].size * shape[axis], axes[-1].strides)
        else:
            axes.append(Axis(shape[axis], steps))
    return axes or [Axis(1, (1,) * len(layouts))]
