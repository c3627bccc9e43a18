"""Users' kernels as PyTorch's own graph nodes, for which it would reach into Triton's compiler.

`torch.export` and AOTInductor need these, since `terrazzo::launch` means something only in one process.
"""

from __future__ import annotations

import sys
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from terrazzo.errors import TerrazzoError
from terrazzo.runtime.torch.hooks import or_else, replace

#: The kernel whose launch PyTorch is tracing, as the program gave it.
_given_kernel: ContextVar[Any] = ContextVar("given_kernel", default=None)


def refuse_nodes() -> None:
    """Left to itself, PyTorch cannot tell what a kernel writes, and may drop the launch."""

    def refuse(*arguments: Any, **keywords: Any) -> None:
        raise TerrazzoError(
            "terrazzo cannot put a kernel in a graph of this release of PyTorch. Launch it inside a "
            "`torch.library.custom_op`, or use PyTorch 2.9 to 2.14"
        )

    wrap = sys.modules["torch._higher_order_ops.triton_kernel_wrap"]
    replace(type(wrap.triton_kernel_wrapper_mutation), __call__=refuse)


def adapt_nodes(wrap: ModuleType) -> None:
    from terrazzo.runtime.torch.releases import answer_written_tensors

    answer_written_tensors(wrap, _written_tensors)
    _keep_in_subgraphs(wrap)
    tracer = wrap.TritonHOPifier
    call = tracer.call_triton_kernel

    def call_triton_kernel(self: Any, variable: Any, args: Any, kwargs: dict[str, Any], tx: Any) -> Any:
        # Inductor's launcher needs every argument, so spell out the defaults.
        for name, default in _defaults(variable.kernel, len(args)).items():
            if name not in kwargs:
                kwargs = {**kwargs, name: type(variable).build(tx, default) if tx else default}
        # To change the configs, PyTorch calls this again with a new autotuner, whose trials undo nothing.
        given = _given_kernel.get() or variable.kernel
        for name in ("reset_to_zero", "restore_value"):
            if hasattr(given, name) and hasattr(variable.kernel, name):
                setattr(variable.kernel, name, getattr(given, name))
        token = _given_kernel.set(given)
        try:
            return call(self, variable, args, kwargs, tx)
        finally:
            _given_kernel.reset(token)

    tracer.call_triton_kernel = call_triton_kernel


def _keep_in_subgraphs(wrap: ModuleType) -> None:
    """The node has no result, so in a branch of `torch.cond` or a loop's body it would pass for dead code."""
    from terrazzo.runtime.torch.releases import keep_from_dead_code

    keep_from_dead_code(wrap.triton_kernel_wrapper_mutation)
    trace = wrap.trace_triton_kernel_wrapper

    def trace_with_value(mode: Any, *args: Any) -> Any:
        result = trace(mode, *args)
        if result is None:  # export's verifier wants a value on each node
            next(iter(reversed(mode.tracer.graph.nodes))).meta["val"] = None
        return result

    replace(wrap, trace_triton_kernel_wrapper=trace_with_value)


def _defaults(kernel: Any, positional_count: int) -> dict[str, Any]:
    """The defaults of the parameters after the positional arguments, but for those that decorators set."""
    from terrazzo.runtime.jit import JITFunction

    decided: set[str] = set()
    while not isinstance(kernel, JITFunction):
        decided.update(getattr(kernel, "values", ()))
        decided.update(name for config in getattr(kernel, "configs", ()) for name in config.all_kwargs())
        kernel = kernel.fn
    params = kernel.params[positional_count:]
    return {param.name: param.default for param in params if param.has_default and param.name not in decided}


def adapt_code_generation(wrapper: ModuleType) -> None:
    from terrazzo.compat._torch.kernel_source import standalone_source

    def source_code(kernel: Any, epilogue_fusion: tuple[object, str] | None = None) -> str:
        return standalone_source(kernel, epilogue_fusion[1] if epilogue_fusion else kernel.src)

    with or_else(refuse_nodes):
        replace(wrapper, user_defined_triton_kernel_transitive_closure_source_code=source_code)


def _written_tensors(kernel: Any, kwargs: dict[str, Any], descriptors: dict[str, Any]) -> list[str]:
    """PyTorch finds what a kernel writes by walking MLIR. This answers from our IR, for every config."""
    import torch
    from torch._inductor.ir import TensorBox

    from terrazzo.runtime.autotuner import Autotuner
    from terrazzo.runtime.torch.tracing import Forecast, descriptor_to_come

    wrap = sys.modules["torch._higher_order_ops.triton_kernel_wrap"]
    tensors = [name for name, value in kwargs.items() if isinstance(value, torch.Tensor | TensorBox)]
    arguments = {name: _example(value) for name, value in kwargs.items()}
    for name, described in descriptors.items():
        (block_shape,) = wrap.maybe_unpack_tma_stable_metadata(described)
        arguments[name] = descriptor_to_come(arguments[name], block_shape)
    settings: list[dict[str, Any]] = [{}]
    if isinstance(kernel, Autotuner):
        kernel, settings = kernel.fn, [config.all_kwargs() for config in kernel.configs]
    effects = Forecast(kernel, [arguments | setting for setting in settings]).effects
    if reason := _why_inexpressible(effects, {name: kwargs[name] for name in tensors}):
        raise TerrazzoError(
            f"an exported graph cannot express this launch of {kernel.__name__}: {reason}. Pass whole "
            "tensors and add offsets in the kernel, or launch it inside a `torch.library.custom_op`"
        )
    return [name for name in tensors if name in effects.written]


def _why_inexpressible(effects: Any, tensors: dict[str, Any]) -> str | None:
    """PyTorch's node gives the kernel its own copy of each written tensor, and knows no other memory."""
    import torch

    from terrazzo.runtime.torch.bases import is_whole, storage_id

    if effects.is_untraced or effects.stores_addresses:
        return "it stores addresses, or follows some that are not its arguments"
    tensors = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, torch.Tensor)}
    for name in effects.written & tensors.keys():
        if not is_whole(tensors[name]):
            return f"it writes {name}, which is a part of another tensor"
        for other in effects.written & tensors.keys() - {name}:
            if storage_id(tensors[other]) == storage_id(tensors[name]):
                return f"it writes {name} and {other}, which share memory"
    return None


def _example(value: Any) -> Any:
    """An argument that specialises a kernel no further than what `value` stands for would."""
    import sympy
    import torch
    from torch._inductor.ir import TensorBox

    from terrazzo.runtime.torch.tracing import ANY_NUMBER, TensorToCome

    if isinstance(value, torch.Tensor):
        return TensorToCome(value.dtype, value.device)
    if isinstance(value, TensorBox):
        return TensorToCome(value.get_dtype(), value.get_device())
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return ANY_NUMBER[value.node.pytype]
    if isinstance(value, sympy.Integer):
        return int(value)
    if isinstance(value, sympy.Expr):
        return ANY_NUMBER[int if value.is_integer else float]
    return ANY_NUMBER[bool] if isinstance(value, sympy.Basic) else value
