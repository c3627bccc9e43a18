"""The base of each storage under functionalisation: the tensor of which all the others are views.

`Tensor._base` will not do: it ends at `detach` and at a view of another type, and inference mode has none.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from terrazzo.errors import TerrazzoError


@dataclass(eq=False)
class Base:
    tensor: Any
    #: Its value before any mutation. That has the layout that it has in eager mode.
    original: Any
    #: For an input, what `terrazzo::locate` gave, once a launch has needed that.
    home: Any = None
    is_cloned: bool = False

    @property
    def storage(self) -> int:
        """The same for inputs that share memory, which functionalisation takes for separate tensors."""
        return storage_id(self.original)

    @property
    def may_be_copy(self) -> bool:
        return self.is_cloned or torch._functionalize_has_data_mutation(self.tensor.elem)


def storage_id(tensor: Any) -> int:
    return torch._C._storage_id(tensor)


def is_whole(tensor: Any) -> bool:
    """Whether the tensor is known to show each byte of its storage once."""
    size = tensor.untyped_storage().nbytes()
    if not statically_known_true(size == tensor.numel() * tensor.element_size()):
        return False
    return statically_known_true(span(tensor) == tensor.numel())


def span(tensor: Any) -> Any:
    """How many elements lie from the tensor's first to its last."""
    return 1 + sum((count - 1) * stride for count, stride in zip(tensor.shape, tensor.stride(), strict=True))


def base_of(mode: Any, view: Any) -> Base:
    if base := _table(mode).get(storage_id(view.elem)):
        return base
    raise TerrazzoError(
        "torch.compile cannot tell which memory a kernel's argument lies in after `resize_`. Allocate the "
        "tensor at its final size"
    )


def stand_in(mode: Any, clone: Any, tensor: Any) -> None:
    """From now on, `clone` is the value of the input `tensor`."""
    table = _table(mode)
    if storage_id(clone.elem) != storage_id(tensor.elem) and (
        base := table.pop(storage_id(tensor.elem), None)
    ):
        table[storage_id(clone.elem)] = Base(clone, base.original, is_cloned=True)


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
    if elem.layout is torch.strided and storage_id(elem) not in _table(mode):
        _table(mode)[storage_id(elem)] = Base(tensor, torch._from_functional_tensor(elem))
    return tensor


_NEW: Any = FunctionalTensor.__new__
FunctionalTensor.__new__ = staticmethod(_new_functional_tensor)
