"""Kernels that the program registers for CUDA run for the tensors that it thinks are on the GPU.

torch's dispatcher sees only CPU tensors. So an operator that has such a kernel gets a *router* at the key
BackendSelect, the last before the CPU's kernel. The router calls the CUDA kernel or lets the call pass on.
A kernel for AutogradCUDA gets a router at AutogradCPU.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._C import DispatchKey
from torch.library import Library, fallthrough_kernel

from terrazzo.compat._torch.cuda import sides
from terrazzo.compat._torch.cuda.callers import for_the_program, is_program
from terrazzo.compat._torch.cuda.calls import back_in_the_program, overridden
from terrazzo.compat._torch.cuda.generators import Generator
from terrazzo.compat._torch.cuda.sides import CPU, GPU

_impl, _fallback, _get_kernel = Library.impl, Library.fallback, torch.library.get_kernel
_BACKEND_KEYS = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)
#: The modules through which a registration comes to `Library`.
_REGISTRARS = ("torch.library", "torch._library.", "torch._custom_op", "functools", __name__)

#: The keys whose kernels get a router, and the key of each router.
_ROUTED = {"CUDA": "BackendSelect", "AutogradCUDA": "AutogradCPU"}

#: The program's kernels for each operator, oldest first.
_kernels: dict[str, list[_Kernel]] = {}
#: The library that holds each operator's routers.
_routers: dict[str, Library] = {}


def redirect_operators() -> None:
    Library.impl, Library.fallback = _register, _register_fallback
    torch.library.get_kernel = for_the_program(_kernel_or_the_cpus, _get_kernel)


@dataclass(eq=False)
class _Kernel:
    """A registration of the program's. Its library calls `destroy` when that ends."""

    operator: str
    key: str
    function: Callable[..., Any]
    takes_keyset: bool

    def destroy(self) -> None:
        _kernels[self.operator].remove(self)
        _route(self.operator)


