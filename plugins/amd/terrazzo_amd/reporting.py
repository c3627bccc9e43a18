"""The code with which a thread prints or fails an assertion. `reports` describes the buffer."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt import ThreadWriter
from terrazzo.errors import Span
from terrazzo.ir import ops
from terrazzo.ir.types import i1, u64

from terrazzo_amd.reports import FAILED, HEADER_WORDS, LINE_WORDS, PROGRAM_ID, USED

#: The kernel's parameter. It is null if the launcher knows nothing of it, or the launch goes in a graph.
BUFFER = "ptr addrspace(1) %reports"


class ReportWriter(ThreadWriter):
    @functools.cached_property
    def formats(self) -> dict[str, int]:
        """The number of each line that the kernel may print."""
        return {}

    @functools.cached_property
    def assertions(self) -> dict[tuple[str, Span | None], int]:
        return {}

    def print_line(self, format: str, args: Sequence[Reg]) -> None:
        number = self.formats.setdefault(format, len(self.formats))
        words = [constant(number + 1, u64), *(self._word_of(arg) for arg in args)]
        with self.when(self._has_buffer()):
            update = f'{self._address(USED)}, i64 {len(words)} syncscope("agent") monotonic, align 8'
            start = self.emit(u64, 1, f"atomicrmw add {update}")
            with self.when(self.op(ops.le, start, LINE_WORDS - len(words))) as otherwise:
                self._write(self.op(ops.add, start, HEADER_WORDS), words)
                otherwise()
                with self.when(self.op(ops.lt, start, LINE_WORDS)):
                    self._write(self.op(ops.add, start, HEADER_WORDS), [self.zero(u64)])

    def fail(self, message: str) -> None:
        number = self.assertions.setdefault((message, self.span), len(self.assertions))
        with self.when(self._has_buffer()) as otherwise:
            swap = f'{self._address(FAILED)}, i64 0, i64 {number + 1} syncscope("agent") monotonic monotonic'
            outcome = self.raw(f"cmpxchg {swap}, align 8")
            with self.when(self.emit(i1, 1, f"extractvalue {{i64, i1}} {outcome}, 1")):
                ids = [self._word_of(self.program_id(axis)) for axis in range(3)]
                self._write(constant(PROGRAM_ID, u64), ids)
            # This ends the whole wave, so all its failing lanes must have come through the code above.
            self.call_void("llvm.amdgcn.wave.barrier")
            self.call_void("llvm.amdgcn.endpgm")
            otherwise()
            self.call_void("llvm.trap")

    def _has_buffer(self) -> Reg:
        return self.emit(i1, 1, f"icmp ne {BUFFER}, null")

    def _word_of(self, value: Reg) -> Reg:
        return self.reinterpret(value, u64) if value.dtype.bits == 64 else self.convert("zext", value, u64)

    def _address(self, word: Reg | int) -> str:
        index = constant(word, u64) if isinstance(word, int) else word
        return f"ptr addrspace(1) {self.raw(f'getelementptr i64, {BUFFER}, {index}')}"

    def _write(self, first: Reg, words: Sequence[Reg]) -> None:
        for k, word in enumerate(words):
            self.do(f"store {word}, {self._address(self.op(ops.add, first, k))}, align 8")
