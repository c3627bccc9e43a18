"""Build the kernel that applies a formula to each element of some tensors. Sizes are never a part of it."""

from __future__ import annotations

import enum
import functools
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from terrazzo import ir, passes
from terrazzo._ufunc.elements import Element
from terrazzo._ufunc.geometry import Axis
from terrazzo._ufunc.tracing import converted, grouped, host_semantic, unmarked
from terrazzo.cache.keys import digest
from terrazzo.ir import Expr, Value, ops
from terrazzo.ir.types import i1, i8, i32, i64, pointer_to, u32
from terrazzo.runtime.arguments.readers import ALIGNMENT
from terrazzo.runtime.sources import IRSource, signature_name

if TYPE_CHECKING:
    from terrazzo._ufunc.formula import Formula
    from terrazzo.plugin import Backend, Options


class Walk(enum.Enum):
    """How programs share the elements. Each value is a tile's shape, the fastest axis first."""

    #: For a processor that runs a program as one thread, and so pays nothing for the masked part of a tile.
    RUN = (4096,)
    ROWS = (2048, 8)
    #: For tensors that are contiguous along different axes. Each reads and writes whole cache lines.
    SQUARES = (64, 64)
    #: For a processor with warps. A program takes consecutive elements whatever the shape, so none idles.
    FLAT = (1024,)
    WARP_SQUARES = (32, 32)


class Form(NamedTuple):
    """All that a kernel is specialised on, besides its formula. Inputs come before results."""

    walk: Walk
    #: The dtype in memory of each input and result, or None for a number that is passed by value.
    stored: tuple[Element | None, ...]
    #: For each axis, the stride of each tensor, or None if that is passed.
    strides: tuple[tuple[int | None, ...], ...]
    #: With `FLAT`: the tensors that are contiguous as a whole, and whether an offset may need 64 bits.
    dense: tuple[bool, ...] = ()
    is_huge: bool = False
    is_aligned: bool = False


