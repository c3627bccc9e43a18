"""Which driver is active, which device a launch goes to, and which target it is compiled for."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from terrazzo import knobs
from terrazzo.errors import TargetError
from terrazzo.host.locks import exclusive, unforked
from terrazzo.plugin import Backend, Driver, Family, Launcher, Metadata, Target
from terrazzo.plugin.registry import registry

if TYPE_CHECKING:
    from terrazzo.simulator import Chip


class InterpreterDriver(Driver):
    """Answers a program's questions about its device when kernels are interpreted and no plugin has one."""

    @classmethod
    def is_active(cls) -> bool:
        return knobs.runtime.interpret

    def get_current_target(self) -> Target:
        return Target("cpu", "interpreter", 1)

    def load(self, binary: bytes, metadata: Metadata, target: Target, device: int) -> Launcher:
        raise TargetError("the interpreter cannot load machine code")


class SimulatorDriver(Driver):
    """The device of TERRAZZO_SIMULATE=1: the GPU that OVERRIDE_ARCH names, with the host's memory."""

    @classmethod
    def is_active(cls) -> bool:
        return knobs.runtime.simulate and not knobs.runtime.interpret

    def get_current_target(self) -> Target:
        target = overriding_target()
        if target is None:
            raise _not_simulated("TERRAZZO_OVERRIDE_ARCH is not set")
        simulated_chip(target)
        return target

    def get_device_properties(self, device: int) -> dict[str, Any]:
        chip = simulated_chip(self.get_current_target())
        return {
            "multiprocessor_count": 4,
            "max_shared_mem": chip.max_shared_bytes,
            "max_num_regs": chip.registers,
            "warpSize": chip.warp_size,
        }

    def load(self, binary: bytes, metadata: Metadata, target: Target, device: int) -> Launcher:
        raise TargetError("the simulator runs LLVM IR, and cannot load machine code")


def simulated_chip(target: Target) -> Chip:
    describe = registry().family_of(target).simulated_chip
    if describe is None:
        raise _not_simulated(f"{target.arch} cannot be simulated")
    return describe(target)


def _not_simulated(why: str) -> TargetError:
    names = [name for family in registry().families if family.simulated_chip for name in family.architectures]
    remedy = f"set TERRAZZO_OVERRIDE_ARCH to one of {', '.join(names)}" if names else "install a GPU's plugin"
    return TargetError(f"TERRAZZO_SIMULATE is set, but {why}; {remedy}")


INTERPRETER = InterpreterDriver()
SIMULATOR = SimulatorDriver()


class DriverConfig:
    """The type of `driver`. Nothing is chosen, and no plugin loaded, until `active` or `default` is read."""

    def __init__(self) -> None:
        self._default: Driver | None = None
        self._active: Driver | None = None
        self._instances: dict[type[Driver], Driver] = {}
        #: By thread. Dynamo can trace a look at an empty dict, but not at a context variable.
        self._shown: dict[int, Driver] = {}

    @property
    def default(self) -> Driver:
        """The driver of `DEFAULT_BACKEND`, else of `OVERRIDE_ARCH`, else an accelerator's, else the CPU's."""
        if self._default is None:
            family = _default_family()
            if family is None and InterpreterDriver.is_active():
                return INTERPRETER
            if family is None:
                raise registry().missing("no plugin has a device to run kernels on", "cpu")
            self._default = self._instance(family)
        return self._default

    @property
    def active(self) -> Driver:
        """The driver for launches that have no tensor to say where they go."""
        if self._shown and (shown := self._shown.get(threading.get_ident())):
            return shown
        if SimulatorDriver.is_active():
            return SIMULATOR
        if self._active is None:
            if (default := self.default) is INTERPRETER:
                return default
            self._active = default
        return self._active

    @property
    def chosen(self) -> Driver | None:
        """What `set_active` was given, unless that is the default anyway."""
        return None if self._active is self._default else self._active

    def set_active(self, driver: Driver) -> None:
        if driver is not SIMULATOR:  # the knob chooses that one, and code that restores `active` must not
            self._active = driver

    @contextlib.contextmanager
    def showing(self, driver: Driver) -> Iterator[None]:
        """Make `driver` the active one for this thread, to answer questions in place of an absent device."""
        thread = threading.get_ident()
        outer, self._shown[thread] = self._shown.get(thread), driver
        try:
            yield
        finally:
            if outer:
                self._shown[thread] = outer
            else:
                del self._shown[thread]

    def reset_active(self) -> None:
        self._active = self.default

    def of(self, family: Family) -> Driver:
        """The family's driver, which is the active one if that is of its kind."""
        active = self._active
        return active if active and isinstance(active, family.driver_class()) else self._instance(family)

    def _instance(self, family: Family) -> Driver:
        kind = family.driver_class()
        with exclusive(kind):
            if kind not in self._instances:
                self._instances[kind] = kind()
        return self._instances[kind]


driver = DriverConfig()


