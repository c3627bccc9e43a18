"""The pipeline to a cubin. The compiler proper is imported only when a kernel is not in the cache."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import llvmlite
from terrazzo import knobs
from terrazzo.errors import CompilationError, OutOfResources
from terrazzo.plugin import GPU_OPTIONS, Capabilities, Metadata, OptionError, Retry, Stage, Target, Usage
from terrazzo.plugin.gpu import GPUOptions
from terrazzo.plugin.tools import ToolError, dotted
from terrazzo.runtime.gpu import GPUBackend

from terrazzo_nvidia import ptx, schedules, tools
from terrazzo_nvidia.chips import WARP_SIZE, chip_for
from terrazzo_nvidia.libcuda import driver_version

if TYPE_CHECKING:
    from terrazzo.codegen.llvm.machine import Machine
    from terrazzo.codegen.simt import Hardware, Pass, Program, ThreadWriter
    from terrazzo.frontend import Semantic
    from terrazzo.ir import Function, OpKind
    from terrazzo.passes import Rule

    from terrazzo_nvidia.assembler import Assembler
    from terrazzo_nvidia.writer import PTXWriter

#: LLVM's schedulers that finish with one element before they start on the next.
_FRUGAL_SCHEDULERS = "list-ilp", "list-burr"


@dataclass(frozen=True)
class CUDAOptions(GPUOptions):
    maxnreg: int | None = None
    ptx_version: int | None = None
    ptx_options: str = ""
    enable_reflect_ftz: bool = False
    launch_pdl: bool = False
    #: `max_num_imprecise_acc` for the dots of 8-bit floats that do not give it. None keeps them accurate.
    max_num_imprecise_acc_default: int | None = None
    schedule: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        schedules.parse(self.schedule)
        if self.maxnreg is not None:
            self.require_integer("maxnreg", range(1, 257))
        if self.ptx_version is not None:
            self.require_integer("ptx_version", range(70, 100))
        if self.max_num_imprecise_acc_default is not None:
            self.require_integer("max_num_imprecise_acc_default", range(1 << 31))
        if not isinstance(self.ptx_options, str):
            raise OptionError(f"ptx_options must be a string of arguments, not {self.ptx_options!r}")


class CUDABackend(GPUBackend):
    options_class = CUDAOptions
    ignored_options = GPU_OPTIONS - {option.name for option in fields(CUDAOptions)}
    capabilities = Capabilities(default_dot_precision="tf32", assembles_ptx=True)

    def __init__(self, target: Target) -> None:
        self._chip = chip_for(target.arch)
        self._ptxas = tools.Ptxas(self._chip)
        self.max_shared_bytes = self._chip.shared_bytes
        self.schedules = schedules.offered(self._chip)
        if self._chip.scales_blocks:
            self.capabilities = replace(self.capabilities, optional_ops=frozenset({"dot_scaled"}))
        if self._chip.max_cluster_size == 1:
            self.ignored_options |= {"num_ctas"}
        super().__init__(Target("cuda", self._chip.capability, WARP_SIZE))

    def hash(self) -> str:
        versions = self._ptxas.release(), self._ptx_version(None), llvmlite.__version__
        return f"{self._chip.name} {versions}"

    def semantic_class(self) -> type[Semantic]:
        if not self._chip.has_tma:
            return super().semantic_class()
        from terrazzo_nvidia.semantic import HopperSemantic, TMASemantic

        return HopperSemantic if self._chip.is_hopper else TMASemantic

    def hardware(self, options: CUDAOptions) -> Hardware:
        from terrazzo_nvidia import lowering

        return lowering.hardware(
            self._chip, options.num_warps, options.maxnreg, self._has_maps(), options.launch_cooperative_grid
        )

    def _has_maps(self) -> bool:
        """Older releases of ptxas read the strides of a tensor map in another unit."""
        return tools.newest_ptx(self._ptxas.release()) >= 86

    def passes(self, options: CUDAOptions) -> list[Pass]:
        from terrazzo_nvidia import clusters, lowering

        passes, schedule = super().passes(options), schedules.parse(options.schedule)
        if self._chip.has_tma:
            offered = schedule.intersection(self.schedules)
            passes = lowering.with_asynchronous_passes(passes, self._chip, self.hardware(options), offered)
        passes = clusters.with_cluster_passes(passes, self._chip, options, schedule)
        return lowering.with_last_passes(passes, self.hardware(options))

    def check_shared_memory(self, program: Program) -> None:
        """Rings that early loads fill are lent to no epilogue, and TMA's may be larger than others."""
        from terrazzo_nvidia.persistent import early_loads
        from terrazzo_nvidia.tma.whole_tiles import NO_ROOM

        attrs, limit = program.function.attrs, self.max_shared_bytes
        if program.shared_bytes > limit and early_loads.KEEPS_RINGS in attrs:
            raise Retry(program.shared_bytes, limit, "shared memory", "layouts", {early_loads.NO_ROOM: True})
        try:
            super().check_shared_memory(program)
        except OutOfResources as error:
            if isinstance(error, Retry) or "tma" not in attrs.get("applied", ()) or NO_ROOM in attrs:
                raise
            raise Retry(error.required, error.limit, error.name, "tma_whole_tiles", {NO_ROOM: True}) from None

    def rules(self) -> Mapping[OpKind, Rule]:
        from terrazzo_nvidia import lowering

        return lowering.rules(self._chip)

    def writer(self, hardware: Hardware, options: CUDAOptions, line_info: bool) -> ThreadWriter:
        from terrazzo_nvidia.writer import PTXWriter

        settled = replace(options, ptx_version=self._ptx_version(options.ptx_version))
        return PTXWriter(hardware, self._chip, settled, line_info)

    def machine(self) -> Machine:
        from terrazzo.codegen.llvm.machine import Machine

        # The flag makes addresses of shared memory 32 bits wide.
        features = f"+ptx{self._chip.oldest_ptx}"
        return Machine("nvptx64-nvidia-cuda", self._chip.name, features, ("-nvptx-short-ptr",))

    def libraries(self, options: CUDAOptions, symbols: Collection[str]) -> list[str]:
        paths = dict(options.extern_libs)
        if any(symbol.startswith("__nv_") for symbol in symbols) and (libdevice := tools.libdevice()):
            paths.setdefault("libdevice", libdevice)
        return list(paths.values())

    def describe(self, function: Function, writer: PTXWriter, options: CUDAOptions) -> Metadata:
        from terrazzo_nvidia.tma.map_emitter import scratch_bytes

        maps = {each.positions: each.metadata for each in writer.passed_maps}
        return {
            "symbol": ptx.symbol_for(function.name),
            "launch_pdl": bool(options.launch_pdl),
            # PyTorch reads the first. In older kernels that is the option, so launchers read the second.
            **dict.fromkeys(("num_ctas", "cluster_size"), writer.cluster_size),
            "tensordesc_meta": [maps.get(each) for each in function.descriptors] if maps else [],
            "derived_maps": writer.derived_maps,
            "global_scratch_size": scratch_bytes(function),
            "global_scratch_align": 128 if scratch_bytes(function) else 1,
            "profile_scratch_size": 0,
            "applied_schedule": "+".join(function.attrs.get("applied", ())),
            "cluster_may_grow": "may_grow" in function.attrs,
            "tmem_size": function.attrs.get("tensor_columns", 0),
            "traded_registers": writer.traded_registers,
            **writer.reports_metadata,
        }

    def binary_stages(self, options: CUDAOptions) -> list[Stage]:
        from terrazzo_nvidia.assembler import Assembler

        assembler = Assembler(self._ptxas, self._chip, options.enable_fp_fusion, options.ptx_options)
        text = Stage("ptx", partial(self._ptx, assembler, options), kept=True)
        cubin = Stage("cubin", partial(self._cubin, assembler), kept=True)
        return [text] if self._ptxas.is_unobtainable else [text, cubin]

    def derived_outputs(self) -> Mapping[str, Callable[[Mapping[str, Any]], str]]:
        if self._ptxas.is_unobtainable:  # asking for either says what is missing
            return dict.fromkeys(("cubin", "sass"), lambda _: self._ptxas.locate().path)
        return {"sass": lambda outputs: tools.disassemble(outputs["cubin"])}

    def usage(self, outputs: Mapping[str, Any], metadata: Metadata) -> Usage:
        from terrazzo_nvidia.cubin import resources

        needs = resources(outputs["cubin"], metadata["symbol"])
        warps, shared = metadata["num_warps"], metadata["shared"]
        return Usage(
            threads=warps * WARP_SIZE,
            registers=needs.registers,
            spills=needs.local_bytes // 4,
            shared=shared,
            resident_warps=warps * self._chip.blocks_on_multiprocessor(needs.registers, warps, shared),
            most_warps=self._chip.resident_warps,
            matrix_instructions=ptx.matrix_instructions(outputs.get("ptx", "")),
        )

    def _ptx_version(self, requested: int | None) -> int:
        """The newest that ptxas reads, and the driver too, so that a later device can be given the PTX."""
        release = self._ptxas.release()
        oldest, newest = self._chip.oldest_ptx, tools.newest_ptx(release)
        if requested is None:
            return max(min(newest, tools.newest_ptx(driver_version() or release)), oldest)
        if not oldest <= requested <= newest:
            raise CompilationError(
                f"ptx_version must be from {oldest} to {newest} for {self._chip.name} and the ptxas of "
                f"CUDA {dotted(release[:2])}, not {requested}"
            )
        return requested

    def _ptx(self, assembler: Assembler, options: CUDAOptions, llir: str, metadata: Metadata) -> str:
        from terrazzo.codegen.llvm import machine
        from terrazzo.host.workers import isolated

        def generate(scheduler: str) -> str:
            text = isolated(machine.assembly, llir, self.machine()._replace(scheduler=scheduler))
            text = ptx.without_escaped_quotes(text)
            text = ptx.with_header(text, self._ptx_version(options.ptx_version), self._chip.name)
            return ptx.with_explicit_cluster(text) if metadata["cluster_size"] > 1 else text

        text = generate("default")
        if not self._ptxas.is_unobtainable and not metadata["cluster_may_grow"]:
            with contextlib.suppress(ToolError):  # the next stage raises it, once the text has been dumped
                text = assembler.least_spilling(text, map(generate, _FRUGAL_SCHEDULERS), metadata)
        if knobs.nvidia.dump_nvptx:
            print(text)
        return text

    def _cubin(self, assembler: Assembler, text: str, metadata: Metadata) -> bytes:
        first = assembler.assemble(text, metadata)
        if first.is_serialized and "overlap" in metadata["applied_schedule"].split("+"):
            raise Retry(1, 0, "products in flight", "layouts", {"no_overlap": True})
        if metadata.pop("cluster_may_grow") and (spilled := first.needs.local_bytes):
            raise Retry(spilled, 0, "spills", "cluster", {"spills_on": metadata["cluster_size"]})
        output, needs = assembler.for_another_block(text, metadata)
        if knobs.nvidia.dump_ptxas_log:
            print(output.stdout + output.stderr)
        if metadata.pop("traded_registers", None) not in (None, needs.registers):
            raise CompilationError(  # the warps that ask for more registers would wait for ever
                f"ptxas gave {metadata['name']} {needs.registers} registers, which is not the number that "
                "its warps trade; remove limits on registers from ptx_options, or warp_specialize"
            )
        metadata.update(
            n_regs=needs.registers,
            n_spills=needs.local_bytes // 4,
            static_shared=needs.static_shared_bytes,
            assembler=str(self._ptxas.locate()),
        )
        return output.product
