"""The state that the emitters of all ops share, and the arithmetic on a thread's number."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.analysis.speculation import formula_of
from terrazzo.codegen.simt.emitter.writer import ThreadWriter
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.layout import Layout, Packed
from terrazzo.codegen.simt.layouts.views import VIEWS, view_of
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Block, Op, OpKind, Value, ops
from terrazzo.ir.types import i1, i32

#: One thread's part of a tile: its registers, by their offset in the layout.
Tile = dict[int, Reg]
#: Writes an op, and returns the tiles of its results, if it has any.
Emitter = Callable[["Context", Op], Sequence[Tile] | None]
#: In ops. The loops that kernels spend their time in have a few hundred.
_LONG_LOOP = 1000


class Context:
    """What an emitter is given beside its op. `tiles` has the registers of each value so far."""

    def __init__(
        self, program: Program, writer: ThreadWriter, emitters: Mapping[OpKind, Emitter], default: Emitter
    ) -> None:
        self.program = program
        self.hardware = program.hardware
        self.w = writer
        self.tiles: dict[Value, Tile] = {}
        self._emitters = emitters
        self._default = default
        #: Within a long loop, the thread's number for this trip.
        self._thread: Reg | None = None
        self._needed: dict[Value, int] = defaultdict(int)
        self._find_needed(program.function.body)

    def _find_needed(self, block: Block) -> None:
        """The index bits along which each value is read. A wide access reads only its first address."""
        needed = self._needed
        needed.update(dict.fromkeys(block.results, -1))
        for op in reversed(block.ops):
            masks = [-1] * len(op.operands)
            if op.kind in (ops.load, ops.store, simt.copy):
                masks[0] = ~sum(op.notes.get("vector", ()))
                masks[-1] = -1 if "ragged" in op.notes else masks[0]
                by_formula = "rolled" in op.notes or "swizzled" in op.notes
                masks = [0] * len(masks) if by_formula else masks
                if "speculative" in op.notes or by_formula:
                    needed.update(dict.fromkeys(formula_of(op).inputs, -1))
            elif op.kind in VIEWS and op.kind is not ops.concat:
                view = view_of(op)
                masks[0] = gf2.apply(view.matrix, needed[op.result]) | view.start
            elif op.kind.elementwise and len(op.results) == 1 and not op.kind.writes:
                derived = op.notes.get("repeats", 0) | sum(bit for bit, _ in op.notes.get("steps", ()))
                masks = [needed[op.result] & ~derived] * len(masks)
            for value, mask in zip(op.operands, masks, strict=True):
                needed[value] |= mask
            for region in op.regions:
                self._find_needed(region)

    def run(self, block: Block, args: Sequence[Tile]) -> list[Tile]:
        self.tiles.update(zip(block.args, args, strict=True))
        outer = self.w.span
        for op in block.ops:
            self.w.locate(op.span)
            results = self._emitters.get(op.kind, self._default)(self, op)
            self.tiles.update(zip(op.results, results or (), strict=True))
        self.w.locate(outer)
        return [self.tiles[value] for value in block.results]

    def run_trip(self, body: Block, args: Sequence[Tile]) -> list[Tile]:
        """`run` for a loop's body. In a long or crowded one, each trip takes the thread's number afresh.

        LLVM would otherwise hoist all the addresses and masks that follow from it, which are cheap to make
        and too many to keep.
        """
        outer = self._thread
        if next(itertools.islice(body.walk(), _LONG_LOOP, None), None) or self.hardware.is_crowded(body):
            last = self.hardware.threads + self.program.extra_warps * self.hardware.warp_size - 1
            self._thread = self.w.op(ops.and_, self.w.opaque(self.thread), (1 << last.bit_length()) - 1)
        results, self._thread = self.run(body, args), outer
        return results

    def call(self, region: Block, args: Sequence[Reg]) -> list[Reg]:
        """Run a region over scalars."""
        return [tile[0] for tile in self.run(region, [{0: arg} for arg in args])]

    def operands(self, op: Op) -> list[Tile]:
        return [self.tiles[value] for value in op.operands]

    def layout(self, value: Value) -> Layout:
        return self.program.layout(value)

    def packing(self, value: Value) -> Sequence[int] | None:
        return value.type.placement.bits if isinstance(value.type.placement, Packed) else None

    def scalars(self, values: Iterable[Value]) -> list[Reg]:
        return [self.tiles[value][0] for value in values]

    def offsets(self, value: Value) -> list[int]:
        """The offsets of the registers of `value` that something reads."""
        layout = self.layout(value)
        needed = layout.register_mask & self._needed[value]
        if packed := self.packing(value):
            return gf2.span(dict.fromkeys([*(bit for bit in packed if bit & needed), *gf2.bits(needed)]))
        return layout.offsets if needed == layout.register_mask else gf2.span(gf2.bits(needed))

    @property
    def thread(self) -> Reg:
        return self._thread or self.w.remember("thread", self.w.thread_id)

    def linear(self, matrix: Sequence[int], vector: Reg) -> Reg:
        """`gf2.apply` at run time. Bits that move equally far share a shift: (4, 8) is `(x & 3) << 2`."""
        w = self.w
        masks: dict[int, int] = defaultdict(int)
        for k, column in enumerate(matrix):
            for bit in gf2.bits(column):
                masks[gf2.log2(bit) - k] |= 1 << k
        terms = []
        for shift, mask in masks.items():
            term = w.op(ops.and_, vector, mask)
            terms.append(
                w.instruction("shl" if shift > 0 else "lshr", term, constant(abs(shift), i32))
                if shift
                else term
            )
        return functools.reduce(lambda a, b: w.op(ops.xor, a, b), terms) if terms else constant(0, i32)

    def of_thread(self, matrix: Sequence[int]) -> Reg:
        """A linear function of the thread's number."""
        return self.w.remember((self._thread, *matrix), lambda: self.linear(matrix, self.thread))

    def any_of(self, conditions: Iterable[Reg]) -> Reg:
        return self._joined(ops.or_, tuple(dict.fromkeys(conditions)))

    def all_of(self, conditions: Iterable[Reg]) -> Reg:
        return self._joined(ops.and_, tuple(dict.fromkeys(conditions)))

    def _joined(self, kind: OpKind, terms: tuple[Reg, ...]) -> Reg:
        return self.w.remember(
            (kind, terms), lambda: functools.reduce(functools.partial(self.w.op, kind), terms)
        )

    def is_first(self, mask: int) -> Reg:
        """Whether the thread's number has none of the bits in `mask`."""
        return self.has_bits(mask, 0)

    def has_bits(self, mask: int, bits: int) -> Reg:
        """Whether, of the bits in `mask`, the thread's number has just these."""
        if not mask:
            return constant(True, i1)
        return self.w.remember(
            ("bits", self._thread, mask, bits),
            lambda: self.w.op(ops.eq, self.w.op(ops.and_, self.thread, mask), bits),
        )

    def lacks(self, layout: Layout, bits: int) -> Reg:
        """Whether the thread's elements have none of these index bits, which must be its number's."""
        return self.is_first(sum(1 << k for k, bit in enumerate(layout.threads) if bit & bits))

    def pick(self, layout: Layout, bits: Sequence[int], choices: Sequence[Reg]) -> Reg:
        """The choice whose number is spelt by these index bits of the thread's elements."""
        for bit in bits:
            clear = self.lacks(layout, bit)
            pairs = zip(choices[::2], choices[1::2], strict=True)
            choices = [a if a == b else self.w.op(ops.select, clear, a, b) for a, b in pairs]
        return choices[0]

    def shuffled(self, elements: Sequence[Reg], move: Callable[[Reg], Reg]) -> list[Reg]:
        """Apply a shuffle of i32 words to elements of any one type."""
        w = self.w
        words = [w.cast(move(w.cast(word, i32)), word.dtype) for word in w.pack(elements)]
        return w.unpack(words, elements[0].dtype)
