"""The rules of the language that are Hopper's own."""

from __future__ import annotations

from collections.abc import Sequence

from terrazzo.codegen.simt.engines import window
from terrazzo.frontend import Semantic
from terrazzo.ir import Value


class HopperSemantic(Semantic):
    # The tensor cores sum fp8 products in about 14 bits, so a long sum in them would lose whole terms.
    usual_max_imprecise = 128

    def described(self, pointers: Value, fields: Sequence[Value]) -> Value:
        return self.builder.emit(window, pointers, *fields)
