"""Tensor descriptors that are made on the host."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from terrazzo.runtime.arguments.tensors import element_bytes, element_name, view_of


@dataclass
class TensorDescriptor:
    """A tensor that a kernel reads and writes in blocks of `block_shape`. `strides` count elements.

    What a block holds outside `shape` reads as `padding`, "zero" or "nan", and is not written.
    """

    base: Any
    shape: Sequence[int]
    strides: Sequence[int]
    block_shape: Sequence[int]
    padding: str = "zero"
    round_f32_to_tf32: bool = False

    def __post_init__(self) -> None:
        view, rank = view_of(self.base), len(self.shape)
        element = element_name(view.dtype)
        self._require(1 <= rank <= 5, "needs from 1 to 5 dimensions")
        self._require(len(self.strides) == len(self.block_shape) == rank, "has lists of different ranks")
        self._require(all(0 < size < 2**31 for size in self.shape), "needs sizes from 1 to 2**31 - 1")
        self._require(all(size > 0 for size in self.block_shape), "needs a block with positive sizes")
        self._require(self.strides[-1] == 1, "needs a last dimension that is contiguous")
        self._require(view.address % 16 == 0, "needs a base that is 16-byte aligned")
        aligned = all(stride * element_bytes(element) % 16 == 0 for stride in self.strides[:-1])
        self._require(aligned, "needs strides that are 16-byte aligned")
        self._require(self.padding in ("zero", "nan"), f'pads with "zero" or "nan", not {self.padding!r}')
        self._require(self.padding == "zero" or element[0] in "fb", "can pad only floats with NaN")
        self._require(not self.round_f32_to_tf32, "cannot round to tf32: round_f32_to_tf32 is not supported")

    def _require(self, condition: bool, expectation: str) -> None:
        if not condition:
            raise DescriptorError(
                f"a tensor descriptor {expectation} (shape {list(self.shape)}, "
                f"strides {list(self.strides)}, block {list(self.block_shape)})"
            )

    @staticmethod
    def from_tensor(
        tensor: Any, block_shape: Sequence[int], padding: str = "zero", round_f32_to_tf32: bool = False
    ) -> TensorDescriptor:
        if hasattr(tensor, "data_ptr") and hasattr(getattr(tensor, "base", tensor), "stride"):
            shape, strides = tensor.shape, tensor.stride()
        else:
            view = view_of(tensor)
            if view.shape is None:
                raise TypeError(f"a {type(tensor).__name__} has no strides: call TensorDescriptor with them")
            shape, strides = view.shape, tuple(stride // view.item_bytes for stride in view.strides)
        return TensorDescriptor(tensor, shape, strides, block_shape, padding, round_f32_to_tf32)


class DescriptorError(ValueError, AssertionError):
    """A descriptor breaks a rule. Programs written for Triton catch this as an AssertionError."""
