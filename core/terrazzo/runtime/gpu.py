"""The stages that every GPU has: one for each pass of `codegen.simt.pipeline`, then optimised LLVM IR."""

from __future__ import annotations

import abc
import dataclasses
import functools
import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from terrazzo import knobs
from terrazzo.errors import CompilationError, OutOfResources
from terrazzo.plugin import Backend, Metadata, Retry, Stage

if TYPE_CHECKING:
    from terrazzo.codegen.llvm.machine import Machine
    from terrazzo.codegen.simt import Hardware, Pass, Program, ThreadWriter
    from terrazzo.ir import Function, OpKind
    from terrazzo.passes import Rule

#: Code grows with them, and compile time faster still. A thread has about 250 registers to hold them in.
_MAX_ELEMENTS_PER_THREAD = 2048


def _tile_warps(function: Function, options: Any) -> int:
    """The warps that hold the tiles. A pass may have asked for more, to go with the warps of a role."""
    attrs = function.attrs
    return options.num_warps if "no_roles" in attrs else attrs.get("num_warps", options.num_warps)


class GPUBackend(Backend):
    """A subclass should import the compiler proper inside its methods: a cached kernel needs none of it."""

    max_shared_bytes: int
    max_threads = 1024
    #: Of LLVM's optimiser, as in `-O3`.
    optimization_level = 3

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

    def passes(self, options: Any) -> list[Pass]:
        """The passes from tile IR to the emitter's input. A subclass may add to the list, or edit it."""
        from terrazzo.codegen.simt.pipeline import DISTRIBUTION, PREPARATION, Pass
        from terrazzo.passes import decompose, remove_dead_code

        legalize = Pass.rewriting("legalize", lambda f, _: remove_dead_code(decompose(f, self.rules())))
        return [Pass("check_sizes", self._check_sizes), *PREPARATION, legalize, *DISTRIBUTION]

    def stages(self, options: Any) -> list[Stage]:
        from terrazzo.codegen.simt import Program

        hardware = functools.cache(lambda warps: self.hardware(dataclasses.replace(options, num_warps=warps)))

        def program_of(function: Function) -> Program:
            offered = hardware(_tile_warps(function, options))
            offered = dataclasses.replace(offered, roles=()) if "no_roles" in function.attrs else offered
            return Program(function, offered, 1 if "no_prefetch" in function.attrs else options.num_stages)

        def run(each: Pass, function: Function, _: Metadata) -> Function:
            each.run(program := program_of(function))
            return program.function

        stages = [Stage(each.name, functools.partial(run, each)) for each in self.passes(options)]
        llir = Stage("llir", lambda f, metadata: self._llir(program_of(f), options, metadata), kept=True)
        return [*stages, llir, *self.binary_stages(options)]

    def verify(self, function: Function, options: Any) -> None:
        from terrazzo.codegen.simt import Program, verifier

        options = dataclasses.replace(options, num_warps=_tile_warps(function, options))
        verifier.verify(Program(function, self.hardware(options)))

    def _check_sizes(self, program: Program) -> None:
        threads, body = program.hardware.threads, program.function.body
        if threads > self.max_threads:
            raise OutOfResources(threads, self.max_threads, "threads")
        largest = max((value.type.size for op in body.walk() for value in op.results), default=1)
        if (each := -(-largest // threads)) > _MAX_ELEMENTS_PER_THREAD:
            what, advice = "elements of a tile for each thread", "Use smaller blocks or a larger num_warps."
            raise OutOfResources(each, _MAX_ELEMENTS_PER_THREAD, what, advice)

    def check_shared_memory(self, program: Program) -> None:
        """What the kernel's author did not ask for is given up before the kernel is."""
        from terrazzo.codegen.simt.ops import ring

        if program.shared_bytes <= self.max_shared_bytes:
            return
        shortage = program.shared_bytes, self.max_shared_bytes, "shared memory"
        if program.roles:  # they never lend their buffers to the rest of the kernel, and are only a hint
            raise Retry(*shortage, "layouts", {"no_roles": True})
        if "lavish" in program.function.attrs:
            raise Retry(*shortage, "layouts", {"frugal": True})
        has_rings = any(op.kind is ring for op in program.function.body.walk())
        if program.num_stages > 1 and not has_rings:
            # Tiles that are prefetched into registers are all shared at once.
            raise Retry(*shortage, "layouts", {"no_prefetch": True})
        if not has_rings and "short_buffers" not in program.function.attrs:
            raise Retry(*shortage, "layouts", {"short_buffers": True, "frugal": True})
        if program.cluster_size > 1:  # its blocks may each hold a tile both whole and in part
            raise Retry(*shortage, "cluster", {"one_block": True})
        raise OutOfResources(*shortage)

    def _llir(self, program: Program, options: Any, metadata: Metadata) -> str:
        from terrazzo.codegen.simt import emit

        self.check_shared_memory(program)
        function, hardware = program.function, program.hardware
        writer = self.writer(hardware, options, not knobs.compilation.disable_line_info)
        text = self._optimize(emit(program, writer), function, options)
        metadata.update(
            self.describe(function, writer, options),
            num_warps=hardware.num_warps + program.extra_warps,
            warp_size=hardware.warp_size,
            shared=program.shared_bytes,
            launch_cooperative_grid=bool(options.launch_cooperative_grid),
        )
        return text

    def _optimize(self, text: str, function: Function, options: Any) -> str:
        from terrazzo.codegen.llvm import machine, quoted
        from terrazzo.host.workers import isolated
        from terrazzo.ir import ops

        calls = {op.attrs["symbol"]: op.span for op in function.body.walk() if op.kind is ops.extern}
        libraries = self.libraries(options, calls) if calls else []
        text = isolated(machine.optimize, text, self.machine(), libraries, self.optimization_level)
        for name, span in calls.items():
            spelling = f"{re.escape(name)}|{re.escape(quoted(name))}"
            if not name.startswith("llvm.") and re.search(rf"^declare .* @({spelling})\(", text, re.M):
                raise CompilationError(
                    f"no library defines {name!r}; name one that does in extern_libs", span
                )
        return text
