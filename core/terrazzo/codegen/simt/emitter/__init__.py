"""From a program with layouts to the code of one thread."""

from terrazzo.codegen.simt.emitter import (
    boxes,
    collective,
    control,
    debug,
    elementwise,
    groups,
    memory,
    moves,
    products,
)
from terrazzo.codegen.simt.emitter.context import Context
from terrazzo.codegen.simt.engines import EngineWriter
from terrazzo.codegen.simt.forms import Program
from terrazzo.codegen.simt.writer import ThreadWriter

_EMITTERS = {
    kind: emitter
    for module in (boxes, collective, control, debug, elementwise, groups, memory, moves, products)
    for kind, emitter in module.EMITTERS.items()
}


def emit(program: Program, writer: ThreadWriter) -> str:
    """The LLVM module of the kernel."""
    writer.shared_alignment = max([16, *(shared.alignment for shared in program.buffers.values())])
    if isinstance(writer, EngineWriter):
        boxes.configure(writer, program)
    context = Context(program, writer, {**_EMITTERS, **writer.emitters}, elementwise.each_element)
    arguments = writer.begin(program.function)
    boxes.take_maps(context, arguments)
    context.run(program.function.body, [{0: argument} for argument in arguments])
    return writer.finish(program.function)
