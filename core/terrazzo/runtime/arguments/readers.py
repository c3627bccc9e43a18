"""Reading one argument of a launch: what the kernel is specialised on, and the numbers that it is given.

A reader appends the argument's numbers to a list and returns its part of the specialisation key: a `Spec`
for a run-time value, text for a constant, or `(class, *parts)` for a tuple.
"""

from __future__ import annotations

import functools
import math
import numbers
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from terrazzo.host.cpython import array_address
from terrazzo.language.core import constexpr
from terrazzo.language.function import SourceFunction
from terrazzo.runtime.arguments.constants import constant_key
from terrazzo.runtime.arguments.descriptor import TensorDescriptor
from terrazzo.runtime.arguments.paths import Path, like_tuple
from terrazzo.runtime.arguments.tensors import (
    element_bytes,
    element_name,
    is_array_type,
    is_plain_torch_type,
    location_of,
    view_of,
)
from terrazzo.runtime.arguments.views import HOST, Location

#: Pointers and integers are specialised on being a multiple of this.
ALIGNMENT = 16
#: A descriptor with a stride of so many bytes or more is irregular.
REGULAR_STRIDE_BYTES = 2**40

Reader = Callable[[Any, list[Any]], Any]

#: From these magnitudes on, a float rounds to infinity.
_OVERFLOW = {"fp16": 65520.0, "bf16": 2.0**128 - 2.0**119, "fp32": 2.0**128 - 2.0**103, "fp64": math.inf}


@dataclass(frozen=True, eq=False)
class Spec:
    """All that matters about a run-time argument but its value. `spec` makes each one once."""

    type: str
    divisible: bool = False
    location: Location | None = None
    read_only: bool = False
    #: The tensor's own element type, which an annotation may override.
    element: str | None = None
    #: An annotated integer keeps its type when it is 1, but has a kernel of its own.
    is_one: bool = False
    #: A descriptor that a copy engine such as TMA would refuse. Its kernel is told of less alignment, and so
    #: uses plain loads and stores.
    is_irregular: bool = False
    #: How many numbers the kernel is given for it. Only a descriptor has more than one.
    width: int = 1


spec = functools.cache(Spec)
_BOOL = spec("u1")


class Readers(dict[type, Reader]):
    """The readers for one kind of parameter, by the class of the argument.

    `annotation` is empty, "const", "int", or a type as signatures write it.
    """

    def __init__(self, annotation: str, specialize: bool, align: bool) -> None:
        self.annotation = annotation
        self.specialize = specialize
        self.align = specialize and align
        self._pointer = functools.cache(self._pointer_specs)

    def __missing__(self, kind: type) -> Reader:
        self[kind] = reader = self._choose(kind)
        return reader

    def _choose(self, kind: type) -> Reader:
        annotation, numpy = self.annotation, sys.modules.get("numpy")
        is_bool = kind is bool or (numpy is not None and kind is numpy.bool_)
        is_integer = issubclass(kind, numbers.Integral)
        if annotation.startswith("*") and (kind is type(None) or is_integer):
            return self._address_reader()
        if kind is type(None) or issubclass(kind, constexpr | SourceFunction):
            return lambda value, values: constant_key(value)
        if issubclass(kind, TensorDescriptor):
            return _read_descriptor
        if issubclass(kind, tuple):
            return _read_tuple
        if annotation == "u1" or (is_bool and annotation in ("", "const")):
            return _read_bool
        if annotation in _OVERFLOW:
            return _float_reader(annotation)
        if annotation == "int" or (is_integer and annotation in ("", "const")):
            return self._integer_reader()
        if annotation[:1] in ("i", "u"):
            return self._sized_integer_reader()
        if issubclass(kind, numbers.Real) and not annotation.startswith("*"):
            return _float_reader("fp32")
        if is_plain_torch_type(kind):
            return self._torch_reader(kind)
        return self._numpy_reader() if is_array_type(kind) else self._read_view

    def _pair(self, type: str, **facts: Any) -> tuple[Spec, Spec]:
        """The spec of a value that is not a multiple of `ALIGNMENT`, and of one that is."""
        return spec(type, False, **facts), spec(type, self.align, **facts)

    def _integer_reader(self) -> Reader:
        i32, i64, u64 = map(self._pair, ("i32", "i64", "u64"))
        one = spec("i32", is_one=self.specialize) if self.annotation == "int" else i32[0]
        one_is_constant = self.specialize and self.annotation != "int"

        def read(value: Any, values: list[Any]) -> Any:
            if type(value) is not int:
                value = operator.index(value)
            if value == 1 and one_is_constant:
                return "1"
            values.append(value)
            if -0x8000_0000 <= value <= 0x7FFF_FFFF:
                return one if value == 1 else i32[not value % ALIGNMENT]
            if -(2**63) <= value < 2**64:
                return (i64 if value < 2**63 else u64)[not value % ALIGNMENT]
            raise OverflowError(f"{value} does not fit in 64 bits")

        return read

    def _sized_integer_reader(self) -> Reader:
        name, bits = self.annotation, int(self.annotation[1:])
        pair = self._pair(name)
        one = spec(name, is_one=True) if self.specialize else pair[0]
        lowest = -(1 << bits - 1) if name[0] == "i" else 0
        end = lowest + (1 << bits)

        def read(value: Any, values: list[Any]) -> Spec:
            if type(value) is not int:
                value = operator.index(value)
            if not lowest <= value < end:
                # Either reading of the bits will do: seeds and masks come as both.
                if not -(1 << bits - 1) <= value < 1 << bits:
                    raise OverflowError(f"{value} does not fit in {name}")
                value = (value - lowest) % (1 << bits) + lowest
            values.append(value)
            return one if value == 1 else pair[not value % ALIGNMENT]

        return read

    def _pointer_specs(self, dtype: Any, device: Any, read_only: bool) -> tuple[Spec, Spec]:
        element = element_name(dtype)
        inferred = f"*k{element}" if self.annotation == "const" else f"*{element}"
        location = device if device is None or isinstance(device, tuple) else location_of(device)
        type = self.annotation if self.annotation.startswith("*") else inferred
        return self._pair(type, location=location, read_only=read_only, element=element)

    def _address_reader(self) -> Reader:
        pair = self._pair(self.annotation)

        def read(address: Any, values: list[Any]) -> Spec:
            address = int(address or 0)
            if not 0 <= address < 2**64:
                raise OverflowError(f"{address} is not an address")
            values.append(address)
            return pair[not address % ALIGNMENT]

        return read

    def _torch_reader(self, kind: type) -> Reader:
        pointer, is_negated = self._pointer, getattr(kind, "is_neg", lambda tensor: False)
        on_host: dict[Any, tuple[Spec, Spec]] = {}

        def read(tensor: Any, values: list[Any]) -> Spec:
            address = tensor.data_ptr()
            if not address or is_negated(tensor):
                return self._read_view(tensor, values)
            values.append(address)
            if not tensor.is_cpu:
                pair = pointer(tensor.dtype, tensor.device, False)
            elif (pair := on_host.get(tensor.dtype)) is None:  # type: ignore[assignment]
                pair = on_host[tensor.dtype] = pointer(tensor.dtype, HOST, False)
            return pair[not address % ALIGNMENT]

        return read

    def _numpy_reader(self) -> Reader:
        pointer = self._pointer

        def read(array: Any, values: list[Any]) -> Spec:
            address = array_address(array)
            values.append(address)
            return pointer(array.dtype, HOST, not array.flags.writeable)[not address % ALIGNMENT]

        return read

    def _read_view(self, tensor: Any, values: list[Any]) -> Spec:
        view = view_of(tensor)
        values.append(view.address)
        pair = self._pointer(element_name(view.dtype), view.location, view.read_only)
        return pair[not view.address % ALIGNMENT]


