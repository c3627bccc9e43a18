"""The CPU's pipeline. The compiler proper is imported only when a kernel is not in the cache."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import llvmlite
from terrazzo import knobs
from terrazzo.codegen.llvm import host, machine
from terrazzo.errors import CompilationError, OutOfResources
from terrazzo.plugin import GPU_OPTIONS, Backend, DebugSites, Metadata, Options, Stage, Target

from terrazzo_cpu.chips import chip_named

if TYPE_CHECKING:
    from terrazzo.frontend import Semantic
    from terrazzo.ir import Function, Op

#: The most scratch memory that one program may need.
MAX_SCRATCH_BYTES = 1 << 30


class CPUBackend(Backend):
    ignored_options = GPU_OPTIONS

    def __init__(self, target: Target) -> None:
        self._chip = chip_named(target.arch)
        super().__init__(Target("cpu", self._chip.name, 1))

    def hash(self) -> str:
        return f"{self._chip.name} {self._chip.system} llvmlite {llvmlite.__version__}"

    def semantic_class(self) -> type[Semantic]:
        from terrazzo_cpu.semantic import CPUSemantic

        return CPUSemantic

    def stages(self, options: Options) -> list[Stage]:
        from terrazzo_cpu import lowering

        checks = [name for name in ("check", "check_races", "check_nans") if getattr(knobs.runtime, name)]
        regroups = not checks  # the checks must see each program apart, and whole
        structure = Stage("structure", lambda function, _: lowering.structure(function, may_coarsen=regroups))
        return [
            *(_with_checks(structure, checks) if checks else [structure]),
            Stage(
                "legalize", lambda function, _: lowering.legalize(function, self._chip, may_split=regroups)
            ),
            Stage("llir", lambda function, metadata: self._emit(function, options, metadata), kept=True),
            Stage(
                "obj", lambda text, _: machine.object_code(text, self._chip.for_llvm, tidy=True), kept=True
            ),
        ]

    def derived_outputs(self) -> Mapping[str, Callable[[Mapping[str, Any]], str]]:
        return {"asm": lambda outputs: machine.assembly(outputs["llir"], self._chip.for_llvm, tidy=True)}

    def _emit(self, function: Function, options: Options, metadata: Metadata) -> str:
        from terrazzo.ir import ops
        from terrazzo.passes import may_wait

        from terrazzo_cpu.emit.kernel import KernelEmitter
        from terrazzo_cpu.schedule.program_order import starts_in_order

        emitter = KernelEmitter(function, self._chip, options.enable_fp_fusion, DebugSites(metadata))
        scratch = emitter.context.schedule.scratch_bytes
        if scratch > MAX_SCRATCH_BYTES:
            raise OutOfResources(scratch, MAX_SCRATCH_BYTES, "scratch memory", "Use smaller blocks.")
        # The prefix keeps a kernel named `memcpy` from being taken for the C library's.
        symbol = "terrazzo_" + function.name.replace("\0", "_")
        text = emitter.emit(symbol)
        calls = [op for op in function.body.walk() if op.kind is ops.extern]
        if calls and "checked" in metadata:
            text, calls = self._join_helpers(text, calls)
        if calls:
            text = self._link(text, calls, [path for _, path in options.extern_libs])
        metadata.update(
            symbol=symbol,
            system=self._chip.system,
            scratch=scratch,
            meeting_bytes=function.attrs.get("meeting_bytes", 0),
            shared=max(scratch, 1),
            n_regs=self._chip.vector_registers,
            n_spills=0,
            cooperative=options.launch_cooperative_grid,
            ordered=starts_in_order(function),
            waits=any(map(may_wait, function.body.walk())),
            prints=any(op.kind is ops.print_ for op in function.body.walk()),
        )
        return text

    def _join_helpers(self, text: str, calls: list[Op]) -> tuple[str, list[Op]]:
        """Add the functions that the checks call. Also returns the other calls."""
        from terrazzo_cpu.checked import slow_path
        from terrazzo_cpu.monitored import calls as monitor_calls

        for module in (slow_path, monitor_calls):
            others = [call for call in calls if call.attrs["symbol"] not in module.EXPORTS]
            if others != calls:
                text = machine.join(
                    [text, module.module_text()], self._chip.for_llvm, private=[*module.EXPORTS]
                )
            calls = others
        return text, calls

    def _link(self, text: str, calls: list[Op], libraries: list[str]) -> str:
        text, missing = machine.link(text, self._chip.for_llvm, libraries)
        for call in calls:
            if (name := call.attrs["symbol"]) in missing and not host.has_function(name):
                raise CompilationError(
                    f"no library defines {name!r}; name one that does in extern_libs", call.span
                )
        return text


def _with_checks(structure: Stage, checks: list[str]) -> list[Stage]:
    """`checks` names the knobs that are on."""
    from terrazzo.runtime.checks.interpreted import packed
    from terrazzo.runtime.checks.nans import STORES_A_NAN, stop_at_fresh_nans
    from terrazzo.runtime.checks.sites import drop_blind_acquires

    from terrazzo_cpu.checked.expand import expand
    from terrazzo_cpu.checked.instrument import instrument
    from terrazzo_cpu.monitored.instrument import add_parameters, report_accesses

    bounds, monitored = "check" in checks, checks != ["check"]

    def prepare(function: Function, metadata: Metadata) -> Function:
        metadata.update(checked=True, checks=checks)
        if "check_races" in checks:  # while only the kernel itself uses the results of its atomics
            function = drop_blind_acquires(function)
        if "check_nans" in checks:
            source, function = function, stop_at_fresh_nans(function)
            if any(op.attrs.get("message") == STORES_A_NAN for op in function.body.walk()):
                metadata["unmonitored"] = packed(source)
        function = add_parameters(function) if monitored else function
        return instrument(function) if bounds else function

    def complete(function: Function, metadata: Metadata) -> Function:
        if monitored:  # each report follows the test of the bounds, since the monitor touches the memory too
            function, metadata["monitored_sites"] = report_accesses(function, len(metadata["parameters"]))
        if bounds:
            function, metadata["sites"], metadata["has_unknown_origins"] = expand(function)
        return function

    return [Stage("instrument", prepare), structure, Stage("check", complete)]
