"""Turning LLVM's lines into closures, one stretch of straight-line code at a time, when it first runs."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from terrazzo.simulator.accesses import ACCESSES
from terrazzo.simulator.block import Block
from terrazzo.simulator.faults import SimulationError, UnsupportedError
from terrazzo.simulator.flow import Rank, rank_blocks
from terrazzo.simulator.instructions import COMPUTATIONS, computation
from terrazzo.simulator.intrinsics import INTRINSICS
from terrazzo.simulator.models import Call, Chip, Model
from terrazzo.simulator.operands import Constants, Key, Operands
from terrazzo.simulator.syntax import Cursor, Function, unquote
from terrazzo.simulator.values import Array, Type, Value

_MAX_CALL_DEPTH = 64
_PHI = re.compile(r'%(?:"[^"]*"|\S+) = phi ')


class Registers(dict[Key, Value]):
    """The values of one program. Constants are fetched when first used."""

    def __init__(self, block: Block, constants: Constants) -> None:
        self.block = block
        self._constants = constants.values

    def __missing__(self, key: int) -> Value:
        self[key] = value = self._constants[key]
        return value


Step = Callable[[Registers], Any]


@dataclass(eq=False)
class Edge:
    """A jump, with the registers that it sets. Threads that take it wait their turn at `rank`."""

    target: Stretch | None
    rank: Rank = ()
    destinations: Sequence[Key] = ()
    sources: Sequence[Key] = ()
    loops_back: bool = False


@dataclass
class Code:
    #: Each step with the register that takes its value.
    steps: list[tuple[Key, Step]] = field(default_factory=list)
    #: A last step that is a generator, and its operands that are not constants.
    wait: tuple[Key, Step] | None = None
    wait_operands: Sequence[Key] = ()
    #: Each edge with the threads that take it, among those that took no earlier one. None is all of them.
    exits: list[tuple[Edge, Callable[[Registers], Array] | None]] = field(default_factory=list)


class Frame:
    """A function as called from one place. GPU kernels do not recurse, so each has registers of its own."""

    def __init__(
        self, function: Function, constants: Constants, chip: Chip, rank: Rank = (), depth: int = 0
    ) -> None:
        self.function, self.constants, self.chip = function, constants, chip
        self.rank, self.depth = rank, depth
        self.suffix = f" {rank}" if rank else ""
        #: Where `ret` goes, and the register that takes its value.
        self.continuation: Stretch | None = None
        self.result: Key = None
        self._ranks, self._back_edges = rank_blocks(function)
        self._stretches: dict[str, Stretch] = {}
        self._phis: dict[str, list[tuple[Key, dict[str, Key]]]] = {}

    def operands(self, line: str) -> Operands:
        return Operands(Cursor(self.constants.module, line), self.constants, self.suffix)

    def parameters(self) -> list[tuple[Type, Key]]:
        operands = self.operands(self.function.header)
        while operands.cursor.next()[0] != "@":
            pass
        operands.cursor.expect("(")
        return [operands.typed() for _ in iter(lambda: operands.cursor.accept(")"), True)]

    def entry(self) -> Stretch:
        return self._stretch(next(iter(self.function.blocks)))

    def _stretch(self, label: str) -> Stretch:
        if label not in self._stretches:
            phis = sum(1 for _ in filter(_PHI.match, self.function.blocks[label]))
            self._stretches[label] = Stretch(self, label, phis, (*self.rank, *self._ranks[label]))
        return self._stretches[label]

    def edge(self, source: str, token: str) -> Edge:
        label = token.replace('"', "")
        target = self._stretch(label)
        if label not in self._phis:
            self._phis[label] = [self._phi(line) for line in self.function.blocks[label][: target.start]]
        loops_back = label in self._back_edges and self._ranks[source] >= self._ranks[label]
        rank = (*self.rank, *self._back_edges[label]) if loops_back else target.rank
        phis = self._phis[label]
        return Edge(target, rank, [name for name, _ in phis], [keys[source] for _, keys in phis], loops_back)

    def _phi(self, line: str) -> tuple[Key, dict[str, Key]]:
        operands = self.operands(line)
        cursor, incoming = operands.cursor, {}
        cursor.at = 3
        cursor.words()
        type = cursor.type()
        while cursor.accept("["):
            key, label = operands.value(type), cursor.next().replace('"', "")
            incoming[label if label in self.function.blocks else ""] = key
            cursor.expect("]")
            cursor.accept(",")
        return cursor.tokens[0] + self.suffix, incoming


class Stretch:
    """A basic block's lines from `start` up to its end, a call of a function, or a wait."""

    def __init__(self, frame: Frame, label: str, start: int, block_rank: Rank) -> None:
        self.frame, self.label, self.start, self._block_rank = frame, label, start, block_rank
        self.rank = (*block_rank, start)

    @functools.cached_property
    def code(self) -> Code:
        code, lines = Code(), self.frame.function.blocks[self.label]
        for index in range(self.start, len(lines)):
            try:
                self._translate(code, lines[index], index)
            except (SimulationError, LookupError, ValueError, TypeError) as error:
                # The lines before it still run, so that a fault in them is reported first.
                if not isinstance(error, SimulationError):
                    error = UnsupportedError(f"the simulator cannot read `{lines[index]}` ({error!r})")
                code.steps.append((None, _bind_model(functools.partial(_raise, error), [], lines[index])))
                break
            if code.exits:
                break
        return code

    def _translate(self, code: Code, line: str, index: int) -> None:
        operands = self.frame.operands(line)
        cursor, destination = operands.cursor, None
        if line[0] == "%":
            destination, cursor.at = cursor.peek() + operands.suffix, 2
        opcode = cursor.next()
        if opcode in COMPUTATIONS:
            code.steps.append((destination, _bind(*computation(opcode, operands))))
        elif opcode in ACCESSES:
            code.steps.append((destination, _bind_model(*ACCESSES[opcode](operands), line)))
        elif opcode in ("call", "tail", "notail", "musttail"):
            self._call(code, operands, destination, line, index)
        elif opcode == "br":
            self._branch(code, operands)
        elif opcode == "switch":
            self._switch(code, operands)
        elif opcode == "ret":
            after = self.frame.continuation
            moves = ([], []) if cursor.accept("void") else ([self.frame.result], [operands.typed()[1]])
            code.exits = [(Edge(after, after.rank if after else (), *moves), None)]
        elif opcode == "unreachable":
            raise SimulationError("a thread reached code that the compiler marked as unreachable")
        else:
            raise UnsupportedError(f"the simulator has no model of the LLVM instruction `{opcode}`")

    def _edge(self, cursor: Cursor) -> Edge:
        cursor.expect("label")
        edge = self.frame.edge(self.label, cursor.next())
        cursor.accept(",")
        return edge

    def _branch(self, code: Code, operands: Operands) -> None:
        if operands.cursor.peek() != "label":
            _, condition = operands.typed()
            code.exits.append((self._edge(operands.cursor), lambda registers: registers[condition]))
        code.exits.append((self._edge(operands.cursor), None))

    def _switch(self, code: Code, operands: Operands) -> None:
        _, subject = operands.typed()
        default = self._edge(operands.cursor)
        operands.cursor.expect("[")
        while not operands.cursor.accept("]"):
            matches = _bind(np.equal, [subject, operands.typed()[1]])
            code.exits.append((self._edge(operands.cursor), matches))
        code.exits.append((default, None))

    def _call(self, code: Code, operands: Operands, destination: Key, line: str, index: int) -> None:
        frame = self.frame
        call, keys = _read_call(operands)
        model = frame.chip.models.find(call) if call.constraints is None else _assembly(frame.chip, call)
        model = model or INTRINSICS.find(call)
        if model and not inspect.isgeneratorfunction(model):
            code.steps.append((destination, _bind_model(model, keys, line)))
            return
        after = Stretch(frame, self.label, index + 1, self._block_rank)
        if model:
            code.wait = destination, _bind_model(model, keys, line)
            code.wait_operands = [key for key in keys if type(key) is str]
            code.exits = [(Edge(after, after.rank), None)]
            return
        function = frame.constants.module.functions.get(call.name)
        if function is None:
            raise UnsupportedError(f"the simulator has no model of `{call.name}`")
        if frame.depth == _MAX_CALL_DEPTH:
            raise UnsupportedError(f"calls of `{call.name}` nest more than {_MAX_CALL_DEPTH} deep")
        callee = Frame(function, frame.constants, frame.chip, (*self._block_rank, index), frame.depth + 1)
        callee.continuation, callee.result = after, destination
        entry = callee.entry()
        code.exits = [(Edge(entry, entry.rank, [key for _, key in callee.parameters()], keys), None)]


