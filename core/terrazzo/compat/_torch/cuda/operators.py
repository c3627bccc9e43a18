"""Kernels that the program registers for CUDA run for the tensors that it thinks are on the GPU.

torch's dispatcher sees only CPU tensors. So an operator that has such a kernel gets a router at the key
BackendSelect, the last before the CPU's kernel. The router calls the CUDA kernel or lets the call pass on.
A kernel for AutogradCUDA gets a router at AutogradCPU.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.library import Library, fallthrough_kernel

from terrazzo.compat._torch.cuda.callers import for_the_program, is_program
from terrazzo.compat._torch.cuda.calls import back_in_the_program, overridden
from terrazzo.compat._torch.cuda.router import Kernel, Router, decomposes

_impl, _fallback, _get_kernel = Library.impl, Library.fallback, torch.library.get_kernel
#: The modules through which a registration comes to `Library`.
_REGISTRARS = ("torch.library", "torch._library.", "torch._custom_op", "functools", __name__)

#: The keys whose kernels get a router, and the key of each router.
_ROUTED = {"CUDA": "BackendSelect", "AutogradCUDA": "AutogradCPU"}

#: The program's kernels for each operator, oldest first.
_kernels: dict[str, list[Kernel]] = {}
#: The library that holds each operator's routers.
_routers: dict[str, Library] = {}


def redirect_operators() -> None:
    Library.impl, Library.fallback = _register, _register_fallback
    torch.library.get_kernel = for_the_program(_kernel_or_the_cpus, _get_kernel)


@functools.wraps(_impl)
def _register(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
    if not callable(fn) or not _is_registered_by_program():
        return _impl(library, op_name, fn, dispatch_key, **options)
    key = dispatch_key or library.dispatch_key
    function = fn if fn is fallthrough_kernel or key == "Meta" else _in_the_program(fn)
    name = op_name if isinstance(op_name, str) else op_name.name()
    operator = f"{library.ns}::{name.rpartition('::')[2]}"
    kernel = Kernel(operator, key, function, options.get("with_keyset", False))
    _unroute(operator)  # a router must stay above the CPU's kernels, which this may be one of
    try:
        _impl(library, op_name, function, dispatch_key, **options)
        library._registration_handles.append(SimpleNamespace(destroy=functools.partial(_forget, kernel)))
        _kernels.setdefault(operator, []).append(kernel)
    finally:
        _route(operator)
    if key.endswith("CUDA") and key not in _ROUTED and fn is not fallthrough_kernel:
        _warn_unused(f"the {key} kernel of {operator}")
    return None


def _forget(kernel: Kernel) -> None:
    _kernels[kernel.operator].remove(kernel)
    _route(kernel.operator)


@functools.wraps(_fallback)
def _register_fallback(library: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
    _fallback(library, fn, dispatch_key, **options)
    if (key := dispatch_key or library.dispatch_key).endswith("CUDA") and _is_registered_by_program():
        _warn_unused(f"a fallback for {key}")


def _warn_unused(what: str) -> None:
    message = f"{what} will never run: --cuda-as-cpu runs only an operator's CUDA and AutogradCUDA kernels"
    warnings.warn(message, RuntimeWarning, stacklevel=3)


def _is_registered_by_program() -> bool:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_REGISTRARS):
        frame = frame.f_back
    return is_program(frame.f_globals)


def _in_the_program(function: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with back_in_the_program():
            return function(*args, **kwargs)

    return kernel


def _kernel_or_the_cpus(op: Any, dispatch_key: Any) -> Any:
    """Programs fetch torch's CUDA kernel to call it from their own."""
    key = getattr(dispatch_key, "name", dispatch_key)
    if key in _ROUTED and key not in _latest(op if isinstance(op, str) else op.name()):
        key = key.replace("CUDA", "CPU")
    return _get_kernel(op, key)


def _latest(operator: str) -> dict[str, Kernel]:
    """The program's kernel for each key."""
    return {kernel.key: kernel for kernel in _kernels.get(operator, ())}


def _unroute(operator: str) -> None:
    overridden.discard(operator)
    if library := _routers.pop(operator, None):
        library._destroy()


def _route(operator: str) -> None:
    """Give `operator` the routers that its kernels now need."""
    _unroute(operator)
    kernels = _latest(operator)
    if "CPU" in kernels and (generic := kernels.get("CompositeExplicitAutograd")):
        kernels.setdefault("CUDA", generic)
    if "CUDA" in kernels:
        overridden.add(operator)
        if decomposes(operator):  # on a GPU, the CUDA kernel would take the decomposition's place
            kernels.setdefault("AutogradCUDA", kernels["CUDA"])
    if routers := {at: Router(kernels[key], at) for key, at in _ROUTED.items() if key in kernels}:
        _routers[operator] = library = Library(operator.partition("::")[0], "IMPL")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns that a kernel is overridden
            for key, router in routers.items():
                library.m.impl(operator, key, router, True)