@functools.wraps(_impl)
def _register(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
    if not callable(fn) or not _is_registered_by_program():
        return _impl(library, op_name, fn, dispatch_key, **options)
    key = dispatch_key or library.dispatch_key
    function = fn if fn is fallthrough_kernel or key == "Meta" else _in_the_program(fn)
    name = op_name if isinstance(op_name, str) else op_name.name()
    operator = f"{library.ns}::{name.rpartition('::')[2]}"
    kernel = _Kernel(operator, key, function, options.get("with_keyset", False))
    _unroute(operator)  # a router must stay above the CPU's kernels, which this may be one of
    try:
        _impl(library, op_name, function, dispatch_key, **options)
        library._registration_handles.append(kernel)
        _kernels.setdefault(operator, []).append(kernel)
    finally:
        _route(operator)
    if key.endswith("CUDA") and key not in _ROUTED and fn is not fallthrough_kernel:
        _warn_unused(f"the {key} kernel of {operator}")
    return None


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


def _latest(operator: str) -> dict[str, _Kernel]:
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
        if _decomposes(operator):  # on a GPU, the CUDA kernel would take the decomposition's place
            kernels.setdefault("AutogradCUDA", kernels["CUDA"])
    if routers := {at: _Router(kernels[key], at) for key, at in _ROUTED.items() if key in kernels}:
        _routers[operator] = library = Library(operator.partition("::")[0], "IMPL")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns that a kernel is overridden
            for key, router in routers.items():
                library.m.impl(operator, key, router, True)


def _has_kernel(operator: str, key: Any) -> bool:
    exists = torch._C._dispatch_has_kernel(operator)
    return exists and torch._C._dispatch_has_kernel_for_dispatch_key(operator, key)


def _decomposes(operator: str) -> bool:
    """Whether a CPU tensor's call becomes calls of other operators before it reaches BackendSelect."""
    others = ("CPU", "CompositeExplicitAutograd", "Autograd", "AutogradCPU")
    is_composite = _has_kernel(operator, "CompositeImplicitAutograd")
    return is_composite and not any(_has_kernel(operator, key) for key in others)


class _Router:
    def __init__(self, kernel: _Kernel, key: str) -> None:
        self._kernel = kernel
        self._is_last = key == "BackendSelect"
        self._later_keys = _BACKEND_KEYS if self._is_last else torch._C._after_autograd_keyset
        is_taken = _has_kernel(kernel.operator, key) or (
            not self._is_last and (_has_kernel(kernel.operator, "Autograd") or _decomposes(kernel.operator))
        )
        #: The kernel whose place the router takes.
        self._displaced = _get_kernel(kernel.operator, key) if is_taken else None

    @functools.cached_property
    def _operator(self) -> Any:
        """A kernel may be registered before its operator is defined."""
        return torch._library.utils.lookup_op(self._kernel.operator)

    @functools.cached_property
    def _is_factory(self) -> bool:
        return not any("Tensor" in str(argument.type) for argument in self._operator._schema.arguments)

    def __call__(self, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        kernel, shown = self._kernel, self._as_on_gpu
        if not self._is_for_gpu(keyset, args, kwargs):
            with torch._C.DisableTorchFunction(), sides.working(on_host=self._is_last or sides.work.on_host):
                return self._pass_on(keyset, args, kwargs)
        if kernel.function is fallthrough_kernel:
            return self._operator.redispatch(keyset & self._later_keys, *args, **kwargs)
        if kernel.takes_keyset:
            args = (keyset if kernel.key == "AutogradCUDA" else keyset & _BACKEND_KEYS), *args
        return kernel.function(*map(shown, args), **{name: shown(x) for name, x in kwargs.items()})

    def _is_for_gpu(self, keyset: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        values = *args, *kwargs.values()
        if sides.is_working_on_host():
            return False
        if self._operator.namespace == "aten" and torch._guards.CompileContext.try_get():
            return False  # torch.compile is working on tensors of its own
        if self._is_factory:
            is_dense = kwargs.get("layout") in (None, torch.strided)
            return is_dense and all(x.type in ("cpu", "cuda") for x in values if isinstance(x, torch.device))
        is_dense = (keyset & _BACKEND_KEYS).highestPriorityTypeId() == DispatchKey.CPU
        is_traced = self._kernel.key == "CUDA" and keyset.has(DispatchKey.Python)
        return is_dense and not is_traced and any(map(sides.seems_cuda, sides.tensors_in(values)))

    def _as_on_gpu(self, value: Any) -> Any:
        if isinstance(value, torch.Generator):
            return Generator.drawing_from(value)
        # Only the arguments of torch's own operators have been redirected.
        is_redirected = isinstance(value, torch.device) and self._operator.namespace == "aten"
        return GPU if is_redirected and value == CPU else value

    def _pass_on(self, keyset: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operator, later = self._operator, keyset & self._later_keys
        if self._displaced:
            return self._displaced.call_boxed(keyset, *_numbers_as_tensors(operator, args), **kwargs)
        key = later.highestPriorityTypeId()
        if torch._C._should_allow_numbers_as_tensors(operator._opname) and _has_kernel(operator.name(), key):
            return operator._op_dk(key, *args, **kwargs)  # this keeps a number's full precision
        return operator.redispatch(later, *_numbers_as_tensors(operator, args), **kwargs)


def _numbers_as_tensors(operator: Any, args: Any) -> list[Any]:
    """torch wraps the number of `x % 2` in a tensor, and unwraps it for Python. `redispatch` wraps none."""
    peer = None if operator._opname == "copy_" else next(sides.tensors_in(args), None)

    def wrapped(value: Any, argument: Any) -> Any:
        if not isinstance(value, int | float | complex) or str(argument.type) != "Tensor":
            return value
        tensor = torch.tensor(value, dtype={float: torch.float64, complex: torch.complex128}.get(type(value)))
        return tensor if peer is None else tensor.to(torch.result_type(peer, value))

    return [*map(wrapped, args, operator._schema.arguments)]
