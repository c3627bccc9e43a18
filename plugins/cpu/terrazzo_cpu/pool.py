"""Launch a loaded kernel on the native thread pool of `pool.ll`."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llvmlite
from terrazzo.codegen.llvm import host, machine
from terrazzo.errors import DeviceAssertionError, OutOfResources, Span
from terrazzo.host.processes import on_fork
from terrazzo.plugin import Grid, Metadata, NativeEntry
from terrazzo.runtime.cache import cached_bytes

from terrazzo_cpu import crashes, threads

#: The variables through which a kernel's long loops ask whether to stop, and say that they are waiting.
POLL, WAIT = "terrazzo.poll", "terrazzo.wait"
#: The function of the pool that each is set to.
HOOKS = {POLL: "poll", WAIT: "wait"}
#: How `pool.ll` says that a launch failed. A positive status is the number of an assertion.
TOO_MANY_PROGRAMS, TOO_FEW_THREADS, NO_MEMORY, INTERRUPTED = -1, -2, -3, -4

_RECORD_HEADER = "=5q"
_ARGUMENT_FORMATS = {"i1": "?7x", "f32": "f4x", "f64": "d", "u64": "Q"}
_NARROW_FLOATS = ("f8", "f16", "bf16")
_PAGE = 4096
_EXPORTS = (
    *("launch", "openmp", "start", "reset", "poll", "wait", "on_poll"),
    *("attend", "reraise", "main_thread", "crashed", "previous"),
)


def kernel_fields(metadata: Metadata) -> tuple[int, ...]:
    """The words of a `%Kernel` between its two pointers. Until it has been timed, it counts as slow."""
    scratch = -(-metadata["scratch"] // _PAGE) * _PAGE
    order = 2 if metadata.get("waits") else int(metadata["ordered"])
    return 1 << 40, scratch, int(metadata["cooperative"]), order


def pool_text(extension: str) -> str:
    """The pool's LLVM IR, with the file that fits it to Python or to C."""
    return "".join(
        Path(__file__).with_name(name).read_text() for name in ("pool.ll", "waiting.ll", extension)
    )


def _set_word(address: int, value: int) -> None:
    ctypes.c_size_t.from_address(address).value = value


class _Pool:
    def __init__(self) -> None:
        text = pool_text("signals.ll")
        chip = host.host_machine()
        code = cached_bytes(
            f"{chip.triple} {llvmlite.__version__} {text}", lambda: machine.object_code(text, chip)
        )
        library = host.load(code, [f"terrazzo_pool_{name}" for name in _EXPORTS], permanent=True)
        self.addresses = at = {name: library[f"terrazzo_pool_{name}"] for name in _EXPORTS}
        self.launch = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_char_p)(at["launch"])
        self.reraise = ctypes.PYFUNCTYPE(None)(at["reraise"])
        self.openmp = (ctypes.c_size_t * 2).from_address(at["openmp"])
        ctypes.CFUNCTYPE(None)(at["start"])()
        _set_word(at["main_thread"], threading.main_thread().ident or 0)
        _set_word(at["on_poll"], at["attend"])
        on_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        ctypes.CFUNCTYPE(None)(self.addresses["reset"])()
        _set_word(self.addresses["main_thread"], threading.get_ident())


_pool = functools.cache(_Pool)


class LoadedKernel:
    """A `Launcher`."""

    def __init__(self, code: bytes, metadata: Metadata) -> None:
        self._pool = _pool()
        hooks = [name for name in HOOKS if name.encode() + b"\0" in code]
        self._library = host.load(code, [metadata["symbol"], *hooks])
        for name in hooks:
            _set_word(self._library[name], self._pool.addresses[HOOKS[name]])
        crashes.watch(self._pool.addresses["crashed"], self._pool.addresses["previous"])
        self._last_words = ctypes.create_string_buffer(crashes.last_words(metadata))
        self._kernel = (ctypes.c_int64 * 6)(
            self._library[metadata["symbol"]], *kernel_fields(metadata), ctypes.addressof(self._last_words)
        )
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
            self._pool.addresses["launch"],
            ctypes.addressof(self._kernel),
            threads.thread_counter(),
            self._fail,
        )
        return None if self._prints else entry

    def _fail(self, status: int, detail: int, grid: Grid) -> None:
        if status == INTERRUPTED:
            self._pool.reraise()
        if status == TOO_MANY_PROGRAMS:
            raise ValueError(f"the grid {grid} has 2^62 programs or more")
        if status == TOO_FEW_THREADS:
            advice = "Each program needs its own thread: use a smaller grid, or raise TERRAZZO_NUM_THREADS."
            raise OutOfResources(math.prod(grid), detail, "threads for a cooperative launch", advice)
        if status == NO_MEMORY:
            raise MemoryError(
                f"cannot allocate {detail} bytes of scratch memory; use smaller blocks or fewer threads"
            )
        (x, y, _), (message, span) = grid, self._assertions[status - 1]
        raise DeviceAssertionError.at(
            message, (detail % x, detail // x % y, detail // (x * y)), Span._from_json(span)
        )

    def _encode_narrow_floats(self, args: Sequence[Any]) -> list[Any]:
        from terrazzo.ir import DType, numerics

        encoded = list(args)
        for position, name in self._narrow.items():
            encoded[position] = int.from_bytes(
                numerics.to_array(args[position], DType.named(name)).tobytes(), "little"
            )
        return encoded
