"""One instruction as its meaning sees it, and the table of meanings."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from terrazzo.ir import DType, Expr, constant_of
from terrazzo.ptx.syntax import Operand, PTXError, Statement, elements
from terrazzo.ptx.thread import Thread
from terrazzo.ptx.words import ELEMENTS, packed, register_type, unpacked

#: A word of an instruction's name that is a type, and not a modifier.
TYPE = re.compile(r"pred|(?:[bsuf]|bf|tf)\d+(?:x\d)?|u?e\dm\d(?:x\d)?")


class Instruction:
    def __init__(self, statement: Statement, thread: Thread) -> None:
        self.opcode, *words = statement.name.split(".")
        self.types = [word for word in words if TYPE.fullmatch(word)]
        #: The modifiers that the meaning has not asked about. It does not hold if any remain.
        self.unread = [word for word in words if word not in self.types]
        self.operands = statement.operands
        self.thread = thread

    @property
    def type(self) -> str:
        return self.types[-1]

    @property
    def dtype(self) -> DType:
        """The type of each element."""
        return ELEMENTS[self.type]

    def pick(self, choices: Collection[str], default: str | None = None) -> str:
        """The first modifier that is one of `choices`. Without a `default`, there must be one."""
        found = next((word for word in self.unread if word in choices), None)
        if found is not None:
            self.unread.remove(found)
            return found
        if default is None:
            raise PTXError(f"it needs one of the modifiers .{', .'.join(choices)}")
        return default

    def has(self, modifier: str) -> bool:
        return bool(self.pick((modifier,), ""))

    def require(self, *modifiers: str) -> None:
        for modifier in modifiers:
            self.pick((modifier,))

    def ignore(self, *prefixes: str) -> None:
        self.unread = [word for word in self.unread if not word.startswith(prefixes)]

    def expect_operands(self, count: int) -> Sequence[Operand]:
        if len(self.operands) != count:
            raise PTXError(f"it takes {count} operands, not {len(self.operands)}")
        return self.operands

    def sources(self, *dtypes: DType, may_be_wider: bool = False) -> list[Expr]:
        """All operands but the first, which is the destination."""
        _, *operands = self.expect_operands(1 + len(dtypes))
        return [self.thread.read(x, dtype, may_be_wider) for x, dtype in zip(operands, dtypes, strict=True)]

    def write_results(self, values: Sequence[Expr]) -> None:
        """Write the destination, which may be `p|q`."""
        if len(targets := elements(self.operands[0])) != len(values):
            raise PTXError(f"it has {len(values)} results, not {len(targets)}")
        for target, value in zip(targets, values, strict=True):
            self.thread.write(target, value)

    def each_element(self, function: Callable[..., Expr], arity: int) -> Expr:
        """Apply a function to sources of the instruction's type, or to each half if that is a pair."""
        sources = self.sources(*[register_type(self.type)] * arity)
        return packed(list(map(function, *(unpacked(source, self.dtype) for source in sources))))


def known(x: Expr) -> int | None:
    """The integer in every thread, if it is a constant."""
    number = constant_of(x.value)
    return None if number is None else int(number)


#: Returns the value of the first operand, or None if it has written its results itself or has none.
Meaning = Callable[[Instruction], Expr | None]
#: By opcode, and then by the instruction's types with dots between them. `*` stands for any types.
MEANINGS: dict[str, dict[str, Meaning]] = defaultdict(dict)

SIGNED = "s16 s32 s64"
INTEGERS = f"{SIGNED} u16 u32 u64"
BITS = "b16 b32 b64"
HALVES = "f16 f16x2 bf16 bf16x2"
FLOATS = f"{HALVES} f32 f64"


def define(opcodes: str, types: str = "*") -> Callable[[Meaning], Meaning]:
    def register(meaning: Meaning) -> Meaning:
        for opcode in opcodes.split():
            MEANINGS[opcode].update(dict.fromkeys(types.split(), meaning))
        return meaning

    return register


def pairs(firsts: str, seconds: str) -> str:
    """The `types` of an instruction that has two."""
    return " ".join(f"{first}.{second}" for first in firsts.split() for second in seconds.split())
