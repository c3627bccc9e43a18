"""Launch a loaded kernel on the native thread pool of `pool.ll`."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import struct
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llvmlite
from terrazzo.codegen.llvm import host, machine
from terrazzo.errors import DeviceAssertionError, OutOfResources, Span
from terrazzo.plugin import Grid, Metadata, NativeEntry
from terrazzo.runtime.cache import cached_bytes

from terrazzo_cpu import threads

_RECORD_HEADER = "=5q"
_ARGUMENT_FORMATS = {"i1": "?7x", "f32": "f4x", "f64": "d", "u64": "Q"}
_NARROW_FLOATS = ("f8", "f16", "bf16")
_TOO_MANY_PROGRAMS, _TOO_FEW_THREADS, _NO_MEMORY = -1, -2, -3
_PAGE = 4096


class _Pool:
    def __init__(self) -> None:
        text, chip = Path(__file__).with_name("pool.ll").read_text(), host.host_machine()
        code = cached_bytes(
            f"{chip.triple} {llvmlite.__version__} {text}", lambda: machine.object_code(text, chip)
        )
        names = [f"terrazzo_pool_{name}" for name in ("launch", "openmp", "start", "reset")]
        self.entry, openmp, start, reset = map(host.load(code, names, permanent=True).__getitem__, names)
        self.launch = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_char_p)(self.entry)
        self.openmp = (ctypes.c_size_t * 2).from_address(openmp)
        ctypes.CFUNCTYPE(None)(start)()
        os.register_at_fork(after_in_child=ctypes.CFUNCTYPE(None)(reset))


_pool = functools.cache(_Pool)


class LoadedKernel:
    """A `Launcher`."""

    def __init__(self, code: bytes, metadata: Metadata) -> None:
        self._pool = _pool()
        self._library = host.load(code, [metadata["symbol"]])
        scratch = -(-metadata["scratch"] // _PAGE) * _PAGE
        # A `%Kernel`. Until it has been timed, it counts as slow.
        entry, flags = self._library[metadata["symbol"]], (metadata["cooperative"], metadata["ordered"])
        self._kernel = (ctypes.c_int64 * 5)(entry, 1 << 40, scratch, *flags)
        self._prints = metadata["prints"]
        self._assertions = metadata["assertions"]
        parameters = metadata["parameters"]
        self._narrow = {k: name for k, name in enumerate(parameters) if name.startswith(_NARROW_FLOATS)}
        formats = ("Q" if name[0] == "*" else _ARGUMENT_FORMATS.get(name, "q") for name in parameters)
        self._pack = struct.Struct(_RECORD_HEADER + "".join(formats)).pack

    def __call__(self, grid: Grid, stream: int, args: Sequence[Any]) -> None:
        if self._narrow:
            args = self._encode_narrow_floats(args)
        if self._prints:
            sys.stdout.flush()
        if not self._pool.openmp[0]:
            self._pool.openmp[1], self._pool.openmp[0] = threads.openmp_functions()[::-1]
        # Nothing else has these bytes, so the pool may write its answer into them.
        record = self._pack(*grid, threads.thread_counter()(), 0, *args)
        if status := self._pool.launch(self._kernel, record):
            self._fail(status, struct.unpack_from(_RECORD_HEADER, record)[-1], grid)

    def native_entry(self) -> NativeEntry | None:
        entry = NativeEntry(
            self._pool.entry, ctypes.addressof(self._kernel), threads.thread_counter(), self._fail
        )
        return None if self._prints else entry

    def _fail(self, status: int, detail: int, grid: Grid) -> None:
        if status == _TOO_MANY_PROGRAMS:
            raise ValueError(f"the grid {grid} has 2^62 programs or more")
        if status == _TOO_FEW_THREADS:
            raise OutOfResources(math.prod(grid), detail, "threads for a cooperative launch")
        if status == _NO_MEMORY:
            raise MemoryError(
                f"cannot allocate {detail} bytes of scratch memory; use smaller blocks or fewer threads"
            )
        (x, y, _), (message, span) = grid, self._assertions[status - 1]
        raise DeviceAssertionError.at(message, (detail % x, detail // x % y, detail // (x * y)), _span(span))

    def _encode_narrow_floats(self, args: Sequence[Any]) -> list[Any]:
        from terrazzo.ir import DType, numerics

        encoded = list(args)
        for position, name in self._narrow.items():
            encoded[position] = int.from_bytes(
                numerics.to_array(args[position], DType.named(name)).tobytes(), "little"
            )
        return encoded


def _span(fields: Sequence[Any] | None) -> Span | None:
    """JSON has made a list of it."""
    return Span(*fields[:-1], _span(fields[-1])) if fields else None  # type: ignore[call-arg]
