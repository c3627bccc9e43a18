"""Running the stages from the front end's IR to a binary: the part of compiling that can move to a worker."""

from __future__ import annotations

import json
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from terrazzo import ir, knobs, passes
from terrazzo.errors import CompilationError, IRError, MissingCapability, OutOfResources, TerrazzoError
from terrazzo.host.floating_point import default_environment
from terrazzo.host.locks import unforked
from terrazzo.plugin import Backend, Metadata, Options, Retry, Stage, Target
from terrazzo.plugin.registry import registry
from terrazzo.runtime.compile.fingerprint import toolchain_key
from terrazzo.runtime.compile.footprint import Footprint, written_parameters
from terrazzo.runtime.driver import make_backend
from terrazzo.runtime.sources import parse_file

FIRST_STAGE = "ttir"

#: Is shown a stage's name and output, and may return a file's content and path to replace a kept one.
Visitor = Callable[[str, str | bytes], tuple[bytes, str] | None]


@dataclass(frozen=True)
class Job:
    """All that `lower` needs. It pickles with its IR as text."""

    function: ir.Function | str
    target: Target
    options: Options
    settings: dict[str, Any]
    verify: bool
    toolchain: str

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self, function=as_kept(self.function)))


class Lowered(NamedTuple):
    """The output of each kept stage, the binary last; what the stages recorded; and their microseconds."""

    outputs: dict[str, str | bytes]
    metadata: Metadata
    times: list[tuple[str, int]]


def lower_if_able(job: Job) -> Lowered | None:
    """What an executor runs. None if this process has not the same compiler as the one that made the job."""
    with unforked():
        backends = [family.backend for family in registry().families]
        same = job.target.backend in backends and toolchain_key(make_backend(job.target)) == job.toolchain
        return lower(job) if same else None


def lower(job: Job, visit: Visitor | None = None) -> Lowered:
    with unforked(), knobs.pinned(job.settings), default_environment():
        outputs, times, backend = {}, Counter[str](), make_backend(job.target)
        stages = _stages(backend, job.options)  # first, since it imports the ops that the text may name
        value: Any = ir.parse(job.function) if isinstance(job.function, str) else job.function
        metadata: Metadata = {"name": value.name, "parameters": _parameter_types(value)}
        inputs: dict[str, tuple[int, Any]] = {}
        position = 0
        while position < len(stages):
            stage, start = stages[position], time.perf_counter_ns()
            inputs[stage.name] = position, value
            try:
                value, position = _run(stage, value, metadata, job, backend), position + 1
            except Retry as retry:
                position, value = _going_back(retry, inputs)
                continue
            if stage.kept or stage is stages[-1]:
                outputs[stage.name] = as_kept(value)
                if visit and (replacement := visit(stage.name, outputs[stage.name])):
                    value = _read_like(value, *replacement)
                    outputs[stage.name] = as_kept(value)
                    if stage is not stages[0]:
                        metadata["footprint"] = metadata["footprint"].widened(metadata["parameters"])
            elif visit and knobs.compilation.dump_ir and isinstance(value, ir.Function):
                visit(stage.name, as_kept(value))
            if stage is stages[0]:
                metadata |= {"written": written_parameters(value), "footprint": Footprint.of(value)}
            times[stage.name] += -(start - time.perf_counter_ns()) // 1000
    try:
        # What the driver is given must not depend on whether the kernel came from the cache.
        return Lowered(outputs, json.loads(json.dumps(metadata)), list(times.items()))
    except TypeError as error:
        raise CompilationError(f"a stage recorded metadata that is not JSON: {error}") from None


def _going_back(retry: Retry, inputs: dict[str, tuple[int, Any]]) -> tuple[int, ir.Function]:
    """The position of the stage to go on from, and its new input."""
    position, function = inputs.get(retry.stage, (0, None))
    if not isinstance(function, ir.Function) or retry.attrs.items() <= function.attrs.items():
        raise OutOfResources(retry.required, retry.limit, retry.name) from None
    return position, replace(function, attrs=function.attrs | retry.attrs)


def _stages(backend: Backend, options: Options) -> list[Stage]:
    later = list(backend.stages(options))
    try:
        registry().manager.hook.terrazzo_edit_pipeline(target=backend.target, options=options, stages=later)
    except Exception as error:
        editors = " or ".join(repr(p.name) for p in registry().plugins.values() if p.edits_pipelines)
        raise CompilationError(f"the plugin {editors} failed to edit the pipeline: {error!r}") from error
    stages = [Stage(FIRST_STAGE, lambda function, _: _admit(clean(function), backend), kept=True), *later]
    if inspect := knobs.runtime.add_stages_inspection_hook:
        functions = {stage.name: stage.run for stage in stages}
        inspect(backend, functions, options, "triton", backend.target.arch)
        kept = {stage.name for stage in stages if stage.kept}
        stages = [Stage(name, run, name in kept) for name, run in functions.items()]
    return stages


def clean(function: ir.Function) -> ir.Function:
    return passes.remove_dead_code(function)


def _admit(function: ir.Function, backend: Backend) -> ir.Function:
    function = passes.decompose_optional_ops(function, backend.capabilities.optional_ops)
    missing = backend.capabilities.missing_ops
    if unknown := sorted(map(repr, missing - ir.TABLE.keys())):
        raise CompilationError(f"missing_ops must hold the names of ops, and has {', '.join(unknown)}")
    for op in function.body.walk() if missing else ():
        if op.kind.name in missing:
            message = f"`{op.kind.name}` is not supported in this architecture"
            raise CompilationError(message, op.span) from MissingCapability(message)
    return function


def _run(stage: Stage, value: Any, metadata: Metadata, job: Job, backend: Backend) -> Any:
    place = f"the stage {stage.name!r} of the kernel {metadata['name']}"
    try:
        value = stage.run(value, metadata)
    except TerrazzoError:
        raise
    except RecursionError:
        raise CompilationError(
            f"the branches and loops of the kernel {metadata['name']} nest too deeply to compile; "
            "each `elif`, and each `return` or `break` on a run-time condition, is one more level"
        ) from None
    except Exception as error:
        raise CompilationError(f"{place} failed, which is a fault in the compiler: {error!r}") from error
    if job.verify and isinstance(value, ir.Function):
        try:
            ir.verify(value)
            backend.verify(value, job.options)
        except IRError as error:
            raise IRError(f"{place} made invalid IR: {error.message}", error.span) from None
    return value


def _parameter_types(function: ir.Function) -> list[str]:
    return [argument.dtype.name for argument in function.body.args]


def as_kept(value: Any) -> Any:
    return ir.to_text(value) if isinstance(value, ir.Function) else value


def _read_like(original: Any, content: bytes, path: str) -> Any:
    """A file's content, in the form of the stage's output that it replaces."""
    if not isinstance(original, ir.Function):
        return content if isinstance(original, bytes) else content.decode()
    function = parse_file(content, path)
    if _parameter_types(function) != _parameter_types(original):
        raise IRError(f"the kernel in {path} must take ({', '.join(_parameter_types(original))})")
    return replace(function, name=original.name)
