"""Which of the accesses through a `window` a copy engine can make. The others stay as they are."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from terrazzo import passes
from terrazzo.codegen.simt.alignment import analyse_scalars
from terrazzo.codegen.simt.boxes import forms
from terrazzo.codegen.simt.boxes.walks import find_windows, unclamped
from terrazzo.codegen.simt.hardware import Hardware
from terrazzo.codegen.simt.origins import Origins
from terrazzo.codegen.simt.padding import padded
from terrazzo.ir import Block, Builder, Expr, Function, Op, Type, Value, constant_of, ops
from terrazzo.ir.types import Kind, i32, i64
from terrazzo.passes import ACCESSES, Copier, copy_function

#: What a tensor's address, its strides and the start of a box's rows are multiples of, in bytes.
ALIGNMENT = 16
_SMALLEST_BYTES = 128


class _Tensor(NamedTuple):
    #: The operands of its `tensor_map`.
    fields: tuple[Value, ...]
    tile: Type

    @staticmethod
    def of(window: Op) -> _Tensor:
        pointee, shape = window.result.dtype.pointee, window.result.shape
        assert pointee is not None
        return _Tensor(window.operands[1 : -len(shape)], Type(pointee, shape))


def is_argument(function: Function, fields: Sequence[Value]) -> bool:
    """Whether these are the fields of a descriptor that was made on the host."""
    (base, pads, *rest), args = fields, function.body.args
    first = args.index(base) if base in args else None
    if first is None or not function.parameters[first].name.endswith(".base"):
        return False
    if function.parameters[first].divisibility < ALIGNMENT:
        return False
    return rest[:-1] == args[first + 1 : first + len(rest)] and args[first + len(rest) + 1 :][:1] == [pads]


@dataclass
class _Uses:
    accesses: list[Op] = field(default_factory=list)
    #: The ops before which the tensor's map is made: accesses, or loops around them.
    sites: set[Op] = field(default_factory=set)
    varies_in_loop: bool = False


def use_boxes(function: Function, hardware: Hardware) -> Function:
    """Leaves no `window`."""
    if hardware.producer_warps:
        function = find_windows(function)
    if not any(op.kind is forms.window for op in function.body.walk()):
        return function
    if not hardware.copies_boxes:
        return passes.rewrite(function, {forms.window: lambda _, op: op.operands[0]})
    function = passes.hoist_invariants(passes.remove_dead_code(function))
    choice = _Choice(function)
    return passes.remove_dead_code(copy_function(function, lambda b: _Rewriter(b, function, choice)))


class _Choice:
    def __init__(self, function: Function) -> None:
        self._function, self._origins = function, Origins(function)
        self._facts = analyse_scalars(function)
        self._uses: dict[_Tensor, _Uses] = defaultdict(_Uses)
        self._visit(function.body, [], {})
        self._accesses = [op for op in function.body.walk() if op.kind in ACCESSES]
        self.chosen = {tensor: uses for tensor, uses in self._uses.items() if self._suits(tensor, uses)}
        while mixed := [tensor for tensor, uses in self.chosen.items() if self._meets_threads(uses)]:
            self.chosen = {tensor: uses for tensor, uses in self.chosen.items() if tensor not in mixed}

    def _visit(self, block: Block, around: list[Op], levels: dict[Value, int]) -> None:
        """`levels` has the number of ops around each value."""
        levels.update(dict.fromkeys(block.args, len(around)))
        for op in block.ops:
            levels.update(dict.fromkeys(op.results, len(around)))
            for region in op.regions:
                self._visit(region, [*around, op], levels)
            if op.kind in ACCESSES and (window := op.operands[0].defined_by(forms.window)):
                tensor = _Tensor.of(window)
                uses, level = self._uses[tensor], max(levels[value] for value in tensor.fields)
                loops, invariant = (
                    [x for x in xs if x.kind is not ops.if_] for xs in (around, around[level:])
                )
                uses.accesses.append(op)
                uses.sites.add(invariant[0] if invariant else op)
                uses.varies_in_loop |= bool(loops) and not invariant

    def _suits(self, tensor: _Tensor, uses: _Uses) -> bool:
        (base, pads, *rest), tile = tensor.fields, tensor.tile
        (sizes, strides), unit = forms.halves(rest), tile.dtype.bytes
        if tile.shape != padded(tile.shape) or tile.size * unit < _SMALLEST_BYTES or uses.varies_in_loop:
            return False
        if tile.shape[-1] * unit < ALIGNMENT or not all(map(self._has_fit_corner, uses.accesses)):
            return False
        if is_argument(self._function, tensor.fields):
            return True
        if constant_of(strides[-1]) != 1 or (tile.dtype.kind is Kind.FLOAT8 and constant_of(pads) != 0):
            return False
        # Where a size is negative the tensor is empty, and its strides make no difference.
        known = {unclamped(size, forms.FAR) for size in sizes}
        fit = (self._is_aligned(x, unit) and self._is_never_negative(x, known) for x in strides[:-1])
        return self._is_aligned(base, 1) and all(fit)

    def _is_aligned(self, value: Value, unit: int) -> bool:
        return self._facts[value].divisor * unit >= ALIGNMENT

    def _is_never_negative(self, value: Value, known: set[Value]) -> bool:
        if value in known or self._facts[value].natural:
            return True
        if (op := value.op) is None or op.kind not in (ops.cast, ops.hint, ops.mul, ops.add):
            return False
        return all(self._is_never_negative(x, known) for x in op.operands)

    def _has_fit_corner(self, access: Op) -> bool:
        """A box that is stored must not straddle the start of an axis."""
        pointers = access.operands[0]
        assert pointers.op is not None
        corner = pointers.op.operands[-len(pointers.shape) :]
        known = zip(map(self._facts.__getitem__, corner), pointers.shape, strict=True)
        fits = access.kind is ops.load or all(x.natural or x.divisor >= size for x, size in known)
        return fits and self._is_aligned(corner[-1], access.operands[1].dtype.bytes)

    def _meets_threads(self, uses: _Uses) -> bool:
        """Whether threads access the same tensor, in an order that would need fences to keep."""
        boxes = {access for each in self.chosen.values() for access in each.accesses}
        return any(other not in boxes for access in uses.accesses for other in self.rivals(access))

    def rivals(self, access: Op) -> list[Op]:
        """The other accesses through the same argument or loaded pointer, where one of the two writes."""
        own = self._origins.roots(access.operands[0])
        others = (op for op in self._accesses if op is not access and (op.kind.writes or access.kind.writes))
        return [op for op in others if own & self._origins.roots(op.operands[0])]


class _Rewriter(Copier):
    def __init__(self, builder: Builder, function: Function, choice: _Choice) -> None:
        super().__init__(builder)
        self._function, self._choice = function, choice
        self._tensors = {access: tensor for tensor, uses in choice.chosen.items() for access in uses.accesses}
        #: For each block around the op being copied, the maps that were made in it.
        self._scopes: list[dict[_Tensor, Value]] = []

    def inline(self, block: Block, args: Sequence[Value]) -> list[Value]:
        self._scopes.append({})
        if block is self._function.body:
            self.copies.update(zip(block.args, args, strict=True))
            for tensor in self._choice.chosen:
                if is_argument(self._function, tensor.fields):
                    self._map(tensor)
        results = super().inline(block, args)
        self._scopes.pop()
        return results

    def copy_op(self, op: Op) -> Sequence[Value]:
        for tensor, uses in self._choice.chosen.items():
            if op in uses.sites:
                self._map(tensor)
        if op.kind is forms.window:
            return self.lookup(op.operands[:1])
        if op in self._tensors:
            return self._access(op, self._tensors[op])
        if not (self._tensors and _orders_program(op)):
            return super().copy_op(op)
        # One thread makes an atomic, and perhaps another the boxes.
        around = [] if op.kind is ops.barrier else [ops.barrier]
        for kind in (forms.flush, *around):
            self.b.create(kind, ())
        results = super().copy_op(op)
        for kind in (*around, forms.flush):
            self.b.create(kind, ())
        return results

    def _map(self, tensor: _Tensor) -> Value:
        for scope in self._scopes:
            if tensor in scope:
                return scope[tensor]
        fields = [*self.lookup(tensor.fields[:-1]), self.b.const(1, i64)]
        made = self.b.emit(forms.tensor_map, *fields, block=tensor.tile.shape)
        return self._scopes[-1].setdefault(tensor, made)

    def _access(self, op: Op, tensor: _Tensor) -> Sequence[Value]:
        b, window, rank = self.b, op.operands[0].op, len(tensor.tile.shape)
        assert window is not None
        corner = [_narrowed(b, value) for value in self.lookup(window.operands[-rank:])]
        if not is_argument(self._function, tensor.fields):
            # A map cannot be empty, so it is given one element, which no box then reaches.
            sizes = [Expr(b, size) for size in self.lookup(tensor.fields[2:][:rank])]
            corner[0] = (functools.reduce(Expr.minimum, sizes) > 0).where(corner[0], forms.FAR).value
        if op.kind is ops.load:
            return [b.emit(forms.load_box, self._map(tensor), *corner, tile=tensor.tile)]
        (value,) = self.lookup(op.operands[1:2])
        attrs = {"update": op.attrs.get("update", ""), "completes": bool(self._choice.rivals(op))}
        b.create(forms.store_box, [self._map(tensor), value, *corner], **attrs)
        return [value][: len(op.results)]  # a descriptor's atomic gives the kernel no result


def _orders_program(op: Op) -> bool:
    """Whether `op` orders the accesses of all the program's threads, or may."""
    if op.kind is ops.atomic_rmw or op.kind is ops.atomic_cas:
        return op.result.type.size == 1 and op.attrs["ordering"] != "relaxed"
    return op.kind is ops.barrier


def _narrowed(b: Builder, coordinate: Value) -> Value:
    if (cast := coordinate.defined_by(ops.cast)) and cast.operands[0].dtype is i32:
        return cast.operands[0]
    return Expr(b, coordinate).maximum(-forms.FAR).minimum(forms.FAR).cast(i32).value
