"""Users' kernels inside `torch.compile` become `terrazzo::launch`, as they do with the alias off.

PyTorch's own node for a Triton kernel copies each written view on its own, pastes the kernel's source into
another module, and tunes it with a tuner of its own, so it does not give what an eager launch gives.
"""

from __future__ import annotations

import functools
import weakref
from types import ModuleType
from typing import Any

from terrazzo.compat._torch import exported_kernels
from terrazzo.runtime.torch.hooks import or_else, replace

#: The compilations that have traced a launch through `wrap_triton`.
_with_launches: weakref.WeakSet[Any] = weakref.WeakSet()


def _stays_in_this_process() -> bool:
    """Whether it is `torch.compile` that is tracing, and not `torch.export` or `make_fx`."""
    import torch

    return torch._guards.CompileContext.try_get() is not None and not torch.compiler.is_exporting()


def adapt_frames(dynamo: ModuleType) -> None:
    """`import terrazzo` sees to this, unless it is Dynamo's own import that first asks for `triton`."""
    from terrazzo.runtime.torch import frames

    frames.adapt_dynamo(dynamo)


def adapt_dynamo(builder: ModuleType) -> None:
    """Have Dynamo trace a kernel as any other object, whose `__getitem__` makes the launch an operator."""
    kernel_variable, descriptor_variable = (
        builder.TritonKernelVariable,
        builder.CreateTMADescriptorStableVariable,
    )

    def wrap_kernel(kernel: Any, *args: Any, source: Any) -> Any:
        if _stays_in_this_process():
            return builder.UserDefinedObjectVariable(kernel, source=source)
        return kernel_variable(kernel, *args, source=source)

    def wrap_from_tensor() -> Any:
        if _stays_in_this_process():
            from terrazzo.runtime.torch.launch import descriptor_from_tensor

            return builder.UserFunctionVariable(descriptor_from_tensor)
        return descriptor_variable()

    replace(builder, TritonKernelVariable=wrap_kernel, CreateTMADescriptorStableVariable=wrap_from_tensor)


def adapt_tracing(wrap: ModuleType) -> None:
    with or_else(exported_kernels.refuse_nodes):
        exported_kernels.adapt_nodes(wrap)
    _launch_from_triton_ops(wrap)


def _launch_from_triton_ops(wrap: ModuleType) -> None:
    """`wrap_triton`, as the body of a `triton_op` calls it."""
    import torch

    # A backward pass may hold the first launch, and by then its graph's bases must be known.
    from terrazzo.runtime.torch import bases  # noqa: F401

    call = wrap.TracingTritonHOPifier.call_triton_kernel

    def call_triton_kernel(self: Any, variable: Any, args: Any, kwargs: dict[str, Any], tx: Any) -> Any:
        if not _stays_in_this_process():
            return call(self, variable, args, kwargs, tx)
        from terrazzo.runtime.torch.launch import launch

        _with_launches.add(torch._guards.TracingContext.get())
        return launch(variable.kernel, variable.grid, *args, **kwargs)

    wrap.TracingTritonHOPifier.call_triton_kernel = call_triton_kernel


def adapt_cache(autograd_cache: ModuleType) -> None:
    """AOTAutograd's key shows a `triton_op` but not its launches, and only tracing defines those."""
    import torch

    with or_else(functools.partial(setattr, torch._functorch.config, "enable_autograd_cache", False)):
        save = autograd_cache.AOTAutogradCache.save

    @functools.wraps(save)
    def save_unless_it_launches(*args: Any, **kwargs: Any) -> None:
        if torch._guards.TracingContext.try_get() not in _with_launches:
            save(*args, **kwargs)

    autograd_cache.AOTAutogradCache.save = staticmethod(save_unless_it_launches)
