"""Saving compiled kernels in one file, and opening it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from terrazzo._table import format_table
from terrazzo.aot import _file
from terrazzo.aot._binaries import architecture_name, binary_of, compiled, exporter_for
from terrazzo.aot._file import Entry
from terrazzo.aot._launch import BundledKernel
from terrazzo.aot._merge import are_configs_of_one_variant, merge
from terrazzo.runtime.kernel import CompiledKernel
from terrazzo.runtime.relaunch.frozen import fingerprint
from terrazzo.runtime.relaunch.options import portable_options
from terrazzo.runtime.relaunch.signature import Signature


class Bundle(Mapping[str, BundledKernel]):
    """Kernels by name, to launch as `bundle[name][grid](*args)`. `load` makes one, and `str` lists it."""

    def __init__(self, entries: list[Entry], origin: str) -> None:
        self._entries, self._origin = entries, origin
        self._kernels = {
            name: BundledKernel([entry for entry in entries if entry.signature.name == name], origin)
            for name in dict.fromkeys(entry.signature.name for entry in entries)
        }

    def __getitem__(self, name: str) -> BundledKernel:
        if name not in self._kernels:
            raise KeyError(f"{self._origin} has no kernel {name!r}; it has {', '.join(self)}")
        return self._kernels[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._kernels)

    def __len__(self) -> int:
        return len(self._kernels)

    def __repr__(self) -> str:
        return f"<Bundle {self._origin}: {', '.join(self)}>"

    def __str__(self) -> str:
        """Options are shown where they tell a kernel's configs apart."""
        rows = []
        for entry in self._entries:
            configs = [other.options for other in self._entries if are_configs_of_one_variant(entry, other)]
            options = [
                (k, v) for k, v in entry.options.items() if any(each.get(k, v) != v for each in configs)
            ]
            words = [str(entry.signature), *(f"{name}={value}" for name, value in options)]
            rows.append([architecture_name(entry.binary.target), " ".join(words)])
        return format_table(["arch", "kernel"], rows)


def load(file: str | os.PathLike[str] | bytes) -> Bundle:
    """Open a bundle, from its path or its bytes. Nothing is put on a device until it is launched."""
    name = "the bundle" if isinstance(file, bytes) else os.fspath(file)
    return Bundle(_file.read(file if isinstance(file, bytes) else Path(file).read_bytes(), name), name)


def save(
    path: str | os.PathLike[str],
    kernels: Iterable[Any] | Mapping[str, Any],
    *,
    append: bool = False,
    replace: bool = False,
) -> None:
    """Write a bundle of what `warmup`, `compile` or launches returned. A mapping gives them other names.

    Two kernels that a launch could not tell apart are a `ValueError`. `append` keeps what the file has, and
    so does `replace`, except for the kernels that new ones would clash with.
    """
    groups = kernels.items() if isinstance(kernels, Mapping) else [(None, kernels)]
    added = [
        _entry(compiled(kernel), name)
        for name, group in groups
        for kernel in (group if isinstance(group, Iterable) else [group])
    ]
    if not added:
        raise ValueError("a bundle needs at least one kernel")
    path = Path(path)
    stored = _file.read(path.read_bytes(), str(path)) if (append or replace) and path.exists() else []
    _file.write(path, merge(stored, added, replace))


def _entry(kernel: CompiledKernel, name: str | None) -> Entry:
    binary, declared = binary_of(kernel), Signature.of(kernel)
    exporter = exporter_for(binary.target)
    signature = Signature(name or declared.name, declared.parameters, declared.fields)
    function = getattr(kernel.src, "fn", None)
    # The function of a kernel that was unpickled has lost its globals.
    known = fingerprint(function) if function and function.fn else None
    return Entry(
        signature, exporter.abi, exporter.for_bundle(binary), portable_options(kernel._options), known
    )
