"""Running ptxas on one kernel, and the second tries that spill less or fit another block."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable
from typing import NamedTuple

from terrazzo import knobs
from terrazzo.errors import CompilationError
from terrazzo.plugin import Metadata
from terrazzo.plugin.tools import Output, ToolError

from terrazzo_nvidia import ptx, tools
from terrazzo_nvidia.chips import Chip, most_registers
from terrazzo_nvidia.cubin import Resources, resources

#: Beyond this many bytes for each thread, the tiles are too large whatever the order of the instructions.
_AVOIDABLE_SPILLS = 1536


class Assembled(NamedTuple):
    output: Output
    needs: Resources

    @property
    def is_serialized(self) -> bool:
        """Whether ptxas made its `wgmma`s wait for each other."""
        return "serialized" in self.output.stderr


class Assembler:
    def __init__(self, ptxas: tools.Ptxas, chip: Chip, fuses: bool, more_arguments: str) -> None:
        self._ptxas, self._chip, self._fuses, self._more_arguments = ptxas, chip, fuses, more_arguments
        self._done: dict[str, Assembled] = {}

    def assemble(self, text: str, kernel: Metadata) -> Assembled:
        first, most = self._run(text, kernel), most_registers(kernel["num_warps"])
        if first.needs.local_bytes and first.needs.registers <= most // 2 and ".maxnreg" not in text:
            # Where no number of registers avoids a spill, ptxas may settle for very few.
            return self._run(ptx.with_register_limit(text, most), kernel)
        return first

    def least_spilling(self, first: str, others: Iterable[str], kernel: Metadata) -> str:
        """ptxas schedules anew, but what it spills depends much on the order that it starts from.

        These are texts of one kernel, and `others` is read only while a spill may yet be avoided.
        """

        def cost(text: str) -> tuple[bool, int]:
            return (assembled := self.assemble(text, kernel)).is_serialized, assembled.needs.local_bytes

        best, others = first, iter(others)
        has_other_stack = "__local_depot" in first  # such as the arguments of a print
        while not has_other_stack and 0 < cost(best)[1] <= _AVOIDABLE_SPILLS and (other := next(others, "")):
            best = min(best, other, key=cost)
        return best

    def for_another_block(self, text: str, kernel: Metadata) -> Assembled:
        """ptxas saves registers for the sake of another block, but not with `wgmma` or in a cluster."""
        usual, has_wgmma = self.assemble(text, kernel), "wgmma.mma_async" in text
        if usual.needs.local_bytes or ".maxnreg" in text or not (has_wgmma or kernel["cluster_size"] > 1):
            return usual
        limit = self._chip.limit_for_another_block(
            usual.needs.registers, kernel["num_warps"], kernel["shared"], 1.1 if has_wgmma else 2
        )
        tighter = self._run(ptx.with_register_limit(text, limit), kernel) if limit else usual
        return usual if tighter.needs.local_bytes or tighter.is_serialized else tighter

    def _run(self, text: str, kernel: Metadata) -> Assembled:
        if text not in self._done:
            files = {"kernel.ptx": text.encode()}
            try:
                output = self._ptxas.run(
                    [*self._arguments(), *files, "-o", "kernel.cubin"], files, "kernel.cubin"
                )
            except ToolError as error:
                raise _located(error, text, kernel["name"]) from None
            self._done[text] = Assembled(output, resources(output.product, kernel["symbol"]))
        return self._done[text]

    def _arguments(self) -> list[str]:
        switches = {
            "--generate-line-info": not knobs.compilation.disable_line_info,
            "--fmad=false": not self._fuses,
            "--opt-level=0": knobs.nvidia.disable_ptxas_opt,
        }
        try:
            given = shlex.split(f"{knobs.nvidia.ptxas_options or ''} {self._more_arguments}")
        except ValueError as error:
            raise CompilationError(f"cannot read ptx_options or PTXAS_OPTIONS: {error}") from None
        return [
            f"--gpu-name={self._chip.name}",
            "--verbose",
            *(s for s, on in switches.items() if on),
            *given,
        ]


def _located(error: ToolError, text: str, kernel: str) -> ToolError:
    """ptxas's complaint, with the line of PTX that it is about and the kernel's line behind that."""
    match = re.search(r"kernel\.ptx, line (\d+); (?:error|fatal)", error.message)
    if match is None:
        return error
    line = "".join(text.split("\n")[int(match[1]) - 1 : int(match[1])]).strip()
    return ToolError(
        f"{error.message}\nLine {match[1]} is: {line}", ptx.source_of(text, int(match[1]), kernel)
    )
