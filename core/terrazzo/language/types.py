"""The types that kernels see: element types, pointers, tiles, tuples and compile-time values."""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

from terrazzo.ir import DType
from terrazzo.ir import types as ir_types


class base_type:
    """Types compare and hash by their `_identity`."""

    def _identity(self) -> Hashable:
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        other = _bare(other)
        return isinstance(other, base_type) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())


def _bare(value: Any) -> Any:
    """What a constexpr holds, or else `value`. The class itself cannot be imported: it needs this module."""
    return value.value if getattr(type(value), "_is_constexpr", False) else value


class const:
    """As an annotation, makes a pointer argument read-only."""


_IR_TYPES = {
    "int1": ir_types.i1,
    **{f"int{bits}": ir_types.integer(bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": ir_types.integer(bits, signed=False) for bits in (8, 16, 32, 64)},
    **{f"fp{name}": DType.named(f"f{name}") for name in ("8e4b15", "8e4nv", "8e4b8", "8e5", "8e5b16")},
    "fp16": ir_types.f16,
    "bf16": ir_types.bf16,
    "fp32": ir_types.f32,
    "fp64": ir_types.f64,
}


def _is_named(*names: str) -> Callable[[dtype], bool]:
    return lambda self: self.name in names


class dtype(base_type):
    """The type of one element, such as `tl.float32`."""

    SINT_TYPES: ClassVar = ["int8", "int16", "int32", "int64"]
    UINT_TYPES: ClassVar = ["int1", "uint8", "uint16", "uint32", "uint64"]
    STANDARD_FP_TYPES: ClassVar = ["fp16", "bf16", "fp32", "fp64"]
    FP_TYPES: ClassVar = ["fp8e4b15", "fp8e4nv", "fp8e4b8", "fp8e5", "fp8e5b16", *STANDARD_FP_TYPES]
    OTHER_TYPES: ClassVar = ["void"]

    class SIGNEDNESS(enum.Enum):
        SIGNED = 0
        UNSIGNED = 1

    class KIND(enum.Enum):
        BOOLEAN = 0
        INTEGRAL = 1
        FLOATING = 2

    #: The IR's type for a value of this type.
    ir: DType

    def __init__(self, name: str) -> None:
        self.name = name = _bare(name)
        if not self.is_dtype(name):
            raise ValueError(f"there is no element type named {name!r}")
        if name == "void":
            self.primitive_bitwidth = self.itemsize = 0
            return
        self.ir = _IR_TYPES[name]
        self.primitive_bitwidth = self.ir.bits
        self.itemsize = self.ir.bits // 8
        if self.ir.format is not None:
            self.fp_mantissa_width = self.ir.format.mantissa_bits
            self.exponent_bias = self.ir.format.bias
        else:
            self.int_bitwidth = self.ir.bits
            self.int_signedness = self.SIGNEDNESS.SIGNED if self.ir.is_signed else self.SIGNEDNESS.UNSIGNED

    is_int1 = is_bool = _is_named("int1")
    is_int8, is_int16, is_int32, is_int64 = map(_is_named, SINT_TYPES)
    is_uint8, is_uint16, is_uint32, is_uint64 = map(_is_named, UINT_TYPES[1:])
    is_fp8e4b15, is_fp8e4nv, is_fp8e4b8, is_fp8e5, is_fp8e5b16 = map(_is_named, FP_TYPES[:5])
    is_fp16, is_bf16, is_fp32, is_fp64 = map(_is_named, STANDARD_FP_TYPES)
    is_fp8 = _is_named(*FP_TYPES[:5])
    is_floating = _is_named(*FP_TYPES)
    is_standard_floating = _is_named(*STANDARD_FP_TYPES)
    is_int_signed = _is_named(*SINT_TYPES)
    is_int_unsigned = _is_named(*UINT_TYPES)
    is_int = _is_named(*SINT_TYPES, *UINT_TYPES)
    is_void = _is_named("void")

    @staticmethod
    def is_dtype(type_str: str) -> bool:
        return type_str in _IR_TYPES or type_str == "void"

    def is_block(self) -> bool:
        return False

    def is_ptr(self) -> bool:
        return False

    def is_const(self) -> bool:
        return False

    def kind(self) -> dtype.KIND:
        if self.is_floating():
            return self.KIND.FLOATING
        if not self.is_int():
            raise TypeError(f"{self} is not a type of number")
        return self.KIND.BOOLEAN if self.is_bool() else self.KIND.INTEGRAL

    def get_int_max_value(self) -> int:
        return self._integer().highest

    def get_int_min_value(self) -> int:
        return self._integer().lowest

    def holds(self, number: float) -> bool:
        """Whether `number` is in range. It always is for a float type, which rounds."""
        return not self.is_int() or self.ir.lowest <= number <= self.ir.highest

    def _integer(self) -> DType:
        if not self.is_int():
            raise TypeError(f"{self} is not an integer type")
        return self.ir

    @property
    def scalar(self) -> dtype:
        return self

    def with_element_ty(self, element_ty: dtype) -> dtype:
        return element_ty

    def codegen_name(self) -> str:
        """The type's name in `tl`."""
        return self.name.replace("fp", "float", 1).replace("bf", "bfloat", 1)

    @property
    def cache_key_part(self) -> str:
        return self.name

    def mangle(self) -> str:
        """The type as signatures spell it; the inverse of `str_to_ty`."""
        return f"{'i' if self.is_int_signed() else 'u'}{self.int_bitwidth}" if self.is_int() else self.name

    def _identity(self) -> Hashable:
        return self.name

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        # Code generators paste this into modules that import the language under its usual name.
        return f"triton.language.{self.codegen_name()}"


class pointer_type(dtype):
    """The address of `element_ty` elements. Nothing can be stored through a `const` one."""

    def __init__(self, element_ty: dtype, address_space: str | int = "global", const: bool = False) -> None:
        self.element_ty = element_ty = _bare(element_ty)
        if not isinstance(element_ty, dtype) or element_ty.is_block():
            raise TypeError(f"a pointer needs an element type such as tl.float32, not {element_ty!r}")
        self.address_space = "global" if _bare(address_space) == 1 else _bare(address_space)
        self.const = bool(const)
        self.name = f"{'const_' if const else ''}pointer<{element_ty}>"
        self.primitive_bitwidth = 64
        as_bytes = element_ty.is_void() or element_ty.is_bool()
        self.ir = ir_types.pointer_to(ir_types.i8 if as_bytes else element_ty.ir)

    def is_ptr(self) -> bool:
        return True

    def is_const(self) -> bool:
        return self.const

    def mangle(self) -> str:
        return f"*{'k' if self.const else ''}{self.element_ty.mangle()}"

    def __repr__(self) -> str:
        return self.name


class block_type(dtype):
    """A tile of `element_ty` elements."""

    def __init__(self, element_ty: dtype, shape: Iterable[int]) -> None:
        self.element_ty: dtype = _bare(element_ty)
        self.shape = tuple(map(operator.index, shape))
        if not self.shape:
            raise TypeError("a block needs at least one axis")
        self.numel = math.prod(self.shape)
        self.name = f"<{self.shape}, {self.element_ty}>"

    def is_block(self) -> bool:
        return True

    def get_block_shapes(self) -> tuple[int, ...]:
        return self.shape

    @property
    def scalar(self) -> dtype:
        return self.element_ty

    @property
    def nbytes(self) -> int:
        return self.numel * (self.element_ty.primitive_bitwidth // 8)

    def with_element_ty(self, element_ty: dtype) -> dtype:
        return block_type(element_ty, self.shape)

    def mangle(self) -> str:
        return f"{self.element_ty.mangle()}[{','.join(map(str, self.shape))}]"

    def __repr__(self) -> str:
        return self.name


class constexpr_type(base_type):
    """The type of exactly one compile-time value."""

    def __init__(self, value: Any) -> None:
        self.value = _bare(value)

    def _identity(self) -> Hashable:
        value = self.value
        if isinstance(value, tuple):  # a constexpr tuple is a tuple of constexprs
            return tuple_type(map(constexpr_type, value), getattr(value, "_fields", None))._identity()
        # repr tells 0.0 from -0.0, and makes NaN equal to itself.
        by_text = isinstance(value, float) or not isinstance(value, Hashable)
        return type(value).__name__, repr(value) if by_text else value

    def __repr__(self) -> str:
        return f"constexpr_type[{self.value!r}]"


class tuple_type(base_type):
    """The type of a tuple, with `fields` if it is a named one."""

    def __init__(self, types: Iterable[Any], fields: Sequence[str] | None = None) -> None:
        self.types = [_bare(type) for type in types]
        self.fields = list(fields) if fields else None

    @property
    def name(self) -> str:
        labels = [f"{field}:" for field in self.fields] if self.fields else [""] * len(self.types)
        return f"[{','.join(f'{label}{type}' for label, type in zip(labels, self.types, strict=True))}]"

    def _identity(self) -> Hashable:
        return tuple(self.types), tuple(self.fields or ())

    def __iter__(self) -> Iterator[Any]:
        return iter(self.types)

    def __getitem__(self, index: int) -> Any:
        return self.types[index]

    def __repr__(self) -> str:
        return self.name


class tensor_descriptor_type(base_type):
    """The type of a descriptor whose accesses move one `block_type`."""

    def __init__(
        self,
        block_type: block_type,
        shape_type: tuple_type | None = None,
        strides_type: tuple_type | None = None,
    ) -> None:
        self.block_type = block_type
        self.shape_type = shape_type or tuple_type([int32] * len(block_type.shape))
        self.strides_type = strides_type or tuple_type([int64] * len(block_type.shape))

    def _identity(self) -> Hashable:
        return "descriptor", self.block_type

    def mangle(self) -> str:
        return f"tensordesc<{self.block_type.mangle()}>"

    def __repr__(self) -> str:
        return f"tensor_descriptor<{self.block_type}>"


class record_type(base_type):
    """The type of an aggregate or a block pointer: its class and the types of its parts."""

    def __init__(self, base_cls: type, parts: Iterable[base_type]) -> None:
        self.base_cls = base_cls
        self.parts = tuple(parts)

    def _identity(self) -> Hashable:
        return self.base_cls, self.parts

    def __repr__(self) -> str:
        return f"{self.base_cls.__name__}<{', '.join(map(str, self.parts))}>"


void = dtype("void")
int1, uint8, uint16, uint32, uint64 = map(dtype, dtype.UINT_TYPES)
int8, int16, int32, int64 = map(dtype, dtype.SINT_TYPES)
float8e4b15, float8e4nv, float8e4b8, float8e5, float8e5b16 = map(dtype, dtype.FP_TYPES[:5])
float16, bfloat16, float32, float64 = map(dtype, dtype.STANDARD_FP_TYPES)
pi32_t = pointer_type(int32)

_ELEMENT_TYPES = (
    *(int1, uint8, uint16, uint32, uint64, int8, int16, int32, int64),
    *(float8e4b15, float8e4nv, float8e4b8, float8e5, float8e5b16, float16, bfloat16, float32, float64),
)
_BY_IR = {type.ir: type for type in _ELEMENT_TYPES}
_BY_SIGNATURE = {type.mangle(): type for type in _ELEMENT_TYPES} | {"i1": int1, "B": int1, "void": void}


def from_ir(type: DType) -> dtype:
    """The language's name for an element type of the IR."""
    return _BY_IR[type] if type.pointee is None else pointer_type(from_ir(type.pointee))


def get_int_dtype(bitwidth: int, signed: bool) -> dtype:
    """The integer type of that width. `get_int_dtype(1, ...)` is `tl.int1`."""
    bitwidth = operator.index(bitwidth)
    if bitwidth not in (1, 8, 16, 32, 64):
        raise ValueError(f"there is no integer type of {bitwidth} bits")
    return _BY_IR[ir_types.integer(bitwidth, bool(signed))]


def str_to_ty(name: Any, c: Any = None) -> Any:
    """The type that a signature spells `name`: "i32", "*kfp16", "tensordesc<fp16[16,32]>" or a tuple.

    "constexpr" gives the type of the value `c`.
    """
    if isinstance(name, tuple):
        values = c if isinstance(c, tuple) else [None] * len(name)
        return tuple_type(map(str_to_ty, name, values), getattr(name, "_fields", None))
    if name.startswith("*"):
        is_const = name.startswith("*k")
        return pointer_type(str_to_ty(name[1 + is_const :]), const=is_const)
    if name.startswith("tensordesc<"):
        element, _, rest = name.removeprefix("tensordesc<").partition("[")
        shape = [int(size) for size in rest.partition("]")[0].split(",")]
        return tensor_descriptor_type(block_type(str_to_ty(element), shape))
    if name.startswith("constexpr"):
        return constexpr_type(c)
    if name not in _BY_SIGNATURE:
        raise ValueError(f"{name!r} is not a type; the element types are {', '.join(_BY_SIGNATURE)}")
    return _BY_SIGNATURE[name]
