"""Values with C's types, operators and implicit conversions."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_bool, c_int32, c_int64, c_uint64, c_void_p, sizeof
from typing import Annotated, Any

from terrazzo.codegen.llvm.clike.writer import current
from terrazzo.codegen.llvm.text import Reg, constant, type_name
from terrazzo.ir import DType, OpKind, ops, types

#: A type of `ctypes`.
CType = Any
#: A `Value`, an int, None for the null pointer, or a `ctypes` scalar such as `c_size_t(64)`.
Operand = Any

ADDRESS = types.pointer_to(types.u8)
_DTYPES = {"?": types.i1, "f": types.f32, "d": types.f64, "P": ADDRESS, "z": ADDRESS}


@functools.cache
def dtype_of(ctype: CType) -> DType:
    code = ctype._type_ if isinstance(ctype._type_, str) else "P"
    return _DTYPES.get(code) or types.integer(8 * sizeof(ctype), signed=code.islower())


@functools.cache
def llvm_type(ctype: CType | None) -> str:
    if ctype is None:
        return "void"
    return f"[{sizeof(ctype)} x i8]" if is_aggregate(ctype) else type_name(dtype_of(ctype))


def is_aggregate(ctype: CType) -> bool:
    return issubclass(ctype, ctypes.Structure | ctypes.Array)


def address_type(ctype: CType) -> CType:
    """As in C, the address of an array is that of its first element."""
    return POINTER(ctype._type_ if issubclass(ctype, ctypes.Array) else ctype)


def as_value(operand: Operand, ctype: CType = None) -> Value:
    """The operand as a `ctype`. Without one, an int is a C `int`, as it is to `ctypes`."""
    if operand is None:
        return Value(ctype or c_void_p, Reg(ADDRESS, 1, "null"))
    if isinstance(operand, int):
        return Value(ctype or c_int32, constant(operand, dtype_of(ctype or c_int32)))
    value = operand if isinstance(operand, Value) else as_value(operand.value, type(operand))
    return value if ctype in (None, value._ctype) else value.cast(ctype)


def _common(operands: Sequence[Operand]) -> list[Value]:
    """C's usual conversions: the widest type wins, then the unsigned one. An int takes the others' type."""
    typed = [as_value(each)._ctype for each in operands if not isinstance(each, int)] or [c_int32]
    ctype = max(typed, key=lambda each: (sizeof(each), not dtype_of(each).is_signed))
    return [as_value(each, ctype) for each in operands]


def apply(kind: OpKind, *operands: Operand) -> Value:
    """Any elementwise op of the IR. Division and shifts have C's undefined cases, and so need no guards."""
    w, values = current.get(), _common(operands)
    regs = [value._reg for value in values]
    if kind in (ops.div, ops.rem):
        result = w.divide_integers(kind.name, *regs)
    elif kind is ops.shl:
        result = w.instruction("shl", *regs)
    else:
        result = w.op(kind, *regs)
    return Value(c_bool if result.dtype is types.i1 else values[0]._ctype, result)


minimum, maximum = (functools.partial(apply, kind) for kind in (ops.minimum, ops.maximum))


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    first, second = _common([if_true, if_false])
    return Value(first._ctype, current.get().op(ops.select, truth(condition), first._reg, second._reg))


def truth(condition: Operand) -> Reg:
    return as_value(condition, c_bool)._reg


