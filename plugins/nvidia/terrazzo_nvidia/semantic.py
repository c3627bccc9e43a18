"""The rules of the language that only some chips have."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from terrazzo.codegen.simt.ops import window
from terrazzo.frontend import Semantic
from terrazzo.ir import Value


class TMASemantic(Semantic):
    def described(self, pointers: Value, fields: Sequence[Value]) -> Value:
        return self.builder.emit(window, pointers, *fields)


class HopperSemantic(TMASemantic):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The tensor cores sum fp8 products in about 14 bits, so a long sum in them would lose whole terms.
        asked = getattr(self.options, "max_num_imprecise_acc_default", None)
        self.usual_max_imprecise = 128 if asked is None else asked
