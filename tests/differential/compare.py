"""Runs a case in the interpreter, after each pass, and on the CPU, and compares all the memory."""

import functools
import multiprocessing
import traceback
from typing import NamedTuple

import numpy as np
import terrazzo.language as tl
from terrazzo import frontend, interpreter, ir, knobs, passes
from terrazzo.errors import CompilationError
from terrazzo.plugin.registry import registry

from .cases import REACH, Case, Pointer, ir_dtype
from .oracle import Unspecified, with_checks
from .shrink import shrink

PATIENCE_SECONDS = 120
OLDEST_CHIP = "x86-64-v2"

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
    """`outcome` is "agreed", "rejected" for a kernel with no single right answer, or the kind of fault."""

    outcome: str
    stage: str = ""
    detail: str = ""

    @property
    def is_fault(self):
        return self.outcome not in ("agreed", "rejected")


def minimised(case, verdict, rewrites=PASSES):
    """A report of the smallest kernel found that fails in the same way."""
    small = shrink(case, lambda other: examine(other, rewrites, verdict.stage)[:2] == verdict[:2])
    return f"{small}\n{verdict.stage} {verdict.outcome}: {examine(small, rewrites, verdict.stage).detail}"


def examine(case, rewrites=PASSES, only=None):
    """Judge `case` in a child process, which may crash or hang. `only` names the one stage to try."""
    _warm_up()
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_report, args=(sender, case, rewrites, only))
    child.start()
    sender.close()
    verdict = Verdict("crashed")
    try:
        while receiver.poll(PATIENCE_SECONDS):
            verdict = receiver.recv()
        return verdict._replace(outcome="hung")
    except EOFError:
        return verdict
    finally:
        child.kill()
        child.join()
        receiver.close()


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
        runs |= {target.arch: functools.partial(_on_cpu, target) for target in _targets()}
        for stage in runs.keys() & {only} if only else runs:
            sender.send(Verdict("crashed", stage))
            if difference := _difference(runs[stage](case, function), expected):
                return sender.send(Verdict("differed", stage, difference))
        sender.send(Verdict("agreed"))
    except Exception as error:
        detail = str(error) if isinstance(error, CompilationError) else traceback.format_exc(-6)
        line = traceback.extract_tb(error.__traceback__)[-1]
        sender.send(Verdict(f"raised {type(error).__name__} in {line.name}", stage, detail))


@functools.cache
def _warm_up():
    """Import and build in this process what every child would otherwise do again."""
    case = Case(0, "tl.store(x, tl.load(x + 1))", {"x": Pointer("bfloat16", 0)})
    _on_cpu(_targets()[0], case, _build(case))


@functools.cache
def _targets():
    family = next(family for family in registry().families if family.backend == "cpu")
    host = family.driver_class()().get_current_target()
    return [host, *{family.parse_architecture(OLDEST_CHIP)} - {host}] if "x86" in host.arch else [host]


def _backend(target):
    backend = registry().family_of(target).make_backend(target)
    return backend, backend.parse_options({"enable_fp_fusion": False, "debug": False})


def _build(case):
    backend, options = _backend(_targets()[0])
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


def _after_pass(rewrite, case, function):
    rewritten = rewrite(function)
    ir.verify(rewritten)
    return _interpret(case, rewritten)


def _lowered(function):
    """The last IR of the CPU's pipeline, for the chip that needs the most rewriting."""
    backend, options = _backend(_targets()[-1])
    for stage in backend.stages(options):
        if stage.kept:
            break
        function = stage.run(function, {})
    return function


def _on_cpu(target, case, function):
    backend, options = _backend(target)
    parameters = [ir_dtype(a.dtype) if isinstance(a, Pointer) else None for a in case.arguments.values()]
    metadata = {"name": "kernel", "parameters": [f"*{dtype}" if dtype else "i32" for dtype in parameters]}
    output = function
    for stage in backend.stages(options):
        output = stage.run(output, metadata)
        if isinstance(output, ir.Function):
            ir.verify(output)
    buffers, values, _ = case.memory()
    with knobs.runtime.scope():
        knobs.runtime.num_threads = 1  # so that programs run in order, as they do in the interpreter
        launcher = registry().family_of(target).driver_class()().load(output, metadata, target, 0)
        launcher((case.programs, 1, 1), 0, values)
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
