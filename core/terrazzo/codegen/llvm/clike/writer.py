"""The module that is being written, which values and statements find without being handed it."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from terrazzo.codegen.llvm.arithmetic import ArithmeticWriter
from terrazzo.codegen.llvm.text import Reg, quoted

current: contextvars.ContextVar[ModuleWriter] = contextvars.ContextVar("module")


class ModuleWriter(ArithmeticWriter):
    """Writes functions one after another, each when something has referred to it."""

    def __init__(self, exports: dict[int, str], linkage: str, attributes: str, system: str) -> None:
        super().__init__(contract=False)
        self.system = system
        self._exports, self._linkage, self._attributes = exports, linkage, attributes
        #: Each function and variable so far, with its symbol and linkage.
        self.definitions: list[tuple[Any, str, str]] = []
        self._symbols: dict[int, str] = {}
        #: Of external symbols. Intrinsics need none.
        self.declarations: dict[str, str] = {}
        #: The present function's name and ctypes result, and the label after each of its open loops.
        self.name, self.result = "", None
        self._exits: list[str] = []

    def symbol(self, definition: object, name: str) -> str:
        if (key := id(definition)) not in self._symbols:
            self._symbols[key] = symbol = "@" + quoted(self._exports.get(key, f"terrazzo.{name}"))
            self.definitions.append(
                (definition, symbol, self._linkage if key in self._exports else "internal")
            )
        return self._symbols[key]

    def declare(self, name: str, result: str, parameters: Sequence[str]) -> str:
        symbol = f"@{quoted(name)}"
        if not name.startswith("llvm."):
            self.declarations[symbol] = f"declare {result} {symbol}({', '.join(parameters)})"
        return symbol

    def function(self, header: str, body: Callable[[], None]) -> str:
        self._slots, self._lines = [], []
        body()
        return "\n".join([f"{header} nounwind {self._attributes} {{", *self._slots, *self._lines, "}"])

    def fresh_name(self) -> str:
        return f"{self.name}.{next(self._numbers)}"

    def end_block(self, terminator: str) -> None:
        self._lines += [f"  {terminator}", f"{self._label()}:"]

    @contextlib.contextmanager
    def loop(self) -> Iterator[None]:
        head, end = self._label(), self._label()
        self._jump(head, head)
        self._exits.append(end)
        yield
        self._jump(head, self._exits.pop())

    def break_if(self, condition: Reg) -> None:
        rest = self._label()
        self._lines += [f"  br {condition}, label %{self._exits[-1]}, label %{rest}", f"{rest}:"]
