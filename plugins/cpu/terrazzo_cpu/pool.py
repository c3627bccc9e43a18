"""Launch a loaded kernel on the native thread pool of `pool.ll`."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import mmap
import os
import struct
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llvmlite
from terrazzo.errors import DeviceAssertionError, OutOfResources, Span
from terrazzo.plugin import Grid, Metadata
from terrazzo.runtime.cache import cached_bytes

from terrazzo_cpu import threads, toolchain
from terrazzo_cpu.chips import host_chip

#: `%Launch`. The fields that the pool writes start as zero.
_HEADER = "=QQQqQ3iiq24xq"
_CULPRIT = struct.Struct("=80xq")
_ARGUMENT_FORMATS = {"i1": "?7x", "f32": "f4x", "f64": "d", "u64": "Q"}
_NARROW_FLOATS = ("f8", "f16", "bf16")
_PAGE = 4096


class _Pool:
    def __init__(self) -> None:
        text, chip = Path(__file__).with_name("pool.ll").read_text(), host_chip()
        key = hashlib.sha256(f"{chip.name} {llvmlite.__version__} {text}".encode()).hexdigest()
        code = cached_bytes(key, lambda: toolchain.object_code(text, chip))
        library = toolchain.load(code, ["terrazzo_pool_launch", "terrazzo_pool_reset"])
        # Workers run this code until the process ends, so it must outlive the interpreter's clean-up.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
        self.launch = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(library["terrazzo_pool_launch"])
        reset = ctypes.CFUNCTYPE(None)(library["terrazzo_pool_reset"])
        reset()
        os.register_at_fork(after_in_child=reset)


_pool = functools.cache(_Pool)


class _Memory:
    """Page-aligned private memory, which costs nothing until it is touched."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.view = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.view))


class _Workspace(threading.local):
    """Each calling thread has its own launch record, and scratch for all the threads that it may use."""

    def __init__(self) -> None:
        self.record = _Memory(_PAGE)
        self.scratch = _Memory(_PAGE)


_workspace = _Workspace()


class LoadedKernel:
    """A `Launcher`."""

    def __init__(self, code: bytes, metadata: Metadata) -> None:
        self._library = toolchain.load(code, [metadata["symbol"]])
        self._entry = self._library[metadata["symbol"]]
        self._launch = _pool().launch
        self._cost = ctypes.c_int64(1 << 40)
        self._cost_address = ctypes.addressof(self._cost)
        self._slice = -(-metadata["scratch"] // _PAGE) * _PAGE
        self._cooperative = metadata["cooperative"]
        self._prints = metadata["prints"]
        self._assertions = metadata["assertions"]
        parameters = metadata["parameters"]
        self._narrow = {k: name for k, name in enumerate(parameters) if name.startswith(_NARROW_FLOATS)}
        formats = ("Q" if name[0] == "*" else _ARGUMENT_FORMATS.get(name, "q") for name in parameters)
        self._record = struct.Struct(_HEADER + "".join(formats))

    def __call__(self, grid: Grid, stream: int, args: Sequence[Any]) -> None:
        x, y, z = grid
        programs = x * y * z
        count = threads.thread_count() if programs > 1 else 1
        if self._cooperative and programs > count:
            raise OutOfResources(programs, count, "threads for a cooperative launch")
        if self._narrow:
            args = self._encode_narrow_floats(args)
        if self._prints:
            sys.stdout.flush()
        workspace = _workspace
        record, scratch = workspace.record, workspace.scratch
        if record.size < self._record.size:
            record = workspace.record = _Memory(self._record.size)
        if scratch.size < self._slice * count:
            scratch = workspace.scratch = _Memory(self._slice * count)
        openmp = threads.openmp_entry() if count > 1 else 0
        header = (
            self._entry,
            self._cost_address,
            scratch.address,
            self._slice,
            openmp,
            x,
            y,
            z,
            count,
            programs,
        )
        self._record.pack_into(record.view, 0, *header, self._cooperative, *args)
        if failure := self._launch(record.address):
            (number,) = _CULPRIT.unpack_from(record.view)
            message, span = self._assertions[failure - 1]
            raise DeviceAssertionError.at(
                message, (number % x, number // x % y, number // (x * y)), _span(span)
            )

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