def _operator(kind: OpKind, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    return lambda lhs, rhs: apply(kind, rhs, lhs) if swapped else apply(kind, lhs, rhs)


class Value:
    """A number or a pointer. `&`, `|` and `~` combine conditions, and `//` is C's `/`.

    | C           | Here                     |
    | `*p`        | `p.value`                |
    | `p[i]`      | `p[i]`                   |
    | `p->field`  | `p.field`                |
    | `&p->field` | `p.at.field`             |

    Each of these loads or stores at once. An array or a struct is never loaded: its address stands for it.
    """

    def __init__(self, ctype: CType, reg: Reg) -> None:
        vars(self).update(_ctype=ctype, _reg=reg)

    __sub__, __rsub__, __mul__ = _operator(ops.sub), _operator(ops.sub, True), _operator(ops.mul)
    __floordiv__, __mod__, __lshift__ = _operator(ops.div), _operator(ops.rem), _operator(ops.shl)
    __and__, __or__ = _operator(ops.and_), _operator(ops.or_)
    __eq__, __ne__ = _operator(ops.eq), _operator(ops.ne)  # type: ignore[assignment]
    __lt__, __gt__ = _operator(ops.lt), _operator(ops.lt, True)
    __le__, __ge__ = _operator(ops.le), _operator(ops.le, True)

    def __add__(self, other: Operand) -> Value:
        """A pointer moves by elements, or by bytes if it is a `c_void_p`."""
        if dtype_of(self._ctype) is not ADDRESS:
            return apply(ops.add, self, other)
        pointee = self._ctype._type_
        return self._moved(as_value(other, c_int64) * (1 if isinstance(pointee, str) else sizeof(pointee)))

    def __invert__(self) -> Value:
        return apply(ops.xor, self, -1)

    def __bool__(self) -> bool:
        raise TypeError("a native value is not known until it runs; use `if_`, `select`, `&` or `|`")

    def cast(self, ctype: CType) -> Value:
        w, reg, dtype = current.get(), self._reg, dtype_of(ctype)
        if dtype is types.i1 and reg.dtype is ADDRESS:
            return apply(ops.ne, self, None)
        if (dtype is ADDRESS) != (reg.dtype is ADDRESS):
            return Value(ctype, w.convert("inttoptr" if dtype is ADDRESS else "ptrtoint", reg, dtype))
        return Value(ctype, w.cast(reg, dtype))

    def _moved(self, offset: Operand, ctype: CType = None) -> Value:
        step, reg = as_value(offset, c_int64)._reg, self._reg
        if step.known != 0:
            reg = current.get().emit(ADDRESS, 1, f"getelementptr i8, {reg}, {step}")
        return Value(ctype or self._ctype, reg)

    @property
    def at(self) -> Any:
        return _FieldAddresses(self)

    def __getattr__(self, name: str) -> Any:
        if name == "value":
            return self.load()
        address = getattr(self.at, name)
        return address if is_aggregate(dict(self._ctype._type_._fields_)[name]) else address.load()

    def __setattr__(self, name: str, value: Operand) -> None:
        (self if name == "value" else getattr(self.at, name)).store(value)

    def __getitem__(self, index: Operand) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Operand, value: Operand) -> None:
        (self + index).store(value)

    def load(self, ordering: str = "") -> Value:
        """With one of LLVM's orderings, such as "acquire", the access is atomic."""
        pointee = self._ctype._type_
        if is_aggregate(pointee):
            return Value(address_type(pointee), self._reg)
        access = _access("load", f"{llvm_type(pointee)}, {self._reg}", ordering, pointee)
        return Value(pointee, current.get().emit(dtype_of(pointee), 1, access))

    def store(self, value: Operand, ordering: str = "") -> None:
        pointee = self._ctype._type_
        current.get().do(_access("store", f"{as_value(value, pointee)._reg}, {self._reg}", ordering, pointee))

    def atomic(self, operation: str, operand: Operand, ordering: str) -> Value:
        """LLVM's `atomicrmw`, with an operation such as "add" or "xchg". Returns the value before it."""
        pointee = self._ctype._type_
        instruction = f"atomicrmw {operation} {self._reg}, {as_value(operand, pointee)._reg} {ordering}"
        return Value(pointee, current.get().emit(dtype_of(pointee), 1, instruction))

    def compare_exchange(self, expected: Operand, new: Operand, ordering: str) -> Value:
        """Whether `new` was stored. If it was not, the ordering is "monotonic"."""
        w, (old, new) = current.get(), (as_value(each, self._ctype._type_)._reg for each in (expected, new))
        pair = w.emit(old.dtype, 1, f"cmpxchg {self._reg}, {old}, {new} {ordering} monotonic").ref
        return Value(c_bool, w.emit(types.i1, 1, f"extractvalue {{{old.type}, i1}} {pair}, 1"))

    def __call__(self, *args: Operand, returns: CType | None = c_int32) -> Value:
        """Call the function at this address. As with `ctypes`, it returns an `int` unless told otherwise."""
        w, regs = current.get(), [as_value(arg)._reg for arg in args]
        call = f"call {llvm_type(returns)} {self._callee(regs, returns)}({', '.join(map(str, regs))})"
        if returns is None:
            w.do(call)
            return as_value(None)
        return Value(returns, w.emit(dtype_of(returns), 1, call))

    def _callee(self, args: Sequence[Reg], returns: CType | None) -> str:
        return self._reg.ref


def _access(name: str, operands: str, ordering: str, ctype: CType) -> str:
    return f"{name} atomic {operands} {ordering}, align {sizeof(ctype)}" if ordering else f"{name} {operands}"


class _FieldAddresses:
    def __init__(self, pointer: Value) -> None:
        self._pointer = pointer

    def __getattr__(self, name: str) -> Value:
        struct = self._pointer._ctype._type_
        return self._pointer._moved(getattr(struct, name).offset, address_type(dict(struct._fields_)[name]))


# What the parameters and results of a `function` are annotated with.
Bool = Annotated[Value, c_bool]
I32 = Annotated[Value, c_int32]
I64 = Annotated[Value, c_int64]
U64 = Annotated[Value, c_uint64]
Pointer = Annotated[Value, c_void_p]
