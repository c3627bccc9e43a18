"""Which side, the host's or the GPU's, the program thinks a tensor or a piece of work is on.

Memory that the program made on the host, or moved there, is marked. All other memory counts as the GPU's.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._C import DisableTorchFunction
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
#: The classes that override nothing.
PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
#: The key of the mark, among a storage's attributes and in the metadata of an autograd node.
_MARK = "_is_the_hosts"
_is_cpu = torch._C.TensorBase.is_cpu.__get__


def names_cuda(device: object) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return type(device) is int or (isinstance(device, str) and device.partition(":")[0] == "cuda")


def tensors_in(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor | None):
            yield from tensors_in(value)


def storage_of(tensor: Any) -> Any:
    """None for a tensor that has no memory of its own on the CPU."""
    with DisableTorchFunction():
        while is_functorch_wrapped_tensor(tensor):  # inside torch.func's transforms
            tensor = get_unwrapped(tensor)
        try:
            return tensor.untyped_storage() if _is_cpu(tensor) else None
        except NotImplementedError:  # it is sparse
            return None


def is_hosts(tensor: Any) -> bool:
    return (storage := storage_of(tensor)) is not None and _is_marked(storage)


def _is_marked(storage: Any) -> bool:
    """Memory that NumPy, a file or another process shares cannot be resized, and needs no mark."""
    on_host = vars(storage).get(_MARK)
    return not storage.resizable() if on_host is None else on_host


def seems_cuda(tensor: Any) -> bool:
    if (storage := storage_of(tensor)) is not None:
        return not _is_marked(storage)
    with DisableTorchFunction():
        return _is_cpu(tensor)


def mark(tensor: Any, on_host: bool) -> None:
    """Memory stays on the side that it was first put on."""
    if (storage := storage_of(tensor)) is not None:
        vars(storage).setdefault(_MARK, on_host)


def restore_storage(storage: Any, location: str) -> Any:
    """For `torch.load`: what was saved from a GPU, or is mapped to one, stays where it has been read to."""
    if not names_cuda(location):
        return None
    setattr(storage, _MARK, False)
    return storage


def placed(result: Any, inputs: list[Any], on_host: bool) -> Any:
    """`result` on the side that was asked for: a copy, if it shares memory with the other."""
    if not isinstance(result, torch.Tensor) or (storage := storage_of(result)) is None:
        return result
    was_hosts = _is_marked(storage)
    if was_hosts != on_host and (was_hosts or any(torch._C._is_alias_of(result, x) for x in inputs)):
        result = _copy(result, on_host)
    else:
        vars(storage).setdefault(_MARK, on_host)
    if inputs and result.grad_fn and is_hosts(inputs[0]) != on_host and _MARK not in result.grad_fn.metadata:
        # The gradient crosses back.
        result.grad_fn.metadata[_MARK] = True
        result.grad_fn.register_hook(lambda gradients, _: tuple(_copy(x, not on_host) for x in gradients))
    return result


def _copy(tensor: Any, on_host: bool) -> Any:
    if tensor is not None:
        with DisableTorchFunction(), working(on_host=True):
            tensor = tensor.clone()
        mark(tensor, on_host)
    return tensor


class _Work(threading.local):
    #: The side of the call of torch's that is under way, if any. torch's worker threads keep this default,
    #: since they only ever do part of a CPU kernel's work.
    on_host: bool | None = True


work = _Work()


@contextlib.contextmanager
def working(on_host: bool | None) -> Iterator[None]:
    outer, work.on_host = work.on_host, on_host
    try:
        yield
    finally:
        work.on_host = outer


def is_working_on_host() -> bool:
    """Torch's C++ code makes tensors that have no mark, so their side follows from the work they are for."""
    if work.on_host is not None:
        return work.on_host
    node = torch._C._current_autograd_node()
    return node is not None and _MARK in node.metadata


def mark_backward(tensor: Any, since: float) -> None:
    """Put on the host the autograd node of `tensor`, and those behind it from sequence number `since` on."""
    nodes = [tensor.grad_fn]
    while nodes:
        node = nodes.pop()
        if node is None or _MARK in node.metadata:
            continue
        node.metadata[_MARK] = True
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            node.register_prehook(_mark_gradient)
        if node._sequence_nr() >= since:
            nodes += [earlier for earlier, _ in node.next_functions]


def _mark_gradient(gradients: tuple[Any, ...]) -> None:
    """A Function of several outputs may have some on each side."""
    if len(gradients) == 1 and gradients[0] is not None:
        mark(gradients[0], on_host=True)
