"""The allocations behind a launch's arguments. A kernel may use a view as a base, and reach all of one."""

from __future__ import annotations

import copy
import mmap
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from terrazzo.host.memory import bytes_at
from terrazzo.runtime.arguments.descriptor import TensorDescriptor
from terrazzo.runtime.arguments.paths import leaves, like_tuple
from terrazzo.runtime.arguments.tensors import TensorWrapper, is_plain_torch_type, is_tensor_type, view_of
from terrazzo.runtime.arguments.views import HOST, Extent, Location

#: A flat array of uint8: NumPy's on the host, torch's on a device.
Bytes = Any


@dataclass(eq=False)
class Allocation:
    extent: Extent
    location: Location | None
    #: The arguments that lie in it. The first owns all of it.
    tensors: list[Any]

    def bytes(self) -> Bytes:
        if self.location == HOST:
            return bytes_at(self.extent.start, self.extent.size)
        return torch_view(self.tensors[0].untyped_storage(), sys.modules["torch"].uint8)

    @property
    def shown(self) -> int:
        """The most bytes that one of the arguments has as its own."""
        return max(view_of(tensor).own_bytes for tensor in self.tensors)

    @property
    def is_private(self) -> bool:
        """Whether no file and no other process has this memory."""
        owner = _owner(self.tensors[0])
        if is_torch(owner):
            return self.location != HOST or not (owner.is_shared() or owner.untyped_storage().filename)
        return not isinstance(owner, mmap.mmap)

    @property
    def is_movable(self) -> bool:
        """Whether `moved` can rebuild each argument in other memory."""
        return all(isinstance(x, np.ndarray) or is_plain_torch_type(type(x)) for x in self.tensors)

    def moved(self, tensor: Any, to: Bytes) -> Any:
        """A tensor like `tensor`, at its offset in `to`, which is a copy of this allocation."""
        twin = self._laid_out(tensor, to)
        if state := getattr(tensor, "__dict__", None):  # a grid, a heuristic or a hook may read these
            vars(twin).update(state)
        return twin

    def _laid_out(self, tensor: Any, to: Bytes) -> Any:
        if isinstance(tensor, np.ndarray):
            offset = view_of(tensor).address - self.extent.start
            array = np.ndarray(tensor.shape, tensor.dtype, to, offset, tensor.strides).view(type(tensor))
            array.flags.writeable = tensor.flags.writeable
            return array
        start, stop = (address - self.extent.start for address in reach(tensor))
        if self.location == HOST:
            storage, skipped = sys.modules["torch"].from_numpy(to[start:stop]).untyped_storage(), 0
        else:
            storage, skipped = to.untyped_storage(), start // tensor.element_size()
        layout = skipped + tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch_view(storage, tensor.dtype, *layout).requires_grad_(tensor.requires_grad)


def allocations_of(arguments: Iterable[Any]) -> list[Allocation]:
    """The known allocations behind `arguments`, but for any that an argument lies only partly in."""
    given = list(tensors_in(arguments))
    found: list[Allocation] = []
    for tensor in sorted(given, key=lambda tensor: (-reach(tensor).size, _allocated(tensor) is None)):
        extent = reach(tensor)
        if holder := next((each for each in found if each.extent.holds(extent)), None):
            holder.tensors.append(tensor)
        elif extent.size and _allocated(tensor):
            found.append(Allocation(extent, view_of(tensor).location, [tensor]))
    extents = [reach(tensor) for tensor in given]
    return [each for each in found if all(each.extent.holds(x) for x in extents if each.extent.overlaps(x))]


def reach(pointer: Any) -> Extent:
    """All that is known to belong to what was passed for a pointer: a tensor, or a bare address."""
    if not is_tensor(pointer):
        return Extent(int(pointer), int(pointer) + 1) if pointer else Extent(0, 0)
    view = view_of(pointer)
    return _allocated(pointer) or view.extent or Extent(view.address, view.address + 1)


def fills_its_reach(tensor: Any) -> bool:
    view = view_of(tensor)
    return view.shape is None or view.own_bytes == reach(tensor).size


def is_tensor(value: Any) -> bool:
    has_methods = hasattr(value, "data_ptr") and hasattr(value, "dtype") and not isinstance(value, type)
    return has_methods or (hasattr(value, "__dlpack__") and is_tensor_type(type(value)))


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


def tensors_in(arguments: Iterable[Any]) -> Iterator[Any]:
    return filter(is_tensor, map(unwrapped, leaves(arguments).values()))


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


def _allocated(tensor: Any) -> Extent | None:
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
    extent, view = Extent(start, start + size), view_of(tensor)
    if isinstance(owner, mmap.mmap) and view.own_bytes < size:
        return None  # the rest of a mapping may be a guard page, or a file far larger than memory
    is_inside = not view.own_bytes or extent.holds(view.extent or extent)
    return extent if start and is_inside else None
