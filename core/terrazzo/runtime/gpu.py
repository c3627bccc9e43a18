"""The part of a GPU's pipeline that every vendor shares: from tile IR to optimised LLVM IR."""

from __future__ import annotations

import abc
import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from terrazzo import knobs
from terrazzo.errors import CompilationError, OutOfResources
from terrazzo.plugin import Backend, Metadata, Stage

if TYPE_CHECKING:
    from terrazzo.codegen.llvm.machine import Machine
    from terrazzo.codegen.simt import Hardware, Program, ThreadWriter
    from terrazzo.ir import Function, OpKind
    from terrazzo.passes import Rule

#: Code grows with them, and compile time faster still. A thread has about 250 registers to hold them in.
_MAX_ELEMENTS_PER_THREAD = 2048


class GPUBackend(Backend):
    """A subclass should import the compiler proper inside its methods: a cached kernel needs none of it."""

    max_shared_bytes: int
    max_threads = 1024

    @abc.abstractmethod
    def hardware(self, options: Any) -> Hardware: ...

    @abc.abstractmethod
    def rules(self) -> Mapping[OpKind, Rule]:
        """They reduce a kernel to the ops that the writer has code for."""

    @abc.abstractmethod
    def writer(self, hardware: Hardware, options: Any, line_info: bool) -> ThreadWriter: ...

    @abc.abstractmethod
    def machine(self) -> Machine: ...

    @abc.abstractmethod
    def describe(self, function: Function, writer: Any, options: Any) -> Metadata:
        """What the driver needs beyond `num_warps`, `warp_size`, `shared` and `launch_cooperative_grid`."""

    @abc.abstractmethod
    def binary_stages(self, options: Any) -> list[Stage]:
        """The stages after `llir`."""

    def libraries(self, options: Any, symbols: Collection[str]) -> list[str]:
        """The files to link into a kernel that calls these external functions."""
        return [path for _, path in options.extern_libs]

    def program_passes(self, options: Any) -> list[Callable[[Program], None]]:
        """They change a program that has its layouts, but no shared memory or barriers yet."""
        from terrazzo.codegen.simt.boxes.lowering import BoxCopies
        from terrazzo.codegen.simt.boxes.producer import specialize
        from terrazzo.codegen.simt.overlap import spare_slots
        from terrazzo.codegen.simt.pipelining import pipeline
        from terrazzo.codegen.simt.pipelining.transports import AsyncCopies

        stages, transports = options.num_stages, (AsyncCopies(), BoxCopies())
        return [
            functools.partial(specialize, stages=stages),
            functools.partial(pipeline, stages=stages, transports=transports, spare_slots=spare_slots),
        ]

    def stages(self, options: Any) -> list[Stage]:
        from terrazzo import passes
        from terrazzo.codegen import simt

        hardware = self.hardware(options)

        def prepare(function: Function, _: Metadata) -> Function:
            if hardware.threads > self.max_threads:
                raise OutOfResources(hardware.threads, self.max_threads, "threads")
            largest = max((value.type.size for op in function.body.walk() for value in op.results), default=1)
            if (each := -(-largest // hardware.threads)) > _MAX_ELEMENTS_PER_THREAD:
                what = "elements of a tile for each thread"
                advice = "Use smaller blocks or a larger num_warps."
                raise OutOfResources(each, _MAX_ELEMENTS_PER_THREAD, what, advice)
            return simt.prepare(function, hardware)

        def legalize(function: Function, _: Metadata) -> Function:
            return passes.remove_dead_code(passes.decompose(function, self.rules()))

        def llir(function: Function, metadata: Metadata) -> str:
            program = simt.distribute(function, hardware, self.program_passes(options))
            if program.shared_bytes > self.max_shared_bytes and program.extra_warps:
                # A producer never lends its buffers to the rest of the kernel, and is only a hint.
                alone = dataclasses.replace(hardware, producer_warps=0)
                program = simt.distribute(function, alone, self.program_passes(options))
            if program.shared_bytes > self.max_shared_bytes and not program.has_rings:
                # Prefetched tiles are all shared at once, which `num_stages` did not ask for.
                plain = self.program_passes(dataclasses.replace(options, num_stages=1))
                program = simt.distribute(function, hardware, plain)
            if program.shared_bytes > self.max_shared_bytes:
                raise OutOfResources(program.shared_bytes, self.max_shared_bytes, "shared memory")
            writer = self.writer(hardware, options, not knobs.compilation.disable_line_info)
            text = self._optimize(simt.emit(program, writer), function, options)
            metadata.update(
                self.describe(function, writer, options),
                num_warps=hardware.num_warps + program.extra_warps,
                warp_size=hardware.warp_size,
                shared=program.shared_bytes,
                launch_cooperative_grid=bool(options.launch_cooperative_grid),
            )
            return text

        stages = [Stage("prepare", prepare), Stage("legalize", legalize), Stage("llir", llir, kept=True)]
        return stages + self.binary_stages(options)

    def _optimize(self, text: str, function: Function, options: Any) -> str:
        from terrazzo.codegen.llvm import machine, quoted
        from terrazzo.host.workers import isolated
        from terrazzo.ir import ops

        calls = {op.attrs["symbol"]: op.span for op in function.body.walk() if op.kind is ops.extern}
        text = isolated(
            machine.optimize, text, self.machine(), self.libraries(options, calls) if calls else []
        )
        for name, span in calls.items():
            spelling = f"{re.escape(name)}|{re.escape(quoted(name))}"
            if not name.startswith("llvm.") and re.search(rf"^declare .* @({spelling})\(", text, re.M):
                raise CompilationError(
                    f"no library defines {name!r}; name one that does in extern_libs", span
                )
        return text
