"""The things that can be passed for a pointer, and reading a `View` of each."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

from terrazzo.host.cpython import array_address
from terrazzo.host.locks import unforked
from terrazzo.runtime.arguments.views import HOST, NOWHERE, Location, View

_SPELLINGS = {
    "u1": "bool int1 uint1 i1",
    "fp8e4nv": "float8e4nv float8_e4m3fn",
    "fp8e5": "float8e5 float8_e5m2",
    "fp8e4b15": "float8e4b15",
    "fp8e4b8": "float8e4b8 float8_e4m3fnuz",
    "fp8e5b16": "float8e5b16 float8_e5m2fnuz",
    "fp16": "float16 half",
    "bf16": "bfloat16",
    "fp32": "float32 float",
    "fp64": "float64 double",
    "i32": "int32 int",
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}

#: The name in signatures of each element type, by the names that torch, NumPy and `tl` give it.
SIGNATURE_NAMES = {alias: name for name, aliases in _SPELLINGS.items() for alias in [name, *aliases.split()]}


def element_name(dtype: Any) -> str:
    """The name in signatures, such as `fp32`, of any library's element type."""
    text = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    try:
        return SIGNATURE_NAMES[text.rpartition(".")[2]]
    except KeyError:
        raise TypeError(f"kernels cannot use elements of type {text}") from None


def element_bytes(name: str) -> int:
    return 1 if name.startswith("fp8") or name == "u1" else int(name.lstrip("fbpiu")) // 8


class MockTensor:
    """Stands for an aligned tensor in `kernel.warmup`."""

    def __init__(self, dtype: Any, shape: Sequence[int] | None = None) -> None:
        self.dtype = dtype
        self.shape = [1] if shape is None else shape

    @staticmethod
    def wrap_dtype(arg: Any) -> Any:
        """A `MockTensor` if `arg` is one of torch's or NumPy's element types, else `arg`."""
        torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
        is_dtype = (torch and isinstance(arg, torch.dtype)) or (numpy and isinstance(arg, numpy.dtype))
        is_scalar_type = numpy and isinstance(arg, type) and issubclass(arg, numpy.generic)
        return MockTensor(arg) if is_dtype or is_scalar_type else arg

    def stride(self) -> tuple[int, ...]:
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    @staticmethod
    def data_ptr() -> int:
        return 0

    @staticmethod
    def ptr_range() -> int:
        return 0


class TensorWrapper:
    """The memory of `base`, seen as elements of `dtype`."""

    def __init__(self, base: Any, dtype: Any) -> None:
        self.base = base
        self.dtype = dtype
        self.data = getattr(base, "data", None) if hasattr(base, "data_ptr") else base
        self.device = getattr(base, "device", None)
        self.shape = getattr(base, "shape", None)

    def data_ptr(self) -> int:
        return view_of(self.base).address

    def stride(self, *args: Any) -> Any:
        return self.base.stride(*args)

    def element_size(self) -> int:
        return self.base.element_size()

    def cpu(self) -> TensorWrapper:
        return TensorWrapper(self.base.cpu(), self.dtype)

    def to(self, device: Any) -> TensorWrapper:
        return TensorWrapper(self.base.to(device), self.dtype)

    def clone(self) -> TensorWrapper:
        return TensorWrapper(self.base.clone(), self.dtype)

    def new_empty(self, sizes: Sequence[int]) -> TensorWrapper:
        return TensorWrapper(self.base.new_empty(sizes), self.dtype)

    def copy_(self, other: TensorWrapper) -> None:
        self.base.copy_(other.base)

    def __str__(self) -> str:
        return f"TensorWrapper[{self.dtype}]({self.base})"


def reinterpret(tensor: Any, dtype: Any) -> Any:
    """`tensor`'s memory with another element type. Nothing is converted or copied."""
    if isinstance(tensor, TensorWrapper):
        tensor = tensor.base
        if dtype == tensor.dtype:
            return tensor
    if not is_tensor_type(type(tensor)) and not hasattr(tensor, "data_ptr"):
        raise TypeError(f"cannot reinterpret a {type(tensor).__name__}: it is not a tensor")
    return TensorWrapper(tensor, dtype)


def is_array_type(kind: type) -> bool:
    return "numpy" in sys.modules and issubclass(kind, sys.modules["numpy"].ndarray)


def is_plain_torch_type(kind: type) -> bool:
    """A subclass of torch's may override anything."""
    torch = sys.modules.get("torch")
    return torch is not None and kind in (torch.Tensor, torch.nn.Parameter)


def is_tensor_type(kind: type) -> bool:
    """Recent releases of NumPy give their scalars `__dlpack__` too, but those are numbers."""
    is_scalar = "numpy" in sys.modules and issubclass(kind, sys.modules["numpy"].generic)
    return not is_scalar and (hasattr(kind, "data_ptr") or hasattr(kind, "__dlpack__"))


def location_of(device: Any) -> Location | None:
    """Reads a `torch.device`, or its name."""
    kind, _, index = str(device).partition(":")
    named = isinstance(device, str) or isinstance(getattr(device, "type", None), str)
    return (kind, int(index) if index.isdigit() and kind != "cpu" else 0) if named else None


def view_of(tensor: Any) -> View:
    if isinstance(tensor, TensorWrapper):
        return view_of(tensor.base)._replace(dtype=tensor.dtype)
    if is_array_type(type(tensor)):
        layout = tensor.shape, tensor.strides, tensor.itemsize
        return View(array_address(tensor), tensor.dtype, HOST, not tensor.flags.writeable, *layout)
    if hasattr(tensor, "data_ptr") and hasattr(tensor, "dtype"):
        return _view_by_methods(tensor)
    if hasattr(tensor, "__dlpack__"):
        with unforked():
            from terrazzo.runtime.arguments.dlpack import import_view

            return import_view(tensor)
    raise TypeError(
        f"a {type(tensor).__name__} cannot be passed to a kernel. Pass a tensor, an array, a number, None or "
        "a tuple of those, or annotate the parameter with `tl.constexpr`"
    )


def _stated_location(tensor: Any) -> Location | None:
    """Triton never reads `device`, so on a stand-in for a tensor it may be missing, or raise."""
    try:
        return location_of(tensor.device)
    except Exception:
        return None


def _view_by_methods(tensor: Any) -> View:
    for flag in ("neg", "conj"):
        if (is_set := getattr(tensor, f"is_{flag}", None)) and is_set() is True:
            raise TypeError(
                f"the tensor's memory does not hold its values, since torch has only marked it as `{flag}`. "
                f"Pass `tensor.resolve_{flag}()`"
            )
    address = int(tensor.data_ptr())
    location = NOWHERE if isinstance(tensor, MockTensor) else _stated_location(tensor)
    if not all(hasattr(tensor, name) for name in ("shape", "stride", "element_size")):
        return View(address, tensor.dtype, location)
    if not address and math.prod(tensor.shape):
        location = NOWHERE
    size = tensor.element_size()
    strides = [stride * size for stride in tensor.stride()]
    return View(address, tensor.dtype, location, False, tensor.shape, strides, size)