def arrange(
    axes: Sequence[Axis], stored: tuple[Element | None, ...], has_warps: bool
) -> tuple[Form, list[int], int]:
    """The form of the kernel for these axes, the integers that follow its operands, and its programs."""
    axes, fastest = list(axes), axes[0].strides
    across = [k for k, axis in enumerate(axes) if _is_across(fastest, axis.strides)]
    if across:
        axes.insert(1, axes.pop(across[0]))
        walk = Walk.WARP_SQUARES if has_warps else Walk.SQUARES
    else:
        walk = Walk.FLAT if has_warps else Walk.RUN if len(axes) == 1 else Walk.ROWS
    tile = walk.value
    known = [
        [step if k < len(tile) and step in (0, 1) else None for step in a.strides] for k, a in enumerate(axes)
    ]
    form = Form(walk, stored, tuple(map(tuple, known)))
    sizes = [axis.size for axis in axes]
    if walk is Walk.FLAT:
        dense = [math.prod(sizes[:k]) for k in range(len(axes))]
        by_tensor = [list(steps) for steps in zip(*(axis.strides for axis in axes), strict=True)]
        reach = max(sum(abs(step) * size for step, size in zip(s, sizes, strict=True)) for s in by_tensor)
        is_dense = tuple(steps == dense for steps in by_tensor)
        form = form._replace(dense=is_dense, is_huge=not all(is_dense) and reach + tile[0] >= 2**30)
        programs = -(-math.prod(sizes) // tile[0])
    else:
        programs = math.prod(-(-size // edge) for size, edge in zip(sizes, tile, strict=False))
        programs *= math.prod(sizes[len(tile) :])
    passed = [
        step
        for axis, row in zip(axes, known, strict=True)
        for step, constant in zip(axis.strides, row, strict=True)
        if constant is None
    ]
    return form, sizes + passed, programs


def _is_across(fastest: Sequence[int], other: Sequence[int]) -> bool:
    return any(step == 1 and first not in (0, 1) for first, step in zip(fastest, other, strict=True))


def _in_memory(element: Element) -> ir.DType:
    return i8 if element.part.ir is i1 else element.part.ir


class KernelSource(IRSource):
    """Its parameters are the inputs, the results, the size of each axis, and the strides that are passed."""

    def __init__(self, formula: Formula, form: Form) -> None:
        self._formula, self._form = formula, form
        self.name, self.path, self.file = formula.name, formula.span.file, formula.span.file
        count = len(formula.results)
        names = [*formula.names, *(["out"] if count == 1 else [f"out.{k}" for k in range(count)])]
        parameters: list[tuple[str, ir.DType]] = []
        for name, element, stored in zip(names, formula.inputs + formula.results, form.stored, strict=True):
            if stored:
                parameters.append((name, pointer_to(_in_memory(stored))))
            else:
                parts = [name] if element.parts == 1 else [f"{name}.real", f"{name}.imag"]
                parameters += [(part, element.computed.part.ir) for part in parts]
        tensors = [name for name, stored in zip(names, form.stored, strict=True) if stored]
        parameters += [(f"size.{axis}", i64) for axis in range(len(form.strides))]
        for axis, steps in enumerate(form.strides):
            pairs = zip(tensors, steps, strict=True)
            parameters += [(f"{name}.stride.{axis}", i64) for name, step in pairs if step is None]
        self.arg_names = [name for name, _ in parameters]
        self._dtypes = [dtype for _, dtype in parameters]
        self._types = [signature_name(dtype.name) for dtype in self._dtypes]
        self.signature = dict(zip(self.arg_names, self._types, strict=True))
        self.constants = {}
        aligned = [k for k, dtype in enumerate(self._dtypes) if form.is_aligned and dtype.is_pointer]
        self._divisibility = {(k,): ALIGNMENT for k in aligned}

    def hash(self) -> str:
        return digest(self._formula.key, repr(self._form))

    def build(self, options: Options | None = None, backend: Backend | None = None) -> ir.Function:
        assert options is not None
        scalar = unmarked(self._formula.trace(host_semantic(options, backend)).function)
        body = ir.Block(map(ir.Type, self._dtypes))
        _KernelBuilder(self._formula, self._form, body, scalar).build()
        facts = [self._divisibility.get((k,), 1) for k in range(len(self.arg_names))]
        return ir.Function(self.name, list(map(ir.Parameter, self.arg_names, facts)), body)


class _Tile(NamedTuple):
    """A tensor's elements in one program: `base` and a stride for each axis, or else `base` and offsets."""

    base: Expr
    strides: Sequence[Expr] = ()
    offsets: Expr | None = None


class _KernelBuilder:
    def __init__(self, formula: Formula, form: Form, body: ir.Block, scalar: ir.Block) -> None:
        self.b = b = ir.Builder(body, formula.span)
        self.formula, self.form, self.scalar = formula, form, scalar
        self.shape = form.walk.value[::-1]
        rest = iter(body.args)
        pairs = zip(formula.inputs + formula.results, form.stored, strict=True)
        self.operands = [[next(rest) for _ in range(1 if stored else each.parts)] for each, stored in pairs]
        self.sizes = [Expr(b, next(rest)) for _ in form.strides]
        by_axis = [
            [Expr(b, next(rest) if step is None else b.const(step, i64)) for step in steps]
            for steps in form.strides
        ]
        #: Each tensor's address, and its stride along each axis, in parts of elements.
        self.tensors: list[tuple[Expr, list[Expr]]] = []
        for (pointer, *_), stored in zip(self.operands, form.stored, strict=True):
            if stored:
                steps = [row[len(self.tensors)] * stored.parts for row in by_axis]
                self.tensors.append((Expr(b, pointer), steps))

    def build(self) -> None:
        program = Expr(self.b, self.b.emit(ops.program_id, axis=0))
        tiles, remaining = self._flat(program) if self.form.walk is Walk.FLAT else self._boxes(program)
        if not self.form.is_aligned:
            self._apply(tiles, self._mask(remaining))
            return
        # Only an access with no mask can be a vector, since nothing is known of the size.
        whole = self.b.region((), lambda: self._apply(tiles, self.b.const(True, i1, self.shape)))
        partial = self.b.region((), lambda: self._apply(tiles, self._mask(remaining)))
        self.b.create(ops.if_, [(remaining[0] >= self.shape[0]).value], [whole, partial])

    def _boxes(self, program: Expr) -> tuple[list[_Tile], list[Expr]]:
        """Each tensor's tile, and the elements from the tile's start to the end of each of its axes."""
        tile = self.form.walk.value
        edges = [*tile, *[1] * (len(self.sizes) - len(tile))]
        counts = [
            ((size + (edge - 1)) / edge).cast(u32) for size, edge in zip(self.sizes, edges, strict=True)
        ]
        indices = _coordinates(program.cast(u32), counts)
        corner = [index.cast(i64) * edge for index, edge in zip(indices, edges, strict=True)]
        tiles = [
            _Tile(pointer.apply(ops.addptr, _dot(corner, steps)), steps[: len(tile)][::-1])
            for pointer, steps in self.tensors
        ]
        return tiles, [self.sizes[k] - corner[k] for k in reversed(range(len(tile)))]

    def _flat(self, program: Expr) -> tuple[list[_Tile], list[Expr]]:
        first = program.cast(i64) * self.shape[0]
        unsigned, signed = (i64, i64) if self.form.is_huge else (u32, i32)
        lanes = Expr(self.b, self.b.emit(ops.iota, size=self.shape[0])).cast(unsigned) + first.cast(unsigned)
        indices = [each.cast(signed) for each in _coordinates(lanes, [s.cast(unsigned) for s in self.sizes])]
        tiles = [
            _Tile(pointer.apply(ops.addptr, first * steps[0]), steps[:1])
            if is_dense or len(steps) == 1
            else _Tile(pointer, offsets=_dot(indices, [step.cast(signed) for step in steps]))
            for (pointer, steps), is_dense in zip(self.tensors, self.form.dense, strict=True)
        ]
        return tiles, [functools.reduce(operator.mul, self.sizes) - first]

    def _mask(self, remaining: Sequence[Expr]) -> Value:
        b, bounds = self.b, []
        for axis, (left, size) in enumerate(zip(remaining, self.shape, strict=True)):
            row = b.emit(ops.interval, b.const(0, i32), left.minimum(size).cast(i32).value, size=size)
            bounds.append(Expr(b, b.spread(row, axis, self.shape)))
        return functools.reduce(operator.and_, bounds).value

    def _pointers(self, tile: _Tile, stored: Element) -> list[Value]:
        """One for each part of the elements: two if they are complex."""
        bases = [tile.base.apply(ops.addptr, self.b.const(part, i32)) for part in range(stored.parts)]
        if tile.offsets is not None:
            return [base.apply(ops.addptr, tile.offsets).value for base in bases]
        strides = [stride.value for stride in tile.strides]
        return [self.b.emit(ops.strided, base.value, *strides, shape=self.shape) for base in bases]

    def _apply(self, tiles: Sequence[_Tile], mask: Value) -> list[Value]:
        """Every load comes before the first store, so that a result may take an input's place."""
        b, formula, rest, inputs = self.b, self.formula, iter(tiles), []
        for element, stored, parts in zip(formula.inputs, self.form.stored, self.operands, strict=False):
            if stored:
                other = b.const(0, _in_memory(stored), self.shape)
                parts = [b.emit(ops.load, at, other, mask) for at in self._pointers(next(rest), stored)]
                for step in (stored, element, element.computed):
                    parts = converted(b, parts, step)
            inputs += [b.broadcast(part, self.shape) for part in parts]
        results = grouped(passes.lift(b, self.scalar, inputs, mask), formula.results)
        for parts, element, stored in zip(
            results, formula.results, self.form.stored[-len(results) :], strict=True
        ):
            assert stored is not None
            values = converted(b, converted(b, parts, element), stored)
            for at, value in zip(self._pointers(next(rest), stored), values, strict=True):
                b.create(ops.store, [at, b.cast(value, _in_memory(stored)), mask])
        return []


def _coordinates(index: Expr, sizes: Sequence[Expr]) -> list[Expr]:
    coordinates = []
    for size in sizes[:-1]:
        quotient = index / size
        coordinates.append(index - quotient * size)
        index = quotient
    return [*coordinates, index]


def _dot(indices: Sequence[Expr], strides: Sequence[Expr]) -> Expr:
    return functools.reduce(operator.add, map(operator.mul, indices, strides))
