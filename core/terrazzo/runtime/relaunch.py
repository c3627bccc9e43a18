"""Fitting arguments to a kernel that is compiled already, whose signature decides how they are read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from terrazzo.runtime.arguments import Path, Readers, Spec, readers
from terrazzo.runtime.constants import constant_key
from terrazzo.runtime.driver import Device
from terrazzo.runtime.placement import Placement, argument_name
from terrazzo.runtime.sources import Source, walk_types
from terrazzo.runtime.tensors import SIGNATURE_NAMES, element_bytes


class Relauncher:
    """Callers pass every argument, or leave out the constexpr parameters, or leave out all constants."""

    def __init__(self, src: Source, default_device: Device | None) -> None:
        self._name, self._names, self._constants = src.name, src.arg_names, src.constants
        self._default_device = default_device
        types = src.types()
        self._types = {path: _canonical(type) for path, type in walk_types(types) if type != "constexpr"}
        self._tables = [(path[0], path[1:], leaf_readers(type)) for path, type in self._types.items()]
        self._divisibility = src.divisibility()
        declared = getattr(getattr(src, "fn", None), "constexprs", ())
        everything = range(len(types))
        unspecialized = [index for index in everything if types[index] != "constexpr"]
        undeclared = [index for index in everything if index not in declared or index in unspecialized]
        #: The parameters that a list of arguments stands for, by its length.
        self._forms = {len(form): form for form in (unspecialized, undeclared, everything)}
        #: The values that the kernel was specialised on although its author did not ask for it.
        self._assumed = [(path, value) for path, value in src.constants.items() if path[0] not in declared]
        self._placements: dict[tuple[Any, ...], Placement] = {}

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
                given = follow(args, path)
                if given is not value and (
                    hasattr(given, "dtype") or constant_key(given) != constant_key(value)
                ):
                    raise self._misfit(path, f"the value {value!r}")
        key = tuple(parts)
        if key not in self._placements:
            self._placements[key] = self._place(args, parts[1:], checked)
        return self._placements[key], values, args

    def _complete(self, args: Sequence[Any]) -> list[Any]:
        if len(args) not in self._forms:
            counts = " or ".join(map(str, sorted(self._forms)))
            raise TypeError(f"the compiled kernel {self._name} takes {counts} arguments, not {len(args)}")
        given = dict(zip(self._forms[len(args)], args, strict=True))
        return [given[i] if i in given else self._constants[i,] for i in range(len(self._names))]

    def _place(self, args: Sequence[Any], parts: Sequence[Any], checked: bool) -> Placement:
        for (path, type), part in zip(self._types.items(), parts, strict=True):
            if not isinstance(part, Spec) or part.type != type:
                raise self._misfit(path, f"the type {type}")
            if checked and part.element and not _can_hold(part.element, type.lstrip("*k")):
                raise self._misfit(path, f"the type {type}, not *{part.element}")
            if (
                checked
                and self._divisibility.get(path, 1) % 16 == 0
                and not (part.divisible or type[0] in "fbt")
            ):
                raise self._misfit(path, "an aligned address" if type[0] == "*" else "a multiple of 16")
        names = [argument_name(self._names, path) for path in self._types]
        flat = [follow(args, path) for path in self._types]
        placement = Placement(self._name, names, flat, parts, interpret=self._default_device is None)
        placement.device = placement.device or self._default_device
        return placement

    def _misfit(self, path: Path, what: str) -> ValueError:
        return ValueError(
            f"argument {argument_name(self._names, path)!r} of {self._name} does not fit: "
            f"it was compiled for {what}. Launch the @jit function, or use `do_not_specialize`"
        )


def leaf_readers(type: str) -> Readers:
    """The readers that take any fitting argument as this type of a signature."""
    return readers("" if type.startswith("tensordesc") else _canonical(type))


def follow(argument: Any, path: Path) -> Any:
    for index in path:
        argument = argument[index]
    return argument


def _canonical(type: str) -> str:
    element = type.lstrip("*k")
    return type.removesuffix(element) + SIGNATURE_NAMES.get(element, element).replace(" ", "")


def _can_hold(given: str, wanted: str) -> bool:
    """Integers of the right width may stand for anything, as the raw bits."""
    same_width = wanted in SIGNATURE_NAMES and element_bytes(given) == element_bytes(wanted)
    return given == wanted or (same_width and (given[0] in "iu" or element_bytes(given) == 1))
