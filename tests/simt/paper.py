"""GPUs that exist only on paper: the least that a plugin must write, and its models for the simulator.

Their code goes to the simulator as it was written, so a failure here is the library's, and no LLVM runs.
"""

import dataclasses
import itertools
import linecache
import textwrap

import numpy as np
import terrazzo
import terrazzo.language as tl
from terrazzo import frontend, interpreter, ir, passes, simulator
from terrazzo.codegen import math, simt
from terrazzo.codegen.llvm import constant
from terrazzo.codegen.simt import Fragment, Hardware, MatrixInstruction, verifier
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.errors import DeviceAssertionError
from terrazzo.ir import ops
from terrazzo.ir.types import f16, f32, i32
from terrazzo.plugin import Options


def fragment(elements, lanes):
    """From words such as "r8" for eight rows, "c1" for one column, and "-" for a copy."""

    def steps(text):
        return tuple({"r": (int(w[1:] or 0), 0)}.get(w[0], (0, int(w[1:] or 0))) for w in text.split())

    return Fragment(steps(elements), steps(lanes))


_QUADS = fragment("c1 r8", "c2 c4 r1 r2 r4")
_ROWS = fragment("c1 c2", "r1 r2 r4 r8 c4 c8")
_COPIED = fragment("c1 c2 c4 c8", "r1 r2 r4 r8 -")
_FRAGMENTS = {
    "quads": (fragment("c1 r8 c8", "c2 c4 r1 r2 r4"), fragment("r1 r8", "r2 r4 c1 c2 c4"), _QUADS),
    "words": (fragment("r8 c4", "c1 c2 r1 r2 r4"), fragment("r4", "r1 r2 c1 c2 c4"), _QUADS),
    "wide": (_ROWS, _ROWS.transposed(), _ROWS.transposed()),
    "copied": (_COPIED, _COPIED.transposed(), fragment("r2 r4 r8", "c1 c2 c4 c8 r1")),
}
INSTRUCTIONS = {
    "quads": MatrixInstruction("quads", 16, 8, 16, f16, f16, f32, *_FRAGMENTS["quads"]),
    "words": MatrixInstruction("words", 16, 8, 8, f32, f32, f32, *_FRAGMENTS["words"], precision="tf32"),
    "wide": MatrixInstruction("wide", 16, 16, 16, f16, f16, f32, *_FRAGMENTS["wide"]),
    "copied": MatrixInstruction("copied", 16, 16, 16, f16, f16, f32, *_FRAGMENTS["copied"]),
}
CHIPS = {
    "narrow": Hardware(
        32,
        4,
        (INSTRUCTIONS["quads"], INSTRUCTIONS["words"]),
        loads_matrices=True,
        shifts_lanes=True,
        async_copy_bytes=(4, 8, 16),
    ),
    "wide": Hardware(64, 4, (INSTRUCTIONS["wide"],), shifts_lanes=True),
    "copied": Hardware(32, 4, (INSTRUCTIONS["copied"],)),
}


def chip(name, num_warps=4):
    return dataclasses.replace(CHIPS[name], num_warps=num_warps)


class PaperWriter(simt.ThreadWriter):
    sync_scopes = {"cta": "", "gpu": "", "sys": ""}  # noqa: RUF012

    def header(self, name, parameters):
        return f"define ptx_kernel void @{name}({', '.join(parameters)})"

    def thread_id(self):
        return self.call("paper.thread", i32, 1)

    def program_id(self, axis):
        return self.call(f"paper.program_id.{axis}", i32, 1)

    def num_programs(self, axis):
        return self.call(f"paper.grid.{axis}", i32, 1)

    def barrier(self):
        self.call_void("paper.barrier")

    def read_lane(self, word, lane):
        return self.call("paper.read_lane", i32, 1, word, lane)

    def _op_rcp_ftz(self, value):
        return self.call("paper.reciprocal", f32, 1, value)

    def load_global(self, op, pointer, mask, other):
        self._note(op, mask)
        return super().load_global(op, pointer, mask, other)

    def store_global(self, op, pointer, mask, words):
        self._note(op, mask)
        super().store_global(op, pointer, mask, words)

    def atomic_rmw(self, op, pointer, mask, values):
        self._note(op, mask)
        return super().atomic_rmw(op, pointer, mask, values)

    def _note(self, op, mask):
        ordering = op.attrs.get("ordering") if op.operands[0].type.size == 1 else None
        self.call_void(f"paper.access.{ordering or 'relaxed'}", mask)

    def load_matrices(self, address, count, transposed):
        symbol = self.declare(f"paper.matrices.{count}.{int(transposed)}", "<4 x i32>", ["ptr addrspace(3)"])
        return self.elements(self.emit(i32, 4, f"call <4 x i32> {symbol}({address})"))[:count]

    def copy_async(self, op, address, pointer, size, mask):
        symbol = self.declare(f"paper.copy.{size}", "void", ["ptr addrspace(3)", "ptr addrspace(1)", "i1"])
        self.do(f"call void {symbol}({address}, {self.in_global_space(pointer)}, {mask})")

    def commit_copies(self):
        self.call_void("paper.commit")

    def await_copies(self, pending):
        self.call_void("paper.await", constant(pending, i32))

    def multiply(self, instruction, a, b, c):
        operands = map(self.vector, (a, b, c))
        return self.elements(self.call(f"paper.multiply.{instruction.name}", f32, len(c), *operands))

    def print_line(self, format, args):
        self.call_void(f"paper.print.{format.encode().hex()}", *args)

    def fail(self, message):
        self.call_void(f"paper.fail.{message.encode().hex()}", constant(0, i32))


