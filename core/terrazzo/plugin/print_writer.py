"""The code with which a GPU's thread prints into the buffer that `reports` describes."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt import ThreadWriter
from terrazzo.ir import ops
from terrazzo.ir.types import i1, u64
from terrazzo.plugin.interfaces import Metadata
from terrazzo.plugin.reports import HEADER_WORDS, LINE_WORDS, USED


class PrintWriter(ThreadWriter):
    #: The kernel's parameter. It is null if the launcher knows nothing of it, or the launch goes in a graph.
    report_buffer: str

    @functools.cached_property
    def formats(self) -> dict[str, int]:
        """The number of each line that the kernel may print."""
        return {}

    def describe_prints(self) -> Metadata:
        """What `Reports` needs to read the lines."""
        return {"print_formats": list(self.formats), "print_words": LINE_WORDS}

    def print_line(self, format: str, args: Sequence[Reg]) -> None:
        with self.when(self._has_buffer()) as otherwise:
            self._append_line(self.formats.setdefault(format, len(self.formats)), args)
            otherwise()
            self.print_without_buffer(format, args)

    def print_without_buffer(self, format: str, args: Sequence[Reg]) -> None:
        """The vendor's own `printf`, if it has one."""

    def _append_line(self, number: int, args: Sequence[Reg]) -> None:
        words = [constant(number + 1, u64), *(self._word_of(arg) for arg in args)]
        update = f"{self._report_address(USED)}, i64 {len(words)} {self._scope('gpu')}monotonic, align 8"
        start = self.emit(u64, 1, f"atomicrmw add {update}")
        with self.when(self.op(ops.le, start, LINE_WORDS - len(words))) as otherwise:
            self._report(self.op(ops.add, start, HEADER_WORDS), words)
            otherwise()
            with self.when(self.op(ops.lt, start, LINE_WORDS)):
                self._report(self.op(ops.add, start, HEADER_WORDS), [self.zero(u64)])

    def _has_buffer(self) -> Reg:
        return self.emit(i1, 1, f"icmp ne {self.report_buffer}, null")

    def _word_of(self, value: Reg) -> Reg:
        return self.reinterpret(value, u64) if value.dtype.bits == 64 else self.convert("zext", value, u64)

    def _report_address(self, word: Reg | int) -> str:
        index = constant(word, u64) if isinstance(word, int) else word
        return f"ptr addrspace(1) {self.raw(f'getelementptr i64, {self.report_buffer}, {index}')}"

    def _report(self, first: Reg, words: Sequence[Reg]) -> None:
        for k, word in enumerate(words):
            self.do(f"store {word}, {self._report_address(self.op(ops.add, first, k))}, align 8")
