"""The pipeline to a cubin. The compiler proper is imported only when a kernel is not in the cache."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import llvmlite
from terrazzo import knobs
from terrazzo.errors import CompilationError, OutOfResources
from terrazzo.plugin import Backend, Capabilities, Metadata, Stage, Target
from terrazzo.plugin.gpu import GPUOptions
from terrazzo.plugin.interfaces import OptionError
from terrazzo.plugin.tools import ToolError

from terrazzo_nvidia import ptx, tools
from terrazzo_nvidia.chips import WARP_SIZE, chip_for
from terrazzo_nvidia.libcuda import driver_version

if TYPE_CHECKING:
    from terrazzo.codegen.llvm.machine import Machine
    from terrazzo.ir import Function


@dataclass(frozen=True)
class CUDAOptions(GPUOptions):
    maxnreg: int | None = None
    ptx_version: int | None = None
    ptx_options: str = ""
    enable_reflect_ftz: bool = True
    launch_pdl: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.maxnreg is not None:
            self.require_integer("maxnreg", range(1, 257))
        if self.ptx_version is not None:
            self.require_integer("ptx_version", range(70, 100))
        if not isinstance(self.ptx_options, str):
            raise OptionError(f"ptx_options must be a string of arguments, not {self.ptx_options!r}")


class CUDABackend(Backend):
    options_class = CUDAOptions
    # Each program runs on one block, however many it is offered.
    ignored_options = frozenset(["num_ctas", "waves_per_eu", "matrix_instr_nonkdim", "kpack"])
    capabilities = Capabilities(default_dot_precision="tf32")

    def __init__(self, target: Target) -> None:
        self._chip = chip_for(target.arch)
        self._ptxas = tools.Ptxas(self._chip)
        super().__init__(Target("cuda", self._chip.capability, WARP_SIZE))

    def hash(self) -> str:
        versions = self._ptxas.locate().version, self._ptx_version(None), llvmlite.__version__
        return f"{self._chip.name} {versions}"

    def stages(self, options: CUDAOptions) -> list[Stage]:
        from terrazzo.codegen import simt

        from terrazzo_nvidia import lowering

        hardware = lowering.hardware(self._chip, options.num_warps)
        return [
            Stage("prepare", lambda function, _: simt.prepare(function, hardware)),
            Stage("legalize", lambda function, _: lowering.legalize(function, self._chip)),
            Stage("llir", lambda function, metadata: self._llir(function, options, metadata), kept=True),
            Stage("ptx", lambda text, _: self._ptx(text, options), kept=True),
            Stage("cubin", lambda text, metadata: self._cubin(text, options, metadata), kept=True),
        ]

    def derived_outputs(self) -> Mapping[str, Callable[[Mapping[str, Any]], str]]:
        return {"sass": lambda outputs: tools.disassemble(outputs["cubin"])}

    def _ptx_version(self, requested: int | None) -> int:
        """The newest that ptxas reads, and the driver too, so that a later device can be given the PTX."""
        program = self._ptxas.locate()
        oldest, newest = self._chip.oldest_ptx, tools.newest_ptx(program.version)
        if requested is None:
            return max(min(newest, tools.newest_ptx(driver_version() or program.version)), oldest)
        if not oldest <= requested <= newest:
            raise CompilationError(
                f"ptx_version must be from {oldest} to {newest} for {self._chip.name} and {program}, "
                f"not {requested}"
            )
        return requested

    def _machine(self) -> Machine:
        from terrazzo.codegen.llvm.machine import Machine

        features = f"+ptx{self._chip.oldest_ptx}"
        return Machine("nvptx64-nvidia-cuda", self._chip.name, features, ("-nvptx-short-ptr",))

    def _llir(self, function: Function, options: CUDAOptions, metadata: Metadata) -> str:
        from terrazzo.codegen import simt
        from terrazzo.codegen.llvm import machine, quoted
        from terrazzo.ir import ops
        from terrazzo.runtime.workers import isolated

        from terrazzo_nvidia import lowering
        from terrazzo_nvidia.writer import PTXWriter, symbol_for

        hardware = lowering.hardware(self._chip, options.num_warps)
        program = simt.distribute(function, hardware)
        if program.shared_bytes > self._chip.shared_bytes:
            raise OutOfResources(program.shared_bytes, self._chip.shared_bytes, "shared memory")
        line_info = not knobs.compilation.disable_line_info
        text = simt.emit(program, PTXWriter(hardware, self._chip, options, line_info))
        calls = {op.attrs["symbol"]: op.span for op in function.body.walk() if op.kind is ops.extern}
        libraries = dict(options.extern_libs) if calls else {}
        if any(name.startswith("__nv_") for name in calls) and (libdevice := tools.libdevice()):
            libraries.setdefault("libdevice", libdevice)
        text = isolated(machine.optimize, text, self._machine(), list(libraries.values()))
        for name, span in calls.items():
            spelling = f"{re.escape(name)}|{re.escape(quoted(name))}"
            if not name.startswith("llvm.") and re.search(rf"^declare .* @({spelling})\(", text, re.M):
                raise CompilationError(
                    f"no library defines {name!r}; name one that does in extern_libs", span
                )
        metadata.update(symbol=symbol_for(function.name), shared=program.shared_bytes, warp_size=WARP_SIZE)
        metadata.update(
            num_warps=options.num_warps,
            launch_cooperative_grid=bool(options.launch_cooperative_grid),
            launch_pdl=bool(options.launch_pdl),
        )
        return text

    def _ptx(self, llir: str, options: CUDAOptions) -> str:
        from terrazzo.codegen.llvm import machine
        from terrazzo.runtime.workers import isolated

        version = self._ptx_version(options.ptx_version)
        text = ptx.with_header(isolated(machine.assembly, llir, self._machine()), version, self._chip.name)
        if knobs.nvidia.dump_nvptx:
            print(text)
        return text

    def _cubin(self, text: str, options: CUDAOptions, metadata: Metadata) -> bytes:
        from terrazzo_nvidia.cubin import resources

        switches = {
            "--generate-line-info": not knobs.compilation.disable_line_info,
            "--fmad=false": not options.enable_fp_fusion,
            "--opt-level=0": knobs.nvidia.disable_ptxas_opt,
        }
        arguments = [f"--gpu-name={self._chip.name}", "--verbose", *(s for s, on in switches.items() if on)]
        try:
            arguments += shlex.split(f"{knobs.nvidia.ptxas_options or ''} {options.ptx_options}")
        except ValueError as error:
            raise CompilationError(f"cannot read ptx_options or PTXAS_OPTIONS: {error}") from None
        try:
            files = {"kernel.ptx": text.encode()}
            output = self._ptxas.run([*arguments, *files, "-o", "kernel.cubin"], files, "kernel.cubin")
        except ToolError as error:
            raise _located(error, text, metadata["name"]) from None
        if knobs.nvidia.dump_ptxas_log:
            print(output.stdout + output.stderr)
        needs = resources(output.product, metadata["symbol"])
        metadata.update(
            n_regs=needs.registers,
            n_spills=needs.local_bytes // 4,
            static_shared=needs.static_shared_bytes,
            assembler=str(self._ptxas.locate()),
        )
        return output.product


def _located(error: ToolError, text: str, kernel: str) -> ToolError:
    """ptxas's complaint, with the line of PTX that it is about and the kernel's line behind that."""
    match = re.search(r"kernel\.ptx, line (\d+); (?:error|fatal)", error.message)
    if match is None:
        return error
    line = "".join(text.split("\n")[int(match[1]) - 1 : int(match[1])]).strip()
    return ToolError(
        f"{error.message}\nLine {match[1]} is: {line}", ptx.source_of(text, int(match[1]), kernel)
    )