@functools.cache
def readers(annotation: str = "", specialize: bool = True, align: bool = True) -> Readers:
    return Readers(annotation, specialize, align)


def _read_bool(value: Any, values: list[Any]) -> Spec:
    if not isinstance(value, int) and not hasattr(value, "__float__"):
        raise TypeError(f"expected a bool, not a {type(value).__name__}")
    values.append(bool(value))
    return _BOOL


def _float_reader(name: str) -> Reader:
    only, overflow = spec(name), _OVERFLOW[name]

    def read(value: Any, values: list[Any]) -> Spec:
        if type(value) is not float:
            value = math.ldexp(value, 0)  # `float` would read text too
        values.append(value if -overflow < value < overflow else value * math.inf)
        return only

    return read


def _read_tuple(items: tuple[Any, ...], values: list[Any]) -> tuple[Any, ...]:
    table = readers()
    return (type(items), *[table[type(item)](item, values) for item in items])


def _read_descriptor(descriptor: TensorDescriptor, values: list[Any]) -> Spec:
    view, start = view_of(descriptor.base), len(values)
    values += [view.address, *map(int, descriptor.shape), *map(int, descriptor.strides)]
    values.append(descriptor.padding == "nan")
    block = ",".join([str(int(size)) for size in descriptor.block_shape])
    element = element_name(view.dtype)
    strides_fit = (
        min(descriptor.strides) >= 0
        and max(descriptor.strides) * element_bytes(element) < REGULAR_STRIDE_BYTES
    )
    is_irregular = not strides_fit or (descriptor.padding == "nan" and element.startswith("fp8"))
    facts = {"is_irregular": is_irregular, "width": len(values) - start}
    return spec(f"tensordesc<{element}[{block}]>", False, view.location, view.read_only, **facts)


def flat_parts(parts: Sequence[Any], at: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The part of each argument that is not a tuple, in order, with the argument's path."""
    for index, part in enumerate(parts):
        if isinstance(part, tuple):
            yield from flat_parts(part[1:], (*at, index))
        else:
            yield (*at, index), part


def signature_of(part: Any) -> Any:
    """The entry in a signature for a part of the key."""
    if isinstance(part, tuple):
        return like_tuple(part[0], [signature_of(item) for item in part[1:]])
    return part.type if isinstance(part, Spec) else "constexpr"


def mangle_type(arg: Any, specialize: bool = False) -> Any:
    """The type that a signature gives to `arg`, such as `*fp32`."""
    return signature_of(readers("", specialize)[type(arg)](arg, []))
