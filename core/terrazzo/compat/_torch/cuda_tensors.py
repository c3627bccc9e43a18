"""`--cuda-as-cpu`: tensors that are asked for on "cuda" are made on the CPU.

Programs rely on `.cuda()` and `.cpu()` making copies, and on their not doing so when there is nothing to
move. So the memory that the program thinks is the host's is marked, and all other counts as the GPU's.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext, _device_constructors

from terrazzo.compat._torch.cuda_driver import called_by_program, is_program

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
_Tensor = torch._C.TensorBase
_MARK = "_is_the_hosts"
#: These run more of the program, which must be redirected too.
_CALL_BACK = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
#: Given 16-bit floats, CUDA's versions of these sum in fp32, and the CPU's do not.
_SUM_IN_FP32 = (F.layer_norm, torch.layer_norm, F.group_norm, torch.group_norm, F.cross_entropy, F.nll_loss)
_TAKE_PLACE_FROM = (_Tensor.to, _Tensor.type_as)
_HALVES = (torch.float16, torch.bfloat16)


def redirect_tensors() -> None:
    torch.Tensor.is_cuda = _disguised("is_cuda", True)
    torch.Tensor.device = _disguised("device", GPU)
    torch.Tensor.get_device = lambda self: 0 if called_by_program() and _seems_cuda(self) else -1
    _Redirection().__enter__()

    # Modes belong to a thread.
    bootstrap = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def bootstrap_redirected(thread: threading.Thread) -> None:
        _Redirection().__enter__()
        bootstrap(thread)

    threading.Thread._bootstrap_inner = bootstrap_redirected  # type: ignore[attr-defined]

    # The default device is filled in by a mode that may run after ours.
    fill_in = DeviceContext.__torch_function__

    def fill_in_redirected(self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            names_cuda(self.device)
            and func in _device_constructors()
            and (kwargs or {}).get("device") is None
        ):
            return _Redirection().__torch_function__(func, types, args, {**(kwargs or {}), "device": GPU})
        return fill_in(self, func, types, args, kwargs)

    DeviceContext.__torch_function__ = fill_in_redirected


def adapt_tracing(variables: ModuleType) -> None:
    """Inside `torch.compile`, every tensor seems to the program to be on the GPU."""
    for name, answer in (("is_cuda", True), ("device", GPU)):
        truth = getattr(variables.TensorVariable, f"method_attr_{name}")

        def attribute(self: Any, tx: Any, truth: Any = truth, answer: Any = answer) -> Any:
            if self.device == CPU and is_program(tx.output.current_tx.f_globals):
                return variables.VariableTracker.build(tx, answer)
            return truth(self, tx)

        setattr(variables.TensorVariable, f"method_attr_{name}", attribute)


def names_cuda(device: object) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return type(device) is int or (isinstance(device, str) and device.partition(":")[0] == "cuda")


def restore_storage(storage: Any, location: str) -> Any:
    """For `torch.load`: what was saved from a GPU, or is mapped to one, stays where it has been read to."""
    if not names_cuda(location):
        return None
    setattr(storage, _MARK, False)
    return storage


def _disguised(name: str, answer: object) -> property:
    truth = getattr(_Tensor, name).__get__
    return property(lambda self: answer if called_by_program() and _seems_cuda(self) else truth(self))


def _storage(tensor: Any) -> Any:
    """None for a tensor that has no memory of its own on the CPU."""
    with torch._C.DisableTorchFunction():
        try:
            return tensor.untyped_storage() if tensor.is_cpu else None
        except NotImplementedError:  # it is sparse, or inside one of torch.func's transforms
            return None


def _is_hosts(tensor: Any) -> bool:
    storage = _storage(tensor)
    # Memory that NumPy, a file or another process shares cannot be resized.
    return storage is not None and getattr(storage, _MARK, not storage.resizable())


def _seems_cuda(tensor: Any) -> bool:
    return tensor.is_cpu and not _is_hosts(tensor)


def _mark(tensor: Any, is_hosts: bool) -> None:
    """Memory stays on the side that it was first put on."""
    if (storage := _storage(tensor)) is not None:
        vars(storage).setdefault(_MARK, is_hosts)


def _tensors(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
            yield from _tensors(value)


def _on_cpu(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any], Any]:
    """The same call with no GPU in it, and the device that it named, or a tensor on that device."""
    if func is _Tensor.cuda:
        return _Tensor.cpu, args[:1], {k: v for k, v in kwargs.items() if k == "memory_format"}, GPU
    if func is _Tensor.cpu:
        return func, args, kwargs, CPU
    if func is _Tensor.pin_memory:
        return _Tensor.clone, args[:1], {}, None
    if func is _Tensor.record_stream:
        return _nothing, (), {}, None
    if func in _SUM_IN_FP32 and args and args[0].dtype in _HALVES and not torch.is_autocast_enabled("cpu"):
        return _in_fp32, (func, *args), kwargs, None
    if "pin_memory" in kwargs:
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


def _in_fp32(func: Any, *args: Any, **kwargs: Any) -> Any:
    def widen(value: Any) -> Any:
        return value.float() if isinstance(value, torch.Tensor) and value.dtype in _HALVES else value

    return func(*map(widen, args), **{name: widen(value) for name, value in kwargs.items()}).to(args[0].dtype)


class _Redirection(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func, args, kwargs, device = _on_cpu(func, args, kwargs or {})
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        return self._run(func, types, args, kwargs, device)

    def _run(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any], device: Any) -> Any:
        if func in _CALL_BACK or _is_custom_operator(func):
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        result = func(*args, **kwargs)
        if outputs := [*_tensors([result])]:
            inputs = [*_tensors((*args, *kwargs.values()))]
            if isinstance(device, torch.Tensor):
                return _placed(result, inputs, on_host=_is_hosts(device))
            if names_cuda(device):
                return _placed(result, inputs, on_host=False)
            # When torch's own code names the CPU, it is most often copying a tensor's true device.
            if device is not None and (func is _Tensor.cpu or called_by_program(depth=2)):
                return _placed(result, inputs, on_host=True)
            if device is None and all(map(_is_hosts, inputs)):
                for output in outputs:
                    _mark(output, is_hosts=True)
        return result


def _is_custom_operator(func: Any) -> bool:
    is_operator = isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    return is_operator and not str(func).startswith("aten.")


def _placed(result: Any, inputs: list[Any], on_host: bool) -> Any:
    """`result` on the side that was asked for: a copy, if it shares memory with the other."""
    if not isinstance(result, torch.Tensor) or _storage(result) is None:
        return result
    is_shared = _is_hosts(result) or any(torch._C._is_alias_of(result, tensor) for tensor in inputs)
    if is_shared and _is_hosts(result) != on_host:
        with torch._C.DisableTorchFunction():
            result = result.clone()
    _mark(result, on_host)
    return result
