"""Runs a case in the interpreter, after each pass, on the CPU and on simulated GPUs, and compares."""

import contextlib
import ctypes
import functools
import multiprocessing
import traceback
from ctypes import byref, c_int32, c_void_p
from typing import NamedTuple

import numpy as np
import pytest
import terrazzo.language as tl
from terrazzo import frontend, interpreter, ir, knobs, passes
from terrazzo.codegen.llvm import host
from terrazzo.errors import CompilationError, OutOfResources
from terrazzo.plugin import Target
from terrazzo_cpu.backend import CPUBackend
from terrazzo_cpu.chips import CHIPS
from terrazzo_cpu.driver import CPUDriver
from terrazzo_cpu.pool.abi import Grid, Turn

from ..cpu.levels import LEVELS, LIKE_AMX, add_like_v4
from .cases import REACH, Case, Pointer
from .gpus import SIMULATORS, simulated
from .oracle import Unspecified, with_checks
from .shrink import shrink

PATIENCE_SECONDS = 120
REVERSED = "reversed chunks"
#: Code for these is only compiled, and only for some of the seeds.
FOREIGN = [name for name in CHIPS if name not in LEVELS]

PASSES = {
    "the text form": lambda function: ir.parse(ir.to_text(function)),
    "remove_dead_code": passes.remove_dead_code,
    "flatten_combiners": passes.flatten_combiners,
    "fuse_dot_sums": passes.fuse_dot_sums,
    "hoist_invariants": passes.hoist_invariants,
    "carry_offsets": passes.carry_offsets,
    "recover_accesses": lambda function: passes.recover_accesses(passes.carry_offsets(function)),
    "decompose": lambda function: passes.decompose(function, passes.DECOMPOSITIONS),
    "the CPU's passes": lambda function: _lowered(function),
}


class Verdict(NamedTuple):
    """`outcome` is "agreed", the kind of fault, or "rejected": too large, or with no single right answer."""

    outcome: str
    stage: str = ""
    detail: str = ""

    @property
    def is_fault(self):
        return self.outcome not in ("agreed", "rejected")


def minimised(case, verdict, rewrites=PASSES):
    """A report of the smallest kernel found that fails in the same way."""
    small = shrink(case, lambda other: examine(other, rewrites, [verdict.stage])[:2] == verdict[:2])
    return f"{small}\n{verdict.stage} {verdict.outcome}: {examine(small, rewrites, [verdict.stage]).detail}"


def examine(case, rewrites=PASSES, only=()):
    """Judge `case` in a child process, which may crash or hang. `only` names the stages to try."""
    (verdict,) = examine_each([case], rewrites, only)
    return verdict


def examine_each(cases, rewrites=PASSES, only=()):
    """The verdict on each case. A new process is slow to start, so one serves until it meets a fault."""
    _warm_up(not only or not SIMULATORS.keys().isdisjoint(only))
    waiting = list(cases)
    while waiting:
        with _judge(waiting, rewrites, only) as receiver:
            while waiting:
                del waiting[0]
                yield (verdict := _next_verdict(receiver))
                if verdict.is_fault:
                    break


@contextlib.contextmanager
def _judge(cases, rewrites, only):
    def judge():
        add_like_v4(pytest.MonkeyPatch())
        for case in cases:
            _report(sender, case, rewrites, only)

    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=judge)
    child.start()
    sender.close()
    try:
        yield receiver
    finally:
        child.kill()
        child.join()
        receiver.close()


def _next_verdict(receiver):
    verdict = Verdict("crashed")
    with contextlib.suppress(EOFError):
        while verdict.outcome == "crashed":
            if not receiver.poll(PATIENCE_SECONDS):
                return verdict._replace(outcome="hung")
            verdict = receiver.recv()
    return verdict


def _report(sender, case, rewrites, only):
    """Before each stage, send the verdict that stands if nothing follows."""
    stage = "the front end"
    try:
        sender.send(Verdict("crashed", stage))
        function = _build(case)
        sender.send(Verdict("crashed", stage := "the reference"))
        try:
            expected = _interpret(case, with_checks(function))
        except (Unspecified, interpreter.OutOfBoundsError) as error:
            return sender.send(Verdict("rejected", detail=str(error)))
        runs = {name: functools.partial(_after_pass, rewrite) for name, rewrite in rewrites.items()}
        fused = _has_one_answer(case, function, fused=True)  # as users get it, wherever that can be judged
        runs |= {chip: functools.partial(_on_cpu, chip, fused=fused) for chip in [*LEVELS, LIKE_AMX]}
        runs[REVERSED] = _with_chunks_reversed
        runs |= {vendor: functools.partial(simulated, vendor, fused=fused) for vendor in SIMULATORS}
        stages = [stage for stage in runs if stage in only or not (only or stage in (LIKE_AMX, REVERSED))]
        if SIMULATORS.keys() & stages and not _has_one_answer(case, function, on_gpu=True):
            stages = [stage for stage in stages if stage not in SIMULATORS]
            if not stages:
                return sender.send(Verdict("rejected", detail="it does not suit a GPU"))
        for stage in stages:
            sender.send(Verdict("crashed", stage))
            if difference := _difference(runs[stage](case, function), expected):
                return sender.send(Verdict("differed", stage, difference))
        for stage in set(FOREIGN).intersection(only) if only else FOREIGN[case.seed % 10 :][:1]:
            sender.send(Verdict("crashed", stage))
            _compiled(stage, function)
        sender.send(Verdict("agreed"))
    except OutOfResources as error:
        sender.send(Verdict("rejected", stage, str(error)))
    except Exception as error:
        detail = str(error) if isinstance(error, CompilationError) else traceback.format_exc(-6)
        line = traceback.extract_tb(error.__traceback__)[-1]
        sender.send(Verdict(f"raised {type(error).__name__} in {line.name}", stage, detail))


