"""Every call of a torch function is made on the CPU, and its result is put on the side where it belongs.

Programs rely on `.cuda()` and `.cpu()` making copies, but only when there is something to move.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

from terrazzo.compat._torch.cuda import sides
from terrazzo.compat._torch.cuda.callers import is_program, package_of
from terrazzo.compat._torch.cuda.dtypes import AS_ON_CUDA
from terrazzo.compat._torch.cuda.generators import Generator
from terrazzo.compat._torch.cuda.queries import QUERIES
from terrazzo.compat._torch.cuda.sides import CPU, GPU, PLAIN, is_hosts, names_cuda, tensors_in

_Tensor = torch._C.TensorBase
_TAKE_PLACE_FROM = (_Tensor.to, _Tensor.type_as)
_MOVES = (_Tensor.cuda, *_TAKE_PLACE_FROM)
#: These fill a tensor on the host, and then move it.
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, _Tensor.new_tensor)
_SHARE_WITH_NUMPY = (_Tensor.numpy, torch.Tensor.__array__)
#: Calls that have none of these keywords, of functions other than these, stay on their tensors' side.
_PLACING = frozenset({"device", "generator", "pin_memory"})
_SPECIAL = {*_MOVES, *_FROM_DATA, *_SHARE_WITH_NUMPY, *AS_ON_CUDA}
_SPECIAL |= {_Tensor.cpu, _Tensor.pin_memory, _Tensor.record_stream}
_OPERATORS = torch._ops.OpOverload, torch._ops.OpOverloadPacket

#: The operators, such as "aten::add.Tensor", for which the program has a CUDA kernel.
overridden: set[str] = set()


@contextlib.contextmanager
def back_in_the_program() -> Iterator[None]:
    """For code of the program's that torch calls, as torch switches a mode off while it serves a call."""
    with contextlib.ExitStack() as stack, sides.working(on_host=None):
        if torch._C._is_torch_function_all_disabled():
            stack.enter_context(torch._C._EnableTorchFunction())
        if Redirection not in map(type, torch.overrides._get_current_function_mode_stack()):
            stack.enter_context(Redirection())
        yield


