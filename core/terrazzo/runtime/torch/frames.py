"""How Dynamo treats the Python frames around a launch. This is set up as Dynamo is imported.

It cannot wait for Dynamo to trace a launch, since the frames before that one have run by then.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from terrazzo.runtime.autotuner import Autotuner
from terrazzo.runtime.jit import JITFunction, KernelInterface
from terrazzo.runtime.kernel import CompiledKernel
from terrazzo.runtime.relaunch import relaunch
from terrazzo.runtime.torch.addresses import keep_addressed_tensors
from terrazzo.runtime.tuning.heuristics import Heuristics

_KERNELS = (JITFunction, Autotuner, Heuristics)


@functools.cache
def adapt_dynamo(symbolic_convert: ModuleType) -> None:
    keep_addressed_tensors(symbolic_convert.InstructionTranslatorBase, symbolic_convert.TensorVariable)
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
    import torch

    if warmup or type(kernel) not in _KERNELS:  # a subclass's `__getitem__` would lead back here
        torch._dynamo.graph_break(msg="terrazzo can put only `kernel[grid](...)` in a graph here")
    return kernel[grid](*args, **kwargs)


def _traced_relaunch(*args: Any, **kwargs: Any) -> None:
    import torch

    torch._dynamo.graph_break(
        msg="terrazzo can put a @jit function in a graph, but no kernel that is compiled already"
    )


def _traced_getitem(kernel: Any, grid: Any) -> Callable[..., Any]:
    return functools.partial(_traced_launch, kernel, grid)


def _traced_launch(kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
    from terrazzo.runtime.torch.launch import launch

    return launch(kernel, grid, *args, **kwargs)
