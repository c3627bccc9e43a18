"""What the front end knows at one point of a function, and how two paths through it are joined.

IR regions have one exit, so `return`, `break` and `continue` become flags. The statements after a jump
that may have been taken are compiled under the condition that it was not.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Container
from typing import TYPE_CHECKING, Any

from terrazzo.ir import Block, Value, constant_of, ops
from terrazzo.language.core import constexpr, tensor
from terrazzo.language.values import composite, type_of, unwrap

if TYPE_CHECKING:
    from terrazzo.frontend.semantic import Semantic

#: Stands for a variable or a result that one path does not have.
ABSENT: Any = object()


class Jump(enum.Enum):
    RETURN = enum.auto()
    BREAK = enum.auto()
    CONTINUE = enum.auto()


@dataclasses.dataclass(frozen=True)
class Unusable:
    """Bound to a name that has no one type here. It is an error only to read it."""

    reason: str


class Mismatch(TypeError):
    """Two values that meet after a branch, or across iterations, are not of one type."""

    def __init__(self, first: Any, second: Any) -> None:
        self.first, self.second = type_of(first), type_of(second)
        super().__init__(f"{self.first} and {self.second}")


@dataclasses.dataclass
class Scope:
    variables: dict[str, Any]
    #: The jumps that may have been taken, each with True or the flag that says so.
    jumps: dict[Jump, Any] = dataclasses.field(default_factory=dict)
    #: Whether some path gets here without having jumped.
    live: bool = True
    result: Any = ABSENT

    def fork(self) -> Scope:
        return Scope(dict(self.variables))

    def land(self, jump: Jump) -> None:
        """Paths that took this jump carry on from here."""
        if self.jumps.pop(jump, None) is not None:
            self.live = True

    @property
    def has_returned(self) -> bool:
        return not self.live and set(self.jumps) == {Jump.RETURN}


def is_number(value: Any) -> bool:
    return isinstance(value, constexpr) and isinstance(value.value, int | float)


def map_tensors(value: Any, function: Callable[[tensor], tensor]) -> Any:
    if isinstance(value, composite):
        return value._with_parts([map_tensors(part, function) for part in value._parts()])
    return function(value) if isinstance(value, tensor) else value


def zip_values(first: Any, second: Any, function: Callable[[Any, Any], Any]) -> Any:
    """Walk two values of one structure, and combine each pair of leaves that are not the same."""
    if first is second:
        return first
    if isinstance(first, composite) and type(first) is type(second):
        if len(first._parts()) != len(second._parts()):
            raise Mismatch(first, second)
        pairs = zip(first._parts(), second._parts(), strict=True)
        return first._with_parts([zip_values(one, other, function) for one, other in pairs])
    if isinstance(first, tensor) or isinstance(second, tensor) or type_of(first) != type_of(second):
        return function(first, second)
    return first


def same_type(semantic: Semantic, first: Any, second: Any) -> tuple[tensor, tensor]:
    """Two leaves as tensors of one type. A constexpr number adapts to a tensor, as in arithmetic."""
    if is_number(first) or is_number(second):
        tensors = [value for value in (first, second) if not is_number(value)]
        if all(isinstance(value, tensor) and not value.dtype.is_ptr() for value in tensors):
            type = semantic.result_type([unwrap(first), unwrap(second)])
            if not all(type.holds(x.value) for x in (first, second) if is_number(x)):
                raise Mismatch(first, second)
            shape = tensors[0].handle.shape if tensors else ()
            first, second = (
                semantic.constant(x.value, type, shape) if is_number(x) else x for x in (first, second)
            )
    if not (isinstance(first, tensor) and isinstance(second, tensor)):
        raise Mismatch(first, second)
    if first.dtype != second.dtype or first.handle.shape != second.handle.shape:
        raise Mismatch(first, second)
    return first, second


def placeholder(semantic: Semantic, like: tensor) -> Value:
    """What a path yields for a value that is never read after that path."""
    return semantic.constant(0, like.dtype, like.handle.shape).handle


class Branch:
    """An `if` op under construction. Fill its two `blocks`, `join` what leaves them, and `close` it."""

    def __init__(self, semantic: Semantic, condition: tensor) -> None:
        self.semantic = semantic
        self.condition = condition
        self.blocks = (Block(), Block())
        self._results: list[tensor] = []

    def _result(self, like: tensor, if_true: Value, if_false: Value) -> tensor:
        """A tensor whose handle `close` replaces with a result of the op."""
        self.blocks[0].results.append(if_true)
        self.blocks[1].results.append(if_false)
        self._results.append(tensor(like.handle, like.dtype))
        return self._results[-1]

    def _join_leaves(self, if_true: Any, if_false: Any) -> tensor:
        if_true, if_false = same_type(self.semantic, if_true, if_false)
        if if_true.handle is if_false.handle:
            return if_true
        return self._result(if_true, if_true.handle, if_false.handle)

    def join(self, if_true: Any, if_false: Any) -> Any:
        """The value after the branch. One of the two may be ABSENT. Raises Mismatch."""
        if if_false is ABSENT:
            return map_tensors(if_true, lambda x: self._result(x, x.handle, placeholder(self.semantic, x)))
        if if_true is ABSENT:
            return map_tensors(if_false, lambda x: self._result(x, placeholder(self.semantic, x), x.handle))
        return zip_values(if_true, if_false, self._join_leaves)

    def join_flags(self, if_true: Any, if_false: Any) -> Any:
        if isinstance(if_true, bool) and isinstance(if_false, bool):
            return if_true if if_true == if_false else self.condition if if_true else ~self.condition
        return self._join_leaves(*map(self.semantic.to_tensor, (if_true, if_false)))

    def join_variables(
        self, before: Scope, sides: tuple[Scope, Scope], needed: Container[str] | None
    ) -> dict[str, Any]:
        """`needed` holds the only names that can be read after a `break` or `continue`, if that is known."""
        first, second = ({} if side.has_returned else side.variables for side in sides)
        live = any(side.live for side in sides)
        joined = {name: value for name, value in first.items() if value is second.get(name)}
        for name in [name for name in first | second if name not in joined]:
            pair = first.get(name, ABSENT), second.get(name, ABSENT)
            present = [value for value in pair if value is not ABSENT]
            if any(value is ABSENT and side.live for value, side in zip(pair, sides, strict=True)):
                continue
            if all(value is before.variables.get(name) for value in present):
                joined[name] = present[0]
            elif unusable := [value for value in present if isinstance(value, Unusable)]:
                joined[name] = unusable[0]
            elif live or needed is None or name in needed:
                joined[name] = self._join_variable(name, pair, all(side.live for side in sides))
        return joined

    def _join_variable(self, name: str, pair: tuple[Any, Any], both_live: bool) -> Any:
        try:
            return self.join(*pair)
        except Mismatch as mismatch:
            reason = (
                f"Mismatched type for {name} between the branches of an `if` on a run-time condition: "
                f"{mismatch}. Give it one type and shape in both, or use two names."
            )
            if both_live and all(isinstance(value, tensor) for value in pair):
                raise TypeError(reason) from None
            return Unusable(reason)

    def close(self) -> None:
        builder, (first, second) = self.semantic.builder, self.blocks
        known = constant_of(self.condition.handle)
        if known is not None:
            taken = first if known else second
            builder.block.ops += taken.ops
            values = taken.results
        elif first.ops or second.ops or any(value.shape for value in first.results):
            values = list(builder.create(ops.if_, [self.condition.handle], self.blocks))
        else:
            pairs = zip(first.results, second.results, strict=True)
            values = [builder.emit(ops.select, self.condition.handle, *pair) for pair in pairs]
        for result, value in zip(self._results, values, strict=True):
            result.handle = value
