"""AMX's instructions, as Intel's manual describes them, for generated code to call in their place."""

import ctypes
import re
import struct
import threading

import numpy as np

#: What would have raised #UD or #GP.
faults = []


class _Registers(threading.local):
    #: None while the registers are not configured.
    tiles = None

    def ldtilecfg(self, address):
        raw = ctypes.string_at(address, 64)
        palette, start_row, reserved, *sizes = struct.unpack("<BB14s16H16B", raw)
        shapes = list(zip(sizes[16:], sizes[:16], strict=True))
        assert (palette, start_row) == (1, 0) and not any(reserved) and shapes[8:] == [(0, 0)] * 8
        assert all(rows <= 16 and size <= 64 and (rows == 0) == (size == 0) for rows, size in shapes)
        self.tiles = [np.zeros(shape, np.uint8) for shape in shapes[:8]]

    def tilerelease(self):
        self.tiles = None

    def _tile(self, number):
        tile = self.tiles[number]
        assert tile.size and tile.shape[1] % 4 == 0
        return tile

    def tilezero(self, number):
        self._tile(number)[:] = 0

    def tileloadd64(self, number, address, stride):
        for k, row in enumerate(self._tile(number)):
            ctypes.memmove(row.ctypes.data, address + k * stride, row.size)

    def tilestored64(self, number, address, stride):
        for k, row in enumerate(self._tile(number)):
            ctypes.memmove(address + k * stride, row.ctypes.data, row.size)

    def _operands(self, *numbers):
        total, left, right = map(self._tile, numbers)
        assert len(set(numbers)) == 3
        assert total.shape == (len(left), right.shape[1]) and left.shape[1] == 4 * len(right)
        return total, left, right

    def tdpbusd(self, *numbers):
        total, left, right = self._operands(*numbers)
        left, right = left.reshape(len(left), -1, 4), right.view(np.int8).reshape(len(right), -1, 4)
        total.view(np.int32)[:] += np.einsum("mkb,knb->mn", left.astype(np.int32), right.astype(np.int32))

    def tdpbf16ps(self, *numbers):
        """The even and the odd products are summed apart. Denormals are zero, going in and coming out."""
        total, *factors = self._operands(*numbers)
        left, right = (
            _flushed((x.view(np.uint16).astype(np.uint32) << 16).view(np.float32)).reshape(len(x), -1, 2)
            for x in factors
        )
        sums = np.zeros((len(left), right.shape[1], 2), np.float32)
        for k in range(len(right)):
            sums = _flushed(sums + left[:, k, None].astype(np.float64) * right[None, k])
        total.view(np.float32)[:] = _flushed(_flushed(total.view(np.float32)) + _flushed(sums.sum(-1)))


def _flushed(numbers):
    rounded = numbers.astype(np.float32)
    return np.where(abs(rounded) < 2.0**-126, np.copysign(np.float32(0), rounded), rounded)


_registers = _Registers()
_TYPES = {"i8": ctypes.c_int8, "ptr": ctypes.c_void_p, "i64": ctypes.c_int64}
_callbacks = {}


def _callback(name, parameters):
    def run(*args):
        try:
            with np.errstate(all="ignore"):
                getattr(_registers, name)(*args)
        except (AssertionError, TypeError):
            faults.append((name, *args))

    type = ctypes.CFUNCTYPE(None, *(_TYPES[each] for each in parameters.split(", ") if each))
    return ctypes.cast(_callbacks.setdefault(name, type(run)), ctypes.c_void_p).value


def calling_the_model(text):
    """LLVM IR that is good only in this process."""
    for declaration, symbol, name, parameters in re.findall(
        r'(declare void (@"llvm\.x86\.(ldtile\w+|tile\w+|tdp\w+)")\((.*)\))', text
    ):
        text = text.replace(declaration, "").replace(
            symbol, f"inttoptr (i64 {_callback(name, parameters)} to ptr)"
        )
    return text
