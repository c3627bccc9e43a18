"""The code with which a thread fails an assertion. HIP's own way would end the process."""

from __future__ import annotations

import functools

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.errors import Span
from terrazzo.ir import Function, ops
from terrazzo.ir.types import i1, u64
from terrazzo.plugin.print_writer import PrintWriter
from terrazzo.plugin.reports import FAILED, PROGRAM_ID


class AssertionWriter(PrintWriter):
    report_buffer = "ptr addrspace(1) %reports"

    @functools.cached_property
    def assertions(self) -> dict[tuple[str, Span | None], int]:
        return {}

    def begin(self, function: Function) -> list[Reg]:
        self._asserts = any(op.kind is ops.assert_ for op in function.body.walk())
        return super().begin(function)

    def fail(self, message: str) -> None:
        number = self.assertions.setdefault((message, self.span), len(self.assertions))
        with self.when(self._has_buffer()) as otherwise:
            swap = f'{self._report_address(FAILED)}, i64 0, i64 {number + 1} syncscope("agent")'
            outcome = self.raw(f"cmpxchg {swap} monotonic monotonic, align 8")
            with self.when(self.emit(i1, 1, f"extractvalue {{i64, i1}} {outcome}, 1")):
                ids = [self._word_of(self.program_id(axis)) for axis in range(3)]
                self._report(constant(PROGRAM_ID, u64), ids)
            # This ends the whole wave, so all its failing lanes must have come through the code above.
            self.call_void("llvm.amdgcn.wave.barrier")
            self.call_void("llvm.amdgcn.endpgm")
            otherwise()
            self.call_void("llvm.trap")

    def end_after_a_failure(self) -> None:
        """A barrier does not wait for a wave that has ended, so the others must find out and end too."""
        if not self._asserts:
            return
        with self.when(self._has_buffer()):
            flag = f'{self._report_address(FAILED)} syncscope("agent") monotonic, align 8'
            with self.when(self.op(ops.ne, self.emit(u64, 1, f"load atomic i64, {flag}"), 0), likely=False):
                self.call_void("llvm.amdgcn.endpgm")
