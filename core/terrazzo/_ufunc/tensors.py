"""torch's rules. This is imported only once the program has imported torch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from terrazzo._ufunc.elements import Element, Promotion, element_of, name_of
from terrazzo._ufunc.geometry import Layout
from terrazzo._ufunc.library import NUMBERS, Guard, Library
from terrazzo.runtime.arguments.tensors import location_of
from terrazzo.runtime.arguments.views import HOST, Location

_PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)
#: What a number counts as. In a trace, one that comes from a dynamic size is symbolic.
_NUMBERS = {kind: kind for kind in NUMBERS} | {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}
_modes, _is_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
_default_dtype = torch.get_default_dtype


def torch_dtype(element: Element) -> torch.dtype:
    return getattr(torch, element.name)


def promote_kinds(operands: Sequence[tuple[Any, bool]]) -> Promotion:
    """Each operand is a dtype and whether its tensor has axes, or else the class of a number.

    Tensors with axes rank above those without, and those above numbers. A lower rank counts only if its kind
    is higher: bool, integer, float, complex.
    """
    default = torch.get_default_dtype()
    of_numbers = {bool: torch.bool, int: torch.int64, float: default, complex: _complex_of(default)}
    ranks: list[Any] = [None, None, None]
    for kind, has_axes in operands:
        rank, dtype = (0, of_numbers[kind]) if kind in of_numbers else (1 + has_axes, kind)
        ranks[rank] = dtype if ranks[rank] in (None, dtype) else torch.promote_types(ranks[rank], dtype)
    return Promotion(name_of(functools.reduce(_outrank, filter(None, ranks))), element_of(default))


def _outrank(lower: torch.dtype, higher: torch.dtype) -> torch.dtype:
    if higher.is_complex or (higher.is_floating_point and not lower.is_complex):
        return higher
    if lower.is_complex:
        return _complex_of(higher) if higher.is_floating_point else lower
    return lower if higher is torch.bool or lower.is_floating_point else higher


def _complex_of(dtype: torch.dtype) -> torch.dtype:
    return {torch.float16: torch.complex32, torch.float64: torch.complex128}.get(dtype, torch.complex64)


def common_location(name: str, devices: Sequence[torch.device]) -> Location:
    if len(distinct := dict.fromkeys(devices)) > 1:
        places = " and ".join(map(str, distinct))
        raise RuntimeError(f"the tensors of {name} must be on one device, but are on {places}")
    return _location_of(devices[0]) if devices else HOST


@functools.cache
def _location_of(device: torch.device) -> Location:
    return location_of(device) or HOST


def tensors_among(values: Sequence[Any]) -> list[Any]:
    return [x for x in values if x is not None and type(x) not in _NUMBERS]


def is_recorded(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether autograd has to see a call that takes these."""
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise NotImplementedError(
            "a ufunc has no forward-mode derivative; use backward or torch.autograd.grad"
        )
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def is_watched(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether a tracer, a mode or a subclass must be shown an operator, since it would miss a launch."""
    is_special = any(type(tensor) not in _PLAIN_CLASSES or tensor.is_meta for tensor in tensors)
    return is_special or _modes() > 0 or _is_tracing()


def _guard(tensor: Any) -> Callable[[Any], bool]:
    """It compares the class, dtype, device, shape, strides, `requires_grad` and lazy negation, all in C++."""
    if not isinstance(tensor, torch.Tensor):  # one of NumPy's scalars
        return lambda x: type(x) is type(tensor)
    sizes = {"dynamic_dims_sizes": [list(tensor.shape)], "dynamic_dims_strides": [list(tensor.stride())]}
    return torch._C._dynamo.guards.TensorGuards(tensor, **sizes).check


class _Tensors(Library):
    follows_first_operand = True
    wraps_integers = True
    empty_like = staticmethod(torch.empty_like)

    def operand(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if value.layout is not torch.strided or value.is_nested:
                raise TypeError("expected a dense tensor, not a sparse or a nested one")
            if torch._C._functorch.is_functorch_wrapped_tensor(value):
                raise TypeError("a ufunc cannot be used inside the transforms of torch.func")
            if torch._C._functorch.is_legacy_batchedtensor(value):
                raise TypeError("a ufunc cannot take a batch of gradients; pass vectorize=False")
            return value
        if type(value) in _NUMBERS:
            return value
        value = value.item() if isinstance(value, np.generic) else value
        for kind in NUMBERS:
            if isinstance(value, kind):
                return kind(value)
        remedy = "; convert it with torch.as_tensor" * isinstance(value, np.ndarray | list)
        raise TypeError(f"expected a torch tensor or a number, not {type(value).__name__}{remedy}")

    def check_out(self, out: Any) -> None:
        if not isinstance(out, torch.Tensor):
            raise TypeError(f"expected a torch tensor, not {type(out).__name__}")
        self.operand(out)

    def promote(self, operands: Sequence[Any]) -> Promotion:
        return promote_kinds(
            [(_NUMBERS[type(x)], False) if type(x) in _NUMBERS else (x.dtype, x.dim() > 0) for x in operands]
        )

    def can_cast(self, result: Element, out: Element) -> bool:
        return torch.can_cast(torch_dtype(result), torch_dtype(out))

    def location(self, name: str, values: Sequence[Any]) -> Location:
        return common_location(name, [x.device for x in values if isinstance(x, torch.Tensor)])

    def is_by_value(self, tensor: Any) -> bool:
        return type(tensor) in _NUMBERS or (not tensor.dim() and tensor.is_cpu)

    def is_plain(self, tensor: Any) -> bool:
        return not (tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor())

    def plain_copy(self, tensor: Any) -> Any:
        return tensor.clone()

    def layout(self, tensor: Any) -> Layout:
        return Layout(element_of(tensor.dtype), tensor.shape, tensor.stride())

    def address(self, tensor: Any) -> int:
        return tensor.data_ptr()

    def allocator(self, layout: Layout, location: Location) -> Callable[[], Any]:
        device = torch.device("cpu") if location == HOST else torch.device(*location)
        dtype = torch_dtype(layout.element)
        return functools.partial(
            torch.empty_strided, layout.shape, layout.strides, dtype=dtype, device=device
        )

    def guards(self, tensors: Mapping[int, Any]) -> list[Guard]:
        default = _default_dtype()
        needs_no_grad = any(getattr(x, "requires_grad", False) for x in tensors.values())

        def same_state(_: Any) -> bool:
            would_record = needs_no_grad and torch.is_grad_enabled()
            return not (would_record or _modes() or _is_tracing()) and _default_dtype() is default

        return [(same_state, 0), *((_guard(tensor), position) for position, tensor in tensors.items())]

    def must_intercept(self, values: Sequence[Any]) -> bool:
        tensors = tensors_among(values)
        return is_recorded(tensors) or is_watched(tensors)

    def mark_written(self, out: Any) -> None:
        torch.autograd.graph.increment_version(out)


TENSORS = _Tensors()
