"""Reading inline PTX into statements. Scopes end here: each register and label gets a name of its own."""

from __future__ import annotations

import operator
import re
import struct
from collections import ChainMap
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias


class PTXError(ValueError):
    """The text is not valid PTX, or cannot be translated."""


class Name(NamedTuple):
    """A register, a label or the sink `_`. LLVM's operands are `$0`, `$1` and so on."""

    text: str
    #: Written `!p`.
    negated: bool = False

    @property
    def written(self) -> str:
        """Without the mark of its scope."""
        return self.text.partition("#")[0]


class Number(NamedTuple):
    value: int | float
    #: For a float written as `0f...` or `0d...`, its bytes from the lowest up, which keep a NaN's payload.
    encoding: bytes = b""


class Vector(NamedTuple):
    """`{a, b}`, or the two results `p|q`."""

    elements: tuple[Operand, ...]


class Address(NamedTuple):
    """`[base + offset]`, or a tensor map and a place in it, `[base, {x, y}]`."""

    base: Operand
    offset: int = 0
    coordinates: Operand | None = None


Operand: TypeAlias = Name | Number | Vector | Address


def elements(operand: Operand) -> tuple[Operand, ...]:
    return operand.elements if isinstance(operand, Vector) else (operand,)


class Statement(NamedTuple):
    #: The opcode with its modifiers and types, such as `add.rn.f32`.
    name: str
    operands: list[Operand]
    guard: Name | None
    #: As it was written, for messages.
    text: str


class Program(NamedTuple):
    statements: list[Statement]
    #: The type of each declared register that is used, such as `b32`.
    registers: dict[str, str]
    #: The index of the statement that follows each label.
    labels: dict[str, int]


_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.S)
_LLVM_OPERAND = re.compile(r"\$\$|\$\{:uid\}|\$\{(\d+)(?::\w+)?\}")
_TOKEN = re.compile(
    r"""0[fF][0-9a-fA-F]{8} | 0[dD][0-9a-fA-F]{16} | 0[xXbB]\w+ | (?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?\w*
    | [.%$]?[\w$]+(?:(?:\.|::)\w+)* | "[^"]*" | << | >> | \S""",
    re.X | re.A,
)
_IDENTIFIER = re.compile(r"[A-Za-z_]|[%$][\w$]")
_NUMBERED = re.compile(r"(.*?)(0|[1-9]\d{0,8})")
_COMPONENTS = dict(zip("xyzwrgba", "xyzwxyzw", strict=True))
_MAX_DEPTH = 64

#: The operators of constant expressions, with C's precedence.
_BINARY: dict[str, tuple[int, Callable[[Any, Any], int | float]]] = {
    "|": (1, operator.or_),
    "^": (2, operator.xor),
    "&": (3, operator.and_),
    "<<": (4, lambda a, b: a << (b & 63)),
    ">>": (4, lambda a, b: a >> (b & 63)),
    "+": (5, operator.add),
    "-": (5, operator.sub),
    "*": (6, operator.mul),
    "/": (6, lambda a, b: int(Fraction(a, b)) if isinstance(a + b, int) else a / b),
}


def without_comments(text: str) -> str:
    return _COMMENT.sub(" ", text)


def parse(text: str) -> Program:
    """Raises `PTXError`. Whether the instructions exist is not checked."""
    text = _LLVM_OPERAND.sub(lambda x: f"${x[1]}" if x[1] else "$" * (x[0] == "$$"), text)
    return _Parser(without_comments(text)).program()