def _has_device(family: Family) -> bool:
    return family.driver_class().is_active()


@unforked()
def _default_family() -> Family | None:
    families = registry().families
    if name := knobs.runtime.default_backend:
        named = next((family for family in families if family.name == name), None)
        if named is None:
            known = ", ".join(family.name for family in families) or "none"
            raise registry().missing(f"DEFAULT_BACKEND is {name!r}, and the plugins in use are {known}", name)
        if not _has_device(named):
            raise TargetError(f"DEFAULT_BACKEND is {name!r}, but that plugin finds no device")
        return named
    override = overriding_target()
    preferred = override.backend if override else None

    def rank(family: Family) -> tuple[bool, ...]:
        return family.backend != preferred, "cpu" in family.device_types, family.backend != "cpu"

    def is_usable(family: Family) -> bool:
        is_eligible = family.backend == preferred or family.driver_class().takes_torch_tensors()
        return is_eligible and _has_device(family)

    return next(filter(is_usable, sorted(families, key=rank)), None)


def _families_for(device_type: str) -> list[Family]:
    """Those that the user chose come first. Installing a plugin must not take launches from another."""
    families = [family for family in registry().families if device_type in family.device_types]
    if len(families) < 2:
        return families
    override, chosen = overriding_target(), driver.chosen
    return sorted(
        families,
        key=lambda family: (
            not (override and family.backend == override.backend),
            not (chosen and isinstance(chosen, family.driver_class())),
            family.name != knobs.runtime.default_backend,
            family.backend != device_type,
        ),
    )


@dataclass(frozen=True, eq=False)
class Device:
    """One of a driver's devices. Make them with `device_of`, so that each exists once."""

    driver: Driver
    index: int


device_of = functools.cache(Device)
SIMULATED = device_of(SIMULATOR, 0)


def active_device() -> Device:
    active = driver.active
    return device_of(active, active.get_current_device())


def device_holding(device_type: str, index: int) -> Device:
    """The device that torch calls `device_type:index`. A family's name stands for its own devices."""
    if SimulatorDriver.is_active():
        if device_type != "cpu":
            raise TargetError(
                f"TERRAZZO_SIMULATE is set, so tensors must be on the cpu, not on {device_type}"
            )
        return SIMULATED
    for family in _families_for(device_type):
        if family.driver_class().takes_torch_tensors() and _has_device(family):
            return device_of(driver.of(family), index)
    for family in registry().families:
        if family.name == device_type and _has_device(family):
            return device_of(driver.of(family), index)
    raise registry().missing(f"no plugin runs kernels on {device_type!r} tensors", device_type)


def device_at(location: tuple[str, int]) -> Device | None:
    """`device_holding`, or None if no plugin can run kernels there."""
    try:
        return device_holding(*location)
    except TargetError:
        return None


def device_running(target: Target) -> Device:
    """The current device of the plugin that compiles for `target`."""
    family = registry().family_of(target)
    if SimulatorDriver.is_active():
        return SIMULATED
    if not _has_device(family):
        remedy = "; set TERRAZZO_SIMULATE=1 to run it in the simulator, or only compile it, with warmup()"
        raise TargetError(
            f"the kernel is compiled for {target.backend} {target.arch}, and there is no such device"
            + (remedy if family.simulated_chip else "")
        )
    chosen = driver.of(family)
    return device_of(chosen, chosen.get_current_device())


def device_loading(kernel: str, target: Target, holder: Device) -> Device:
    """Where code for `target` runs if `holder` has its tensors. Plugins can share the host's memory."""
    families, family = registry().families, registry().family_of(target)
    if holder is SIMULATED or isinstance(holder.driver, family.driver_class()):
        return holder
    device = device_running(target)
    on_host = (each.driver_class() for each in families if "cpu" in each.device_types)
    if "cpu" in family.device_types and any(isinstance(holder.driver, kind) for kind in on_host):
        return device
    raise TargetError(
        f"{kernel} is compiled for {target.backend} {target.arch}, "
        f"but its tensors are on a {holder.driver.get_current_target().backend} device"
    )


def overriding_target() -> Target | None:
    name = knobs.runtime.override_arch
    return registry().parse_architecture(name) if name else None


def current_target(device: Device | None = None) -> Target:
    """What kernels for this device, or for the active one, are compiled for."""
    if override := overriding_target():
        return override
    return device.driver.target_of(device.index) if device else driver.active.get_current_target()


def make_backend(target: Target) -> Backend:
    """The compiler for `target`. Only a target whose `arch` is empty needs a device."""
    if not isinstance(target, Target):
        raise TypeError(f"the target must be a GPUTarget, not {target!r}")
    family, backends = registry().family_of(target), registry().backends
    if target.arch == "":
        override = overriding_target()
        fits = override is not None and override.backend == target.backend
        target = override if override and fits else device_running(target).driver.get_current_target()
    if target not in backends:
        with unforked():
            backends[target] = family.make_backend(target)
    return backends[target]
