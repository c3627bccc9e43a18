"""Writes a function of primitives as C that runs one program.

A scalar is a local variable, a tile is an array in scratch memory, and an op on tiles is a nest of loops.
No name or string of the user's reaches the C: variables are numbered, and so are prints and assertions.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from terrazzo.ir import Block, Function, Op, Shape, Value, ops
from terrazzo.plugin import DebugSites, Metadata

from terrazzo_c99 import scalars
from terrazzo_c99.scalars import c_type
from terrazzo_c99.storage import inlined_values

#: C for a position along each axis of a tile.
Index = Sequence[str]

_MODULE = """\
#include <stdint.h>
#include <string.h>

{accessors}

struct tiles {{
  char unused;
{tiles}
}};
const size_t scratch_bytes = sizeof(struct tiles);

/* Returns 0, or the number of the assertion that failed. */
int run_program(void **args, const int32_t *program_id, const int32_t *num_programs,
                struct tiles *restrict t, void print(int site, void **operands)) {{
{body}
  return 0;
}}
"""


def emit(function: Function, metadata: Metadata) -> str:
    emitter = _Emitter(function.body, DebugSites(metadata))
    for position, parameter in enumerate(function.body.args):
        name = emitter.declare(parameter)
        emitter.line(f"memcpy(&{name}, args[{position}], sizeof {name});")
    emitter.block(function.body)
    # Kernels written for GPUs divide by these to choose a grid.
    metadata.update(shared=emitter.tile_bytes + 1, n_regs=1)
    accessed = (op.operands[1].dtype for op in function.body.walk() if op.kind in _ACCESSES)
    accessors = "\n".join(map(scalars.accessors, sorted(set(map(c_type, accessed)))))
    return _MODULE.format(accessors=accessors, tiles="\n".join(emitter.tiles), body="\n".join(emitter.lines))


class _Emitter:
    def __init__(self, body: Block, sites: DebugSites) -> None:
        self.lines: list[str] = []
        self.tiles: list[str] = []
        self.tile_bytes = 0
        self._sites = sites
        self._inlined = inlined_values(body)
        self._names: dict[Value, str] = {}
        self._depth = 1

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    @contextlib.contextmanager
    def braces(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    @contextlib.contextmanager
    def loops(self, shape: Shape) -> Iterator[Index]:
        """What is written inside runs for each element of `shape`."""
        index = [f"i{axis}" if size > 1 else "0" for axis, size in enumerate(shape)]
        with contextlib.ExitStack() as nest:
            for i, size in zip(index, shape, strict=True):
                if size > 1:
                    nest.enter_context(self.braces(f"for (int {i} = 0; {i} < {size}; {i}++)"))
            yield index

    def declare(self, value: Value) -> str:
        name = f"v{len(self._names)}"
        if value.shape:
            self.tiles.append(f"  {c_type(value.dtype)} {name}[{value.type.size}];")
            self.tile_bytes += value.type.size * value.dtype.bytes
        else:
            self.line(f"{c_type(value.dtype)} {name};")
        return self._names.setdefault(value, f"t->{name}" if value.shape else name)

    def at(self, value: Value, index: Index = ()) -> str:
        """C for one element of a value."""
        if value.op and value in self._inlined:
            return self._compute(value.op, index)
        return self._element(value, index, value.shape)

    def _element(self, value: Value, index: Index, shape: Shape) -> str:
        """An element of a variable that is seen as having this shape."""
        terms = [f"{i} * {math.prod(shape[axis + 1 :])}" for axis, i in enumerate(index) if i != "0"]
        return self._names[value] + (f"[{' + '.join(terms) or 0}]" if value.shape else "")

    def _compute(self, op: Op, index: Index) -> str:
        kind, operands = op.kind, op.operands
        if kind is ops.const:
            return scalars.literal(op.attrs["value"], op.result.dtype)
        if kind is ops.program_id or kind is ops.num_programs:
            return f"{kind.name}[{op.attrs['axis']}]"
        if kind is ops.iota:
            return f"(int32_t){index[0]}"
        if kind is ops.broadcast:
            sizes = operands[0].shape
            return self.at(
                operands[0], [i if size > 1 else "0" for i, size in zip(index, sizes, strict=False)]
            )
        if kind is ops.reshape:
            source = operands[0]
            return self._element(source, index, op.result.shape) if source.shape else self.at(source)
        if kind is ops.gather:
            (source, indices), axis = operands, op.attrs["axis"]
            chosen = f"(uint64_t){self.at(indices, index)}"
            element = self.at(source, [*index[:axis], chosen, *index[axis + 1 :]])
            return f"({chosen} < {source.shape[axis]} ? {element} : 0)"
        elements = [self.at(operand, index) for operand in operands]
        if kind is ops.load:
            address, other, mask = elements
            return f"({mask} ? load_{c_type(op.result.dtype)}({address}) : {other})"
        return scalars.elementwise(op, elements)

    def block(self, block: Block) -> None:
        for op in block.ops:
            if op.kind in _STATEMENTS:
                _STATEMENTS[op.kind](self, op)
            elif op.result not in self._inlined:
                self.declare(op.result)
                with self.loops(op.result.shape) as index:
                    self.line(f"{self.at(op.result, index)} = {self._compute(op, index)};")

    def _assign(self, targets: Sequence[Value], sources: Sequence[Value]) -> None:
        for target, source in zip(targets, sources, strict=True):
            with self.loops(target.shape) as index:
                self.line(f"{self.at(target, index)} = {self.at(source, index)};")

    def _copy(self, value: Value) -> Value:
        copy = Value(value.type)
        self.declare(copy)
        self._assign([copy], [value])
        return copy

    def if_(self, op: Op) -> None:
        for result in op.results:
            self.declare(result)
        for header, region in zip((f"if ({self.at(op.operands[0])})", "else"), op.regions, strict=True):
            with self.braces(header):
                self.block(region)
                self._assign(op.results, region.results)

    def while_(self, op: Op) -> None:
        """A carried value is one variable: as the result, and as an argument of both regions."""
        condition, body = op.regions
        for result, tested, carried in zip(op.results, condition.args, body.args, strict=True):
            self._names[tested] = self._names[carried] = self.declare(result)
        self._assign(op.results, op.operands)
        with self.braces("for (;;)"):
            self.block(condition)
            self.line(f"if (!{self.at(condition.results[0])}) break;")
            self.block(body)
            # In `x, y = y, x`, the first assignment would overwrite what the second reads.
            self._assign(op.results, [self._copy(x) if x in body.args else x for x in body.results])

    def store(self, op: Op) -> None:
        with self.loops(op.operands[0].shape) as index:
            address, value, mask = (self.at(operand, index) for operand in op.operands)
            self.line(f"if ({mask}) store_{c_type(op.operands[1].dtype)}({address}, {value});")

    def atomic_cas(self, op: Op) -> None:
        """Only one program runs at a time, so plain accesses are atomic."""
        self.declare(op.result)
        dtype = op.result.dtype
        with self.loops(op.result.shape) as index:
            address, expected, value, mask, old = (self.at(x, index) for x in (*op.operands, op.result))
            self.line(f"{old} = {mask} ? load_{c_type(dtype)}({address}) : 0;")
            same = f"{scalars.bits_of(old, dtype)} == {scalars.bits_of(expected, dtype)}"
            self.line(f"if ({mask} && {same}) store_{c_type(dtype)}({address}, {value});")

    def print_(self, op: Op) -> None:
        addresses = [f"&{self._names[self._copy(value)]}" for value in op.operands]
        self.line(f"print({self._sites.add(op)}, (void *[]){{{', '.join(addresses) or 0}}});")

    def assert_(self, op: Op) -> None:
        with self.loops(op.operands[0].shape) as index:
            self.line(f"if (!{self.at(op.operands[0], index)}) return {self._sites.add(op)};")


_ACCESSES = {ops.load, ops.store, ops.atomic_cas}
#: The primitives that are not expressions.
_STATEMENTS = {
    ops.if_: _Emitter.if_,
    ops.while_: _Emitter.while_,
    ops.store: _Emitter.store,
    ops.atomic_cas: _Emitter.atomic_cas,
    ops.barrier: lambda emitter, op: None,  # a program is one thread
    ops.print_: _Emitter.print_,
    ops.assert_: _Emitter.assert_,
}
