"""The members of Triton's drivers and back ends that only libraries use. `terrazzo` adds them to ours."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

#: For a device that has no such limits. Programs work out occupancy from them, and must get at least 1.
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


def get_empty_cache_for_benchmark(self: Any) -> Any:
    """A tensor for `clear_cache`, which is larger than a GPU's caches.

    A CPU's are not flushed, as in `do_bench`: that would take far longer than most kernels, and tuners
    count the flush in their first estimate of a kernel's time.
    """
    import torch

    size = 1 << 10 if self.device_type == "cpu" else 1 << 28
    return torch.empty(size, dtype=torch.int8, device=self.get_active_torch_device())


def clear_cache(self: Any, cache: Any) -> None:
    cache.zero_()


def get_int_specialization(arg: int, align: bool = False, **kwargs: Any) -> str:
    return "D" if align and arg % 16 == 0 else ""


def get_tensor_specialization(arg: Any, **kwargs: Any) -> str:
    return get_int_specialization(arg.data_ptr(), **kwargs)


def parse_attr(desc: str) -> list[list[Any]]:
    """The facts for `ASTSource` that a mark from the two functions above stands for."""
    return [["tt.divisibility", 16]] if "D" in desc else []


def add_members(interfaces: ModuleType) -> None:
    interfaces.Driver.utils = property(Utils)
    for_torch = get_active_torch_device, get_device_interface, set_current_device
    for method in (*for_torch, get_benchmarker, get_empty_cache_for_benchmark, clear_cache):
        setattr(interfaces.Driver, method.__name__, method)
    for function in (get_int_specialization, get_tensor_specialization, parse_attr):
        setattr(interfaces.Backend, function.__name__, staticmethod(function))  # type: ignore[arg-type]
