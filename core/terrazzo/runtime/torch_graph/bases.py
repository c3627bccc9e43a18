"""The base of each storage under functionalisation: the tensor of which all the others are views.

`Tensor._base` will not do: it ends at `detach` and at a view of another type, and inference mode has none.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from terrazzo.errors import TerrazzoError


class Base(NamedTuple):
    tensor: Any
    #: Its value before any mutation. That has the layout that it has in eager mode.
    original: Any

    @property
    def storage(self) -> int:
        """The same for inputs that share memory, which functionalisation takes for separate tensors."""
        return storage_id(self.original)

    @property
    def is_mutated(self) -> bool:
        return torch._functionalize_has_data_mutation(self.tensor.elem)


def storage_id(tensor: Any) -> int:
    return torch._C._storage_id(tensor)


def is_whole(tensor: Any) -> bool:
    """Whether the tensor is known to show each byte of its storage once."""
    size = tensor.untyped_storage().nbytes()
    if not statically_known_true(size == tensor.numel() * tensor.element_size()):
        return False
    span = 1 + sum((count - 1) * stride for count, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return statically_known_true(span == tensor.numel())


def base_of(mode: Any, view: Any) -> Base:
    if base := _table(mode).get(storage_id(view.elem)):
        return base
    raise TerrazzoError(
        "torch.compile cannot tell which memory a kernel's argument lies in after `resize_`. Allocate the "
        "tensor at its final size"
    )


def inputs(mode: Any) -> list[Base]:
    """The bases that exist outside the graph, which are those that were faked from real tensors."""
    bases = [base for base in _table(mode).values() if hasattr(base.original, "fake_mode")]
    converters = {base.original.fake_mode.fake_tensor_converter.meta_converter for base in bases}
    faked = {storage._cdata for converter in converters for storage in converter.storage_memo.values()}
    # AOTAutograd's tokens are inputs too. They are empty, and `None` when the graph runs.
    return [
        base
        for base in bases
        if base.storage in faked and not statically_known_true(base.original.numel() == 0)
    ]


def _table(mode: Any) -> dict[int, Base]:
    return vars(mode).setdefault("_terrazzo_bases", {})


def _new_functional_tensor(cls: type, elem: Any, mode: Any) -> Any:
    """A base is made before its views are, so the first tensor with each storage is one."""
    tensor = _NEW(cls, elem, mode)
    if elem.layout is torch.strided:
        _table(mode).setdefault(storage_id(elem), Base(tensor, torch._from_functional_tensor(elem)))
    return tensor


_NEW: Any = FunctionalTensor.__new__
FunctionalTensor.__new__ = staticmethod(_new_functional_tensor)
