"""Switches the redirection of calls on, also where torch would pass a function mode by."""

from __future__ import annotations

import functools
import math
import threading
from typing import Any

import torch
from torch.utils._device import DeviceContext, _device_constructors

from terrazzo.compat._torch.cuda import sides
from terrazzo.compat._torch.cuda.callers import called_by_program
from terrazzo.compat._torch.cuda.calls import Redirection, back_in_the_program, run, trace
from terrazzo.compat._torch.cuda.queries import answer_queries
from terrazzo.compat._torch.cuda.sides import is_hosts, seems_cuda, tensors_in


def redirect_calls() -> None:
    answer_queries()
    torch.Tensor.get_device = _get_device
    _redirect_threads()
    _redirect_backward()
    _redirect_default_device()
    _redirect_redispatch()


def _get_device(self: Any) -> int:
    return 0 if torch.compiler.is_dynamo_compiling() or (called_by_program() and seems_cuda(self)) else -1


def _redirect_threads() -> None:
    """Modes belong to a thread."""
    bootstrap = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def bootstrap_redirected(thread: threading.Thread) -> None:
        with back_in_the_program():
            bootstrap(thread)

    threading.Thread._bootstrap_inner = bootstrap_redirected  # type: ignore[attr-defined]
    Redirection().__enter__()
    sides.work.on_host = None


def _redirect_backward() -> None:
    run_engine = torch.autograd._engine_run_backward

    def run_redirected(roots: Any, *args: Any, **kwargs: Any) -> Any:
        for root in filter(is_hosts, tensors_in(roots)):
            sides.mark_backward(root, since=math.inf)
        with back_in_the_program():
            return run_engine(roots, *args, **kwargs)

    torch.autograd._engine_run_backward = run_redirected


def _redirect_default_device() -> None:
    """The default device is filled in by a mode that may run after ours."""
    fill_in = DeviceContext.__torch_function__

    def fill_in_redirected(self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.device.type != "meta" and func in _device_constructors() and kwargs.get("device") is None:
            kwargs = {**kwargs, "device": self.device}
            return trace(func, args, kwargs) if torch.compiler.is_compiling() else run(func, args, kwargs)
        return fill_in(self, func, types, args, kwargs)

    DeviceContext.__torch_function__ = fill_in_redirected


def _redirect_redispatch() -> None:
    """A kernel hands a call on to torch with `redispatch`, which no mode sees."""
    redispatch = torch._ops.OpOverload.redispatch

    def redispatch_redirected(self: Any, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device") is None or not called_by_program():
            return redispatch(self, keyset, *args, **kwargs)
        return run(functools.partial(redispatch, self, keyset), args, kwargs)

    torch._ops.OpOverload.redispatch = redispatch_redirected
