"""The members that Triton's drivers have for torch's sake, which `terrazzo` adds to every `Driver`."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

#: Programs work out a kernel's occupancy from these, whatever the device, and must get at least one program.
_ROOMY_DEVICE = {"max_shared_mem": 1 << 30, "max_num_regs": 1 << 16, "warpSize": 1}


class Utils:
    """`driver.utils`, where Triton's users look for a GPU's properties."""

    def __init__(self, driver: Any) -> None:
        self._driver = driver

    def get_device_properties(self, device: int) -> dict[str, Any]:
        return _ROOMY_DEVICE | self._driver.get_device_properties(device)


def get_active_torch_device(self: Any) -> Any:
    import torch

    return torch.device(self.device_type, None if self.device_type == "cpu" else self.get_current_device())


def get_device_interface(self: Any) -> Any:
    """torch's module for the device, such as `torch.cpu`."""
    return getattr(import_module("torch"), self.get_active_torch_device().type)


def set_current_device(self: Any, device: int) -> None:
    self.get_device_interface().set_device(device)


def get_benchmarker(self: Any) -> Callable[..., Any]:
    return import_module("terrazzo.testing").do_bench


def add_members(interfaces: ModuleType) -> None:
    interfaces.Driver.utils = property(Utils)
    for method in (get_active_torch_device, get_device_interface, set_current_device, get_benchmarker):
        setattr(interfaces.Driver, method.__name__, method)
