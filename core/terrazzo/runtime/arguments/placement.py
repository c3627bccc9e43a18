"""Where a launch runs, as its tensors decide, and what about them could forbid it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from terrazzo.plugin import Grid
from terrazzo.runtime.arguments.descriptor import TensorDescriptor
from terrazzo.runtime.arguments.paths import Path, argument_name, follow
from terrazzo.runtime.arguments.readers import Spec, flat_parts
from terrazzo.runtime.arguments.tensors import view_of
from terrazzo.runtime.arguments.views import HOST, NOWHERE, Location
from terrazzo.runtime.driver import Device, device_at, device_holding


def slots(parts: Sequence[Any]) -> Iterator[tuple[int, Path, Spec]]:
    """Each run-time argument of a launch, with the position of its first number among the flat values."""
    position = 0
    for path, part in flat_parts(parts):
        if isinstance(part, Spec):
            yield position, path, part
            position += part.width


class Placement:
    """Follows from a launch's key. `device` is None if no tensor names one, and for the interpreter."""

    def __init__(self, kernel: str, names: Sequence[str], parts: Sequence[Any], interpret: bool) -> None:
        self._slots = [(at, path, spec, argument_name(names, path)) for at, path, spec in slots(parts)]
        located: dict[Location, str] = {}
        #: The names of read-only arguments, by their positions among the flat values.
        self._read_only: dict[int, str] = {}
        #: Likewise, the tensors that are on the host or do not say where they are.
        self._unplaced: dict[int, str] = {}
        for position, _, spec, name in self._slots:
            if spec.location:
                located.setdefault(spec.location, name)
            if spec.location == HOST or (spec.element and not spec.location):
                self._unplaced[position] = name
            if spec.read_only:
                self._read_only[position] = name
        self._without_memory = located.pop(NOWHERE, None)
        if not interpret and len(located) > 1:
            located = _one_for_each_device(located)
        if not interpret and HOST in located and len(located) == 2:
            (other,) = located.keys() - {HOST}
            if _reaches_host_memory(other):  # it may be pinned, which only its address can tell
                del located[HOST]

        places = [f"{name!r} is on {kind}" + f":{i}" * (kind != "cpu") for (kind, i), name in located.items()]
        if len(located) > 1:
            raise ValueError(f"the tensors of {kernel} must be on one device, but {' and '.join(places)}")
        if interpret and located.keys() - {HOST}:
            raise ValueError(f"the interpreter runs {kernel} on the host's memory, but {places[0]}")
        self.settle_on(device_holding(*next(iter(located))) if located and not interpret else None)

    def settle_on(self, device: Device | None) -> None:
        self.device = device
        self._maps_addresses = bool(self._unplaced and device and device.driver.reaches_host_memory)
        #: Whether `check` has anything to do.
        self.is_doubtful = bool(self._read_only or self._without_memory or self._maps_addresses)

    def bounds(self, arguments: Sequence[Any]) -> dict[str, list[Any]]:
        """For launchers that check accesses: the argument behind each flat value, and its memory if known."""
        names, extents = [], []
        for _, path, spec, name in self._slots:
            argument = follow(arguments, path)
            tensor = argument.base if isinstance(argument, TensorDescriptor) else argument
            is_tensor = spec.element or tensor is not argument
            names += [name] * spec.width
            extents += [view_of(tensor).extent if is_tensor else None, *[None] * (spec.width - 1)]
        return {"names": names, "extents": extents}

    def check(self, kernel: str, written: Sequence[int], grid: Grid, values: list[Any]) -> None:
        """Refuse a launch that cannot be right, and put the device's addresses for the host's in `values`."""
        if 0 in grid:
            return
        if self._without_memory:
            raise ValueError(
                f"argument {self._without_memory!r} of {kernel} has no memory, so only `warmup` can take it"
            )
        for position in written:
            if position in self._read_only:
                name = self._read_only[position]
                raise ValueError(f"argument {name!r} of {kernel} is read-only, and the kernel writes to it")
        if self._maps_addresses and self.device:
            for position, name in self._unplaced.items():
                given = values[position]
                mapped = given and self.device.driver.device_address(given, self.device.index)
                if mapped is None:
                    raise ValueError(
                        f"argument {name!r} of {kernel} is in the host's memory (cpu tensor?), which the "
                        "device cannot reach; move it to the device, or pin it"
                    )
                if mapped != given:
                    values[position] = mapped


def _one_for_each_device(located: dict[Location, str]) -> dict[Location, str]:
    """torch and DLPack have different names for one device."""
    firsts: dict[Device | Location, Location] = {}
    for location in located:
        firsts.setdefault(device_at(location) or location, location)
    return {location: located[location] for location in firsts.values()}


def _reaches_host_memory(location: Location) -> bool:
    device = device_at(location)
    return device is not None and device.driver.reaches_host_memory