class _Declaration(NamedTuple):
    type: str
    #: What sets the name apart from the same one in other scopes.
    suffix: str
    #: 2 or 4 for a vector.
    length: int
    #: `n`, for the registers `name<n>`.
    how_many: int


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = list(_TOKEN.finditer(text))
        self.position = self.start = self.scopes_opened = 0
        self.result = Program([], {}, {})
        #: The registers `name<n>` are under the key `name<`.
        self.declared: ChainMap[str, _Declaration] = ChainMap()
        self.labels: ChainMap[str, str] = ChainMap()

    def peek(self, ahead: int = 0) -> str:
        at = self.position + ahead
        return self.tokens[at][0] if at < len(self.tokens) else ""

    def take(self) -> str:
        self.position += 1
        return self.peek(-1)

    def accept(self, token: str) -> bool:
        found = self.peek() == token
        self.position += found
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.expected(f"`{token}`")

    def statement_text(self) -> str:
        start = self.tokens[self.start].start()
        end = self.text.find(";", start)
        return " ".join(self.text[start : end if end >= 0 else None].split())

    def error(self, problem: str) -> PTXError:
        return PTXError(f"cannot read the PTX `{self.statement_text()}`: {problem}")

    def expected(self, what: str) -> PTXError:
        return self.error(f"expected {what}, but found {f'`{self.peek()}`' if self.peek() else 'the end'}")

    def program(self) -> Program:
        branches = []
        while self.peek():
            self.start = self.position
            if self.accept("{"):
                self.scopes_opened += 1
                self.declared, self.labels = self.declared.new_child(), self.labels.new_child()
            elif self.accept("}"):
                if len(self.labels.maps) == 1:
                    raise self.error("this `}` has no `{`")
                self.declared, self.labels = self.declared.parents, self.labels.parents
            elif self.peek(1) == ":":
                self.label()
            elif self.peek().startswith("."):
                self.directive()
            elif not self.accept(";"):
                self.result.statements.append(statement := self.instruction())
                if statement.name.partition(".")[0] == "bra":
                    branches.append((statement, self.labels))
        if len(self.labels.maps) > 1:
            raise self.expected("`}`")
        # A branch may come before its label, so these are looked up last.
        for branch, labels in branches:
            match branch.operands:
                case [Name(label)] if label in labels:
                    branch.operands[0] = Name(labels[label])
                case _:
                    raise PTXError(f"cannot read the PTX `{branch.text}`: there is no such label")
        return self.result

    def identifier(self) -> str:
        if not _IDENTIFIER.match(self.peek()):
            raise self.expected("a name")
        return self.take()

    def label(self) -> None:
        name = self.identifier()
        self.labels[name] = unique = f"{name}#{len(self.result.labels)}"
        self.result.labels[unique] = len(self.result.statements)
        self.expect(":")

    def end_statement(self) -> None:
        if self.peek():
            self.expect(";")

    def directive(self) -> None:
        words = []
        while self.peek().startswith("."):
            words += self.take().split(".")[1:]
        if words[0] == "reg" and len(words) == 2 + (vector := words[1:2] in (["v2"], ["v4"])):
            self.declare(words[-1], int(words[1][1]) if vector else 1)
        elif words[0] == "pragma":
            while self.peek() not in (";", ""):
                self.take()
        else:
            raise self.error("only registers can be declared, as in `.reg .b32 a, b<4>;`")
        self.end_statement()

    def declare(self, type: str, length: int) -> None:
        while True:
            name, count = self.identifier(), 0
            if self.accept("<"):
                name, count = f"{name}<", self.integer(self.unary(0))
                self.expect(">")
            self.declared[name] = _Declaration(type, f"#{self.scopes_opened}", length, count)
            if not self.accept(","):
                return

    def instruction(self) -> Statement:
        guard = self.register() if self.accept("@") else None
        if isinstance(guard, Vector):
            raise self.error("a guard must be one predicate")
        name = self.identifier()
        while re.match(r"\.[A-Za-z]", self.peek()):  # Modifiers may be set apart by spaces.
            name += self.take()
        operands = [] if self.peek() in (";", "") else self.operands(0)
        self.end_statement()
        return Statement(name, operands, guard, self.statement_text())

    def operands(self, depth: int) -> list[Operand]:
        found = [self.operand(depth)]
        while self.accept(","):
            found.append(self.operand(depth))
        return found

    def operand(self, depth: int) -> Operand:
        if depth < 2 and self.accept("{"):
            elements = self.operands(2)
            self.expect("}")
            return Vector(tuple(elements))
        if depth < 1 and self.accept("["):
            base = self.operand(2)
            offset = self.integer(self.expression(0)) if self.peek() in ("+", "-") else 0
            coordinates = self.operand(1) if self.accept(",") else None
            self.expect("]")
            return Address(base, offset, coordinates)
        if self.peek() != "!" and not _IDENTIFIER.match(self.peek()):
            return self.expression(0)
        first = self.register()
        return Vector((first, self.register())) if self.accept("|") else first

    def register(self) -> Name | Vector:
        negated, written = self.accept("!"), self.identifier()
        name, _, component = written.partition(".")
        if (declaration := self.declaration_of(name)) is None:
            return Name(written, negated)
        components = "xyzw"[: declaration.length] if declaration.length > 1 else ""
        if component and _COMPONENTS.get(component, "?") not in components:
            raise self.error(f"`{name}` has no element `.{component}`")
        parts = [f".{each}" for each in _COMPONENTS.get(component, components)] or [""]
        names = [Name(name + part + declaration.suffix, negated) for part in parts]
        self.result.registers.update((each.text, declaration.type) for each in names)
        return names[0] if len(names) == 1 else Vector(tuple(names))

    def declaration_of(self, name: str) -> _Declaration | None:
        numbered = _NUMBERED.fullmatch(name)
        for scope in self.declared.maps:
            if name in scope:
                return scope[name]
            if numbered and (family := scope.get(f"{numbered[1]}<")) and int(numbered[2]) < family.how_many:
                return family
        return None

    def integer(self, number: Number) -> int:
        if not isinstance(number.value, int):
            raise self.error(f"expected an integer, but found {number.value}")
        return number.value

    def expression(self, depth: int, above: int = 0) -> Number:
        """A constant expression, up to the first operator whose precedence is not `above` this."""
        left = self.unary(depth)
        while self.peek() in _BINARY and _BINARY[self.peek()][0] > above:
            precedence, function = _BINARY[symbol := self.take()]
            right = self.expression(depth + 1, precedence)
            try:
                left = Number(function(left.value, right.value))
            except (TypeError, ArithmeticError):
                raise self.error(f"`{symbol}` has no result for these numbers") from None
        return left

    def unary(self, depth: int) -> Number:
        if depth > _MAX_DEPTH:
            raise self.error("the expression is nested too deeply")
        if self.accept("("):
            inner = self.expression(depth + 1)
            self.expect(")")
            return inner
        if self.accept("+"):
            return self.unary(depth + 1)
        if self.accept("-"):
            return Number(-self.unary(depth + 1).value)
        if self.accept("~"):
            return Number(~self.integer(self.unary(depth + 1)))
        try:
            number = _literal(self.peek())
        except (ValueError, struct.error):
            raise self.expected("a register or a number") from None
        self.take()
        return number


def _literal(text: str) -> Number:
    prefix = text[:2].lower()
    if prefix in ("0f", "0d"):
        encoding = bytes.fromhex(text[2:])[::-1]
        return Number(struct.unpack(f"<{prefix[1]}", encoding)[0], encoding)
    if prefix != "0x" and re.search(r"[.eE]", text):
        return Number(float(text))
    return Number(int(text.removesuffix("U"), 8 if re.match(r"0\d", text) else 0))
