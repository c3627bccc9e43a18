"""Reading LLVM's text, in the syntax of LLVM 15 and later. A line is tokenised only when it first runs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from terrazzo.errors import Span
from terrazzo.simulator import values
from terrazzo.simulator.faults import UnsupportedError
from terrazzo.simulator.values import Type

_NAME = r'(?:"[^"]*"|[-\w.$]+)'
_TOKEN = re.compile(r'[%@!c]?"[^"]*"|[%@!#]?[-+\w.$]+|;.*|\S')
_LABEL = re.compile(rf"({_NAME}):")
_TARGET = re.compile(rf"label (%{_NAME})")
_SYMBOL = re.compile(rf"@{_NAME}")
_INTEGER = re.compile(r"i\d+")
_FIELD = re.compile(r'(\w+): ("[^"]*"|[^,)]+)')
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|\\)")
_TYPE_STARTS = {"void", "ptr", "metadata", "<", "[", "{", *values.FLOATS}


def unquote(token: str) -> bytes:
    """The bytes of a string, or of a name that may be in quotes."""
    text = token[token.index('"') + 1 : -1] if token.endswith('"') else token.lstrip("%@")
    return _ESCAPE.sub(lambda m: b"\\" if m[1] == b"\\" else bytes([int(m[1], 16)]), text.encode())


@dataclass
class Function:
    header: str
    #: The lines of each basic block. The entry comes first, and its label is "" if the text gives none.
    blocks: dict[str, list[str]] = field(default_factory=dict)

    def successors(self, label: str) -> list[str]:
        return [name.replace('"', "") for name in _TARGET.findall(self.blocks[label][-1])]


class Module:
    def __init__(self, text: str) -> None:
        self.functions: dict[str, Function] = {}
        self.globals: dict[str, str] = {}
        self.named_types: dict[str, str] = {}
        self.pointer_bits: dict[int, int] = {}
        self._metadata: dict[str, str] = {}
        self._attributes: dict[str, str] = {}
        tables = {"@": self.globals, "%": self.named_types, "!": self._metadata, "a": self._attributes}
        lines = iter(text.split("\n"))
        for line in lines:
            name, _, rest = line.partition(" = ")
            if line.startswith("define"):
                function = self.functions[unquote(_SYMBOL.findall(line)[0]).decode()] = Function(line)
                _read_body(function, iter(lambda: next(lines).strip(), "}"))
            elif name == "target datalayout":
                self.pointer_bits = {int(n): int(bits) for n, bits in re.findall(r"p(\d+):(\d+)", rest)}
            elif line[:1] in tables:
                tables[line[0]][name] = rest

    def kernel(self) -> str:
        """The name of the function that a launch runs."""
        headers = {name: function.header.partition("@")[0] for name, function in self.functions.items()}
        kernels = [name for name, header in headers.items() if "_kernel " in header]
        kernels = kernels or [name for name, header in headers.items() if "internal " not in header]
        if len(kernels) != 1:
            raise UnsupportedError(f"the LLVM module must define one kernel, and it has {len(kernels)}")
        return kernels[0]

    def attributes(self, function: str) -> dict[str, str]:
        """A function's attributes that are strings. One that has no value has an empty one."""
        header = self.functions[function].header
        groups = (self._attributes.get(f"attributes {name}", "") for name in re.findall(r"#\d+", header))
        return dict(re.findall(r'"([^"]*)"(?:="([^"]*)")?', " ".join([header, *groups])))

    def span(self, line: str) -> Span | None:
        """Where in the kernel's source an instruction comes from, by its debug information."""
        found = re.search(r"!dbg (!\d+|!DILocation\(.*\))", line)
        return self._location(found[1]) if found else None

    def _fields(self, reference: str) -> dict[str, str]:
        return dict(_FIELD.findall(self._metadata.get(reference, reference)))

    def _location(self, reference: str) -> Span | None:
        location = scope = self._fields(reference)
        inherited: dict[str, str] = {}
        while "scope" in scope and "name" not in scope:
            scope = self._fields(scope["scope"])
            inherited = scope | inherited
        file = self._fields(inherited.get("file", ""))
        folder, name = (unquote(file.get(part, "")).decode() for part in ("directory", "filename"))
        caller = self._location(location["inlinedAt"]) if "inlinedAt" in location else None
        line, column = int(location.get("line", 0)), max(int(location.get("column", 1)) - 1, 0)
        if not line:
            return caller
        function = unquote(inherited.get("name", "")).decode()
        return Span(os.path.join(folder, name), line, column, column, function, caller)


def _read_body(function: Function, lines: Iterable[str]) -> None:
    block: list[str] | None = None
    open_switch = False
    for line in lines:
        if not line or line[0] in ";#{":
            continue
        if line[0] != "%" and (label := _LABEL.match(line)):
            block = function.blocks["%" + label[1].replace('"', "")] = []
            continue
        if block is None:
            block = function.blocks[""] = []
        if open_switch:
            block[-1] += " " + line
        else:
            block.append(line)
        open_switch = block[-1].startswith("switch") and "]" not in line


class Cursor:
    """The tokens of one line, and how far they have been read."""

    def __init__(self, module: Module, line: str) -> None:
        self.module = module
        self.tokens: list[str] = [*_TOKEN.findall(line), "", ""]
        self.at = 0

    def peek(self, ahead: int = 0) -> str:
        return self.tokens[self.at + ahead]

    def next(self) -> str:
        self.at += 1
        return self.tokens[self.at - 1]

    def accept(self, token: str) -> bool:
        if self.tokens[self.at] != token:
            return False
        self.at += 1
        return True

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise ValueError(f"expected {token!r}, not {self.peek()!r}")

    def number_after(self, word: str, default: int) -> int:
        """The number in a later `align 16` or `addrspace(3)`."""
        if word not in self.tokens[self.at :]:
            return default
        at = self.tokens.index(word, self.at) + 1
        return int(self.tokens[at + (self.tokens[at] == "(")])

    def skip_attribute(self) -> str:
        word = self.next()
        if word == "align":
            self.next()
        elif self.peek() == "(":
            self.skip_brackets()
        return word

    def skip_brackets(self) -> None:
        depth = 0
        while depth := depth + {"(": 1, ")": -1}.get(self.next(), 0):
            pass

    def words(self) -> list[str]:
        """Pass over the flags and attributes before a type, and return them."""
        found = []
        while not (
            (token := self.tokens[self.at]) in _TYPE_STARTS or token[0] == "%" or _INTEGER.fullmatch(token)
        ):
            found.append(self.skip_attribute())
        return found

    def type(self) -> Type:
        token = self.next()
        if token[0] == "i":
            return values.integer(int(token[1:]))
        if token == "ptr":
            space = 0
            if self.peek() == "addrspace":
                space = int(self.peek(2))
                self.at += 4
            return values.pointer(space, self.module.pointer_bits.get(space, 64))
        if token == "{" or (token == "<" and self.accept("{")):
            fields = []
            while not self.accept("}"):
                fields.append(self.type())
                self.accept(",")
            return values.aggregate(tuple(fields), token == "<" and self.accept(">"))
        if token in "<[":
            count = int(self.next())
            self.expect("x")
            element = self.type()
            self.next()
            return values.vector(element, count) if token == "<" else values.aggregate((element,) * count)
        if token[0] == "%":
            return Cursor(self.module, self.module.named_types[token].removeprefix("type")).type()
        return values.VOID if token in ("void", "metadata") else values.FLOATS[token]
