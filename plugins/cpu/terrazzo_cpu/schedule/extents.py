"""Let a step skip the rows and columns of its tile that no store will write.

The bounds of a store's mask travel backwards from its value: through arithmetic, through a product to the
rows of its left operand and the columns of its right, and round loops. Beyond them a buffer holds rubbish,
from which a step may compute more rubbish. So addresses, masks and whatever is printed or asserted are
wanted whole.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from terrazzo.ir import Function, Op, Value, flows, ops
from terrazzo.passes import Bound, MaskBounds, source_axes

from terrazzo_cpu.own_ops import DOTS, WRITES, transposed_words
from terrazzo_cpu.schedule.steps import PANEL_COLUMNS, Dot, Extent, Nest, Schedule, Step, Transpose, Wanted

_MOST_BOUNDS = 2
_Use = tuple[Value, Wanted]


class Extents:
    """How much of each tile is wanted, in a function that has a product. Other tiles are seldom padded."""

    def __init__(self, function: Function) -> None:
        self._wanted: dict[Value, Wanted] = {}
        self._positions: dict[Value, int] = {}
        self._sources: dict[Value, list[Value]] = {}
        every = list(function.body.walk())
        if not any(op.kind in DOTS for op in every):
            return
        for position, op in enumerate(every):
            defined = (*op.results, *(arg for region in op.regions for arg in region.args))
            self._positions.update(dict.fromkeys(defined, position))
            self._sources.update(flows(op) if op.kind in ops.CONTROL else ())
        uses = [use for op in every if _is_root(op) for use in _uses_of_root(op)]
        while uses:
            value, wanted = uses.pop()
            uses += self._want(value, wanted)

    def _want(self, value: Value, wanted: Wanted) -> Iterable[_Use]:
        """Returns what is wanted of other values in turn, if this is more than before."""
        usable = tuple(extent if extent and self._precede(extent, value) else None for extent in wanted)
        before = self._wanted.get(value)
        self._wanted[value] = wanted = usable if before is None else join_wanted([before, usable])
        if wanted == before:
            return ()
        if value in self._sources:
            return [(source, wanted) for source in self._sources[value]]
        return _uses(value.op, wanted) if value.op else ()

    def _precede(self, bounds: Iterable[Bound], value: Value) -> bool:
        scalars = (scalar for bound in bounds for scalar in (bound.stop, bound.guard) if scalar)
        return all(self._positions.get(scalar, -1) < self._positions[value] for scalar in scalars)

    def bounds_rows(self, matrix: Value) -> bool:
        return bool(self._wanted.get(matrix, _whole(matrix))[-2])

    def apply(self, schedule: Schedule) -> None:
        for step in schedule.leaves() if self._wanted else ():
            if tiles := _tiles_of(step):
                step.wanted = join_wanted(self._wanted.get(tile) or _whole(tile) for tile in tiles)
                bounds = (bound for extent in step.wanted for bound in extent or ())
                step.scalars.update(
                    scalar for bound in bounds for scalar in (bound.stop, bound.guard) if scalar
                )


def _tiles_of(step: Step) -> list[Value]:
    """The tiles that a step must go through for as far as they are wanted. None if it must go all the way."""
    if isinstance(step, Dot):
        return [step.op.result]
    if isinstance(step, Transpose):
        return [step.output.value]
    if not isinstance(step, Nest) or any(load.attrs["volatile"] for load in step.loads):
        return []
    if any(action.op.kind not in (ops.store, ops.reduce, ops.scan) for action in step.actions):
        return []
    inputs = (action.inputs[action.op.kind is ops.store] for action in step.actions)
    return [*inputs, *(output.value for output in step.outputs)]


def _whole(value: Value) -> Wanted:
    return (None,) * len(value.shape)


def join_wanted(several: Iterable[Wanted]) -> Wanted:
    """It is empty, which says nothing, if one of them is."""
    return tuple(map(_join_extents, zip(*several, strict=False)))


def _join_extents(extents: tuple[Extent, ...]) -> Extent:
    bounds = tuple(dict.fromkeys(bound for extent in extents for bound in extent or ()))
    return bounds if None not in extents and len(bounds) <= _MOST_BOUNDS else None


def _is_root(op: Op) -> bool:
    """Whether `op` needs its operands whatever is wanted of its results."""
    makes_scalar = op.kind not in ops.CONTROL and not all(result.shape for result in op.results)
    return op.kind.reads or op.kind.writes or makes_scalar


def _uses_of_root(op: Op) -> Iterator[_Use]:
    for position, operand in enumerate(op.operands):
        if operand.shape:
            bounds = MaskBounds.of(op.operands[2]).bounds if op.kind in WRITES and position == 1 else []
            first = {bound.axis: (bound._replace(axis=-1),) for bound in reversed(bounds)}
            yield operand, tuple(map(first.get, range(len(operand.shape))))


def _uses(op: Op, wanted: Wanted) -> list[_Use]:
    """What `op` uses of its operands, to make this much of a result."""
    kind, operands = op.kind, op.operands
    if kind in DOTS:
        *batch, rows, columns = wanted
        panels = columns and tuple(bound._replace(axis=PANEL_COLUMNS) for bound in columns)
        return list(zip(operands, [(*batch, rows, None), (*batch, None, panels), wanted], strict=True))
    if kind is transposed_words:
        return [(operands[0], (wanted[1], None))]
    if kind in (ops.reduce, ops.scan, ops.slice_):
        axis = op.attrs["axis"]
        return [
            (each, (*wanted[:axis], None, *wanted[axis + (kind is not ops.reduce) :])) for each in operands
        ]
    if (axes := source_axes(op)) is not None:
        sizes = operands[0].shape
        return [
            (operands[0], tuple(wanted[k] if size > 1 else None for k, size in zip(axes, sizes, strict=True)))
        ]
    return [] if _is_root(op) else [(each, wanted if kind.elementwise else _whole(each)) for each in operands]
