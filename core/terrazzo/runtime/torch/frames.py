"""How Dynamo treats the Python frames around a launch. This is set up as Dynamo is imported.

It cannot wait for Dynamo to trace a launch, since the frames before that one have run by then.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from terrazzo.runtime.autotuner import Autotuner
from terrazzo.runtime.jit import JITFunction, KernelInterface
from terrazzo.runtime.kernel import CompiledKernel
from terrazzo.runtime.relaunch import relaunch
from terrazzo.runtime.torch.hooks import MISFITS, or_else
from terrazzo.runtime.tuning.heuristics import Heuristics

_KERNELS = (JITFunction, Autotuner, Heuristics)


@functools.cache
def adapt_dynamo(dynamo: ModuleType) -> None:
    with or_else(_break_at_launches):
        _trace_launches()


def _break_at_launches() -> None:
    for kind in _KERNELS:
        kind.run = torch.compiler.disable(kind.run)  # type: ignore[method-assign]
    for launchable in (KernelInterface, CompiledKernel, *_KERNELS):
        launchable.__getitem__ = torch.compiler.disable(launchable.__getitem__)  # type: ignore[method-assign]


def _trace_launches() -> None:
    from terrazzo.runtime.torch.addresses import keep_addressed_tensors

    keep_addressed_tensors()
    _never_compile(_traced_launch)
    for kind in _KERNELS:
        _never_compile(kind.run)
        vars(kind.run)["_torchdynamo_inline"] = _traced_run
    for launchable in (KernelInterface, *_KERNELS):
        vars(launchable.__getitem__)["_torchdynamo_inline"] = _traced_getitem
    for function in (CompiledKernel.__getitem__, relaunch):
        _never_compile(function)
        vars(function)["_torchdynamo_inline"] = _traced_relaunch


def _never_compile(function: Callable[..., Any]) -> None:
    """Dynamo may inline `function`, but where it is really called, Dynamo leaves it and its callees alone."""
    from torch._C._dynamo import eval_frame

    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def _traced_run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    """What Dynamo traces in place of `run`. After a graph break, the real one is called."""
    if warmup or type(kernel) not in _KERNELS:  # a subclass's `__getitem__` would lead back here
        torch._dynamo.graph_break(msg="terrazzo can put only `kernel[grid](...)` in a graph here")
    return kernel[grid](*args, **kwargs)


def _traced_relaunch(*args: Any, **kwargs: Any) -> None:
    torch._dynamo.graph_break(
        msg="terrazzo can put a @jit function in a graph, but no kernel that is compiled already"
    )


def _traced_getitem(kernel: Any, grid: Any) -> Callable[..., Any]:
    return functools.partial(_traced_launch, kernel, grid)


def _traced_launch(kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():  # the graph has broken here
        return kernel.run(*args, grid=grid, warmup=False, **kwargs)
    if misfit := _misfit():
        torch._dynamo.graph_break(msg=misfit)
    from terrazzo.runtime.torch.launch import launch

    return launch(kernel, grid, *args, **kwargs)


@torch.compiler.assume_constant_result
def _misfit() -> str:
    """Why no launch can join a graph on this release of PyTorch, if none can."""
    try:
        import_module("terrazzo.runtime.torch.launch")
    except MISFITS as error:
        return f"terrazzo cannot put a launch in a graph of PyTorch {torch.__version__}: {error}"
    return ""
