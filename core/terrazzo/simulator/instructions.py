"""The instructions that only compute. Each reader returns a function of arrays, and its operands' keys."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from terrazzo.simulator import arithmetic, values
from terrazzo.simulator.operands import Key, Operands
from terrazzo.simulator.values import Array, Value

Computation = tuple[Callable[..., Any], list[Key]]


def computation(opcode: str, operands: Operands) -> Computation:
    flags = operands.cursor.words()
    if opcode == "getelementptr":
        return _element_pointer(operands)
    type, first = operands.typed()
    if opcode in arithmetic.BINARY:
        if operands.cursor.tokens[operands.cursor.at] == f"i{type.bits}":  # a constant expression repeats it
            operands.cursor.next()
        return arithmetic.binary(opcode, type), [first, operands.value(type)]
    if opcode in arithmetic.CASTS:
        operands.cursor.expect("to")
        return arithmetic.cast(opcode, type, operands.cursor.type()), [first]
    if opcode == "icmp":
        return arithmetic.compare_integers(flags[-1], type), [first, operands.value(type)]
    if opcode == "fcmp":
        return arithmetic.compare_floats(flags[-1]), [first, operands.value(type)]
    return _READERS[opcode](operands, first)


def _element_pointer(operands: Operands) -> Computation:
    cursor = operands.cursor
    element = cursor.type()
    cursor.expect(",")
    type, base = operands.typed()
    offset, terms, keys, outermost = 0, [], [base], True
    while cursor.peek()[:1] in ("i", "<"):
        index_type, key = operands.typed()
        known: Any = operands.known(key) if index_type.count is None else None
        if not outermost and len(set(element.fields)) > 1:
            offset, element = offset + element.offsets[known], element.fields[known]
            continue
        if not outermost:
            element = element.fields[0] if element.fields else values.integer(8)
        outermost = False
        if known is None:
            terms.append((arithmetic.sign_extender(index_type), type.dtype.type(element.size)))
            keys.append(key)
        else:
            offset += (known - (known >> index_type.bits - 1 << index_type.bits)) * element.size
    dtype = type.dtype
    constant = np.array(offset % (1 << type.bits), dtype)

    def advance(pointer: Array, *indices: Array) -> Array:
        for (extend, scale), index in zip(terms, indices, strict=True):
            step = extend(index).astype(dtype) * scale
            pointer = pointer + step if pointer.ndim == step.ndim else (pointer.T + step.T).T
        return pointer + constant if offset else pointer

    return advance, keys


def _extract_element(operands: Operands, vector: Key) -> Computation:
    _, index = operands.typed()
    if (known := operands.known(index)) is not None:
        return lambda x: x[:, known % x.shape[1]], [vector]
    return lambda x, at: x[np.arange(len(x)), at % x.shape[1]], [vector, index]


def _insert_element(operands: Operands, vector: Key) -> Computation:
    (_, element), (_, index) = operands.typed(), operands.typed()
    known = operands.known(index)

    def insert(x: Array, new: Array, at: Array) -> Array:
        if known is None:
            return np.where(np.arange(x.shape[1]) == at[:, None], new[:, None], x)
        x = x.copy()
        x[:, known % x.shape[1]] = new
        return x

    return insert, [vector, element, index]


def _shuffle_vector(operands: Operands, first: Key) -> Computation:
    (type, second), (_, mask) = operands.typed(), operands.typed()
    count = type.count or 1
    picks = np.array([pick if pick < 2 * count else 0 for pick in operands.known(mask)])
    if picks.max() < count:
        return lambda x: x.take(picks, axis=1), [first]
    return lambda x, y: np.concatenate((x, y), axis=1).take(picks, axis=1), [first, second]


def _path(operands: Operands) -> list[int]:
    path = []
    while operands.cursor.peek().isdigit():
        path.append(int(operands.cursor.next()))
        operands.cursor.accept(",")
    return path


def _extract_value(operands: Operands, whole: Key) -> Computation:
    path = _path(operands)

    def extract(value: Value) -> Value:
        for index in path:
            value = value[index]
        return value

    return extract, [whole]


def _insert_value(operands: Operands, whole: Key) -> Computation:
    _, part = operands.typed()
    path = _path(operands)

    def insert(value: Value, new: Value, depth: int = 0) -> Value:
        if depth == len(path):
            return new
        index = path[depth]
        return (*value[:index], insert(value[index], new, depth + 1), *value[index + 1 :])

    return insert, [whole, part]


_READERS: dict[str, Callable[[Operands, Key], Computation]] = {
    "fneg": lambda operands, x: (np.negative, [x]),
    "freeze": lambda operands, x: (lambda value: value, [x]),
    "select": lambda operands, condition: (
        values.choose,
        [condition, operands.typed()[1], operands.typed()[1]],
    ),
    "extractelement": _extract_element,
    "insertelement": _insert_element,
    "shufflevector": _shuffle_vector,
    "extractvalue": _extract_value,
    "insertvalue": _insert_value,
}
COMPUTATIONS = {"getelementptr", "icmp", "fcmp", *arithmetic.BINARY, *arithmetic.CASTS, *_READERS}
