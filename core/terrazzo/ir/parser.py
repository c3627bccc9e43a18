"""Reads the text form. The ops are kept as written: nothing is folded or merged."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeVar

from terrazzo.errors import IRError, Span
from terrazzo.ir.nodes import Block, Function, Op, Value
from terrazzo.ir.parameters import Parameter, structured_by_name
from terrazzo.ir.printer import TEXT_VERSION, WORD
from terrazzo.ir.records import RECORDS
from terrazzo.ir.table import TABLE
from terrazzo.ir.types import DType, Placement, Type
from terrazzo.ir.verifier import attribute_problem, descriptor_problem, parameter_problem

T = TypeVar("T")

_TOKEN = re.compile(
    rf"""(?P<skipped> \s+ | \#[^\n]* )
    | (?P<value> %[A-Za-z0-9_.]+ )
    | (?P<span> @[0-9]+ )
    | (?P<number> -?[0-9]+ (?:\.[0-9]*)? (?:e[-+]?[0-9]+)? )
    | (?P<word> \**{WORD} | -inf | -nan )
    | (?P<string> "(?: [^"\\\n\r] | \\[\\"nrtxuU] )*" )
    | (?P<symbol> . )""",
    re.VERBOSE,
)
_CONSTANTS: dict[str, Any] = {"None": None, "True": True, "False": False}
_CONSTANTS |= {name: float(name) for name in ("inf", "-inf", "nan", "-nan")}


class _Token(NamedTuple):
    kind: str
    text: str
    start: int


def parse(text: str) -> Function:
    """The function that `to_text` printed, or one written by hand. Raises `IRError`, naming the line."""
    parser = _Parser(text)
    try:
        return parser.file()
    except RecursionError:
        parser.fail("this is nested too deeply")


class _Reader:
    """Tokens, and the literals that are made of them."""

    def __init__(self, text: str) -> None:
        self._text = text
        matches = (match for match in _TOKEN.finditer(text) if match.lastgroup != "skipped")
        self.tokens = [_Token(match.lastgroup or "", match[0], match.start()) for match in matches]
        self.tokens.append(_Token("end", "", len(text.rstrip())))
        self.position = 0

    @property
    def next(self) -> _Token:
        return self.tokens[self.position]

    def fail(self, problem: str, token: _Token | None = None) -> NoReturn:
        start = (token or self.next).start
        number = self._text.count("\n", 0, start) + 1
        line = self._text.split("\n")[number - 1].strip()
        raise IRError(f"line {number} of the IR: {problem}\n    {line[:200]}") from None

    def unexpected(self, expectation: str) -> NoReturn:
        self.fail(f"expected {expectation}, not {repr(self.next.text) if self.next.text else 'the end'}")

    def accept(self, text: str) -> bool:
        found = self.next.text == text
        self.position += found
        return found

    def expect(self, text: str) -> None:
        if not self.accept(text):
            self.unexpected(repr(text))

    def take(self, kind: str, convert: Callable[[str], Any] = str, meaning: str = "") -> Any:
        if self.next.kind == kind:
            try:
                converted = convert(self.next.text)
            except (ValueError, KeyError, SyntaxError):
                pass
            else:
                self.position += 1
                return converted
        self.unexpected(meaning or f"a {kind}")

    def until(self, closer: str, item: Callable[[], T]) -> list[T]:
        """Items separated by commas, and the closing bracket."""
        items = []
        while not self.accept(closer):
            items.append(item())
            if self.next.text != closer and not self.accept(","):
                self.unexpected(f"',' or {closer!r}")
        return items

    def integer(self) -> int:
        return self.take("number", int, "an integer")

    def name(self) -> str:
        return self.take("string", ast.literal_eval) if self.next.kind == "string" else self.take("word")

    def type_or_dtype(self) -> Type | DType:
        dtype = self.take("word", DType.named, "a type")
        if not self.accept("["):
            return dtype
        shape = tuple(self.until("]", self.integer))
        if min(shape, default=1) < 1:
            self.fail(f"{shape} is not a shape", self.tokens[self.position - 1])
        return Type(dtype, shape)

    def type(self) -> Type:
        found = self.type_or_dtype()
        tile = found if isinstance(found, Type) else Type(found)
        if not self.accept("in"):
            return tile
        token, placement = self.next, self._record()
        if not isinstance(placement, Placement):
            self.fail(f"{token.text} is not a layout", token)
        return tile.placed(placement)

    def _record(self) -> Any:
        token = self.next
        make = self.take("word", RECORDS.__getitem__, "a record of a back end that is imported")
        fields = self._keywords()
        try:
            hash(made := make(**fields))
        except TypeError:
            self.fail(f"{token.text} cannot be made of {fields}", token)
        return made

    def literal(self) -> Any:
        kind, text, _ = self.next
        if kind == "string":
            return self.name()
        if kind == "number":
            return self.integer() if text.lstrip("-").isdigit() else self.take("number", float)
        if text in _CONSTANTS:
            return self.take("word", _CONSTANTS.get)
        if text == "opaque":
            self.fail("this attribute was a Python object, which has no text form")
        if kind == "word" and self.tokens[self.position + 1].text == "(":
            return self._record()
        if self.accept("("):
            return tuple(self.until(")", self.literal))
        if self.accept("["):
            return self.until("]", self.literal)
        if self.accept("{"):
            return dict(self.until("}", self._entry))
        return self.type_or_dtype() if kind == "word" else self.unexpected("an attribute's value")

    def _entry(self) -> tuple[Any, Any]:
        key = self.literal()
        try:
            hash(key)
        except TypeError:
            self.fail(f"{key} cannot be a key")
        self.expect(":")
        return key, self.literal()

    def keyword(self, into: dict[str, Any]) -> None:
        token, name = self.next, self.name()
        if name in into:
            self.fail(f"{name} is given twice", token)
        self.expect("=")
        into[name] = self.literal()

    def _keywords(self) -> dict[str, Any]:
        attrs: dict[str, Any] = {}
        self.expect("(")
        self.until(")", lambda: self.keyword(attrs))
        return attrs

    def with_clause(self) -> dict[str, Any]:
        return self._keywords() if self.accept("with") else {}


class _Parser(_Reader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._values: dict[str, Value] = {}
        self._spans: dict[str, Span] = {}

    def file(self) -> Function:
        self.expect("version")
        if (version := self.integer()) not in range(1, TEXT_VERSION + 1):
            self.fail(f"this is version {version}, and terrazzo reads 1 to {TEXT_VERSION}", self.tokens[1])
        spans_start = self._span_table()
        self.expect("kernel")
        name, body = self.name(), Block()
        self.expect("(")
        parameters = self.until(")", lambda: self._parameter(body))
        if version == 1:
            parameters = structured_by_name(parameters)
        if problem := descriptor_problem(parameters):
            self.fail(problem)
        attrs = self.with_clause()
        self._statements(body)
        if body.results:
            self.fail("a kernel yields nothing", self.tokens[self.position - 2])
        if self.position != spans_start:
            self.unexpected("a span or the end")
        return Function(name, parameters, body, attrs)

    def _span_table(self) -> int:
        """Read the spans, which follow the ops that use them, and return where they start."""
        resume, tokens = self.position, self.tokens
        starts = (
            k for k, token in enumerate(tokens) if token.text == "span" and tokens[k + 1].kind == "span"
        )
        start = self.position = next(starts, len(tokens) - 1)
        while self.next.kind != "end":
            self.expect("span")
            label = self.take("span")
            self.expect("=")
            file, numbers = self.name(), []
            for _ in range(3):
                self.expect(":")
                numbers.append(self.integer())
            self.expect("in")
            function = self.name()
            caller = self._span() if self.accept("from") else None
            self._spans[label] = Span(file, numbers[0], numbers[1], numbers[2], function, caller)
        self.position = resume
        return start

    def _span(self) -> Span:
        return self.take("span", self._spans.__getitem__, "a span that is defined")

    def _use(self) -> Value:
        return self.take("value", self._values.__getitem__, "a value that is in scope")

    def _define(self, token: _Token, value: Value) -> None:
        if self._values.setdefault(token.text, value) is not value:
            self.fail(f"{token.text} is defined already", token)

    def _declaration(self) -> tuple[_Token, Type | None]:
        token = self.next
        self.take("value")
        return token, self.type() if self.accept(":") else None

    def _argument(self, block: Block) -> _Token:
        token, type = self._declaration()
        if type is None:
            self.unexpected("':' and a type")
        block.args.append(Value(type))
        self._define(token, block.args[-1])
        return token

    def _parameter(self, body: Block) -> Parameter:
        token = self._argument(body)
        facts = {"name": token.text[1:]} | self.with_clause()
        try:
            parameter = Parameter(**facts)  # type: ignore[arg-type]
        except TypeError:
            self.fail(f"a parameter cannot have all of {list(facts)}", token)
        if problem := parameter_problem(parameter, body.args[-1]):
            self.fail(problem, token)
        return parameter

    def _statements(self, block: Block) -> None:
        self.expect("{")
        while self.next.text not in ("}", "yield"):
            block.ops.append(self._op())
        if self.accept("yield"):
            block.results = self.until("}", self._use)
        else:
            self.expect("}")

    def _region(self) -> Block:
        block, visible = Block(), len(self._values)
        if self.accept("("):
            self.until(")", lambda: self._argument(block))
        self._statements(block)
        while len(self._values) > visible:
            self._values.popitem()
        return block

    def _op(self) -> Op:
        first = self.next
        declared = self.until("=", self._declaration) if first.kind == "value" else []
        if (kind := TABLE.get(name := self.name())) is None:
            self.fail(f"there is no op {name!r}; a plugin's ops exist once it is imported", first)
        attrs: dict[str, Any] = {}
        self.expect("(")
        inputs = self.until(")", lambda: self._use() if self.next.kind == "value" else self.keyword(attrs))
        notes = self.with_clause()
        span = self._span() if self.next.kind == "span" else None
        regions = []
        while self.next.text in ("(", "{"):
            regions.append(self._region())
        if problem := attribute_problem(kind, attrs):
            self.fail(problem, first)
        placements = [type.placement if type else None for _, type in declared]
        try:
            op = Op(
                kind,
                tuple(filter(None, inputs)),
                kind.complete(attrs),
                tuple(regions),
                span,
                placements,
                notes,
            )
        except IRError as error:
            self.fail(error.message, first)
        if len(declared) != len(op.results):
            self.fail(f"{name} has {len(op.results)} results, not {len(declared)}", first)
        for (token, type), value in zip(declared, op.results, strict=True):
            if type not in (None, value.type):
                self.fail(f"{token.text} is {value.type}, not {type}", token)
            self._define(token, value)
        return op
