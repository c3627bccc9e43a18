"""Launching from a bundle: choosing among a kernel's specialisations and targets."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from terrazzo.aot._binaries import architecture_name, exporter_for, listed_targets
from terrazzo.aot._file import BundleError, Entry
from terrazzo.aot._signature import Bound, Constant, Misfit, Signature, is_same_form
from terrazzo.errors import OutOfResources, TargetError
from terrazzo.plugin import Target
from terrazzo.runtime.binder import complete_grid
from terrazzo.runtime.cache.keys import digest
from terrazzo.runtime.cache.managers import as_bytes
from terrazzo.runtime.driver import (
    SIMULATED,
    Device,
    active_device,
    current_target,
    device_loading,
    overriding_target,
)
from terrazzo.runtime.kernel import CompiledKernel
from terrazzo.runtime.mode import launch_mode
from terrazzo.runtime.placement import Placement, argument_name
from terrazzo.runtime.relaunch import follow


class _StoredKernel(CompiledKernel):
    def __init__(self, entry: Entry, origin: str) -> None:
        signature, abi, binary = entry
        exporter = exporter_for(binary.target)
        if abi > exporter.abi:
            raise BundleError(
                f"{origin} is from a newer terrazzo: its {signature.name} has kernel ABI {abi}, and the "
                f"plugin for {architecture_name(binary.target)} runs up to {exporter.abi}. Upgrade the plugin"
            )
        target, outputs, metadata = exporter.upgrade(binary, abi) if abi < exporter.abi else binary
        self.kernel = as_bytes([*outputs.values()][-1])
        self.metadata_group = {}
        self._describe(signature, digest(self.kernel), target, metadata, outputs)  # type: ignore[arg-type]


class _Choice(NamedTuple):
    variant: int
    kernel: CompiledKernel
    at: Placement
    follows_active_device: bool


class BundledKernel:
    """`kernel[grid](*args)` launches the variant that fits the arguments and their device best."""

    def __init__(self, entries: Sequence[Entry], origin: str) -> None:
        self._name, self._origin, self._entries = entries[0].signature.name, origin, entries
        # Entries that differ only in their target are tried as one.
        keys = [repr(entry.signature.encode()) for entry in entries]
        self._variant_of = [keys.index(key) for key in keys]
        self._variants = {variant: entries[variant].signature for variant in self._variant_of}
        self._kernels: dict[int, CompiledKernel] = {}
        self._choices: dict[Any, _Choice] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return BundledKernel, (self._entries, self._origin)

    def __repr__(self) -> str:
        return f"<kernel {self._name} of {self._origin}>"

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(f"launch {self._name} with a grid, as kernel[grid](...)")

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return functools.partial(self._launch, grid)

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> None:
        stream = None if "stream" in self._variants[0].arg_names else kwargs.pop("stream", None)
        fits, misfits = {}, {}
        for variant, signature in self._variants.items():
            try:
                fits[variant] = signature.bind(args, kwargs)
            except Misfit as misfit:
                misfits[variant] = str(misfit)
        key = (
            launch_mode(),
            callable(grid),
            *map(type, (*args, *kwargs.values())),
            *[(variant, bound.parts, bound.left_open) for variant, bound in fits.items()],
        )
        choice = self._choices.get(key)
        if choice is None or (choice.follows_active_device and choice.at.device is not active_device()):
            choice = self._choices[key] = self._choose(fits, misfits, callable(grid))
        arguments, _, values, _ = fits[choice.variant]
        if callable(grid):
            grid = grid(dict(zip(self._variants[choice.variant].arg_names, arguments, strict=True)))
        choice.kernel.launch(complete_grid(grid), choice.at, values, arguments, stream)

    def _choose(self, fits: dict[int, Bound], misfits: dict[int, str], grid_adapts: bool) -> _Choice:
        if not fits:
            raise ValueError(f"the arguments fit no {self._name} in {self._origin}:{self._explain(misfits)}")
        places = {variant: self._place(self._variants[variant], bound) for variant, bound in fits.items()}
        placed = next(iter(places.values())).device
        device = placed or active_device()
        wanted, refusals = current_target(device), []
        is_exact = device is SIMULATED or overriding_target() is not None

        def merit(index: int) -> tuple[Any, ...]:
            signature, _, (target, _, _) = self._entries[index]
            conversions = signature.conversions(fits[self._variant_of[index]].arguments)
            is_native = target.backend == wanted.backend
            return -conversions, is_native, target == wanted, _recency(target), _assumptions(signature)

        candidates = [
            index
            for index, (_, _, (target, _, _)) in enumerate(self._entries)
            if self._variant_of[index] in fits and (target == wanted if is_exact else _serves(device, target))
        ]
        for index in sorted(candidates, key=merit, reverse=True):
            variant = self._variant_of[index]
            try:
                kernel = self._loaded(index, device)
            except (BundleError, OutOfResources, TargetError) as error:
                is_for_another_chip = (
                    type(error) is TargetError and self._entries[index].binary.target != wanted
                )
                refusals += [] if is_for_another_chip else [error]
                continue
            self._require_decided(index, fits, grid_adapts)
            places[variant].settle_on(device)
            return _Choice(variant, kernel, places[variant], placed is None)
        raise refusals[0] if refusals else self._no_target(wanted, fits, misfits)

    def _place(self, signature: Signature, bound: Bound) -> Placement:
        names = [argument_name(signature.arg_names, path) for path in signature.typed]
        flat = [follow(bound.arguments, path) for path in signature.typed]
        return Placement(self._name, names, flat, bound.parts, interpret=False)

    def _loaded(self, index: int, device: Device) -> CompiledKernel:
        if index not in self._kernels:
            self._kernels[index] = _StoredKernel(self._entries[index], self._origin)
        self._kernels[index]._load(device)
        return self._kernels[index]

    def _require_decided(self, index: int, fits: dict[int, Bound], grid_adapts: bool) -> None:
        """The launch must leave no doubt about any constexpr's value.

        One that it leaves out may differ between targets if the grid is a function, which is told of it.
        """
        chosen, _, (target, _, _) = self._entries[index]
        left_open = fits[self._variant_of[index]].left_open
        for (other, _, binary), variant in zip(self._entries, self._variant_of, strict=True):
            if (grid_adapts and binary.target != target) or not _same_types(other, chosen):
                continue
            pairs = enumerate(zip(chosen.parameters, other.parameters, strict=True))
            unlike = [
                at for at, (ours, its) in pairs if ours.is_constexpr and not is_same_form(ours.form, its.form)
            ]
            if unlike and set(unlike) <= set(left_open):
                raise TypeError(
                    f"pass {chosen.arg_names[unlike[0]]}, since {self._origin} has both {chosen} and {other}"
                )
            if unlike and variant in fits:
                raise TypeError(
                    f"{self._origin} has {chosen} for two constants of the same name, "
                    "which a launch cannot tell apart; give them different names"
                )

    def _explain(self, misfits: dict[int, str]) -> str:
        return "".join(f"\n  {self._variants[variant]}: {reason}" for variant, reason in misfits.items())

    def _no_target(self, wanted: Target, fits: dict[int, Bound], misfits: dict[int, str]) -> TargetError:
        entries = zip(self._entries, self._variant_of, strict=True)
        names = dict.fromkeys(architecture_name(entry.binary.target) for entry, v in entries if v in fits)
        here = architecture_name(wanted)
        others = f"\nThe arguments do not fit its other variants:{self._explain(misfits)}" if misfits else ""
        return TargetError(
            f"{self._origin} has {self._name} for another target, {', '.join(names)}, and this launch is on "
            f"{here}; rebuild it with --arch {here}{others}"
        )


def _serves(device: Device, target: Target) -> bool:
    """Whether the target's plugin is here, and reaches the device's memory."""
    try:
        return bool(device_loading("", target, device))
    except TargetError:
        return False


def _recency(target: Target) -> int:
    """Plugins list their architectures from the least capable."""
    listed = list(listed_targets(target.backend))
    return listed.index(target) if target in listed else -1


def _assumptions(signature: Signature) -> int:
    """More of them make better code."""
    return sum(
        8 if isinstance(form, Constant) else form.multiple_of.bit_length() for _, form in signature.leaves
    )


def _same_types(one: Signature, other: Signature) -> bool:
    """Whether the same tensors could be given to both."""
    shared = one.typed.keys() & other.typed.keys()
    return one.arg_names == other.arg_names and all(
        one.typed[path].type == other.typed[path].type for path in shared if one.typed[path].type[0] in "*t"
    )
