"""Writes a function of primitives as Python, for the stand-in device of `machine.py`.

No name or string of the user's reaches the code: variables are numbered, and so are prints and assertions.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from terrazzo.ir import Block, Function, Op, Value, ops
from terrazzo.plugin import DebugSites, Metadata

#: Formats of an op's operands, its attributes, and `type`, which is its result's element type.
#: To do another op on the device, add it here: the core then leaves it as it is.
EXPRESSIONS = {
    ops.const: "constant({value!r}, '{type}')",
    ops.add: "{0} + {1}",
    ops.sub: "{0} - {1}",
    ops.mul: "{0} * {1}",
    ops.div: "divide({0}, {1})",
    ops.rem: "np.fmod({0}, {1})",
    ops.and_: "{0} & {1}",
    ops.or_: "{0} | {1}",
    ops.xor: "{0} ^ {1}",
    ops.shl: "{0} << {1}",
    ops.shr: "{0} >> {1}",
    ops.eq: "{0} == {1}",
    ops.lt: "{0} < {1}",
    ops.select: "np.where({0}, {1}, {2})",
    ops.cast: "{0}.astype(numpy_type('{type}'))",
    ops.bitcast: "{0}.view(numpy_type('{type}'))",
    ops.iota: "np.arange({size}, dtype=np.int32)",
    ops.broadcast: "np.broadcast_to({0}, {shape})",
    ops.reshape: "np.reshape({0}, {shape})",
    ops.gather: "gather({0}, {1}, {axis})",
    ops.addptr: "{0} + {1}.astype(np.uint64) * np.uint64({type.pointee.bytes})",
    ops.load: "load({0}, {1}, {2})",
    ops.store: "store({0}, {1}, {2})",
    ops.atomic_cas: "compare_and_swap({0}, {1}, {2}, {3})",
    ops.barrier: "pass",
    ops.program_id: "np.int32(program_id[{axis}])",
    ops.num_programs: "np.int32(grid[{axis}])",
}


def emit(function: Function, metadata: Metadata) -> str:
    emitter = _Emitter(DebugSites(metadata))
    header = f"def run_program(program_id, grid, sites, {emitter.names(function.body.args)}):"
    return "\n".join([header, *emitter.block(function.body), ""])


class _Emitter:
    def __init__(self, sites: DebugSites) -> None:
        self._sites = sites
        self._numbers: dict[Value, int] = {}

    def name(self, value: Value) -> str:
        return f"v{self._numbers.setdefault(value, len(self._numbers))}"

    def names(self, values: Sequence[Value]) -> str:
        return ", ".join(map(self.name, values))

    def assign(self, targets: Sequence[Value], sources: Sequence[Value]) -> str:
        return f"{self.names(targets)} = {self.names(sources)}" if targets else "pass"

    def block(self, block: Block, last: str = "pass") -> Iterator[str]:
        """The lines of a block, indented."""
        for op in block.ops:
            yield from (f"    {line}" for line in self.op(op))
        yield f"    {last}"

    def op(self, op: Op) -> Iterator[str]:
        operands = list(map(self.name, op.operands))
        if op.kind is ops.if_:
            for header, region in zip((f"if {operands[0]}:", "else:"), op.regions, strict=True):
                yield header
                yield from self.block(region, self.assign(op.results, region.results))
        elif op.kind is ops.while_:
            condition, body = op.regions
            yield self.assign(op.results, op.operands)
            yield "while True:"
            yield f"    {self.assign([*condition.args, *body.args], op.results * 2)}"
            yield from self.block(condition, f"if not {self.name(condition.results[0])}: break")
            yield from self.block(body, self.assign(op.results, body.results))
        elif op.kind is ops.print_:
            tiles = ", ".join(f"{operand}.tobytes()" for operand in operands)
            yield f"sites.print({self._sites.add(op)}, program_id, [{tiles}])"
        elif op.kind is ops.assert_:
            yield f"if not {operands[0]}.all(): raise sites.failure({self._sites.add(op)}, program_id)"
        elif op.results:
            code = EXPRESSIONS[op.kind].format(*operands, **op.attrs, type=op.result.dtype)
            yield f"{self.name(op.result)} = {code}"
        else:
            yield EXPRESSIONS[op.kind].format(*operands, **op.attrs)
