"""Evaluating expressions. What is known at compile time is computed by Python; the rest builds ops."""

from __future__ import annotations

import ast
import enum
import operator
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

from terrazzo import knobs
from terrazzo.frontend import host
from terrazzo.frontend.frame import Frame, assigned_names
from terrazzo.frontend.scope import Branch, Mismatch, Unusable, is_number
from terrazzo.language import core as tl
from terrazzo.language.builtins.debug import Field
from terrazzo.language.core import constexpr, tensor
from terrazzo.language.definition import is_stable
from terrazzo.language.function import MISSING, SourceFunction
from terrazzo.language.values import unwrap, wrap


def _is(lhs: Any, rhs: Any) -> bool:
    return lhs is rhs or (isinstance(lhs, tl.dtype) and lhs == rhs)


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Not: lambda value: value.__not__() if isinstance(value, tensor) else not value,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: _is,
    ast.IsNot: lambda lhs, rhs: not _is(lhs, rhs),
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}

#: An f-string's `!s`, `!r` and `!a`, as the tree spells them.
_CONVERSIONS: dict[int, Callable[[Any], Any]] = {
    -1: lambda x: x,
    ord("s"): str,
    ord("r"): repr,
    ord("a"): ascii,
}


def evaluate(frame: Frame, node: ast.expr) -> Any:
    frame.grow(node)
    match node:
        case ast.Name():
            return _name(frame, node)
        case ast.Constant():
            return constexpr(node.value)
        case ast.BinOp():
            return operate(frame, node, node.op, evaluate(frame, node.left), evaluate(frame, node.right))
        case ast.Attribute():
            return _attribute(frame, node)
        case ast.Call():
            return call(frame, node, evaluate(frame, node.func))
        case ast.Tuple() | ast.List():
            return tl.tuple(_elements(frame, node.elts))
        case ast.Subscript():
            return _subscript(frame, node)
        case ast.Slice():
            return slice(*[x and unwrap(evaluate(frame, x)) for x in (node.lower, node.upper, node.step)])
        case ast.Compare():
            return _compare(frame, node)
        case ast.UnaryOp():
            return operate(frame, node, node.op, evaluate(frame, node.operand))
        case ast.BoolOp():
            return _connect(frame, node, (evaluate(frame, x) for x in node.values), type(node.op) is ast.And)
        case ast.IfExp():
            return _conditional(frame, node)
        case ast.ListComp() | ast.GeneratorExp():
            return _comprehension(frame, node)
        case ast.JoinedStr():
            return _f_string(frame, node)
        case ast.NamedExpr():
            frame.assign(node.target, evaluate(frame, node.value))
            return _name(frame, node.target)
    raise frame.unsupported(node)


def condition(frame: Frame, node: ast.expr) -> tensor | bool:
    """The truth of `node`: a bool if it is known at compile time, else a scalar."""
    value = unwrap(evaluate(frame, node))
    frame.at(node)
    value = unwrap(value.condition) if isinstance(value, tl.condition) else value
    if not isinstance(value, tensor):
        return bool(value)
    if value.handle.type.size > 1:
        raise frame.error(node, f"a condition must be a scalar, not {value}; use tl.where, or reduce it")
    return frame.semantic.to_bool(frame.semantic.reshape(value, ()))


def _name(frame: Frame, node: ast.Name) -> Any:
    value = frame.scope.variables.get(node.id, MISSING)
    if isinstance(value, Unusable):
        raise frame.error(node, value.reason)
    return _global(frame, node) if value is MISSING else value


def _global(frame: Frame, node: ast.Name) -> Any:
    name = node.id
    value = frame.record.name(frame.function, name)
    if value is MISSING:
        assigned = name in assigned_names(frame.definition.body)
        why = " here: it must be assigned on every path that leads to this line" if assigned else ""
        raise frame.error(node, f"{name} is not defined{why}")
    trusted = frame.function.is_library or knobs.compilation.allow_non_constexpr_globals
    if trusted or _may_be_global(value):
        return wrap(value)
    if isinstance(value, FunctionType):
        remedy = "Decorate it with @jit, or with @constexpr_function if it only computes on constexprs."
    else:
        remedy = f"Define it as `{name} = tl.constexpr(...)`, or pass it as an argument."
    raise frame.error(node, f"Cannot access global variable {name} from a kernel. {remedy}")


def _attribute(frame: Frame, node: ast.Attribute) -> Any:
    owner, name = evaluate(frame, node.value), node.attr
    frame.at(node)
    if isinstance(owner, tl.tuple):
        if name in owner._fields:
            return wrap(owner[owner._fields.index(name)])
        if name == "value":
            return owner
    elif is_number(owner) and not hasattr(owner, name) and not hasattr(owner.value, name):
        # An integer argument that equals one is a constexpr, and is still used as a tensor.
        owner = frame.semantic.to_tensor(owner)
    elif isinstance(owner, constexpr) and not hasattr(owner, name):
        owner = owner.value
    return wrap(getattr(owner, name) if frame.function.is_library else frame.record.attribute(owner, name))


def _subscript(frame: Frame, node: ast.Subscript) -> Any:
    owner, index = evaluate(frame, node.value), evaluate(frame, node.slice)
    frame.at(node)
    if isinstance(owner, constexpr):
        owner = frame.semantic.to_tensor(owner) if is_number(owner) else owner.value
    if getattr(owner, "__triton_aggregate__", False):
        return frame.semantic.call(owner.__getitem__, [index])
    return wrap(owner[unwrap(index)])


