"""Running a piece of inline PTX: its operands, guards and branches."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from terrazzo.ptx.constraints import split_constraints
from terrazzo.ptx.syntax import Name, Operand, Program, PTXError, Statement, elements, parse
from terrazzo.simulator import (
    Array,
    Block,
    Call,
    Model,
    Type,
    UnsupportedError,
    Waiting,
    from_bytes,
)

# These modules fill the table of definitions.
from terrazzo_nvidia.models import (  # noqa: F401
    arithmetic,
    bits,
    clusters,
    conversions,
    matrices,
    mbarriers,
    memory,
    tcgen05,
    tma,
    warps,
    wgmma,
)
from terrazzo_nvidia.models.in_flight import InFlight
from terrazzo_nvidia.models.instruction import DEFINITIONS, Instruction, as_size
from terrazzo_nvidia.models.operands import Registers, reader

_OPERAND = re.compile(r"\$(\d+)|\$\{(\d+)(?::\w+)?\}")
_UNDEFINED = np.uint64(0xCDCDCDCDCDCDCDCD)


def _name(operand: Operand) -> str:
    if not isinstance(operand, Name):
        raise ValueError(operand)
    return operand.text


class _Step:
    """A statement that is ready to run. A branch has no meaning."""

    def __init__(self, statement: Statement, labels: dict[str, int]) -> None:
        name, operands = statement.name, statement.operands
        self.guard = statement.guard and reader(statement.guard, "pred")
        self.target = labels[_name(operands[0])] if name in ("bra", "bra.uni") else None
        self.meaning, self.waits = None, False
        if self.target is not None:
            return
        instruction = Instruction(name, operands)
        self.meaning = meaning = DEFINITIONS[instruction.opcode](instruction)
        if instruction.unread:
            raise ValueError(instruction.unread)
        self.waits = inspect.isgeneratorfunction(meaning.run)
        self.results = list(map(_name, elements(operands[0]))) if meaning.has_result else []
        sources = operands[meaning.has_result :]
        self.sources = list(map(reader, sources, meaning.sources))
        if len(sources) > len(self.sources):
            raise ValueError(sources)
        if meaning.updates_result:
            self.sources.insert(0, lambda block, registers: [*map(registers.get, self.results)])

    def assign(self, registers: Registers, result: Any, threads: Array | None) -> None:
        """`threads` are those that ran the step, unless all did that run the assembly."""
        for name, value in zip(self.results, result if type(result) is list else [result], strict=False):
            if threads is not None:
                old = registers.get(name, _UNDEFINED.repeat(len(threads)))
                size = max(value[0].nbytes, old[0].nbytes)
                value = np.where(threads, as_size(value, size), as_size(old, size))
            registers[name] = value


def _compile(program: Program) -> list[_Step]:
    steps = []
    for statement in program.statements:
        try:
            steps.append(_Step(statement, program.labels))
        except (LookupError, ValueError):
            message = f"the simulator has no model of the PTX instruction `{statement.text}`"
            raise UnsupportedError(message) from None
    return steps


def _execute(steps: Sequence[_Step], block: Block, registers: Registers) -> Waiting:
    everyone = block.active
    arriving = {0: everyone}
    while arriving and (index := min(arriving)) < len(steps):
        step, here = steps[index], arriving.pop(index)
        chosen = here & step.guard(block, registers) if step.guard else here
        following = [(index + 1, here)]
        if step.target is not None:
            following = [(at, x) for at, x in ((step.target, chosen), (index + 1, here & ~chosen)) if x.any()]
        elif step.meaning and (count := np.count_nonzero(chosen)):
            block.active = chosen
            result = step.meaning.run(block, *[read(block, registers) for read in step.sources])
            if step.waits:
                result = yield from result
            step.assign(registers, result, None if count == np.count_nonzero(everyone) else chosen)
        elif step.meaning:
            for name in step.results:
                registers.setdefault(name, block.uniform(_UNDEFINED, np.uint64))
        for at, threads in following:
            arriving[at] = arriving[at] | threads if at in arriving else threads
    block.active = everyone


def _output(value: Array, type: Type) -> Array:
    if isinstance(value, InFlight):
        return InFlight(_output(value.value, type), value.tickets, value.is_due)
    if type.bits == 1:
        return as_size(value, 1) != 0
    word = as_size(value, type.stored_bytes)
    return (
        word.view(type.dtype) if type.count is None else from_bytes(word.reshape(-1, 1).view(np.uint8), type)
    )


def _arrived(values: list[Any]) -> list[Any]:
    """The values that pass through a `wgmma.wait_group`, with those that it waited for as plain arrays."""
    flying = {id(value.tickets): value for value in values if type(value) is InFlight}
    due = {key for key, value in flying.items() if value.is_due(value.tickets)}
    return [x.value if type(x) is InFlight and id(x.tickets) in due else x for x in values]


def inline_assembly(call: Call) -> Model:
    return assemble(call.name, call.constraints or "", call.result)


@functools.lru_cache(maxsize=4096)
def assemble(text: str, constraints: str, result: Type) -> Model:
    codes = split_constraints(constraints)
    # An input whose constraint is a number shares the register of that output.
    names = {str(index): f"${code if code.isdigit() else index}" for index, code in enumerate(codes)}
    inputs = [name for name, code in zip(names.values(), codes, strict=True) if code[0] != "="]
    try:
        program = parse(_OPERAND.sub(lambda match: names.get(match[1] or match[2], match[0]), text))
    except PTXError as error:
        raise UnsupportedError(f"the simulator {error}") from None
    steps = _compile(program)
    types = result.fields if result.kind == "aggregate" else (result,) * (result.kind != "void")

    settles = any(statement.name.startswith("wgmma.wait_group") for statement in program.statements)

    def outputs(block: Block, registers: Registers) -> Any:
        found = [registers.get(f"${index}") for index in range(len(types))]
        values = [
            _output(block.uniform(_UNDEFINED, np.uint64) if value is None else value, type)
            for value, type in zip(found, types, strict=True)
        ]
        values = _arrived(values) if settles else values
        return values[0] if len(values) == 1 and result.kind != "aggregate" else tuple(values)

    def run_and_wait(block: Block, *operands: Array) -> Waiting:
        registers = dict(zip(inputs, operands, strict=True))
        yield from _execute(steps, block, registers)
        return outputs(block, registers)

    def run(block: Block, *operands: Array) -> Any:
        registers = dict(zip(inputs, operands, strict=True))
        next(_execute(steps, block, registers), None)
        return outputs(block, registers)

    return run_and_wait if any(step.waits for step in steps) else run