@functools.cache
def _warm_up(gpus):
    """Import and build in this process what every child would otherwise do again."""
    case = Case(0, "tl.store(x, tl.load(x + 1))", {"x": Pointer("bfloat16", 0)})
    _on_cpu(LEVELS[0], case, _build(case))
    for vendor in SIMULATORS if gpus else ():
        simulated(vendor, case, _build(case))


def _backend(chip, fused=True):
    backend = CPUBackend(Target("cpu", chip, 1))
    return backend, backend.parse_options({"enable_fp_fusion": fused, "debug": False})


def _build(case):
    backend, options = _backend(LEVELS[0])
    types = [
        tl.pointer_type(getattr(tl, a.dtype)) if isinstance(a, Pointer) else tl.int32
        for a in case.arguments.values()
    ]
    function = frontend.build_function(
        case.kernel(), types, name="kernel", divisibility={}, options=options, target=backend.target
    )
    ir.verify(function)
    return function


def _interpret(case, function):
    buffers, values, extents = case.memory()
    interpreter.run(function, (case.programs, 1, 1), values, extents)
    return buffers


def _has_one_answer(case, function, **conditions):
    try:
        _interpret(case, with_checks(function, **conditions))
    except Unspecified:
        return False
    return True


def _after_pass(rewrite, case, function):
    rewritten = rewrite(function)
    ir.verify(rewritten)
    return _interpret(case, rewritten)


def _lowered(function):
    """The last IR of the CPU's pipeline, for the chip that needs the most rewriting."""
    backend, options = _backend(LEVELS[0])
    for stage in backend.stages(options):
        if stage.kept:
            break
        function = stage.run(function, {})
    return function


def _compiled(chip, function, fused=True):
    backend, options = _backend(chip, fused)
    metadata = {"name": "kernel", "parameters": [arg.dtype.name for arg in function.body.args]}
    output = function
    for stage in backend.stages(options):
        output = stage.run(output, metadata)
        if isinstance(output, ir.Function):
            ir.verify(output)
    return output, metadata, backend.target


def _on_cpu(chip, case, function, fused=False):
    buffers, values, _ = case.memory()
    with knobs.runtime.scope():
        knobs.runtime.num_threads = 1  # so that programs run in order, as they do in the interpreter
        launcher = CPUDriver().load(*_compiled(chip, function, fused), 0)
        launcher((case.programs, 1, 1), 0, values)
    return buffers


def _with_chunks_reversed(case, function):
    """On one thread the pool runs a split loop in order, which would hide a dependence that was missed."""
    code, metadata, _ = _compiled(LEVELS[0], function, fused=False)
    if case.programs > 1 or not metadata["meeting_bytes"]:
        return _on_cpu(LEVELS[0], case, function)
    buffers, values, _ = case.memory()
    library, arguments = host.load(code, [metadata["symbol"]]), np.array(values, np.int64)
    kernel = ctypes.CFUNCTYPE(c_int32, *[c_void_p] * 3, *[c_int32] * 3)(library[metadata["symbol"]])
    meeting, scratch = (
        np.zeros(metadata["meeting_bytes"] // 8, np.int64),
        np.empty(metadata["scratch"] + 64, "B"),
    )
    grid = Grid((1, 1, 1), meeting.ctypes.data)
    call = functools.partial(
        kernel, arguments.ctypes.data, -(-scratch.ctypes.data // 64) * 64, byref(grid), 0, 0
    )
    call(Turn.SCOUT)
    chunks = range(Turn.FIRST_CHUNK, Turn.FIRST_CHUNK + int(meeting[0]))
    for turn in (*reversed(chunks), chunks.stop) if chunks else ():
        call(turn)
    return buffers


def _difference(actual, expected):
    for number, wanted in expected.items():
        got = actual[number]
        with np.errstate(invalid="ignore"):
            wrong = np.flatnonzero((got != wanted) & ((got == got) | (wanted == wanted)))
        if wrong.size:
            first = wrong[:8]
            where = f"{wrong.size} elements of buffer {number}, at {first - REACH}"
            return f"{where}: {got[first]}, not {wanted[first]}"
    return None
