"""Functions whose CUDA versions take more element types than the CPU's, or sum in a wider one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

Function = Callable[..., Any]


def _is_half(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)


def _in_fp32(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    def widen(value: Any) -> Any:
        return value.float() if _is_half(value) else value

    return function(*map(widen, args), **{name: widen(value) for name, value in kwargs.items()})


def _summed_in_fp32(function: Function, *args: Any, **kwargs: Any) -> Any:
    if not args or not _is_half(args[0]) or torch.is_autocast_enabled("cpu"):
        return function(*args, **kwargs)
    return _in_fp32(function, args, kwargs).to(args[0].dtype)


def _with_out_dtype(function: Function, *args: Any, **kwargs: Any) -> Any:
    if "out_dtype" not in kwargs:
        return function(*args, **kwargs)
    out, dtype = kwargs.pop("out", None), kwargs.pop("out_dtype")
    result = _in_fp32(function, args, kwargs).to(dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _of_integers(function: Function, *args: Any, **kwargs: Any) -> Any:
    if not args or args[0].is_floating_point():
        return function(*args, **kwargs)
    return function(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)


#: For each function, what calls it so that it acts as on CUDA, and the operators that it comes down to.
#: A program's own CUDA kernel for one of those gets the arguments as they are.
AS_ON_CUDA: dict[Function, tuple[Function, str]] = {
    **dict.fromkeys((F.layer_norm, torch.layer_norm), (_summed_in_fp32, "layer_norm native_layer_norm")),
    **dict.fromkeys((F.group_norm, torch.group_norm), (_summed_in_fp32, "group_norm native_group_norm")),
    F.nll_loss: (_summed_in_fp32, "nll_loss_forward nll_loss2d_forward"),
    F.cross_entropy: (_summed_in_fp32, "cross_entropy_loss _log_softmax nll_loss_forward nll_loss2d_forward"),
    **dict.fromkeys((torch.histc, torch.Tensor.histc), (_of_integers, "histc")),
    **{
        getattr(torch, name): (_with_out_dtype, f"{name}.dtype {name}.dtype_out")
        for name in ("mm", "bmm", "addmm", "baddbmm")
    },
}
