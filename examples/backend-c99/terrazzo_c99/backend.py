"""The pipeline: from a kernel to the core's primitives, to C, and to a shared library."""

from __future__ import annotations

import sysconfig

from terrazzo.plugin import GPU_OPTIONS, Backend, Options, Stage

from terrazzo_c99.tools import CCompiler


class C99Backend(Backend):
    ignored_options = GPU_OPTIONS

    def hash(self) -> str:
        return f"{sysconfig.get_platform()} {CCompiler().locate()}"

    def stages(self, options: Options) -> list[Stage]:
        # A kernel that is in the cache needs neither of these.
        from terrazzo.codegen.primitives import lower_to_primitives

        from terrazzo_c99.emitter import emit

        return [
            Stage("primitives", lambda function, _: lower_to_primitives(function), kept=True),
            Stage("c", emit, kept=True),
            Stage("so", lambda source, _: CCompiler().build(source)),
        ]
