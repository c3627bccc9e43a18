"""Loads a shared library, and runs its programs one after another on the calling thread."""

from __future__ import annotations

import ctypes
import math
import tempfile
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from terrazzo.errors import OutOfResources, TargetError
from terrazzo.plugin import DebugSites, Driver, Grid, Launcher, Metadata, Target
from terrazzo.plugin.native import ParameterPacker

from terrazzo_c99 import TARGET

_Triple = ctypes.c_int32 * 3
_Printer = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p))


class C99Driver(Driver):
    @classmethod
    def is_active(cls) -> bool:
        return True

    def get_current_target(self) -> Target:
        return TARGET

    def load(self, binary: bytes, metadata: Metadata, target: Target, device: int) -> Launcher:
        return _LoadedKernel(binary, metadata)


class _LoadedKernel:
    def __init__(self, binary: bytes, metadata: Metadata) -> None:
        with tempfile.NamedTemporaryFile(prefix="terrazzo-", suffix=".so", buffering=0) as file:
            file.write(binary)
            try:
                # A PyDLL keeps the GIL, so no two programs run at once, whichever threads launch them.
                self._library = ctypes.PyDLL(file.name)
            except OSError as error:
                raise TargetError(f"cannot load the kernel: {error}; TMPDIR must allow execution") from None
        weakref.finalize(
            self, ctypes.CDLL(None).dlclose, ctypes.c_void_p(self._library._handle)
        ).atexit = False
        self._scratch_bytes = ctypes.c_size_t.in_dll(self._library, "scratch_bytes").value
        self._packer = ParameterPacker(metadata["parameters"])
        self._sites = DebugSites(metadata)
        self._is_cooperative = metadata["launch_cooperative_grid"]

    def __call__(self, grid: Grid, stream: int, args: Sequence[Any]) -> None:
        if self._is_cooperative and math.prod(grid) > 1:
            raise OutOfResources(math.prod(grid), 1, "programs that run at once", "Use a smaller grid.")
        run_program, packed, extents = self._library.run_program, self._packer.pack(args), _Triple(*grid)
        scratch = np.empty(self._scratch_bytes, np.uint8).ctypes
        program = 0, 0, 0
        printer = _Printer(lambda site, operands: self._sites.print(site, program, operands))
        # Python has the loop, so Ctrl-C stops a launch after the program that is running.
        for number in range(math.prod(grid)):
            program = number % grid[0], number // grid[0] % grid[1], number // (grid[0] * grid[1])
            if site := run_program(packed, _Triple(*program), extents, scratch, printer):
                raise self._sites.failure(site, program)
