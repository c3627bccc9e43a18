"""Fitting arguments to a kernel that is compiled already, whose signature decides how they are read."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

from terrazzo.runtime.arguments import Path, Readers, Spec, readers, views
from terrazzo.runtime.constants import constant_key
from terrazzo.runtime.driver import Device
from terrazzo.runtime.placement import Placement, argument_name
from terrazzo.runtime.sources import Source, walk_types
from terrazzo.runtime.tensors import SIGNATURE_NAMES, element_bytes, is_tensor_type


class Relauncher:
    """Callers pass every argument, or leave out the constexpr parameters, or leave out all constants."""

    def __init__(self, src: Source, default_device: Device | None) -> None:
        self._name, self._names = src.name, src.arg_names
        self._default_device = default_device
        types = src.types()
        self._types = {path: canonical_type(type) for path, type in walk_types(types) if type != "constexpr"}
        self._tables = [(path[0], path[1:], leaf_readers(type)) for path, type in self._types.items()]
        self._divisibility = src.divisibility()
        declared = getattr(getattr(src, "fn", None), "constexprs", ())
        everything = range(len(types))
        unspecialized = [index for index in everything if types[index] != "constexpr"]
        undeclared = [index for index in everything if index not in declared or index in unspecialized]
        #: The constants that a list of arguments leaves out, with their positions, by its length.
        self._omitted = {
            len(given): [(index, src.constants[index,]) for index in everything if index not in given]
            for given in (unspecialized, undeclared, everything)
        }
        #: The values that the kernel was specialised on although its author did not ask for it.
        self._assumed = [(path, value) for path, value in src.constants.items() if path[0] not in declared]
        self._placements: dict[tuple[Any, ...], Placement] = {}
        #: The position among the flat values of each that must be a multiple, its divisor, and its path.
        self._multiples: list[tuple[int, int, Path]] = []

    def bind(self, args: Sequence[Any], checked: bool) -> tuple[Placement, list[Any], Sequence[Any]]:
        """The placement, the flat values, and an argument for each parameter."""
        if len(args) != len(self._names):
            args = self._complete(args)
        values: list[Any] = []
        parts = [checked]
        try:
            for index, inner, table in self._tables:
                argument = follow(args[index], inner) if inner else args[index]
                parts.append(table[type(argument)](argument, values))
        except (TypeError, ValueError, OverflowError, LookupError) as error:
            raise TypeError(f"argument {self._names[index]!r} of {self._name}: {error}") from None
        if checked:
            for path, value in self._assumed:
                if not _is_same(follow(args, path), value):
                    raise self._misfit(path, f"the value {value!r}")
        key = tuple(parts)
        if key not in self._placements:
            self._placements[key] = self._place(args, parts[1:], checked)
        for position, divisor, path in self._multiples if checked else ():
            if values[position] % divisor:
                is_pointer = self._types[path][0] == "*"
                what = f"an address aligned to {divisor} bytes" if is_pointer else f"a multiple of {divisor}"
                raise self._misfit(path, what)
        return self._placements[key], values, args

    def _complete(self, args: Sequence[Any]) -> list[Any]:
        if len(args) not in self._omitted:
            counts = " or ".join(map(str, sorted(self._omitted)))
            raise TypeError(f"the compiled kernel {self._name} takes {counts} arguments, not {len(args)}")
        complete = list(args)
        for index, value in self._omitted[len(args)]:
            complete.insert(index, value)
        return complete

    def _place(self, args: Sequence[Any], parts: Sequence[Any], checked: bool) -> Placement:
        for (path, type), part in zip(self._types.items(), parts, strict=True):
            if not isinstance(part, Spec) or part.type != type:
                raise self._misfit(path, f"the type {type}")
            if checked and part.element and not _can_hold(part.element, type.lstrip("*k")):
                raise self._misfit(path, f"the type {type}, not *{part.element}")
        names = [argument_name(self._names, path) for path in self._types]
        flat = [follow(args, path) for path in self._types]
        multiples, position = [], 0
        for (path, type), argument, part in zip(self._types.items(), flat, parts, strict=True):
            if (divisor := self._divisibility.get(path, 1)) > 1 and type[0] in "*iu" and type != "u1":
                multiples.append((position, divisor, path))
            position += len(views(argument, part))
        self._multiples = multiples
        placement = Placement(self._name, names, flat, parts, interpret=self._default_device is None)
        placement.settle_on(placement.device or self._default_device)
        return placement

    def _misfit(self, path: Path, what: str) -> ValueError:
        return ValueError(
            f"argument {argument_name(self._names, path)!r} of {self._name} does not fit: "
            f"it was compiled for {what}. Launch the @jit function, or use `do_not_specialize`"
        )


def named_extents(src: Source, args: Sequence[Any]) -> tuple[list[str], list[tuple[int, int] | None]]:
    """For each flat value, the argument that it belongs to, and the memory that it may reach."""
    names, extents = [], []
    for path, type_name in walk_types(src.types()):
        if type_name != "constexpr":
            argument = follow(args, path)
            for view in views(argument, leaf_readers(type_name)[type(argument)](argument, [])):
                names.append(argument_name(src.arg_names, path))
                extents.append(view.extent if view else None)
    return names, extents


def leaf_readers(type: str) -> Readers:
    """The readers that take any fitting argument as this type of a signature."""
    return readers("" if type.startswith("tensordesc") else canonical_type(type))


def follow(argument: Any, path: Path) -> Any:
    for index in path:
        argument = argument[index]
    return argument


def _is_same(given: Any, constant: Any) -> bool:
    if given is constant or (type(constant) is int and isinstance(given, numbers.Integral)):
        return given is constant or given == constant
    return not is_tensor_type(type(given)) and constant_key(given) == constant_key(constant)


def canonical_type(type: str) -> str:
    element = type.lstrip("*k")
    return type.removesuffix(element) + SIGNATURE_NAMES.get(element, element).replace(" ", "")


def _can_hold(given: str, wanted: str) -> bool:
    """Integers of the right width may stand for anything, as the raw bits."""
    same_width = wanted in SIGNATURE_NAMES and element_bytes(given) == element_bytes(wanted)
    return given == wanted or (same_width and (given[0] in "iu" or element_bytes(given) == 1))
