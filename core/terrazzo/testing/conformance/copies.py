"""Launching on a device with arguments that are in the host's memory."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from terrazzo.host.memory import bytes_at
from terrazzo.plugin import Driver
from terrazzo.runtime.arguments.descriptor import TensorDescriptor
from terrazzo.runtime.arguments.readers import ALIGNMENT
from terrazzo.runtime.arguments.tensors import TensorWrapper, is_tensor_type, view_of
from terrazzo.runtime.arguments.views import HOST, View


class _DeviceCopy:
    """Stands for an array whose bytes are at `address` on `device`."""

    def __init__(self, view: View, address: int, device: str) -> None:
        self.dtype, self.shape, self.device = view.dtype, view.shape, device
        self._view, self._address = view, address

    def data_ptr(self) -> int:
        return self._address

    def element_size(self) -> int:
        return self._view.item_bytes

    def stride(self) -> list[int]:
        return [stride // self._view.item_bytes for stride in self._view.strides]


def run_on_copies(
    driver: Driver, device_type: str, run: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call `run` with each array copied to the device. Overlap and alignment are kept."""
    index, extents = driver.get_current_device(), []
    # For each stretch of the host's memory: its bounds, its bytes in transit, and the distance to its copy.
    copies: list[tuple[int, int, bytearray, int]] = []

    def note(array: Any) -> Any:
        extents.append(_extent(array))
        return array

    def moved(array: Any) -> _DeviceCopy:
        view = view_of(array)
        shift = next(shift for first, _, _, shift in reversed(copies) if first <= _extent(array)[0])
        return _DeviceCopy(view, view.address + shift, f"{device_type}:{index}")

    _map_arrays(note, (*args, *kwargs.values()))
    with contextlib.ExitStack() as stack:
        for first, end in _merged(extents):
            # The copy ends with a spare byte, so that even an empty array has an address.
            staged = bytearray(first % ALIGNMENT) + bytes_at(first, end - first).tobytes() + b"\0"
            address = stack.enter_context(driver.device_copy(memoryview(staged), index))
            copies.append((first, end, staged, address + first % ALIGNMENT - first))
        result = run(*_map_arrays(moved, args), **{name: _map_arrays(moved, x) for name, x in kwargs.items()})
        driver.synchronize()
    for first, end, staged, _ in copies:
        host, content = bytes_at(first, end - first), staged[first % ALIGNMENT : -1]
        if host.tobytes() != content:  # the host's array may be read-only
            host[:] = memoryview(content)
    return result


def _extent(array: Any) -> tuple[int, int]:
    extent = view_of(array).extent
    assert extent is not None
    return extent


def _merged(extents: list[tuple[int, int]]) -> list[list[int]]:
    spans: list[list[int]] = []
    for first, end in sorted(extents):
        if spans and first < spans[-1][1]:
            spans[-1][1] = max(end, spans[-1][1])
        else:
            spans.append([first, end])
    return spans


def _map_arrays(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, TensorDescriptor):
        return TensorDescriptor(**vars(value) | {"base": function(value.base)})
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [_map_arrays(function, item) for item in value])
    if isinstance(value, TensorWrapper) or is_tensor_type(type(value)):
        return function(value) if view_of(value).location == HOST else value
    return value
