"""From a program with layouts to the code of one thread."""

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.emitter import (
    cluster,
    collective,
    control,
    debug,
    division,
    elementwise,
    memory,
    moves,
    products,
    scans,
    steps,
)
from terrazzo.codegen.simt.emitter.context import Context
from terrazzo.codegen.simt.emitter.writer import ThreadWriter
from terrazzo.codegen.simt.program import Program

_EMITTERS = {
    kind: emitter
    for module in (
        cluster,
        collective,
        control,
        debug,
        division,
        elementwise,
        memory,
        moves,
        products,
        scans,
        steps,
    )
    for kind, emitter in module.EMITTERS.items()
}


def emit(program: Program, writer: ThreadWriter) -> str:
    """The LLVM module of the kernel."""
    buffers = (x for op in program.function.body.walk() for x in op.results if simt.is_buffer(x))
    writer.shared_alignment = max([16, *(simt.buffer_layout(x).alignment for x in buffers)])
    context = Context(program, writer, {**_EMITTERS, **writer.emitters}, elementwise.each_element)
    arguments = writer.begin(program.function)
    context.run(program.function.body, [{0: argument} for argument in arguments])
    return writer.finish(program.function)
