"""A tensor's methods and attributes that run no operator, which are most of what a kernel's wrapper calls.

torch takes twenty times as long to show such a call to a function mode as to answer it. So while ours is the
only mode, a plain tensor answers at once. The class still gives torch's own descriptors, which libraries
compare with the function that they are shown.
"""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch._C import DisableTorchFunction, TensorBase
from torch._C import _len_torch_function_stack as count_modes

from terrazzo.compat._torch.cuda.callers import called_by_program
from terrazzo.compat._torch.cuda.sides import GPU, PLAIN, seems_cuda

_METHODS = "stride size dim numel data_ptr element_size storage_offset is_contiguous is_floating_point"
_METHODS += " is_complex is_neg is_conj"
_ATTRIBUTES = "shape dtype ndim layout is_meta is_sparse"
#: What the program is told of a tensor that seems to be on the GPU.
DISGUISES = {"is_cuda": True, "is_cpu": False, "device": GPU}
#: torch's descriptors, by name.
ORIGINALS = {
    name: getattr(TensorBase, name) for name in (*_METHODS.split(), *_ATTRIBUTES.split(), "contiguous")
}
#: The functions that a mode is shown for them.
QUERIES = {
    *(getattr(TensorBase, name) for name in _METHODS.split()),
    *(getattr(TensorBase, name).__get__ for name in (*_ATTRIBUTES.split(), *DISGUISES, "requires_grad")),
    torch._C._set_grad_enabled,
}


def answer_queries() -> None:
    for name in _METHODS.split():
        setattr(torch.Tensor, name, _method(name, _unseen(ORIGINALS[name])))
    for name in _ATTRIBUTES.split():
        setattr(torch.Tensor, name, _attribute(name))
    torch.Tensor.contiguous = _method("contiguous", _contiguous)
    for name, answer in DISGUISES.items():
        setattr(torch.Tensor, name, disguised := _disguised(name, answer))
        QUERIES.add(disguised.__get__)


def _unseen(query: Callable[..., Any]) -> Callable[..., Any]:
    def ask(*args: Any, **kwargs: Any) -> Any:
        with DisableTorchFunction():
            return query(*args, **kwargs)

    ask.__name__ = query.__name__
    return ask


def _contiguous(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    is_already = not (args or kwargs) and tensor.is_contiguous()
    return tensor if is_already else TensorBase.contiguous(tensor, *args, **kwargs)


def _method(name: str, quick: Callable[..., Any]) -> Any:
    bind = ORIGINALS[name].__get__

    class Method:
        def __get__(self, tensor: Any, owner: type | None = None) -> Any:
            is_plain = type(tensor) in PLAIN and count_modes() == 1
            return MethodType(quick, tensor) if is_plain else bind(tensor, owner)

    return Method()


def _attribute(name: str) -> Any:
    get = ORIGINALS[name].__get__

    class Attribute:
        __set__ = staticmethod(ORIGINALS[name].__set__)

        def __get__(self, tensor: Any, owner: type | None = None) -> Any:
            if type(tensor) in PLAIN and count_modes() == 1:
                with DisableTorchFunction():
                    return get(tensor)
            return get(tensor, owner)

    return Attribute()


def _disguised(name: str, answer: object) -> property:
    get = getattr(TensorBase, name).__get__

    def disguised(tensor: Any) -> Any:
        if called_by_program() and seems_cuda(tensor):
            return answer
        if type(tensor) in PLAIN and count_modes() == 1:
            with DisableTorchFunction():
                return get(tensor)
        return get(tensor)

    return property(disguised)
