"""Functions and variables. Each is the `Value` of its address, and goes into the modules that use it."""

from __future__ import annotations

import ctypes
import typing
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_char, c_void_p
from typing import Any

from terrazzo.codegen.llvm.clike.statements import return_
from terrazzo.codegen.llvm.clike.values import (
    ADDRESS,
    CType,
    Operand,
    Value,
    address_type,
    as_value,
    dtype_of,
    llvm_type,
)
from terrazzo.codegen.llvm.clike.writer import ModuleWriter, current
from terrazzo.codegen.llvm.text import Reg, quoted
from terrazzo.host import systems


class _Definition(Value):
    def __init__(self, name: str, ctype: CType, **more: Any) -> None:
        vars(self).update(_name=name, _ctype=ctype, **{f"_{key}": value for key, value in more.items()})

    @property
    def _reg(self) -> Reg:
        return Reg(ADDRESS, 1, current.get().symbol(self, self._name))


class Function(_Definition):
    """`body` takes a `Value` for each of the ctypes `parameters`. What it returns, the function returns."""

    def __init__(
        self, name: str, body: Callable[..., Operand], parameters: Sequence[CType], result: CType | None
    ) -> None:
        super().__init__(name, c_void_p, body=body, parameters=parameters, result=result, attributes="")

    def __call__(self, *args: Operand) -> Value:  # type: ignore[override]
        converted = (as_value(*pair) for pair in zip(args, self._parameters, strict=True))
        return super().__call__(*converted, returns=self._result)

    def _text(self, symbol: str, linkage: str) -> str:
        w = current.get()
        w.name, w.result = self._name, self._result
        args = [Value(ctype, Reg(dtype_of(ctype), 1, f"%p{k}")) for k, ctype in enumerate(self._parameters)]

        def body() -> None:
            if (result := self._body(*args)) is not None or self._result is None:
                return_(result)
            w.do("unreachable")

        parameters = ", ".join(str(arg._reg) for arg in args)
        header = f"define {linkage} {llvm_type(self._result)} {symbol}({parameters}) {self._attributes}"
        return w.function(header, body)


def function(body: Callable[..., Operand]) -> Function:
    """A `Function` whose types are annotations such as `I64` or `Annotated[Value, POINTER(Queue)]`."""
    hints = typing.get_type_hints(body, include_extras=True)
    *parameters, result = (getattr(hint, "__metadata__", [None])[0] for hint in hints.values())
    return Function(body.__name__, body, parameters, result)


def unoptimized(function: Function) -> Function:
    """For a function that seldom runs, or whose time goes to its calls. It compiles much sooner."""
    vars(function)["_attributes"] = "optnone noinline"
    return function


class Global(_Definition):
    """A variable. It starts as zeros, or as the bytes and addresses of `initial`, end to end.

    One that starts as zeros is padded to a multiple of `align`, so with 64 it has its cache lines to itself.
    """

    def __init__(
        self, name: str, ctype: CType, *initial: bytes | Value, align: int = 0, is_constant: bool = False
    ) -> None:
        kind, align = "constant" if is_constant else "global", align or ctypes.alignment(ctype)
        size = -(-ctypes.sizeof(ctype) // align) * align
        super().__init__(name, address_type(ctype), size=size, initial=initial, kind=kind, align=align)

    def _text(self, symbol: str, linkage: str) -> str:
        parts = [
            (f"[{len(part)} x i8]", f"c{quoted(part)}") if isinstance(part, bytes) else ("ptr", part._reg.ref)
            for part in self._initial
        ]
        types, values = ", ".join(type for type, _ in parts), ", ".join(map(" ".join, parts))
        content = f"<{{{types}}}> <{{{values}}}>" if parts else f"[{self._size} x i8] zeroinitializer"
        return f"{symbol} = {linkage} {self._kind} {content}, align {self._align}"


def data(content: str | bytes, align: int = 1) -> Value:
    """The address of a constant, which ends with a zero byte as a C string does."""
    content = (content.encode(errors="replace") if isinstance(content, str) else content) + b"\0"
    return Global(current.get().fresh_name(), c_char * len(content), content, align=align, is_constant=True)


class External(Value):
    """A function that the linker finds, or with `ctype` a variable.

    With the linkage "extern_weak", its address is null if nothing defines it. With None it is not declared,
    which suits a module that will be appended to the text that defines it.
    """

    def __init__(self, name: str, ctype: CType = None, linkage: str | None = "external") -> None:
        pointer = address_type(ctype) if ctype else c_void_p
        vars(self).update(_symbol=f"@{quoted(name)}", _ctype=pointer, _linkage=linkage)

    @property
    def _reg(self) -> Reg:
        symbol, linkage = self._symbol, self._linkage
        is_function = self._ctype is c_void_p
        text = f"declare {linkage} void {symbol}()" if is_function else f"{symbol} = {linkage} global i8"
        current.get().declarations.setdefault(symbol, text if linkage else "")
        return Reg(ADDRESS, 1, symbol)

    def _callee(self, args: Sequence[Reg], returns: CType | None) -> str:
        if self._linkage:
            prototype = f"{llvm_type(returns)} {self._symbol}({', '.join(arg.type for arg in args)})"
            current.get().declarations[self._symbol] = f"declare {self._linkage} {prototype}"
        return self._symbol


class _Library:
    def __getattr__(self, name: str) -> External:
        return External(name)


#: Any external function, by its name: `C.usleep(50)`.
C = _Library()


def prefixed(prefix: str, *definitions: Value) -> dict[str, Value]:
    """Exports whose symbols are their own names, after `prefix`."""
    return {prefix + definition._name: definition for definition in definitions}


def write_module(
    exports: Mapping[str, Value],
    internal: Sequence[Value] = (),
    linkage: str = "",
    attributes: str = "",
    system: str = systems.system.name,
) -> str:
    """LLVM IR for `exports`, under these symbols and with this `linkage`, and for `internal`.

    All that they use comes too. What is not exported is named `terrazzo.NAME`. `attributes` are LLVM's, for
    each function. `system` names the one whose calls `OS` makes.
    """
    symbols = {id(definition): symbol for symbol, definition in exports.items()}
    w = ModuleWriter(symbols, linkage, attributes, system)
    token = current.set(w)
    try:
        for definition in (*exports.values(), *internal):
            w.symbol(definition, definition._name)
        # The list grows meanwhile, as each definition refers to others.
        texts = [definition._text(*how) for definition, *how in w.definitions]
    finally:
        current.reset(token)
    return "\n".join([*w.declarations.values(), *texts, ""])
