"""Calling a vendor's C library with no compiler: binding its functions, and packing a kernel's arguments."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from terrazzo.errors import TargetError

#: A function's symbol, then the ctypes type of each parameter.
Signature = tuple[Any, ...]


class DriverError(TargetError):
    """A call into a vendor's library failed with `status`."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message, status)
        self.status = status

    def __str__(self) -> str:
        return self.args[0]


class CLibrary:
    """A library whose functions return an int that is zero for success.

    Each key of `signatures` is an attribute that calls the function and raises `DriverError` if it fails.
    Symbols are looked up on first use, so an old library is fine until something that it lacks is needed.
    """

    signatures: Mapping[str, Signature]

    def __init__(self, path: str) -> None:
        """Raises `OSError` if the library cannot be loaded."""
        self.path = path
        self._library = ctypes.CDLL(path)

    def explain(self, status: int) -> str:
        return f"error {status}"

    def unchecked(self, name: str) -> Any:
        """The function itself, which returns its status."""
        symbol, *parameters = self.signatures[name]
        try:
            function = self._library[symbol]
        except AttributeError:
            raise TargetError(f"{self.path} has no {symbol}; the driver is too old, so update it") from None
        function.argtypes, function.restype = parameters, ctypes.c_int
        return function

    def address(self, name: str) -> int | None:
        """The function's address, for native code to call."""
        return ctypes.cast(self.unchecked(name), ctypes.c_void_p).value

    def error(self, name: str, status: int) -> DriverError:
        return DriverError(f"{self.signatures[name][0]} failed: {self.explain(status)}", status)

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name not in self.signatures:
            raise AttributeError(name)
        function = self.unchecked(name)

        def call(*args: Any) -> None:
            if status := function(*args):
                raise self.error(name, status)

        setattr(self, name, call)
        return call

    def get(self, name: str, *args: Any) -> Any:
        """Call a function whose first parameter points at its result, and return that."""
        result = self.signatures[name][1]._type_()
        getattr(self, name)(ctypes.byref(result), *args)
        return result.value


_FORMATS = {"i1": "?", "f16": "e", "f32": "f", "f64": "d"} | {
    f"{sign}{bits}": code if sign == "i" else code.upper()
    for sign in "iu"
    for bits, code in ((8, "b"), (16, "h"), (32, "i"), (64, "q"))
}


class ParameterPacker(threading.local):
    """A kernel's arguments as GPU drivers take them: an array with the address of each.

    `parameters` are the IR's type names, and `null_pointers` more follow them. Each thread has a buffer of
    its own, since ctypes lets others run during a call.
    """

    def __init__(self, parameters: Sequence[str], null_pointers: int = 0) -> None:
        #: The floats that `struct` has no format for, which go as their bits.
        self._encoded = [(at, name) for at, name in enumerate(parameters) if not _format(name)]
        codes = [_format(name) or ("H" if name == "bf16" else "B") for name in parameters]
        self._pack = struct.Struct("=" + "".join(f"{c}{8 - struct.calcsize(c)}x" for c in codes)).pack_into
        count = len(parameters) + null_pointers
        self._slots = (ctypes.c_uint64 * count)()
        first = ctypes.addressof(self._slots)
        self._addresses = (ctypes.c_void_p * count)(*range(first, first + 8 * count, 8))

    def pack(self, args: Sequence[Any]) -> ctypes.Array[ctypes.c_void_p]:
        """The result is good until this thread packs again."""
        if self._encoded:
            args = list(args)
            for position, name in self._encoded:
                args[position] = _bits(args[position], name)
        self._pack(self._slots, 0, *args)
        return self._addresses


def _format(name: str) -> str | None:
    return "Q" if name.startswith("*") else _FORMATS.get(name)


def _bits(number: float, name: str) -> int:
    from terrazzo.ir import DType, numerics

    dtype = DType.named(name)
    return numerics.to_array(number, dtype).view(f"u{dtype.bytes}").item()
