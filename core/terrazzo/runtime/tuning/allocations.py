"""The allocations behind a launch's arguments. A kernel may use a view as a base, and reach all of one."""

from __future__ import annotations

import copy
import mmap
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from terrazzo.host.memory import bytes_at
from terrazzo.runtime.arguments.descriptor import TensorDescriptor
from terrazzo.runtime.arguments.readers import like_tuple
from terrazzo.runtime.arguments.tensors import HOST, Location, TensorWrapper, View, view_of

#: A flat array of uint8: NumPy's on the host, torch's on a device.
Bytes = Any


class Stretch(NamedTuple):
    """Consecutive bytes. Addresses are unified, so that two devices' stretches never overlap."""

    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def holds(self, other: Stretch) -> bool:
        return self.start <= other.start and other.stop <= self.stop

    def overlaps(self, other: Stretch) -> bool:
        return self.start < other.stop and other.start < self.stop


@dataclass(eq=False)
class Allocation:
    stretch: Stretch
    location: Location | None
    #: The arguments that lie in it. The first owns all of it.
    tensors: list[Any]

    def bytes(self) -> Bytes:
        if self.location == HOST:
            return bytes_at(self.stretch.start, self.stretch.size)
        return torch_view(self.tensors[0].untyped_storage(), sys.modules["torch"].uint8)

    @property
    def shown(self) -> int:
        """The most bytes that one of the arguments has as its own."""
        return max(_own_bytes(view_of(tensor)) for tensor in self.tensors)

    @property
    def is_private(self) -> bool:
        """Whether no file and no other process has this memory."""
        owner = _owner(self.tensors[0])
        if is_torch(owner):
            return self.location != HOST or not (owner.is_shared() or owner.untyped_storage().filename)
        return not isinstance(owner, mmap.mmap)

    @property
    def is_movable(self) -> bool:
        """Whether `moved` can make the like of each argument."""
        torch = sys.modules.get("torch")
        plain = (torch.Tensor, torch.nn.Parameter) if torch else ()
        return all(isinstance(tensor, np.ndarray) or type(tensor) in plain for tensor in self.tensors)

    def moved(self, tensor: Any, to: Bytes) -> Any:
        """The like of one of the arguments, in a copy of this allocation."""
        if isinstance(tensor, np.ndarray):
            offset = view_of(tensor).address - self.stretch.start
            array = np.ndarray(tensor.shape, tensor.dtype, to, offset, tensor.strides)
            array.flags.writeable = tensor.flags.writeable
            return array
        start, stop = (address - self.stretch.start for address in reach(tensor))
        if self.location == HOST:
            storage, skipped = sys.modules["torch"].from_numpy(to[start:stop]).untyped_storage(), 0
        else:
            storage, skipped = to.untyped_storage(), start // tensor.element_size()
        layout = skipped + tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch_view(storage, tensor.dtype, *layout).requires_grad_(tensor.requires_grad)


def allocations_of(arguments: Iterable[Any]) -> list[Allocation]:
    """Those that are known, and that no argument lies only partly in."""
    given = list(tensors_in(arguments))
    found: list[Allocation] = []
    for tensor in sorted(given, key=lambda tensor: (-reach(tensor).size, _allocated(tensor) is None)):
        stretch = reach(tensor)
        if holder := next((each for each in found if each.stretch.holds(stretch)), None):
            holder.tensors.append(tensor)
        elif stretch.size and _allocated(tensor):
            found.append(Allocation(stretch, view_of(tensor).location, [tensor]))
    stretches = [reach(tensor) for tensor in given]
    return [
        each for each in found if all(each.stretch.holds(x) for x in stretches if each.stretch.overlaps(x))
    ]


def reach(pointer: Any) -> Stretch:
    """All that is known to belong to what was passed for a pointer: a tensor, or a bare address."""
    if not is_tensor(pointer):
        return Stretch(int(pointer), int(pointer) + 1) if pointer else Stretch(0, 0)
    view = view_of(pointer)
    return _allocated(pointer) or Stretch(*view.extent or (view.address, view.address + 1))


def fills_its_reach(tensor: Any) -> bool:
    view = view_of(tensor)
    return view.shape is None or _own_bytes(view) == reach(tensor).size


def is_tensor(value: Any) -> bool:
    has_methods = hasattr(value, "data_ptr") and hasattr(value, "dtype") and not isinstance(value, type)
    return has_methods or hasattr(type(value), "__dlpack__")


def is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def torch_view(storage: Any, dtype: Any, *layout: Any) -> Any:
    """A tensor in `storage` that autograd and inference mode know nothing of, as they know of no kernel."""
    torch = sys.modules["torch"]
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)


def unwrapped(argument: Any) -> Any:
    while isinstance(argument, TensorDescriptor | TensorWrapper):
        argument = argument.base
    return argument


def leaves_in(arguments: Iterable[Any]) -> Iterator[Any]:
    for argument in arguments:
        yield from leaves_in(argument) if isinstance(argument, tuple) else [argument]


def tensors_in(arguments: Iterable[Any]) -> Iterator[Any]:
    return filter(is_tensor, map(unwrapped, leaves_in(arguments)))


def with_tensors(argument: Any, replace: Callable[[Any], Any]) -> Any:
    """`argument` with `replace(tensor)` for each tensor in it. What does not change keeps its identity."""
    if isinstance(argument, tuple):
        items = [with_tensors(item, replace) for item in argument]
        is_same = all(new is old for new, old in zip(items, argument, strict=True))
        return argument if is_same else like_tuple(type(argument), items)
    if not isinstance(argument, TensorDescriptor | TensorWrapper):
        return replace(argument)
    if (base := with_tensors(argument.base, replace)) is argument.base:
        return argument
    if isinstance(argument, TensorWrapper):
        return TensorWrapper(base, argument.dtype)
    descriptor = copy.copy(argument)
    descriptor.base = base
    return descriptor


def _owner(tensor: Any) -> Any:
    """The end of an array's chain of bases."""
    while not is_torch(tensor):
        base = tensor.obj if isinstance(tensor, memoryview) else getattr(tensor, "base", None)
        if base is None:
            break
        tensor = base
    return tensor


def _allocated(tensor: Any) -> Stretch | None:
    """The allocation that `tensor` lies in, if its library tells."""
    if not (isinstance(tensor, np.ndarray) or is_torch(tensor)):
        return None
    owner = _owner(tensor)
    try:
        if is_torch(owner):
            start, size = owner.untyped_storage().data_ptr(), owner.untyped_storage().nbytes()
        elif isinstance(owner, np.ndarray) and owner.flags.owndata:
            start, size = view_of(owner).address, owner.nbytes
        else:
            buffer = np.frombuffer(owner, np.uint8)
            start, size = view_of(buffer).address, buffer.size
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
        return None
    stretch, view = Stretch(start, start + size), view_of(tensor)
    if isinstance(owner, mmap.mmap) and _own_bytes(view) < size:
        return None  # the rest of a mapping may be a guard page, or a file far larger than memory
    is_inside = not _own_bytes(view) or stretch.holds(Stretch(*view.extent or stretch))
    return stretch if start and is_inside else None


def _own_bytes(view: View) -> int:
    """How many bytes the elements take up. If some overlap, this is a lower bound."""
    if view.shape is None or 0 in view.shape:
        return 0
    count = span = view.item_bytes
    for stride, size in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if stride >= span:
            count, span = count * size, span + (size - 1) * stride
    return count
