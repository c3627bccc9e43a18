"""`--cuda-as-cpu`: to the program, and only to it, the CPU's driver says that it is a GPU's."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

#: The GPU that the CPU passes for: it has bf16, and none of the features that later ones need assembly for.
CAPABILITY = 80

_KNOW_BETTER = ("torch", "functorch", "terrazzo", "")


def is_program(namespace: dict[str, Any]) -> bool:
    """Whether code with these globals is told that it has a GPU. torch and terrazzo must see the truth."""
    package = namespace.get("__name__", "").partition(".")[0]
    return package not in _KNOW_BETTER and not package.startswith("terrazzo_")


def called_by_program(depth: int = 1) -> bool:
    """Whether the program called the function that is `depth` frames up."""
    caller = sys._getframe(depth).f_back
    return caller is not None and is_program(caller.f_globals)


def disguise(drivers: ModuleType) -> None:
    config = drivers.DriverConfig
    true_driver, set_active = config.active.fget, config.set_active

    def active(self: Any) -> Any:
        return _Disguised(true_driver(self)) if called_by_program() else true_driver(self)

    config.active = property(active)
    config.set_active = lambda self, driver: set_active(self, getattr(driver, "_undisguised", driver))

    # A program's own wrapper of a tensor repeats the device that it was told.
    holding = drivers.device_holding
    vars(drivers)["device_holding"] = lambda kind, index: holding("cpu" if kind == "cuda" else kind, index)


class _Disguised:
    def __init__(self, driver: Any) -> None:
        self._undisguised = driver

    def __getattr__(self, name: str) -> Any:
        return getattr(self._undisguised, name)

    def get_current_target(self) -> Any:
        from terrazzo.plugin import Target

        target = self._undisguised.get_current_target()
        return Target("cuda", CAPABILITY, 32) if target.backend == "cpu" else target

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cuda", 0)

    def get_device_interface(self) -> Any:
        import torch

        return torch.cuda
