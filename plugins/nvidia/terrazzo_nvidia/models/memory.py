"""Loads, stores, atomics and `cp.async`."""

from __future__ import annotations

import numpy as np
from terrazzo.simulator import (
    GENERIC,
    GLOBAL,
    SHARED,
    Array,
    Block,
    SimulationError,
    atomic_update,
    convert_pointers,
    floats,
)

from terrazzo_nvidia.models.instruction import DTYPES, RAW, Instruction, Meaning, define, pure, size_of

_HINTS = ("L1::", "L2::", "ca", "cg", "cs", "cv", "lu", "wb", "wt", "nc", "v2", "v4", "v8")
_SCOPES = ("cta", "cluster", "gpu", "sys")
_ORDERS = ("volatile", "relaxed", "acquire", "release", "acq_rel")


def _is_ordered(instruction: Instruction) -> bool:
    """Pass over what does not change the meaning for threads that run an instruction at a time."""
    ordered = bool(instruction.pick(_ORDERS))
    instruction.ignore(*_HINTS, *_SCOPES, "weak")
    return ordered


@define("ld ldu")
def _load(instruction: Instruction) -> Meaning:
    space, polls, type = instruction.space(), _is_ordered(instruction), instruction.type
    count, size = instruction.shapes[0] or 1, size_of(type)
    dtype = DTYPES[type] if type[0] == "s" else np.dtype(f"u{size}")

    def load(block: Block, pointers: Array, policy: Array = None) -> list[Array]:
        return list(block.load(space, pointers, count * size, polling=polls).view(dtype).T)

    return Meaning(load, (RAW, RAW))


def _row(value: Array | list[Array]) -> Array:
    return np.stack(value, axis=1) if type(value) is list else value


@define("st")
def _store(instruction: Instruction) -> Meaning:
    space = instruction.space()
    _is_ordered(instruction)

    def store(block: Block, pointers: Array, value: Array, policy: Array = None) -> None:
        block.store(space, pointers, _row(value))

    return Meaning(store, (RAW, instruction.type, RAW), has_result=False)


@define("atom red")
def _atomic(instruction: Instruction) -> Meaning:
    name = instruction.pick(("add", "and", "or", "xor", "min", "max", "inc", "dec", "exch", "cas"))
    space, type, keeps_subnormals = instruction.space(), instruction.type, instruction.has("noftz")
    _is_ordered(instruction)
    prefix = "f" if "f" in type else "u" if type[0] == "u" and name[0] == "m" else ""
    renamed = {"exch": "xchg", "cas": "cmpxchg", "inc": "uinc_wrap", "dec": "udec_wrap"}
    update = atomic_update(renamed.get(name, prefix + name))
    arity = 2 if name == "cas" else 1

    def add_and_flush(old: Array, x: Array) -> Array:
        return floats.flush(floats.flush(old) + floats.flush(x))

    flushes = (name, type) == ("add", "f32") and space != SHARED and not keeps_subnormals

    def run(block: Block, pointers: Array, *operands: Array) -> Array:
        old = block.atomic(
            space, pointers, add_and_flush if flushes else update, *map(_row, operands[:arity])
        )
        return list(old.swapaxes(0, 1)) if isinstance(operands[0], list) else old

    return Meaning(run, (RAW, *[type] * arity, RAW), has_result=instruction.opcode == "atom")


@define("cp")
def _copy(instruction: Instruction) -> Meaning:
    instruction.ignore("async")
    action = instruction.pick(("commit_group", "wait_group", "wait_all"))

    def commit_or_wait(block: Block, pending: Array = (0,)) -> None:
        if action != "wait_group":
            block.shared.commit_copies(block.active)
        if action != "commit_group":
            block.shared.wait_for_copies(block.active, int(pending[0]))

    if action:
        return Meaning(commit_or_wait, ("u32",), has_result=False)
    if (instruction.space(), instruction.space()) != (SHARED, GLOBAL):
        raise ValueError("not a copy from global to shared memory")
    has_policy = instruction.has("L2::cache_hint")
    instruction.ignore(*_HINTS)

    def copy(block: Block, offsets: Array, pointers: Array, sizes: Array, *rest: Array) -> None:
        size, wanted = int(sizes[0]), rest[0] if len(rest) > has_policy else sizes
        wanted = np.where(wanted, 0, size) if wanted.dtype == bool else wanted  # `ignore-src`
        data = np.zeros((block.threads, size), np.uint8)
        for length in set(wanted[block.active].tolist()) - {0}:
            if length > size:
                raise SimulationError(f"a copy of {size} bytes is to read {length}")
            data[:, :length] |= block.load(GLOBAL, pointers, length, wanted == length, align=size)
        block.copy_async(offsets, data)

    return Meaning(copy, (RAW, RAW, "u32", RAW, RAW), has_result=False)


@define("cvta")
def _convert_address(instruction: Instruction) -> Meaning:
    spaces = (GENERIC, instruction.space())[:: 1 if instruction.has("to") else -1]
    return pure(lambda pointers: convert_pointers(pointers, *spaces), instruction.type)


@define("createpolicy")
def _cache_policy(instruction: Instruction) -> Meaning:
    instruction.ignore("")
    return Meaning(lambda block, *_: block.uniform(0, np.uint64), (RAW,) * 3)


@define("prefetch prefetchu cp.async.bulk.prefetch nanosleep griddepcontrol pmevent")
def _no_effect(instruction: Instruction) -> Meaning:
    """Launches and threads run one after another here, and there is no cache."""
    instruction.ignore("")
    return Meaning(lambda block, *_: None, (RAW,) * 2, has_result=False)
