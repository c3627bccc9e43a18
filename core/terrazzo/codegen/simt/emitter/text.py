"""LLVM text for one thread: control flow with phi nodes, source lines, and values packed into words."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Hashable, Iterator, Sequence

from terrazzo.codegen.llvm import ArithmeticWriter, Reg, constant, quoted, type_name
from terrazzo.errors import Span
from terrazzo.ir import DType, types
from terrazzo.ir.types import i1, i32, i64, u8


class LineTable:
    """Debug metadata with lines only. Its nodes are numbered from 100, which leaves a plugin the rest."""

    def __init__(self, name: str, span: Span) -> None:
        while span.caller is not None:
            span = span.caller
        self._nodes: dict[str, str] = {}
        file = self._file(span.file)
        self._unit = self._node(
            f'distinct !DICompileUnit(language: DW_LANG_C, file: {file}, producer: "terrazzo", '
            "isOptimized: true, runtimeVersion: 0, emissionKind: LineTablesOnly)"
        )
        self.subprogram = self._node(
            f"distinct !DISubprogram(name: {quoted(name)}, linkageName: {quoted(name)}, scope: {file}, "
            f"file: {file}, line: {span.line}, type: !DISubroutineType(types: !{{}}), "
            f"scopeLine: {span.line}, spFlags: DISPFlagDefinition | DISPFlagOptimized, unit: {self._unit})"
        )
        self._version = self._node('!{i32 2, !"Debug Info Version", i32 3}')

    def _node(self, text: str) -> str:
        return self._nodes.setdefault(text, f"!{100 + len(self._nodes)}")

    def _file(self, path: str) -> str:
        folder, name = os.path.split(path)
        return self._node(f"!DIFile(filename: {quoted(name)}, directory: {quoted(folder)})")

    def location(self, span: Span) -> str:
        file = self._file(span.file)
        scope = self._node(f"!DILexicalBlockFile(scope: {self.subprogram}, file: {file}, discriminator: 0)")
        caller = f", inlinedAt: {self.location(span.caller)}" if span.caller else ""
        column = min(span.column + 1, 0xFFFF)
        return self._node(f"!DILocation(line: {span.line}, column: {column}, scope: {scope}{caller})")

    def lines(self) -> list[str]:
        named = [f"!llvm.dbg.cu = !{{{self._unit}}}", f"!llvm.module.flags = !{{{self._version}}}"]
        return named + [f"{number} = {text}" for text, number in self._nodes.items()]


class KernelText(ArithmeticWriter):
    """A kernel's body. Loops and branches carry their values in phi nodes, and not in stack slots."""

    def __init__(self, contract: bool) -> None:
        super().__init__(contract)
        self.span: Span | None = None
        self.line_table: LineTable | None = None
        self._location = ""
        self._block = "entry"
        self._slots.append("entry:")
        #: For each narrow element that `unpack` made, its word and its position in that.
        self.places: dict[str, tuple[Reg, int]] = {}
        self._memos: list[dict[Hashable, Reg]] = [{}]

    def locate(self, span: Span | None) -> None:
        """Attribute what is written next to `span`."""
        if span is not None and span is not self.span:
            self.span = span
            self._location = f", !dbg {self.line_table.location(span)}" if self.line_table else ""

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}{self._location}")

    def emit(self, dtype: DType, lanes: int, instruction: str) -> Reg:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"  {name} = {instruction}{self._location}")
        return Reg(dtype, lanes, name)

    def raw(self, instruction: str) -> str:
        """Write an instruction whose type no `Reg` can have, such as a struct, and return its name."""
        return self.emit(i32, 1, instruction).ref

    def define(self, line: str) -> None:
        """Add a line to the module, once: a global, a declaration, or metadata numbered below 100."""
        self._globals.setdefault(line, line)

    def _jump(self, target: str, then_start: str) -> None:
        super()._jump(target, then_start)
        self._block = then_start

    def _branch(self, condition: Reg, if_true: str, if_false: str, likely: bool | None) -> None:
        super()._branch(condition, if_true, if_false, likely)
        self._block = if_true

    def remember(self, key: Hashable, make: Callable[[], Reg]) -> Reg:
        """What `make` gave for this key on every path to here, or else what it gives now."""
        for memo in self._memos:
            if key in memo:
                return memo[key]
        made = self._memos[-1][key] = make()
        return made

    @contextlib.contextmanager
    def when(self, condition: Reg, likely: bool | None = None) -> Iterator[Callable[[], None]]:
        def otherwise() -> None:
            self._memos[-1].clear()
            start_else()

        self._memos.append({})
        with super().when(condition, likely) as start_else:
            yield otherwise
        self._memos.pop()

    def end_thread(self) -> None:
        """Return from the kernel here. What is written next cannot be reached."""
        self.do("ret void")
        self._block = self._label()
        self._lines.append(f"{self._block}:")

    def choose(
        self,
        condition: Reg,
        if_true: Callable[[], Sequence[Reg]],
        if_false: Callable[[], Sequence[Reg]],
        likely: bool | None = None,
    ) -> list[Reg]:
        """Branch, and return what the side that was taken returns."""
        if condition.known is not None:
            return list(if_true() if condition.known else if_false())
        with self.when(condition, likely) as otherwise:
            firsts, first_block = if_true(), self._block
            otherwise()
            seconds, second_block = if_false(), self._block
        return [
            self.emit(a.dtype, a.lanes, f"phi {a.type} [{a.ref}, %{first_block}], [{b.ref}, %{second_block}]")
            for a, b in zip(firsts, seconds, strict=True)
        ]

    def loop(
        self,
        initial: Sequence[Reg],
        condition: Callable[[list[Reg]], Reg],
        body: Callable[[list[Reg]], Sequence[Reg]],
        rolled: bool = False,
    ) -> list[Reg]:
        """A `while` loop that carries values, and returns their last state. `rolled` forbids unrolling."""
        self._memos.append({})
        before, head, end = self._block, self._label(), self._label()
        self._jump(head, head)
        first_phi = len(self._lines)
        state = [self.emit(reg.dtype, reg.lanes, "phi") for reg in initial]
        self._branch(condition(state), self._label(), end, None)
        for k, (phi, start, step) in enumerate(zip(state, initial, body(state), strict=True)):
            edges = f"[{start.ref}, %{before}], [{step.ref}, %{self._block}]"
            self._lines[first_phi + k] = f"  {phi.ref} = phi {phi.type} {edges}"
        back = f"  br label %{head}"
        if rolled:
            node = f"!{1_000_000 + next(self._numbers)}"
            self.define(f'{node} = distinct !{{{node}, !{{!"llvm.loop.unroll.disable"}}}}')
            back += f", !llvm.loop {node}"
        self._lines += [back, f"{end}:"]
        self._memos.pop()
        self._block = end
        return state

    def vector(self, elements: Sequence[Reg]) -> Reg:
        first, count = elements[0], len(elements)
        if count == 1:
            return first
        if all(element.known is not None for element in elements):
            return Reg(first.dtype, count, f"<{', '.join(map(str, elements))}>")
        built = Reg(first.dtype, count, "poison")
        for k, element in enumerate(elements):
            built = self.emit(first.dtype, count, f"insertelement {built}, {element}, i32 {k}")
        return built

    def elements(self, vector: Reg) -> list[Reg]:
        return [self.lane(vector, k) for k in range(vector.lanes)]

    def load_words(self, address: str, size: int, volatile: bool = False, metadata: str = "") -> list[Reg]:
        dtype, count = types.integer(8 * min(size, 4)), max(size // 4, 1)
        type = type_name(dtype, count)
        words = self.emit(
            dtype, count, f"load {'volatile ' * volatile}{type}, {address}, align {size}{metadata}"
        )
        # LLVM splits a load whose only uses take it apart, and does not always join it up again.
        return self.elements(self.emit(dtype, count, f"freeze {words}") if count > 1 else words)

    def reinterpret(self, value: Reg, dtype: DType) -> Reg:
        """The same bits as a scalar or a vector of `dtype`. Neither type may be a pointer or i1."""
        lanes = value.dtype.bits * value.lanes // dtype.bits
        if type_name(dtype, lanes) == value.type:
            return Reg(dtype, lanes, value.ref)
        return self.emit(dtype, lanes, f"bitcast {value} to {type_name(dtype, lanes)}")

    def pack(self, elements: Sequence[Reg]) -> list[Reg]:
        """The bytes of `elements` as i32 words, or as one i8 or i16 if they are fewer than four."""
        dtype = elements[0].dtype
        if dtype is i1 or dtype.is_pointer:
            elements = [self.cast(x, u8) if dtype is i1 else self._op_bitcast(x, i64) for x in elements]
        if dtype.bytes == 8:
            return [word for x in elements for word in self.elements(self.reinterpret(x, i32))]
        step = 4 // dtype.bytes
        return [self._word(list(elements[k : k + step])) for k in range(0, len(elements), step)]

    def _word(self, parts: list[Reg]) -> Reg:
        dtype = types.integer(parts[0].dtype.bits * len(parts))
        word, _ = self.places.get(parts[0].ref, (parts[0], 0))
        if word.dtype.bits == dtype.bits and all(
            self.places.get(part.ref) == (word, k) for k, part in enumerate(parts)
        ):
            return word
        if all(part.ref.lstrip("-").isdigit() for part in parts):
            bits = parts[0].dtype.bits
            return constant(sum(int(x.ref) % (1 << bits) << bits * k for k, x in enumerate(parts)), dtype)
        if all(repr(part.known) == "0.0" for part in parts):
            return constant(0, dtype)
        return self.remember(tuple(parts), lambda: self.reinterpret(self.vector(parts), dtype))

    def unpack(self, words: Sequence[Reg], dtype: DType) -> list[Reg]:
        """The inverse of `pack`."""
        if dtype is i1:
            return [self.cast(byte, i1) for byte in self.unpack(words, u8)]
        if dtype.is_pointer:
            return [self._op_bitcast(address, dtype) for address in self.unpack(words, i64)]
        if dtype.bytes == 8:
            return [self.reinterpret(self.vector(words[k : k + 2]), dtype) for k in range(0, len(words), 2)]
        elements = []
        for word in words:
            parts = self.elements(self.reinterpret(word, dtype))
            if len(parts) > 1:
                self.places.update((part.ref, (word, k)) for k, part in enumerate(parts))
            elements += parts
        return elements