models = simulator.Models()
models.model(r"paper\.thread")(lambda block: block.thread)
models.model(r"paper\.read_lane")(lambda block, word, lane: block.from_lane(word, lane))
models.factory(r"paper\.(program_id|grid)\.(\d)")(
    lambda call, name, axis: lambda block: block.uniform(getattr(block, name)[int(axis)])
)


@models.model(r"paper\.reciprocal")
def _reciprocal(block, x):
    """An ulp too high in even programs, and an ulp too low in odd ones."""
    return np.nextafter(1 / x, np.float32(0 if block.program_id[0] % 2 else np.inf))


@models.model(r"paper\.barrier")
def _barrier(block):
    if failure := block.state.get("failure"):
        raise failure
    yield from block.barrier()
    block.state.pop("accessed", None)
    block.state.pop("acquired", None)


@models.factory(r"paper\.access\.(\w+)")
def _access(call, ordering):
    """The first thread's atomic must order the others' accesses too, which only another program sees."""

    def note(block, mask):
        live, state = block.active & mask, block.state
        by_others = live[1:].any()
        releases, acquires = (live[0] and ordering in (name, "acq_rel") for name in ("release", "acquire"))
        if (by_others and state.get("acquired")) or (releases and state.get("accessed")):
            raise simulator.RaceError("no barrier lies between an atomic and the accesses that it orders")
        state["accessed"] = state.get("accessed") or by_others
        state["acquired"] = state.get("acquired") or acquires

    return note


@models.factory(r"paper\.copy\.(\d+)")
def _copy(call, size):
    def copy(block, address, pointer, mask):
        block.copy_async(address, block.load(simulator.GLOBAL, pointer, int(size), mask))

    return copy


models.model(r"paper\.commit")(lambda block: block.shared.commit_copies(block.active))
models.model(r"paper\.await")(lambda block, left: block.shared.wait_for_copies(block.active, int(left[0])))


@models.factory(r"paper\.fail\.(.*)")
def _fail(call, text):
    """As on a chip, the other threads run on until a barrier waits for the one that failed."""

    def fail(block, _):
        block.state["failure"] = DeviceAssertionError.at(
            bytes.fromhex(text).decode(), block.program_id, block.span
        )

    return fail


@models.factory(r"paper\.print\.(.*)")
def _print(call, text):
    def write(block, *args):
        for thread in np.flatnonzero(block.active):
            numbers = [x[thread] if x.dtype.kind == "f" else simulator.signed(x)[thread] for x in args]
            print(bytes.fromhex(text).decode().replace("ll", "") % tuple(numbers), end="")

    return write


@models.factory(r"paper\.matrices\.(\d)\.(\d)")
def _matrices(call, count, transposed):
    def load(block, address):
        rows = block.load(simulator.SHARED, address, 16, block.lane < 8 * int(count))
        matrices = np.ascontiguousarray(rows).view(np.uint16).reshape(-1, 4, 8, 8)
        matrices = matrices.swapaxes(2, 3) if int(transposed) else matrices
        words = np.ascontiguousarray(matrices).view(np.uint32).reshape(-1, 4, 32)
        return words.swapaxes(1, 2).reshape(-1, 4)

    return load


def _places(part):
    """The rows and the columns of each lane's elements."""
    return tuple(
        np.add.outer(gf2.span(x[axis] for x in part.lanes), gf2.span(x[axis] for x in part.elements))
        for axis in (0, 1)
    )


