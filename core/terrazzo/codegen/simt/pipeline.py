"""The GPU passes, in order. `GPUBackend.passes` starts from this list, and makes a stage of each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from terrazzo.codegen.simt.hardware import Hardware
from terrazzo.codegen.simt.passes.allocation import allocate
from terrazzo.codegen.simt.passes.barriers import insert_barriers
from terrazzo.codegen.simt.passes.batching import batch_shares
from terrazzo.codegen.simt.passes.distribution import assign_layouts
from terrazzo.codegen.simt.passes.estimates import use_estimates
from terrazzo.codegen.simt.passes.padding import pad
from terrazzo.codegen.simt.passes.pipelining import pipeline_loops
from terrazzo.codegen.simt.passes.preparation import prepare_dots, prepare_loops, regularize
from terrazzo.codegen.simt.passes.retyping import retype_loads
from terrazzo.codegen.simt.passes.scaling import prepare_scaled_dots
from terrazzo.codegen.simt.passes.sharing import merge_buffers
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Function


class Pass(NamedTuple):
    """`run` edits the blocks of the program's function, or gives the program a new function."""

    name: str
    run: Callable[[Program], None]

    @staticmethod
    def rewriting(name: str, rewrite: Callable[[Function, Hardware], Function]) -> Pass:
        def run(program: Program) -> None:
            program.function = rewrite(program.function, program.hardware)

        return Pass(name, run)


#: These work on plain tile IR. The plugin's arithmetic rules follow them, as the pass `legalize`.
PREPARATION = (
    # First, since it may add any of the ops that `regularize` expands.
    Pass.rewriting("scaling", prepare_scaled_dots),
    # Every later pass takes the ops that are left to be maps between index bits.
    Pass.rewriting("regularize", regularize),
    # Before padding, whose masks would hide what a divisor is made of.
    Pass.rewriting("estimates", use_estimates),
    # Before padding, whose masks would hide that a tile of pointers moves as a whole.
    Pass.rewriting("loops", prepare_loops),
    Pass.rewriting("pad", lambda function, _: pad(function)),
    # After padding, since the padded sizes decide which matrix instructions fit.
    Pass.rewriting("dots", prepare_dots),
    # After `loops`, which would not know the cast pointers for ones that move as a whole.
    Pass.rewriting("retyping", retype_loads),
)

#: After the first of these every tile has a layout, which the builder of plain IR would drop.
DISTRIBUTION = (
    Pass("layouts", assign_layouts),
    # Before the pipeliner, so that one ring serves all the uses of a load.
    Pass("sharing", merge_buffers),
    # Needs the layouts, which say how wide each load is and which buffer it feeds.
    Pass("pipeline", pipeline_loops),
    # After the pipeliner, which waits for each ring only where its `share` was.
    Pass("batching", batch_shares),
    # After every pass that adds a buffer, or makes one live longer.
    Pass("allocate", allocate),
    # Needs the offsets, since two buffers that take turns in the same bytes conflict too.
    Pass("barriers", insert_barriers),
)


def run_passes(program: Program, passes: Iterable[Pass]) -> Program:
    for each in passes:
        each.run(program)
    return program


def inserted(passes: Sequence[Pass], before: str, *new: Pass) -> list[Pass]:
    """`passes`, with `new` in front of the one named `before`."""
    position = [each.name for each in passes].index(before)
    return [*passes[:position], *new, *passes[position:]]


def prepare(function: Function, hardware: Hardware) -> Function:
    """Make every size a power of two, and give each dot types that the hardware multiplies."""
    return run_passes(Program(function, hardware), PREPARATION).function


def distribute(
    function: Function,
    hardware: Hardware,
    passes: Iterable[Callable[[Program], None]] = (),
    num_stages: int = 1,
) -> Program:
    """Give a `prepare`d function its layouts, run `passes`, and give it shared memory and barriers."""
    steps = inserted(DISTRIBUTION, "allocate", *(Pass("given", run) for run in passes))
    return run_passes(Program(function, hardware, num_stages), steps)
