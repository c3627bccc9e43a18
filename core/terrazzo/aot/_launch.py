"""Launching from a bundle: choosing among a kernel's specialisations and targets."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from terrazzo.aot._binaries import architecture_name, exporter_for, listed_targets
from terrazzo.aot._encoding import encode_signature, is_same_form
from terrazzo.aot._file import BundleError, Entry
from terrazzo.cache.keys import digest
from terrazzo.cache.managers import as_bytes
from terrazzo.errors import OutOfResources, TargetError
from terrazzo.plugin import Target
from terrazzo.runtime.arguments.paths import argument_name
from terrazzo.runtime.arguments.placement import Placement
from terrazzo.runtime.arguments.tensors import is_tensor_type
from terrazzo.runtime.binder import Bound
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
from terrazzo.runtime.relaunch import relaunch
from terrazzo.runtime.relaunch.options import differences, require_options
from terrazzo.runtime.relaunch.signature import Constant, Misfit, Signature


class _StoredKernel(CompiledKernel):
    def __init__(self, entry: Entry, origin: str) -> None:
        signature, abi, binary = entry.signature, entry.abi, entry.binary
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
        # Entries that differ only in their target and options are tried as one.
        keys = [repr(encode_signature(entry.signature)) for entry in entries]
        self._variant_of = [keys.index(key) for key in keys]
        self._variants = {variant: entries[variant].signature for variant in self._variant_of}
        self._shared_names = set.intersection(*(set(each.arg_names) for each in self._variants.values()))
        self._kernels: dict[int, CompiledKernel] = {}
        self._choices: dict[Any, _Choice] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return BundledKernel, (self._entries, self._origin)

    def __repr__(self) -> str:
        return f"<kernel {self._name} of {self._origin}>"

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(f"launch {self._name} with a grid, as kernel[grid](...)")

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return functools.partial(relaunch, self._launch, grid)

    def _launch(self, grid: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        stream = None if "stream" in self._variants[0].arg_names else kwargs.pop("stream", None)
        fits, misfits = {}, {}
        for variant, signature in self._variants.items():
            try:
                fits[variant] = signature.bind(args, kwargs)
            except Misfit as misfit:
                misfits[variant] = str(misfit)
        options = {name: value for name, value in kwargs.items() if name not in self._shared_names}
        key = (
            launch_mode(),
            callable(grid),
            *kwargs,
            *[repr(value) for value in options.values() if not is_tensor_type(type(value))],
            *map(type, (*args, *kwargs.values())),
            *[(variant, parts) for variant, (parts, _, _, _) in fits.items()],
        )
        choice = self._choices.get(key)
        if choice is None or (choice.follows_active_device and choice.at.device is not active_device()):
            left_open = {variant: self._variants[variant].left_open(args, kwargs) for variant in fits}
            choice = self._choices[key] = self._choose(fits, misfits, left_open, options, callable(grid))
        _, values, arguments, _ = fits[choice.variant]
        choice.kernel.launch(grid, choice.at, values, arguments, stream)

    def _choose(
        self,
        fits: dict[int, Bound],
        misfits: dict[int, str],
        left_open: dict[int, set[int]],
        keywords: dict[str, Any],
        grid_adapts: bool,
    ) -> _Choice:
        if not fits:
            raise self._no_fit(misfits)
        places = {
            variant: Placement(self._name, self._variants[variant].arg_names, parts, interpret=False)
            for variant, (parts, _, _, _) in fits.items()
        }
        placed = next(iter(places.values())).device
        device = placed or active_device()
        wanted, refusals = current_target(device), []
        is_exact = device is SIMULATED or overriding_target() is not None

        def options_for(entry: Entry) -> dict[str, Any]:
            return {name: value for name, value in keywords.items() if name not in entry.signature.arg_names}

        def merit(index: int) -> tuple[Any, ...]:
            entry = self._entries[index]
            signature, target = entry.signature, entry.binary.target
            _, _, arguments, _ = fits[self._variant_of[index]]
            conversions = signature.conversions(arguments)
            chip = target.backend == wanted.backend, target == wanted, _recency(target)
            unlike = differences(target, entry.options, options_for(entry))
            return -conversions, chip, _assumptions(signature), -len(signature.fields), -len(unlike), index

        candidates, other_options = [], {}
        for index, entry in enumerate(self._entries):
            target = entry.binary.target
            if self._variant_of[index] in fits and (
                target == wanted if is_exact else _serves(device, target)
            ):
                try:
                    require_options(target, entry.options, options_for(entry))
                    candidates.append(index)
                except Misfit as misfit:
                    other_options[index] = str(misfit)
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
            self._require_decided(index, left_open, grid_adapts)
            places[variant].settle_on(device)
            return _Choice(variant, kernel, places[variant], placed is None)
        if refusals:
            raise refusals[0]
        raise (
            self._no_fit(misfits | other_options) if other_options else self._no_target(wanted, fits, misfits)
        )

    def _loaded(self, index: int, device: Device) -> CompiledKernel:
        if index not in self._kernels:
            self._kernels[index] = _StoredKernel(self._entries[index], self._origin)
        self._kernels[index]._load(device)
        return self._kernels[index]

    def _require_decided(self, index: int, left_open: dict[int, set[int]], grid_adapts: bool) -> None:
        """The launch must leave no doubt about any constexpr's value.

        `left_open` has, for each variant that fits, the positions of those that the launch leaves out.
        One of them may differ between targets if the grid is a function, which is told of it.
        """
        chosen, target = self._entries[index].signature, self._entries[index].binary.target
        for entry, variant in zip(self._entries, self._variant_of, strict=True):
            other = entry.signature
            if (grid_adapts and entry.binary.target != target) or not _same_types(other, chosen):
                continue
            for path, names in chosen.fields.items() if variant in left_open else ():
                if other.fields.get(path, names) != names:
                    raise TypeError(
                        f"pass {argument_name(chosen.arg_names, path)} as a named tuple, since "
                        f"{self._origin} has it with the fields {names} and with {other.fields[path]}"
                    )
            pairs = enumerate(zip(chosen.parameters, other.parameters, strict=True))
            unlike = [
                at for at, (ours, its) in pairs if ours.is_constexpr and not is_same_form(ours.form, its.form)
            ]
            if unlike and set(unlike) <= left_open[self._variant_of[index]]:
                raise TypeError(
                    f"pass {chosen.arg_names[unlike[0]]}, since {self._origin} has both {chosen} and {other}"
                )
            if unlike and variant in left_open:
                raise TypeError(
                    f"{self._origin} has {chosen} for two constants of the same name, "
                    "which a launch cannot tell apart; save it again, which records their code"
                )

    def _explain(self, misfits: dict[int, str]) -> str:
        lines = [f"\n  {self._entries[index].signature}: {reason}" for index, reason in misfits.items()]
        return "".join(dict.fromkeys(lines))

    def _no_fit(self, misfits: dict[int, str]) -> ValueError:
        return ValueError(f"the arguments fit no {self._name} in {self._origin}:{self._explain(misfits)}")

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
        8 if isinstance(form, Constant) else form.multiple_of.bit_length() + form.is_regular
        for form in signature.leaves.values()
    )


def _same_types(one: Signature, other: Signature) -> bool:
    """Whether the same tensors could be given to both."""
    shared = one.typed.keys() & other.typed.keys()
    return one.arg_names == other.arg_names and all(
        one.typed[path].type == other.typed[path].type for path in shared if one.typed[path].is_memory
    )