def _read_call(operands: Operands) -> tuple[Call, list[Key]]:
    cursor = operands.cursor
    cursor.words()
    result = cursor.type()
    if cursor.peek() == "(":  # the parameters of a variadic function
        cursor.skip_brackets()
    constraints = None
    if cursor.accept("asm"):
        while cursor.peek()[0] != '"':
            cursor.next()
        name, _, constraints = (unquote(cursor.next()).decode() for _ in range(3))
    else:
        name = unquote(cursor.next()).decode()
    cursor.expect("(")
    types, keys = [], []
    constants: list[Any] = []
    while not cursor.accept(")") and not name.startswith("llvm.dbg."):
        if cursor.accept("metadata"):
            constants.append(unquote(cursor.next()).decode())
            cursor.accept(",")
            continue
        type, key = operands.typed()
        types.append(type)
        keys.append(key)
        constants.append(operands.known(key) if type.kind == "int" and type.count is None else None)
    return Call(name, result, tuple(types), tuple(constants), constraints), keys


def _assembly(chip: Chip, call: Call) -> Model:
    if chip.inline_assembly is None:
        raise UnsupportedError(f"the simulator has no model of the inline assembly `{call.name}`")
    return chip.inline_assembly(call)


def _raise(error: SimulationError, block: Block) -> None:
    raise type(error)(error.message)


def _bind(function: Callable[..., Any], keys: list[Key]) -> Step:
    if len(keys) == 1:
        (a,) = keys
        return lambda registers: function(registers[a])
    if len(keys) == 2:
        a, b = keys
        return lambda registers: function(registers[a], registers[b])
    return lambda registers: function(*[registers[key] for key in keys])


def _bind_model(model: Model, keys: list[Key], line: str) -> Step:
    def step(registers: Registers) -> Any:
        block = registers.block
        block.site = line
        return model(block, *[registers[key] for key in keys])

    return step
