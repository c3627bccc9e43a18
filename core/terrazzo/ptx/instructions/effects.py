"""Memory, ordering and traps, and the reasons why other instructions have no meaning on tiles."""

from __future__ import annotations

from terrazzo.ir import DType, Expr, Value, ops
from terrazzo.ir.types import pointer_to, u8, u64
from terrazzo.ptx.instruction import BITS, INTEGERS, Instruction, define, known
from terrazzo.ptx.syntax import Address, Operand, PTXError, elements
from terrazzo.ptx.thread import DEPENDS_ON_LAYOUT
from terrazzo.ptx.words import unsigned

_STORED = f"b8 s8 u8 {BITS} {INTEGERS} f32 f64"
_CACHE_HINTS = ("ca", "cg", "cs", "lu", "wb", "wt", "nc", "L1::", "L2::", "weak", "global")
_SCOPES = {"cta": "cta", "cluster": "gpu", "gpu": "gpu", "sys": "sys"}


def _stored_as(instruction: Instruction) -> DType:
    dtype = instruction.dtype
    return unsigned(dtype.bits) if dtype.is_float else dtype


def _places(instruction: Instruction, address: Operand, values: Operand) -> list[tuple[Value, Operand]]:
    """A tile of pointers for each register that is loaded or stored."""
    thread, dtype = instruction.thread, _stored_as(instruction)
    if not isinstance(address, Address) or address.coordinates is not None:
        raise PTXError("it needs an address in brackets")
    if len(elements(values)) != int(instruction.pick(("v2", "v4", "v8"), "v1")[1]):
        raise PTXError("the number of its registers does not fit its modifiers")
    if any(word.startswith(("shared", "local", "const", "param")) for word in instruction.unread):
        raise PTXError("only global memory can be reached, and not a GPU's shared memory or other spaces")
    instruction.ignore(*_CACHE_HINTS)
    base = thread.read(address.base, u64).bitcast(pointer_to(u8))
    places = []
    for k, value in enumerate(elements(values)):
        pointer = base.apply(ops.addptr, thread.constant(address.offset + k * dtype.bytes, u64))
        places.append((thread.tile(pointer.bitcast(pointer_to(dtype))), value))
    return places


def _access_operands(instruction: Instruction) -> list[Operand]:
    """The first two. A third is a cache policy."""
    return list(instruction.expect_operands(2 + instruction.has("L2::cache_hint")))[:2]


def _ordering(instruction: Instruction, strongest: str) -> dict[str, str]:
    """The attributes of an atomic op, or none for a plain access."""
    ordering = instruction.pick(("relaxed", strongest), "")
    return {"ordering": ordering, "scope": _SCOPES[instruction.pick(_SCOPES)]} if ordering else {}


@define("ld ldu", _STORED)
def _load(instruction: Instruction) -> None:
    """An ordered one is an atomic that changes nothing, as `tl.atomic_load` is."""
    thread, (targets, address) = instruction.thread, _access_operands(instruction)
    volatile, ordering = bool(instruction.pick(("volatile", "cv"), "")), _ordering(instruction, "acquire")
    zero, mask = thread.tile(thread.constant(0, _stored_as(instruction))), thread.tile(thread.active)
    for pointer, target in _places(instruction, address, targets):
        if ordering:
            value = thread.b.emit(ops.atomic_rmw, pointer, zero, mask, update="or", **ordering)
        else:
            value = thread.b.emit(ops.load, pointer, zero, mask, volatile=volatile)
        thread.write(target, Expr(thread.b, value), may_be_wider=True)


@define("st", _STORED)
def _store(instruction: Instruction) -> None:
    thread, (address, sources) = instruction.thread, _access_operands(instruction)
    ordering = _ordering(instruction, "release")
    instruction.ignore("volatile")  # No store is ever dropped or moved past another.
    for pointer, source in _places(instruction, address, sources):
        value = thread.read(source, instruction.dtype, may_be_wider=True).bitcast(_stored_as(instruction))
        operands = [pointer, thread.tile(value), thread.tile(thread.active)]
        if ordering:
            thread.b.create(ops.atomic_rmw, operands, update="xchg", **ordering)
        else:
            thread.b.create(ops.store, operands)


@define("fence membar")
def _fence(instruction: Instruction) -> None:
    """The strongest fence serves for all. Other targets have one proxy, so those of proxies do nothing."""
    if instruction.has("proxy"):
        instruction.unread.clear()
    else:
        instruction.pick((*_SCOPES, "gl"))
        instruction.ignore("sc", "acq_rel", "acquire", "release")
        instruction.thread.b.create(ops.fence, [])


@define("bar barrier")
def _barrier(instruction: Instruction) -> None:
    """Only the barrier of all the program's threads is the same in every layout."""
    instruction.ignore("cta", "aligned")
    is_whole = len(instruction.operands) == 1 and known(instruction.thread.active)
    if not (is_whole and instruction.has("sync")) or instruction.unread:
        raise PTXError(f"a barrier for some of the threads {DEPENDS_ON_LAYOUT}")
    instruction.thread.b.create(ops.barrier, [])


@define("cvta", "u64")
def _convert_address(instruction: Instruction) -> Expr:
    """A global address is also a generic one."""
    instruction.ignore("to")
    instruction.require("global")
    return instruction.sources(u64)[0]


@define("prefetch prefetchu applypriority createpolicy griddepcontrol nanosleep pmevent")
def _hint(instruction: Instruction) -> None:
    """These change only timing. Launches do not overlap, and PTX allows a sleep of no time at all."""
    instruction.unread.clear()


@define("cp")
def _copy(instruction: Instruction) -> None:
    if "prefetch" not in instruction.unread:
        raise PTXError("it copies to or from a GPU's shared memory")
    _hint(instruction)


@define("trap")
def _trap(instruction: Instruction) -> None:
    thread = instruction.thread
    thread.b.create(ops.assert_, [(~thread.active).value], message="inline PTX reached `trap`")


@define("shfl vote match redux activemask elect mma wmma wgmma ldmatrix stmatrix movmatrix")
def _refuse_collective(instruction: Instruction) -> None:
    raise PTXError(f"`{instruction.opcode}` {DEPENDS_ON_LAYOUT}")


@define("atom red")
def _refuse_atomic(instruction: Instruction) -> None:
    raise PTXError("a GPU repeats it in every thread that holds the element, as tl.atomic_* does not")
