"""The rules of the language that are Hopper's own."""

from __future__ import annotations

from collections.abc import Sequence

from terrazzo.codegen.simt.engines import window
from terrazzo.frontend import Semantic
from terrazzo.ir import Value


class HopperSemantic(Semantic):
    # As in Triton: the tensor cores keep the whole sum of fp8 products, unless a dot says otherwise.
    usual_max_imprecise = 1 << 30

    def described(self, pointers: Value, fields: Sequence[Value]) -> Value:
        return self.builder.emit(window, pointers, *fields)
