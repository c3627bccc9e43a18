"""To the program, and only to it, the CPU's driver says that it is a GPU's."""

from __future__ import annotations

import functools
from importlib import import_module
from types import ModuleType
from typing import Any

from terrazzo.compat._torch.cuda.callers import called_by_program

#: The GPU that the CPU passes for: it has bf16, and none of the features that later ones need assembly for.
_CAPABILITY = 80


def shown_driver() -> Any:
    """What answers for the GPU: the chip that is simulated or compiled for, or else the CPU's driver."""
    from terrazzo._survey.request import received
    from terrazzo.runtime.driver import SimulatorDriver, driver

    if isinstance(active := driver.active, SimulatorDriver):
        return active
    return next((chip for chip in received().chips if chip.is_gpu), active)


def shown_target() -> Any:
    from terrazzo.plugin import Target

    target = shown_driver().get_current_target()
    return Target("cuda", _CAPABILITY, 32) if target.backend == "cpu" else target


def disguise(drivers: ModuleType) -> None:
    config = drivers.DriverConfig
    true_driver, set_active = config.active.fget, config.set_active

    def active(self: Any) -> Any:
        return _Disguised(true_driver(self)) if called_by_program() else true_driver(self)

    config.active = property(active)
    config.set_active = lambda self, driver: set_active(self, getattr(driver, "_undisguised", driver))


def disguise_locations(tensors: ModuleType) -> None:
    """A program's own wrapper of a tensor repeats the device that the program was told."""
    location_of = tensors.location_of

    def true_location(device: object) -> Any:
        return location_of("cpu" if str(device).startswith("cuda") else device)

    vars(tensors)["location_of"] = true_location


def disguise_backends(module: ModuleType) -> None:
    """In `triton.backends.backends`, the program finds NVIDIA's driver active and no other."""
    backends = module.backends
    if host := backends.get("cpu"):
        backends.setdefault("nvidia", host)
        backends.update({name: _Entry(entry, name == "nvidia") for name, entry in backends.items()})


class _Entry:
    def __init__(self, entry: Any, is_active: bool) -> None:
        self._entry, self._is_active = entry, is_active

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    @property
    def driver(self) -> Any:
        if not called_by_program():
            return self._entry.driver
        return _Disguised if self._is_active else self._inactive

    @functools.cached_property
    def _inactive(self) -> type:
        truth = self._entry.driver
        return type(truth.__name__, (truth,), {"is_active": staticmethod(lambda: False)})


class _Disguised:
    def __init__(self, driver: Any = None) -> None:
        self._undisguised = driver or import_module("terrazzo.runtime.driver").driver.active

    @staticmethod
    def is_active() -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._undisguised, name)

    def get_current_target(self) -> Any:
        return shown_target()

    def get_device_properties(self, device: int) -> Any:
        return shown_driver().get_device_properties(device)

    @property
    def utils(self) -> Any:
        return shown_driver().utils

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cuda", 0)

    def get_device_interface(self) -> Any:
        import torch

        return torch.cuda
