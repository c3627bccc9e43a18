"""A router is a kernel for CPU tensors that hands those that seem to be on the GPU to a CUDA kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._C import DispatchKey
from torch.library import fallthrough_kernel

from terrazzo.compat._torch.cuda import sides
from terrazzo.compat._torch.cuda.generators import Generator
from terrazzo.compat._torch.cuda.sides import CPU, GPU

_BACKEND_KEYS = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)
_get_kernel = torch.library.get_kernel


@dataclass(eq=False)
class Kernel:
    """A function that the program has registered for `operator`, such as "aten::add.Tensor"."""

    operator: str
    key: str
    function: Callable[..., Any]
    takes_keyset: bool


def has_kernel(operator: str, key: Any) -> bool:
    exists = torch._C._dispatch_has_kernel(operator)
    return exists and torch._C._dispatch_has_kernel_for_dispatch_key(operator, key)


def decomposes(operator: str) -> bool:
    """Whether a CPU tensor's call becomes calls of other operators before it reaches BackendSelect."""
    others = ("CPU", "CompositeExplicitAutograd", "Autograd", "AutogradCPU")
    is_composite = has_kernel(operator, "CompositeImplicitAutograd")
    return is_composite and not any(has_kernel(operator, key) for key in others)


class Router:
    def __init__(self, kernel: Kernel, key: str) -> None:
        self._kernel = kernel
        self._is_last = key == "BackendSelect"
        self._later_keys = _BACKEND_KEYS if self._is_last else torch._C._after_autograd_keyset
        is_taken = has_kernel(kernel.operator, key) or (
            not self._is_last and (has_kernel(kernel.operator, "Autograd") or decomposes(kernel.operator))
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
        if torch._C._should_allow_numbers_as_tensors(operator._opname) and has_kernel(operator.name(), key):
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
