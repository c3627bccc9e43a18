"""Memory, ordering and traps, and the reasons why other instructions have no meaning on tiles."""

from __future__ import annotations

from terrazzo.ir import Expr, Value, ops
from terrazzo.ir.types import pointer_to, u8, u64
from terrazzo.ptx.instruction import BITS, INTEGERS, Instruction, define, elements
from terrazzo.ptx.syntax import Address, Operand, PTXError
from terrazzo.ptx.thread import DEPENDS_ON_LAYOUT

_STORED = f"b8 s8 u8 {BITS} {INTEGERS} f32 f64"
_CACHE_HINTS = ("ca", "cg", "cs", "lu", "wb", "wt", "nc", "L1::", "L2::", "weak", "global")


def _places(instruction: Instruction, address: Operand, values: Operand) -> list[tuple[Value, Operand]]:
    """A tile of pointers for each register that is loaded or stored."""
    thread, dtype = instruction.thread, instruction.dtype
    if not isinstance(address, Address) or address.coordinates is not None:
        raise PTXError("it needs an address in brackets")
    if len(elements(values)) != int(instruction.pick(("v2", "v4", "v8"), "v1")[1]):
        raise PTXError("the number of its registers does not fit its modifiers")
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


@define("ld ldu", _STORED)
def _load(instruction: Instruction) -> None:
    thread, (targets, address) = instruction.thread, _access_operands(instruction)
    volatile = bool(instruction.pick(("volatile", "cv"), ""))
    zero, mask = thread.tile(thread.constant(0, instruction.dtype)), thread.tile(thread.active)
    for pointer, target in _places(instruction, address, targets):
        value = thread.b.emit(ops.load, pointer, zero, mask, volatile=volatile)
        thread.write(target, Expr(thread.b, value), may_be_wider=True)


@define("st", _STORED)
def _store(instruction: Instruction) -> None:
    thread, (address, sources) = instruction.thread, _access_operands(instruction)
    for pointer, source in _places(instruction, address, sources):
        value = thread.read(source, instruction.dtype, may_be_wider=True)
        thread.b.create(ops.store, [pointer, thread.tile(value), thread.tile(thread.active)])


@define("cvta", "u64")
def _convert_address(instruction: Instruction) -> Expr:
    """A global address is also a generic one."""
    instruction.has("to"), instruction.pick(("global",))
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


@define("shfl vote match redux activemask elect bar barrier mma wmma wgmma ldmatrix stmatrix movmatrix")
def _refuse_collective(instruction: Instruction) -> None:
    raise PTXError(f"`{instruction.opcode}` {DEPENDS_ON_LAYOUT}")


@define("atom red")
def _refuse_atomic(instruction: Instruction) -> None:
    raise PTXError("a GPU repeats it in every thread that holds the element, as tl.atomic_* does not")
