"""`Semantic`: the state of one compilation, joined with the language's rules for each topic."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from terrazzo.frontend import calls
from terrazzo.ir import Builder, DType, Value, ops
from terrazzo.language import core as tl
from terrazzo.language.builtins.arithmetic import ArithmeticRules
from terrazzo.language.builtins.block_access import BlockAccessRules
from terrazzo.language.builtins.coercion import CoercionRules
from terrazzo.language.builtins.collective import CollectiveRules
from terrazzo.language.builtins.debug import DebugRules
from terrazzo.language.builtins.matmul import MatmulRules
from terrazzo.language.builtins.memory import MemoryRules
from terrazzo.language.builtins.shapes import ShapeRules
from terrazzo.language.core import dtype
from terrazzo.language.types import from_ir

if TYPE_CHECKING:
    from terrazzo.plugin import Capabilities, Options, Target


class Semantic(
    CoercionRules,
    ArithmeticRules,
    ShapeRules,
    MemoryRules,
    BlockAccessRules,
    DebugRules,
    CollectiveRules,
    MatmulRules,
):
    """What a builtin is given as `_semantic`. A back end overrides the members that differ on its target.

    The topics are in `language/builtins/`. None inherits from another; each reaches the rest through `self`.
    A rule takes tensors and plain Python values, never constexprs. It reports a user's mistake with a
    TypeError or ValueError, to which the front end adds the kernel's line.
    """

    #: Whether the back end has `ops.clock`. A GPU has not: its threads would not agree on the time.
    has_clock = False
    #: What `max_num_imprecise_acc` is where a dot of 8-bit floats does not give it.
    usual_max_imprecise = 0

    def __init__(
        self,
        builder: Builder,
        options: Options,
        target: Target | None = None,
        capabilities: Capabilities | None = None,
        interpreting: bool = False,
    ) -> None:
        self.builder = builder
        self.options = options
        self.target = target
        self.capabilities = capabilities
        self.interpreting = interpreting
        #: Loop arguments that turned out never to change, and the values that they stand for.
        self.invariants: dict[Value, Value] = {}
        #: How many statements, expressions and unrolled iterations have been compiled.
        self.unrolled_size = 0

    def call(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> Any:
        """Call anything that a kernel can call. A device function is inlined."""
        return calls.call(self, fn, args, kwargs or {})

    def assemble(
        self, text: str, constraints: str, args: list[Value], dtypes: tuple[DType, ...], pure: bool, pack: int
    ) -> Sequence[Value]:
        """PTX becomes plain ops, unless the target assembles it. Other assembly is left to the back end."""
        from terrazzo.ptx import translation

        assembles_ptx = self.capabilities is not None and self.capabilities.assembles_ptx
        if not assembles_ptx and translation.is_ptx(text, constraints):
            b, has_clock = self.builder, self.has_clock or self.interpreting
            first = len(b.block.ops)
            with self.allow_overflow():
                results = translation.translate(b, text, constraints, args, dtypes, pack, has_clock)
            # The text may name a type that the target lacks.
            for type in dict.fromkeys(value.dtype for op in b.block.ops[first:] for value in op.results):
                self.element_type(from_ir(type))
            return results
        return self.builder.create(
            ops.inline_asm, args, text=text, constraints=constraints, dtypes=dtypes, pure=pure, pack=pack
        )

    def supports_atomic(self, update: str, type: dtype) -> bool:
        """Whether `tl.atomic_<update>` takes this element type."""
        if type.is_ptr() or (type.is_floating() and update in ("and", "or", "xor")):
            return False
        if type.primitive_bitwidth == 16:
            return update == "cas" or (update == "add" and type.is_floating())
        return type.primitive_bitwidth >= 32

    def descriptor_atomic_types(self, update: str) -> Sequence[dtype]:
        """The element types that `descriptor.atomic_<update>` takes."""
        others = (tl.float16, tl.bfloat16, tl.float32) if update == "add" else (tl.int64,)
        return (tl.int32, tl.uint32, tl.uint64, *others)

    def described(self, pointers: Value, fields: Sequence[Value]) -> Value:
        """Lets a target mark the pointers of a descriptor's block with all that they were made from."""
        return pointers
