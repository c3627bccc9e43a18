"""The code with which a GPU's thread prints, or fails an assertion, into the buffer that `reports` reads."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt import ThreadWriter
from terrazzo.ir import ops
from terrazzo.ir.types import i1, u64
from terrazzo.plugin.debugging import DebugSites
from terrazzo.plugin.gpu.reports import FAILED, HEADER_WORDS, LINE_WORDS, PROGRAM_ID, USED
from terrazzo.plugin.interfaces import Metadata


class ReportWriter(ThreadWriter):
    #: The kernel's parameter. It is null if the launcher knows nothing of it, or the launch goes in a graph.
    report_buffer: str

    @functools.cached_property
    def reports_metadata(self) -> Metadata:
        """What `Reports` needs to read the buffer. It grows as the kernel is written."""
        return {"print_formats": [], "print_words": LINE_WORDS, "assertions": []}

    def print_line(self, format: str, args: Sequence[Reg]) -> None:
        if format not in (formats := self.reports_metadata["print_formats"]):
            formats.append(format)
        with self.when(self.has_buffer()) as otherwise:
            self._append_line(formats.index(format), args)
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

    def report_failure(self, message: str) -> None:
        """For `fail`, where the kernel has a buffer. Only the first thread to fail leaves its record."""
        number = DebugSites(self.reports_metadata).add_assertion(message, self.span)
        swap = f"{self._report_address(FAILED)}, i64 0, i64 {number} {self._scope('gpu')}"
        outcome = self.raw(f"cmpxchg {swap}monotonic monotonic, align 8")
        with self.when(self.emit(i1, 1, f"extractvalue {{i64, i1}} {outcome}, 1")):
            ids = [self._word_of(self.program_id(axis)) for axis in range(3)]
            self._report(constant(PROGRAM_ID, u64), ids)

    def has_failed(self) -> Reg:
        """Whether any thread of the launch has reported a failure."""
        flag = f"{self._report_address(FAILED)} {self._scope('gpu')}monotonic, align 8"
        return self.op(ops.ne, self.emit(u64, 1, f"load atomic i64, {flag}"), 0)

    def has_buffer(self) -> Reg:
        return self.emit(i1, 1, f"icmp ne {self.report_buffer}, null")

    def _word_of(self, value: Reg) -> Reg:
        return self.reinterpret(value, u64) if value.dtype.bits == 64 else self.convert("zext", value, u64)

    def _report_address(self, word: Reg | int) -> str:
        index = constant(word, u64) if isinstance(word, int) else word
        return f"ptr addrspace(1) {self.raw(f'getelementptr i64, {self.report_buffer}, {index}')}"

    def _report(self, first: Reg, words: Sequence[Reg]) -> None:
        for k, word in enumerate(words):
            self.do(f"store {word}, {self._report_address(self.op(ops.add, first, k))}, align 8")