class Redirection(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return trace(func, args, kwargs or {})
        if func in QUERIES:
            return func(*args, **kwargs) if kwargs else func(*args)
        return run(func, args, kwargs or {}, sys._getframe().f_back)


def trace(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    func, args, kwargs, _ = _on_cpu(func, args, kwargs)
    return func(*args, **kwargs)


def run(func: Any, args: Any, kwargs: dict[str, Any], caller: FrameType | None = None) -> Any:
    """With no `caller`, the call is the program's."""
    if _stays_on_gpu(func, args, kwargs):
        return _call(func, args, kwargs, _is_terrazzos_own(caller))
    inputs = [*tensors_in((*args, *kwargs.values()))]
    from_host = _reads_the_host(func, inputs)
    if func in _SHARE_WITH_NUMPY:  # which would make any memory look like the host's
        sides.mark(args[0], from_host)
    if isinstance(generator := kwargs.get("generator"), Generator):
        kwargs = {**kwargs, "generator": generator.engine}
    if _is_custom_operator(func):  # its kernels are the program's, and take any device
        device = next((x for x in (*args, *kwargs.values()) if isinstance(x, torch.device)), None)
        call, asked, on_host = func, None, from_host and not names_cuda(device)
    else:
        as_given = func in AS_ON_CUDA and not from_host and _is_overridden(AS_ON_CUDA[func][1])
        call, args, kwargs, device = (func, args, kwargs, None) if as_given else _on_cpu(func, args, kwargs)
        asked = _side_asked_for(func, device, caller)
        on_host = from_host and device is None if asked is None else asked

    is_move = func in _FROM_DATA or (func in _MOVES and asked is not None and is_hosts(args[0]) != asked)
    since = torch.autograd._get_sequence_nr()
    result = _call(call, args, kwargs, on_host or is_move or _is_terrazzos_own(caller))
    if asked is not None:
        result = sides.placed(result, inputs, on_host=asked)
    if on_host:
        for output in tensors_in([result]):
            sides.mark(output, on_host=True)
            if from_host and is_hosts(output):
                sides.mark_backward(output, since)
    return result


def _stays_on_gpu(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """The usual call, told apart quickly: it works on a tensor on the GPU, and names no device."""
    if not (args and type(args[0]) in PLAIN and _PLACING.isdisjoint(kwargs)) or func in _SPECIAL:
        return False
    return _Tensor.dim(args[0]) > 0 and not is_hosts(args[0])


def _call(func: Any, args: Any, kwargs: dict[str, Any], on_host: bool) -> Any:
    """Within `sides.working`, which is too slow for every call."""
    outer, sides.work.on_host = sides.work.on_host, on_host
    try:
        return func(*args, **kwargs)
    finally:
        sides.work.on_host = outer


def _reads_the_host(func: Any, inputs: list[Any]) -> bool:
    """A scalar on the GPU may stand for a number in the host's work, as in `torch.zeros(scalar)`."""
    on_gpu = [tensor for tensor in inputs if not is_hosts(tensor)]
    if not on_gpu:
        return True
    if on_gpu[0] is inputs[0]:
        takes_numbers = func in _device_constructors() and func not in _FROM_DATA
    else:
        takes_numbers = inputs[0].dim() > 0
    return takes_numbers and not any(tensor.dim() for tensor in on_gpu)


def _side_asked_for(func: Any, device: Any, caller: FrameType | None) -> bool | None:
    """True for the host, False for the GPU, and None if the call's tensors decide."""
    if device is None:
        return None
    if isinstance(device, torch.Tensor):
        return is_hosts(device)
    if names_cuda(device):
        return False
    if func is _Tensor.cpu or isinstance(device, str) or caller is None or is_program(caller.f_globals):
        return True
    # torch's own code most often copies a tensor's true device. Modules pass on the one that they were given.
    is_module = caller.f_globals.get("__name__", "").startswith("torch.nn.modules.")
    return True if is_module and caller.f_code.co_name in ("__init__", "convert", "<lambda>") else None


def _is_terrazzos_own(caller: FrameType | None) -> bool:
    """Such a call, the tuner's copy of a tensor for one, needs none of the program's kernels."""
    return bool(caller and caller.f_globals is not globals() and package_of(caller.f_globals) == "terrazzo")


def _is_overridden(operators: str) -> bool:
    return any(f"aten::{name}" in overridden for name in operators.split())


def _is_custom_operator(func: Any) -> bool:
    return isinstance(func, _OPERATORS) and not str(func).startswith(("aten.", "prims."))


def _on_cpu(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, Any, Any]:
    """The same call with no GPU in it, and the device that it named, or a tensor on that device."""
    if func is _Tensor.cuda:
        return _Tensor.cpu, args[:1], {k: v for k, v in kwargs.items() if k == "memory_format"}, GPU
    if func is _Tensor.cpu:
        return func, args, kwargs, CPU
    if func is _Tensor.pin_memory:
        return _Tensor.clone, args[:1], {}, None
    if func is _Tensor.record_stream:
        return _nothing, (), {}, None
    if func in AS_ON_CUDA:
        return AS_ON_CUDA[func][0], (func, *args), kwargs, None
    if kwargs.get("pin_memory"):
        kwargs = {**kwargs, "pin_memory": False}
    if func is _Tensor.to and len(args) > 1 and isinstance(args[1], str | int | torch.device):
        return func, (args[0], CPU if names_cuda(args[1]) else args[1], *args[2:]), kwargs, args[1]
    if func in _TAKE_PLACE_FROM and len(args) > 1 and isinstance(args[1], torch.Tensor):
        return func, args, kwargs, args[1]
    device = kwargs.get("device")
    if names_cuda(device) and func is not torch._C._nn._parse_to:
        kwargs = {**kwargs, "device": CPU}
    return func, args, kwargs, device


def _nothing() -> None:
    pass