def _elements(frame: Frame, nodes: Sequence[ast.expr]) -> list[Any]:
    values: list[Any] = []
    for node in nodes:
        if isinstance(node, ast.Starred):
            values += iterate(frame, node.value)
        else:
            values.append(evaluate(frame, node))
    return values


def iterate(frame: Frame, node: ast.expr, value: Any = MISSING, to_the_end: bool = True) -> Iterator[Any]:
    """The items of something that is unrolled."""
    value = evaluate(frame, node) if value is MISSING else value
    frame.at(node)
    if isinstance(value, tensor):
        raise frame.error(node, f"cannot iterate over {value}; loop over a range, or over a tuple")
    items = iter(value)
    for item in items:
        frame.grow(node, operator.length_hint(items) if to_the_end else 0)
        yield wrap(item)


def _comprehension(frame: Frame, node: ast.ListComp | ast.GeneratorExp) -> tl.tuple:
    def generate(clauses: Sequence[ast.comprehension]) -> Iterator[Any]:
        if not clauses:
            yield evaluate(frame, node.elt)
            return
        for item in iterate(frame, clauses[0].iter):
            frame.assign(clauses[0].target, item, keep_constexpr=True)
            if all(condition(frame, test) for test in clauses[0].ifs):
                yield from generate(clauses[1:])

    outer = dict(frame.scope.variables)
    items = tl.tuple(list(generate(node.generators)))
    frame.scope.variables = outer
    return items


def _f_string(frame: Frame, node: ast.JoinedStr) -> constexpr:
    fields: list[Field] = []
    for part in node.values:
        if isinstance(part, ast.FormattedValue):
            spec = unwrap(evaluate(frame, part.format_spec)) if part.format_spec else ""
            fields.append((unwrap(evaluate(frame, part.value)), _CONVERSIONS[part.conversion], spec))
        else:
            fields.append((unwrap(evaluate(frame, part)), str, ""))
    frame.at(node)
    return constexpr(host.format_fields(fields))


def operate(frame: Frame, node: ast.expr | ast.stmt, op: ast.AST, *operands: Any) -> Any:
    frame.at(node)
    return wrap(_OPERATORS[type(op)](*map(unwrap, operands)))


def _compare(frame: Frame, node: ast.Compare) -> Any:
    def comparisons() -> Iterator[Any]:
        lhs = evaluate(frame, node.left)
        for op, comparator in zip(node.ops, node.comparators, strict=True):
            rhs = evaluate(frame, comparator)
            yield operate(frame, node, op, lhs, rhs)
            lhs = rhs

    return _connect(frame, node, comparisons(), is_and=True)


def _connect(frame: Frame, node: ast.expr, operands: Iterator[Any], is_and: bool) -> Any:
    """A constexpr short-circuits as in Python. Tensors are all evaluated, and combine by element."""
    combined, connect = None, frame.semantic.logical_and if is_and else frame.semantic.logical_or
    for operand in operands:
        frame.at(node)
        if not isinstance(operand, tensor):
            if bool(operand) != is_and:
                return operand
        elif combined is None:
            combined = operand
        else:
            combined = connect(combined, operand)
    return operand if combined is None else combined


def _conditional(frame: Frame, node: ast.IfExp) -> Any:
    test = condition(frame, node.test)
    if isinstance(test, bool):
        return evaluate(frame, node.body if test else node.orelse)
    branch, outer, values = Branch(frame.semantic, test), frame.scope, []
    for block, side in zip(branch.blocks, (node.body, node.orelse), strict=True):
        frame.scope = outer.fork()
        with frame.builder.inside(block):
            values.append(evaluate(frame, side))
    frame.scope = outer
    frame.at(node)
    try:
        result = branch.join(*values)
    except Mismatch as mismatch:
        message = f"Ternary expression with dynamic condition has inconsistent types {mismatch}"
        raise frame.error(node, message) from None
    branch.close()
    return frame.materialise(result)


def call(frame: Frame, node: ast.Call, callee: Any) -> Any:
    callee, args = unwrap(callee), _elements(frame, node.args)
    kwargs: dict[str, Any] = {}
    for keyword in node.keywords:
        value = evaluate(frame, keyword.value)
        kwargs.update({keyword.arg: value} if keyword.arg else unwrap(value))
    span = frame.at(node)
    if callee is breakpoint:
        if not frame.semantic.interpreting:
            raise frame.error(node, "breakpoint() works only in the interpreter; set TERRAZZO_INTERPRET=1")
        usable = {name: x for name, x in frame.scope.variables.items() if not isinstance(x, Unusable)}
        host.emit_breakpoint(frame.builder, span, usable, frame.function.__globals__)
        return constexpr(None)
    return frame.semantic.call(callee, args, kwargs)


def _may_be_global(value: Any) -> bool:
    """Plain data is refused: a kernel would keep the value that it had when the kernel was compiled."""
    kinds = (ModuleType, type, SourceFunction, tl.base_value, tl.base_type, enum.Enum)
    return isinstance(value, kinds) or tl.is_builtin(value) or (callable(value) and is_stable(value))
