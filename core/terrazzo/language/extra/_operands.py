"""Checks the arguments of a `libdevice` function against its signature, a letter for each.

The arguments under a capital letter are converted to one type, that of the widest tile among them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import terrazzo.language as tl

if TYPE_CHECKING:
    from terrazzo.frontend import Semantic


class _Rule(NamedTuple):
    description: str
    accepted: tuple[tl.dtype, ...]
    #: What a Python number becomes, and a tile that is narrower.
    default: tl.dtype


_HALVES = (tl.float16, tl.bfloat16)
_WORDS = (tl.int8, tl.uint8, tl.int16, tl.uint16, tl.int32, tl.uint32)
_INTEGERS = (*_WORDS, tl.int64, tl.uint64)

#: Accepted types go from narrow to wide.
_RULES = {
    "F": _Rule("a float", (*_HALVES, tl.float32, tl.float64), tl.float32),
    "W": _Rule("a float32 or float64", (tl.float32, tl.float64), tl.float32),
    "N": _Rule("an integer", _INTEGERS, tl.int32),
    "I": _Rule("a 32-bit integer", _WORDS, tl.int32),
    "f": _Rule("a float32", (*_HALVES, tl.float32), tl.float32),
    "d": _Rule("a float64", (*_HALVES, tl.float32, tl.float64), tl.float64),
    "i": _Rule("a 32-bit integer", _WORDS, tl.int32),
    "u": _Rule("a 32-bit integer", _WORDS, tl.uint32),
    "l": _Rule("an integer", _INTEGERS, tl.int64),
    "q": _Rule("an integer", _INTEGERS, tl.uint64),
}


def mismatch(signature: str, args: Sequence[Any]) -> str | None:
    """What is wrong with the first argument that does not fit."""
    for position, (letter, arg) in enumerate(zip(signature, args, strict=True), 1):
        rule = _RULES[letter]
        if isinstance(arg, tl.tensor):
            fits, found = arg.dtype in rule.accepted, str(arg.dtype)
        else:
            fits, found = isinstance(arg, int | float if rule.default.is_floating() else int), repr(arg)
        if not fits:
            return f"takes {rule.description} as argument {position}, not {found}"
    return None


def convert(signature: str, args: Sequence[Any], semantic: Semantic) -> list[tl.tensor]:
    """Tensors of one shape, with the types that the library computes in."""
    tensors = []
    for letter, arg in zip(signature, args, strict=True):
        rule = _RULES[letter]
        peers = _tile_types(signature, args, letter) if letter.isupper() else set()
        if letter in "FW" and not peers:  # a ufunc's literals may be wider than a kernel's
            peers = {semantic.result_type([0.5])}.intersection(rule.accepted)
        dtype = max({rule.default, *peers}, key=rule.accepted.index)
        tensors.append(arg.to(dtype) if isinstance(arg, tl.tensor) else tl.full((), arg, dtype))
    whole = tensors[0]
    for tensor in tensors[1:]:
        whole = tl.broadcast(whole, tensor)[0]
    return [tl.broadcast(tensor, whole)[0] for tensor in tensors]


def narrowed(result: tl.tensor, signature: str, args: Sequence[Any]) -> tl.tensor:
    """A float result in the 16-bit type of the arguments, if they had one."""
    dtypes = _tile_types(signature, args, "F")
    if len(dtypes) == 1 and dtypes.issubset(_HALVES) and result.dtype.is_floating():
        return result.to(dtypes.pop())
    return result


def _tile_types(signature: str, args: Sequence[Any], letter: str) -> set[tl.dtype]:
    pairs = zip(signature, args, strict=True)
    return {arg.dtype for each, arg in pairs if each == letter and isinstance(arg, tl.tensor)}
