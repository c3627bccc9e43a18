"""Saving compiled kernels in one file, and opening it."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from terrazzo._table import format_table
from terrazzo.aot import _file
from terrazzo.aot._binaries import architecture_name, binary_of, compiled, exporter_for
from terrazzo.aot._file import Entry
from terrazzo.aot._launch import BundledKernel
from terrazzo.aot._signature import Signature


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
        rows = [[architecture_name(entry.binary.target), str(entry.signature)] for entry in self._entries]
        return format_table(["arch", "kernel"], rows)


def load(file: str | os.PathLike[str] | bytes) -> Bundle:
    """Open a bundle, from its path or its bytes. Nothing is put on a device until it is launched."""
    name = "the bundle" if isinstance(file, bytes) else os.fspath(file)
    return Bundle(_file.read(file if isinstance(file, bytes) else Path(file).read_bytes(), name), name)


def save(path: str | os.PathLike[str], kernels: Iterable[Any], *, append: bool = False) -> None:
    """Write a bundle of what `warmup`, `compile` or launches returned. `append` keeps what the file has.

    A kernel replaces an earlier one with the same name, specialisation and target.
    """
    if not isinstance(kernels, Iterable):
        kernels = [kernels]
    entries = []
    for kernel in map(compiled, kernels):
        binary = binary_of(kernel)
        exporter = exporter_for(binary.target)
        entries.append(Entry(Signature.of(kernel.src), exporter.abi, exporter.for_bundle(binary)))
    if not entries:
        raise ValueError("a bundle needs at least one kernel")
    path = Path(path)
    if append and path.exists():
        entries[:0] = _file.read(path.read_bytes(), str(path))
    distinct = {(json.dumps(entry.signature.encode()), entry.binary.target): entry for entry in entries}
    _file.write(path, distinct.values())
