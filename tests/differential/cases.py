"""A kernel's source with all that is needed to launch it."""

import dataclasses
import linecache
import mmap

import numpy as np
from terrazzo import ir
from terrazzo.host.systems import system
from terrazzo.ir import numerics

from ..support.pages import protect

#: A pointer argument points at the middle of its buffer, with this many elements on either side.
REACH = 1 << 15

PRELUDE = """\
import terrazzo
import terrazzo.language as tl

@terrazzo.jit
def larger(a, b):
    if a > b:
        r = a
    else:
        r = b
    return r

@terrazzo.jit
def sum_and_least(a, x, b, y):
    return a + b, tl.minimum(x, y)

@terrazzo.jit
def compose(a, x, b, y):
    return a * b, x * b + y

@terrazzo.jit
def last_nonzero(a, b):
    return tl.where(b != 0, b, a)

@terrazzo.jit
def halvings(a, b):
    while a > 1:
        a = a // 2
        b += 1
    return b

@terrazzo.jit
"""


def ir_dtype(name):
    """The IR's type for a name in `tl`."""
    return ir.DType.named(name.replace("uint", "u").replace("int", "i").replace("float", "f"))


@dataclasses.dataclass(frozen=True)
class Pointer:
    """Pointers with the same `buffer` alias."""

    dtype: str
    buffer: int
    offset: int = 0


@dataclasses.dataclass(frozen=True)
class Case:
    seed: int
    body: str
    arguments: dict
    programs: int = 1

    @property
    def source(self):
        lines = "".join(f"    {line}\n" for line in self.body.splitlines())
        return f"def kernel({', '.join(self.arguments)}):\n{lines}"

    def __str__(self):
        arguments = "".join(f"\n# {name} = {value}" for name, value in self.arguments.items())
        return f"{self.source}# seed {self.seed}, {self.programs} programs{arguments}"

    def kernel(self):
        text, file, scope = (
            PRELUDE + self.source,
            f"<generated {hash(self.source)}>",
            {"__name__": "generated"},
        )
        linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
        exec(compile(text, file, "exec"), scope)
        return scope["kernel"]

    def memory(self):
        """Fresh buffers by number, and the launch's arguments and extents."""
        buffers, values, extents = {}, [], []
        for argument in self.arguments.values():
            if not isinstance(argument, Pointer):
                values.append(argument)
                extents.append(None)
                continue
            if argument.buffer not in buffers:
                buffers[argument.buffer] = self._buffer(argument)
            array = buffers[argument.buffer]
            values.append(array.ctypes.data + (REACH + argument.offset) * array.itemsize)
            extents.append((array.ctypes.data, array.ctypes.data + array.nbytes))
        return buffers, values, extents

    def _buffer(self, pointer):
        """Small integers, so that sums of floats are exact in any order."""
        rng, dtype = np.random.default_rng([self.seed, pointer.buffer]), ir_dtype(pointer.dtype)
        array = _before_a_guard_page(2 * REACH, numerics.numpy_dtype(dtype))
        array[:] = rng.integers(-4, 5, array.size).astype(array.dtype)
        if dtype.is_float and rng.random() < 0.15:
            array[rng.integers(REACH - 300, REACH + 300, 9)] = [np.nan, np.inf, -np.inf] * 3
        return array


def _before_a_guard_page(size, dtype):
    """An array whose next byte cannot be touched, not even by a masked lane."""
    length = size * dtype.itemsize
    array = np.frombuffer(mmap.mmap(-1, length + mmap.PAGESIZE, **system.private_mapping), dtype, size)
    protect(array.ctypes.data + length)
    return array