@models.factory(r"paper\.multiply\.(\w+)")
def _multiply(call, name):
    instruction = INSTRUCTIONS[name]

    def matrices(block, part, elements):
        rows, columns = _places(part)
        elements = block.by_warp(elements.view(np.float16) if elements.itemsize == 2 else elements)
        whole = np.zeros((len(elements), rows.max() + 1, columns.max() + 1), np.float32)
        whole[:, rows, columns] = elements
        np.testing.assert_array_equal(whole[:, rows, columns], elements, "copies differ")
        return whole

    def multiply(block, *operands):
        parts = instruction.a, instruction.b, instruction.c
        a, b, c = (matrices(block, part, x) for part, x in zip(parts, operands, strict=True))
        rows, columns = _places(instruction.c)
        return (a @ b + c)[:, rows, columns].reshape(block.threads, -1)

    return multiply


def _narrow_atomic(b, op):
    narrow = op.result.dtype.is_float and op.result.dtype.bits < 32
    return passes.DECOMPOSITIONS[ops.atomic_rmw](b, op) if narrow else None


_RULES = passes.chain_rules(
    {ops.atomic_rmw: _narrow_atomic},
    math.NARROW_FLOAT_RULES,
    math.MATH_RULES,
    math.conversion_rules({(f16, f32, "rtne"), (f32, f16, "rtne")}),
)


def lower(function, hardware, stages=1):
    function = passes.decompose(simt.prepare(function, hardware), _RULES)
    return simt.distribute(passes.remove_dead_code(function), hardware, num_stages=stages)


def launcher(program):
    hardware = program.hardware
    text = simt.emit(program, PaperWriter(hardware, contract=False))
    simulated = simulator.Chip(hardware.warp_size, models, max_shared_bytes=1 << 20)
    return simulator.Kernel(text, simulated, hardware.num_warps, program.shared_bytes)


_serial = itertools.count()


def kernel_of(code, arguments, **names):
    text = f"def kernel({', '.join(arguments)}):\n" + textwrap.indent(textwrap.dedent(code), "    ") + "\n"
    file, scope = f"<paper {next(_serial)}>", {"tl": tl, "__name__": "generated", **names}
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    exec(compile(text, file, "exec"), scope)
    return terrazzo.jit(scope["kernel"])


def build(code, arguments, **names):
    """The IR of a kernel with this body. Divisibility by 16 is noted, as a launch would note it."""
    values = list(arguments.values())
    types = [tl.pointer_type(getattr(tl, x.dtype.name)) if np.ndim(x) else tl.int32 for x in values]
    divisibility = {(k,): 16 for k, x in enumerate(values) if (x.ctypes.data if np.ndim(x) else x) % 16 == 0}
    kernel, options = kernel_of(code, arguments, **names), Options(debug=True, sanitize_overflow=False)
    return frontend.build_function(kernel, types, name="kernel", divisibility=divisibility, options=options)


def copies_of(arguments):
    """Views of one array overlap as they did."""
    wholes = {}

    def copy(x):
        whole = x if x.base is None else x.base
        storage = wholes.setdefault(id(whole), whole.copy())
        return np.ndarray(x.shape, x.dtype, storage, x.ctypes.data - whole.ctypes.data, x.strides)

    return {name: copy(x) if np.ndim(x) else x for name, x in arguments.items()}


def _on_copies(run, arguments):
    copies = copies_of(arguments).values()
    extents = [(x.ctypes.data, x.ctypes.data + x.nbytes) if np.ndim(x) else None for x in copies]
    run([x.ctypes.data if np.ndim(x) else x for x in copies], extents)
    return dict(zip(arguments, copies, strict=True))


@dataclasses.dataclass
class Outcome:
    program: simt.Program
    counts: simulator.Counts

    def ops(self, kind):
        return [op for op in self.program.function.body.walk() if op.kind is kind]

    def noted(self, note):
        return [op for op in self.program.function.body.walk() if note in op.notes]

    def access_bytes(self):
        """How much each load and store moves at once."""
        return [op.operands[1].dtype.bytes << len(op.notes["vector"]) for op in self.noted("vector")]


def check(hardware, code, programs=1, tolerance=0, names=None, stages=1, **arguments):
    """The interpreter, the interpreter on the lowered IR, and the simulator must leave the same memory."""
    function, grid = build(code, arguments, **(names or {})), (programs, 1, 1)
    expected = _on_copies(lambda *rest: interpreter.run(function, grid, *rest), arguments)
    program = lower(function, hardware, stages)
    ir.verify(program.function)
    verifier.verify(program)
    lowered = _on_copies(lambda *rest: interpreter.run(program.function, grid, *rest), arguments)
    with simulator.count() as counts:
        simulated = _on_copies(lambda *rest: launcher(program)(grid, 0, *rest), arguments)
    for stage, memory in (("lowered", lowered), ("simulated", simulated)):
        for name, array in memory.items():
            if tolerance:
                np.testing.assert_allclose(array, expected[name], tolerance, tolerance, err_msg=stage)
            else:
                np.testing.assert_array_equal(array, expected[name], f"{stage} {name} in\n{code}")
    return Outcome(program, counts)
