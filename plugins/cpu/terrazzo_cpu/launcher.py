"""A kernel that is loaded in this process, and is launched on its thread pool."""

from __future__ import annotations

import ctypes
import math
import struct
import sys
from collections.abc import Sequence
from typing import Any

from terrazzo.codegen.llvm import host
from terrazzo.errors import OutOfResources, TargetError
from terrazzo.host.systems import TITLES, system
from terrazzo.plugin import DebugSites, Grid, Metadata, NativeEntry
from terrazzo.plugin.launch_record import LaunchRecord

from terrazzo_cpu import threads
from terrazzo_cpu.pool.abi import (
    INTERRUPTED,
    MOST_HELPERS,
    NO_MEMORY,
    TOO_FEW_THREADS,
    TOO_MANY_PROGRAMS,
    Kernel,
)
from terrazzo_cpu.pool.loaded import process_pool

_RECORD_HEADER = f"={LaunchRecord.arguments.offset // 8}q"
_ARGUMENT_FORMATS = {"i1": "?7x", "f32": "f4x", "f64": "d", "u64": "Q"}
_NARROW_FLOATS = ("f8", "f16", "bf16")


class OtherSystemError(TargetError):
    """A kernel follows another operating system's conventions."""


class LoadedKernel:
    """A `Launcher`."""

    def __init__(self, code: bytes, metadata: Metadata) -> None:
        _require_this_system(metadata)
        self._pool = pool = process_pool()
        hooks = [name for name in pool.hooks if name.encode() + b"\0" in code]
        self._library = host.load(code, [metadata["symbol"], *hooks])
        for name in hooks:
            ctypes.c_void_p.from_address(self._library[name]).value = pool.hooks[name]
        pool.watch_faults()
        self._kernel = kernel = Kernel.of(metadata)
        kernel.function, kernel.crash_message = self._library[metadata["symbol"]], _crash_message(metadata)
        self._address = ctypes.addressof(kernel)
        self._prints = metadata["prints"]
        self._sites = DebugSites(metadata)
        parameters = metadata["parameters"]
        self._narrow = {k: name for k, name in enumerate(parameters) if name.startswith(_NARROW_FLOATS)}
        formats = ("Q" if name[0] == "*" else _ARGUMENT_FORMATS.get(name, "q") for name in parameters)
        self._pack = struct.Struct(_RECORD_HEADER + "".join(formats)).pack

    def __call__(self, grid: Grid, stream: int, args: Sequence[Any], thread_count: int = 0) -> None:
        if self._narrow:
            args = self._encode_narrow_floats(args)
        if self._prints:
            sys.stdout.flush()
        if not self._pool.borrows_threads and (functions := threads.openmp_functions()):
            self._pool.borrow_threads(functions)
        # Nothing else has these bytes, so the pool may write its answer into them.
        record = self._pack(*grid, thread_count or threads.thread_counter()(), 0, *args)
        if status := self._pool.launch(self._address, record):
            self._fail(status, LaunchRecord.from_buffer_copy(record).detail, grid)

    def native_entry(self) -> NativeEntry | None:
        entry = NativeEntry(self._pool.entry, self._address, threads.thread_counter(), self._fail)
        return None if self._prints else entry

    def _fail(self, status: int, detail: int, grid: Grid) -> None:
        if status == INTERRUPTED:
            self._pool.reraise()
        if status == TOO_MANY_PROGRAMS:
            raise ValueError(f"the grid {grid} has 2^62 programs or more")
        if status == TOO_FEW_THREADS:
            advice = "Each program needs its own thread: use a smaller grid."
            raise OutOfResources(math.prod(grid), MOST_HELPERS, "threads for a cooperative launch", advice)
        if status == NO_MEMORY:
            raise MemoryError(
                f"cannot allocate {detail} bytes of scratch memory; use smaller blocks or fewer threads"
            )
        x, y, _ = grid
        raise self._sites.failure(status, (detail % x, detail // x % y, detail // (x * y)))

    def _encode_narrow_floats(self, args: Sequence[Any]) -> list[Any]:
        from terrazzo.ir import DType, numerics

        encoded = list(args)
        for position, name in self._narrow.items():
            encoded[position] = int.from_bytes(
                numerics.to_array(args[position], DType.named(name)).tobytes(), "little"
            )
        return encoded


def _require_this_system(metadata: Metadata) -> None:
    # Kernels that name no system are from a release that knew only Linux.
    if (name := metadata.get("system", "linux")) != system.name:
        here = TITLES[system.name]
        raise OtherSystemError(
            f"{metadata['name']} is compiled for {TITLES.get(name, name)}, and this is {here}; "
            f"compile it, or build its bundle, on {here}"
        )


def _crash_message(metadata: Metadata) -> bytes:
    place = f" of {file}" if (file := metadata.get("source_file")) else ""
    advice = "" if "check" in metadata.get("checks", ()) else " Run with TERRAZZO_CHECK=1 to find the line."
    text = f"terrazzo: the kernel {metadata['name']}{place} made an invalid memory access.{advice}\n"
    return text.encode(errors="backslashreplace").replace(b"\0", b"\\0")
