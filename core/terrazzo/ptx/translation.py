"""`tl.inline_asm_elementwise` as tile IR: each group of `pack` elements is one thread that runs the text."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence

from terrazzo.ir import Builder, DType, Expr, Shape, Value, constant_of, ops
from terrazzo.ir.types import i1
from terrazzo.ptx.constraints import (
    WIDTHS,
    check_constraints,
    is_ptx_constraint,
    registers_for,
    split_constraints,
)
from terrazzo.ptx.instruction import MEANINGS, TYPE, Instruction

# These modules fill the table of meanings.
from terrazzo.ptx.instructions import bits, comparisons, conversions, effects, floats, integers  # noqa: F401
from terrazzo.ptx.syntax import Name, Number, Program, PTXError, Statement, parse, without_comments
from terrazzo.ptx.thread import Thread
from terrazzo.ptx.words import ELEMENTS, bits_of, from_bits, packed, register_type, unpacked, unsigned

_REMEDY = "Write this step in the language, or choose a path with tl.target_info.is_cuda()"
#: The first directive or opcode, after any braces, labels and guard.
_FIRST_NAME = re.compile(r"(?:[\s{};]|[\w$]+:(?!:)|@\S+)*([\w.:]+|\S?)")


def is_ptx(text: str, constraints: str) -> bool:
    """Whether this is PTX, and not another target's assembly, such as `v_mov_b32` or `fadd.s`."""
    match = _FIRST_NAME.match(without_comments(text))
    assert match is not None
    opcode, *words = match[1].split(".")
    if not words:
        looks_so = opcode in ("", "trap", "bra", "exit")
    else:
        is_own = opcode in MEANINGS or words[0] in ("reg", "pragma", "shared", "local", "sync")
        looks_so = is_own or any(TYPE.fullmatch(word) or "::" in word for word in words)
    return looks_so and all(map(is_ptx_constraint, split_constraints(constraints)))


def translate(
    b: Builder,
    text: str,
    constraints: str,
    args: Sequence[Value],
    dtypes: Sequence[DType],
    pack: int,
    has_clock: bool,
) -> list[Value]:
    """The results of `ops.inline_asm` with these operands and attributes. Raises `PTXError`."""
    groups = _Groups(b, args[0].shape if args else (), pack)
    inputs = [register for arg in args for register in _to_registers(groups.split(arg))]
    outputs = [registers_for(dtype, pack) for dtype in dtypes]
    check_constraints(text, constraints, pack, sum(map(len, outputs)), len(inputs))
    thread = Thread(b, groups.shape, has_clock)
    _bind(thread, split_constraints(constraints), inputs)
    _run(thread, parse(text))
    written = (thread.registers[f"${number}"] for number in itertools.count())
    results = []
    for dtype, types in zip(dtypes, outputs, strict=True):
        registers = [from_bits(next(written), type) for type in types]
        results.append(groups.join([thread.tile(x) for each in registers for x in unpacked(each, dtype)]))
    return results


class _Groups:
    """A tile as groups of neighbours in row-major order. A short group repeats its last element."""

    def __init__(self, b: Builder, whole: Shape, pack: int) -> None:
        self.b, self.whole, self.pack = b, whole, pack
        self.size = size = math.gcd(math.prod(whole), pack)
        rows = whole if size == 1 or whole[-1] % size == 0 else (math.prod(whole),)
        #: The shape of a tile with one element for each group.
        self.shape = whole if size == 1 else (*rows[:-1], rows[-1] // size)

    def split(self, tile: Value) -> list[Expr]:
        b, lanes = self.b, [tile]
        if self.size > 1:
            grouped, axis = b.reshape(tile, (*self.shape, self.size)), len(self.shape)
            slices = [b.emit(ops.slice_, grouped, axis=axis, start=k, size=1) for k in range(self.size)]
            lanes = [b.reshape(lane, self.shape) for lane in slices]
        return [Expr(b, lanes[min(k, self.size - 1)]) for k in range(self.pack)]

    def join(self, lanes: Sequence[Value]) -> Value:
        if self.size == 1:
            return lanes[0]
        columns = [self.b.reshape(lane, (*self.shape, 1)) for lane in lanes[: self.size]]
        return self.b.reshape(self.b.emit(ops.concat, *columns, axis=len(self.shape)), self.whole)


def _to_registers(elements: Sequence[Expr]) -> Sequence[Expr]:
    dtype = elements[0].dtype
    width = registers_for(dtype, len(elements))[0].bits
    if (count := width // dtype.bits) == 1:
        return elements
    return [packed(elements[first : first + count], width) for first in range(0, len(elements), count)]


def _bind(thread: Thread, constraints: Sequence[str], inputs: Sequence[Expr]) -> None:
    """Make the registers `$0`, `$1` and so on. The results come first."""
    outputs = len(constraints) - len(inputs)
    for number, constraint in enumerate(constraints[:outputs]):
        thread.declare(f"${number}", WIDTHS[constraint[-1]])
    for number, (constraint, value) in enumerate(zip(constraints[outputs:], inputs, strict=True), outputs):
        name = f"${number}"
        if constraint in ("n", "i"):
            if (constant := constant_of(value.value)) is None:
                raise PTXError(f"{name} has the constraint {constraint!r}, so it must be a constant")
            thread.immediates[name] = Number(constant)
            continue
        if constraint.isdigit():
            thread.tied[name] = f"${int(constraint)}"
            name, constraint = thread.tied[name], constraints[int(constraint)]
        thread.registers[name] = from_bits(bits_of(value), unsigned(WIDTHS[constraint[-1]]))


def _run(thread: Thread, program: Program) -> None:
    """Every thread passes every statement. Guards and forward branches only make some of them inactive."""
    for name, type in program.registers.items():
        if type not in ELEMENTS:
            raise PTXError(f"PTX registers of type .{type} cannot be translated for this target. {_REMEDY}")
        thread.declare(name, register_type(type).bits)
    running, nobody = thread.active, thread.constant(False, i1)
    arriving: dict[int, Expr] = {}
    for index, statement in enumerate(program.statements):
        running |= arriving.pop(index, nobody)
        try:
            thread.active = running & thread.read(statement.guard, i1) if statement.guard else running
            match statement:
                case Statement("bra" | "bra.uni", [Name(label)]):
                    if (target := program.labels[label]) <= index:
                        raise PTXError("it branches backwards, and a loop has to be the kernel's own")
                    arriving[target] = arriving.get(target, nobody) | thread.active
                    running &= ~thread.active
                case _:
                    _execute(Instruction(statement, thread))
        except PTXError as error:
            message = f"the PTX `{statement.text}` cannot be translated for this target: {error}. {_REMEDY}"
            raise PTXError(message) from None


def _execute(instruction: Instruction) -> None:
    opcode, types = instruction.opcode, ".".join(instruction.types)
    if opcode not in MEANINGS:
        raise PTXError(f"`{opcode}` is not among the instructions that every target has")
    if (meaning := MEANINGS[opcode].get(types) or MEANINGS[opcode].get("*")) is None:
        raise PTXError(f"`{opcode}` has no form with the type .{types}" if types else "it needs a type")
    if (result := meaning(instruction)) is not None:
        instruction.thread.write(instruction.operands[0], result, may_be_wider=opcode == "cvt")
    if instruction.unread:
        raise PTXError(f"`{opcode}` has no form with the modifier .{instruction.unread[0]} here")
