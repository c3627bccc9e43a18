"""The pipeline: from a kernel to the core's primitives, to source code, and to a binary."""

from __future__ import annotations

from terrazzo.plugin import GPU_OPTIONS, Backend, Capabilities, Options, Stage


class Compiler(Backend):
    #: What the hardware lacks. Kernels that need it are refused, and `terrazzo conform` passes over them.
    capabilities = Capabilities()
    ignored_options = GPU_OPTIONS

    def hash(self) -> str:
        """The versions of any tools that the stages run. This package's source is in the key already."""
        return ""

    def stages(self, options: Options) -> list[Stage]:
        # A kernel that is in the cache needs none of these.
        from terrazzo.codegen.primitives import lower_to_primitives
        from terrazzo.passes import PRIMITIVES

        from .codegen import EXPRESSIONS, emit

        keep = EXPRESSIONS.keys() - PRIMITIVES
        return [
            Stage("primitives", lambda function, _: lower_to_primitives(function, keep), kept=True),
            Stage("source", emit, kept=True),
            # An assembler or a compiler would run here: see `terrazzo.plugin.tools.Tool`.
            Stage("binary", lambda source, _: source.encode()),
        ]
