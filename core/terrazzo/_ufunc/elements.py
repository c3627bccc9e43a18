"""The dtypes of a ufunc's operands: those of the language, and complex numbers as pairs of floats."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from terrazzo.language import core as tl


@dataclass(frozen=True, eq=False, repr=False)
class Element:
    """`name` is torch's and NumPy's. An element is one or two values of the type `part`."""

    name: str
    kind: str
    part: tl.dtype
    parts: int = 1

    @property
    def bytes(self) -> int:
        return self.part.ir.bytes * self.parts

    @property
    def is_inexact(self) -> bool:
        return self.kind in ("floating", "complex")

    @property
    def computed(self) -> Element:
        """The type that a body is given for this one."""
        return FLOAT32 if self.part in (tl.float16, tl.bfloat16) else self

    def __repr__(self) -> str:
        return self.name


class Promotion(NamedTuple):
    #: The name of the operands' common dtype, which need not be one of `ELEMENTS`.
    common: str
    #: The float that integers turn into.
    floating: Element


_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_ALL = [
    Element("bool", "bool", tl.int1),
    *(Element(name, "integral", getattr(tl, name)) for name in _INTEGERS),
    *(Element(name, "floating", getattr(tl, name)) for name in ("float16", "bfloat16", "float32", "float64")),
    Element("complex64", "complex", tl.float32, 2),
    Element("complex128", "complex", tl.float64, 2),
]
ELEMENTS = {element.name: element for element in _ALL}
BOOL, FLOAT32, FLOAT64 = ELEMENTS["bool"], ELEMENTS["float32"], ELEMENTS["float64"]
_CLASSES = ("all", "floating", "integral", "bool", "complex")


@functools.cache
def name_of(dtype: Any) -> str:
    """torch's name for a dtype of torch, NumPy or the language, which need not be one of `ELEMENTS`."""
    if isinstance(dtype, tl.dtype):
        return next((element.name for element in _ALL if element.part == dtype), str(dtype))
    name = dtype.__name__ if isinstance(dtype, type) else getattr(dtype, "name", dtype)
    return str(name).removeprefix("torch.")


def element_of(dtype: Any) -> Element:
    if (name := name_of(dtype)) not in ELEMENTS:
        raise TypeError(f"a ufunc cannot use the dtype {name}; there are {listed(_ALL)}")
    return ELEMENTS[name]


def complex_of(part: tl.dtype) -> Element:
    return ELEMENTS["complex128" if part.is_fp64() else "complex64"]


def declared(dtypes: Any) -> frozenset[Element]:
    """The elements that a class's name, a dtype, or a list of those stands for."""
    if isinstance(dtypes, list | tuple | set | frozenset):
        return frozenset().union(*map(declared, dtypes))
    name = name_of(dtypes)
    found = frozenset(element for element in _ALL if name in ("all", element.kind, element.name))
    if not found:
        classes = ", ".join(map(repr, _CLASSES))
        raise ValueError(f"dtypes takes the classes {classes} and the dtypes {listed(_ALL)}, not {dtypes!r}")
    return found


def listed(elements: Iterable[Element]) -> str:
    return ", ".join(element.name for element in sorted(elements, key=_ALL.index))
