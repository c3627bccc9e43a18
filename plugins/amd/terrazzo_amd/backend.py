"""The pipeline to a code object. The compiler proper is imported only when a kernel is not in the cache."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

import llvmlite
from terrazzo import knobs
from terrazzo.plugin import GPU_OPTIONS, Metadata, OptionError, Stage, Target, Usage
from terrazzo.plugin.gpu import GPUOptions
from terrazzo.runtime.gpu import GPUBackend

from terrazzo_amd import tools
from terrazzo_amd.chips import chip_for

if TYPE_CHECKING:
    from terrazzo.codegen.llvm.machine import Machine
    from terrazzo.codegen.simt import Hardware, Pass
    from terrazzo.ir import Function, OpKind
    from terrazzo.passes import Rule

    from terrazzo_amd.writer import GCNWriter

#: All but the first are NVIDIA's. They have no effect, so that one list of configs serves both vendors.
_SCHEDULES = "pingpong", "cluster", "longest_first", "multicast", "overlap", "persistent", "producer", "tma"
#: Its group is the intrinsic's name, without the suffixes for the types of its vectors.
_MATRIX_CALL = r"= .*call .*@llvm\.amdgcn\.((?:mfma|wmma)[\w.]*?)(?:\.v\d+\w+)*\("


@dataclass(frozen=True)
class HIPOptions(GPUOptions):
    num_stages: int = 2
    waves_per_eu: int = 0
    matrix_instr_nonkdim: int = 0
    #: Only checked: operands are always read from LDS as widely as they can be.
    kpack: int = 1
    allow_flush_denorm: bool = False
    unsafe_atomics: bool = False
    #: Names joined by `+`.
    schedule: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_integer("waves_per_eu", range(17))
        self.require_integer("matrix_instr_nonkdim", range(65))
        self.require_integer("kpack", range(1, 17), power_of_two=True)
        if not isinstance(self.schedule, str) or set(self.schedule.split("+")) - {"", *_SCHEDULES}:
            known = ", ".join(map(repr, _SCHEDULES))
            raise OptionError(
                f"schedule must be one of {known}, or several joined by '+', not {self.schedule!r}"
            )
        if self.matrix_instr_nonkdim not in (0, 16, 32):
            raise OptionError(f"matrix_instr_nonkdim must be 0, 16 or 32, not {self.matrix_instr_nonkdim}")


class HIPBackend(GPUBackend):
    options_class = HIPOptions
    #: The core has done what higher levels add, so they only take longer.
    optimization_level = 1
    ignored_options = GPU_OPTIONS - {option.name for option in fields(HIPOptions)} | {"num_ctas"}

    def __init__(self, target: Target) -> None:
        self._chip = chip = chip_for(target.arch)
        self.max_shared_bytes = chip.shared_bytes
        if chip.isa == "gfx950":
            self.capabilities = replace(self.capabilities, optional_ops=frozenset({"dot_scaled"}))
        self.schedules = ("pingpong",) if chip.is_cdna else ()
        super().__init__(Target("hip", chip.name, chip.warp_size))

    def hash(self) -> str:
        lld = tools.linker()
        return f"{self._chip.name} {llvmlite.__version__} {lld and lld.version}"

    def hardware(self, options: HIPOptions) -> Hardware:
        from terrazzo_amd import lowering

        return lowering.hardware(self._chip, options)

    def passes(self, options: HIPOptions) -> list[Pass]:
        from terrazzo_amd import lowering

        return lowering.with_own_passes(super().passes(options), self._chip, options)

    def rules(self) -> Mapping[OpKind, Rule]:
        from terrazzo_amd.arithmetic import rules

        return rules(self._chip)

    def writer(self, hardware: Hardware, options: HIPOptions, line_info: bool) -> GCNWriter:
        from terrazzo_amd.writer import GCNWriter

        return GCNWriter(hardware, self._chip, options, line_info)

    def machine(self) -> Machine:
        from terrazzo.codegen.llvm.machine import Machine

        # Those passes look for addresses that are a constant apart, and the emitter has written them so.
        return Machine("amdgcn-amd-amdhsa", self._chip.name, flags=("-amdgpu-scalar-ir-passes=0",))

    def describe(self, function: Function, writer: GCNWriter, options: HIPOptions) -> Metadata:
        from terrazzo_amd.writer import symbol_for

        applied = "+".join(function.attrs.get("applied", ()))
        return {"symbol": symbol_for(function.name), "applied_schedule": applied, **writer.reports_metadata}

    def binary_stages(self, options: HIPOptions) -> list[Stage]:
        return [Stage("hsaco", self._code_object, kept=True)]

    def derived_outputs(self) -> Mapping[str, Callable[[Mapping[str, Any]], str]]:
        return {"amdgcn": lambda outputs: self._assembly(outputs["llir"])}

    def usage(self, outputs: Mapping[str, Any], metadata: Metadata) -> Usage:
        from terrazzo_amd import hsaco

        kernel, processor = hsaco.kernel_metadata(outputs["hsaco"]), self._chip.processor
        waves, shared, registers = metadata["num_warps"], metadata["shared"], kernel[".vgpr_count"]
        return Usage(
            threads=waves * self._chip.warp_size,
            registers=registers,
            spills=kernel[".private_segment_fixed_size"] // 4,
            shared=shared,
            resident_warps=waves * processor.workgroups(waves, shared, registers),
            most_warps=processor.waves,
            matrix_instructions=Counter(re.findall(_MATRIX_CALL, outputs.get("llir", ""))),
        )

    def _assembly(self, llir: str) -> str:
        from terrazzo.host.workers import isolated

        from terrazzo_amd import generation

        return isolated(generation.assembly, llir, self.machine())

    def _code_object(self, llir: str, metadata: Metadata) -> bytes:
        from terrazzo.host.workers import isolated

        from terrazzo_amd import generation

        if knobs.amd.dump_amdgcn:
            print(self._assembly(llir))
        with tools.linking(lld := tools.linker()) as link:
            relocatable, kernel = isolated(generation.object_code, llir, self.machine())
            binary = link(relocatable)
        metadata.update(
            n_regs=kernel[".vgpr_count"],
            n_spills=kernel[".private_segment_fixed_size"] // 4,
            static_shared=kernel[".group_segment_fixed_size"],
            linker=str(lld or "the built-in linker"),
        )
        return binary
