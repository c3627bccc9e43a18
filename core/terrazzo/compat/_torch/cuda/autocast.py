"""Mixed precision for "cuda" is the CPU's, with CUDA's default of fp16."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from terrazzo.compat._torch.cuda.callers import constant_when_traced


def redirect_autocast() -> None:
    start_autocast, start_scaler = torch.autocast.__init__, torch.amp.GradScaler.__init__

    @functools.wraps(start_autocast)
    def autocast(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or _dtype()
        start_autocast(self, device_type, dtype, *args, **kwargs)

    @functools.wraps(start_scaler)
    def scaler(self: Any, device: str = "cuda", *args: Any, **kwargs: Any) -> None:
        start_scaler(self, _true_type(device), *args, **kwargs)

    torch.autocast.__init__, torch.amp.GradScaler.__init__ = autocast, scaler
    for name in ("custom_fwd", "custom_bwd"):
        setattr(torch.amp, name, functools.partial(_for_the_cpu, getattr(torch.amp, name)))
    for owner in (torch.library, torch.library.CustomOpDef):
        owner.register_autocast = _registering_for_the_cpu(owner.register_autocast)


def _true_type(device_type: str) -> str:
    return "cpu" if device_type == "cuda" else device_type


def _for_the_cpu(decorator: Callable[..., Any], *args: Any, device_type: str, **kwargs: Any) -> Any:
    return decorator(*args, device_type=_true_type(device_type), **kwargs)


def _registering_for_the_cpu(register: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(register)
    def redirected(op: Any, device_type: str, *args: Any, **kwargs: Any) -> Any:
        return register(op, _true_type(device_type), *args, **kwargs)

    return redirected


_is_enabled, _dtype_of = torch.is_autocast_enabled, torch.get_autocast_dtype


@constant_when_traced
def _enabled(device_type: str = "cuda") -> bool:
    return _is_enabled(_true_type(device_type))


@constant_when_traced
def _dtype(device_type: str = "cuda") -> torch.dtype:
    return _dtype_of(_true_type(device_type) if _is_enabled("cpu") else device_type)


#: What the program gets for these functions of `torch`.
ANSWERS = {"is_autocast_enabled": _enabled, "get_autocast_dtype": _dtype, "get_autocast_gpu_dtype": _dtype}
