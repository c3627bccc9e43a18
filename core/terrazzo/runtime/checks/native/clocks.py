"""Vector clocks, which say what happens before what.

A clock has, for each program, the last of its epochs that is known to be over. A launch may have millions of
programs, and each takes the clock of a lock and hands it on with one number changed. So a clock is a trie
that never changes, and shares all that it can with those that it was made from. The handle 0 is all zeros.
"""

from ctypes import c_uint32, c_uint64, sizeof

from terrazzo.codegen.llvm import clike as c
from terrazzo.codegen.llvm.clike import U64, Bool, Value
from terrazzo.runtime.checks.layout import CLOCK_BITS
from terrazzo.runtime.checks.native.arena import (
    Handle,
    MonitorPointer,
    allocate,
    at,
    find_slot,
    reserve,
    shifted_right,
)

_FANOUT = 1 << CLOCK_BITS
#: At level 0 a node has epochs, and above that the handles of other nodes.
_NODE_BYTES = _FANOUT * sizeof(c_uint32)
#: Sets the key of an atomic's address apart from those of the shadow's chunks.
_LOCATION = 1 << 63


def _branch(program: Value, level: Value) -> Value:
    return shifted_right(program, level * CLOCK_BITS) & (_FANOUT - 1)


@c.function
def happens_before(m: MonitorPointer, program: Handle, epoch: Handle) -> Bool:
    """Whether all that `program` did in `epoch` is ordered before what the running program does now."""
    c.return_if(program == m.actor.program, True)
    node, level = c.local(c_uint32, m.actor.clock), c.local(c_uint32, m.settings.clock_levels)
    with c.loop():
        c.break_if((node.value == 0) | (level.value == 0))
        level.value -= 1
        node.value = at(m, node.value, c_uint32)[_branch(program, level.value)]
    return node.value >= epoch


def _new_node(m: Value, children: Value) -> Value:
    handle = allocate(m, _NODE_BYTES)
    for k in range(_FANOUT):
        at(m, handle, c_uint32)[k] = children[k]
    return handle


@c.function
def join(m: MonitorPointer, first: Handle, second: Handle, levels: Handle) -> Handle:
    """The later epoch of each program. If one clock has them all, that is the result."""
    c.return_if(levels == 0, c.maximum(first, second))
    c.return_if((first == second) | (second == 0), first)
    c.return_if(first == 0, second)
    children, left, right = c.local(c_uint32 * _FANOUT), at(m, first, c_uint32), at(m, second, c_uint32)
    unlike_left, unlike_right = c.local(c_uint32, 0), c.local(c_uint32, 0)
    with c.for_(0, _FANOUT) as k:
        children[k] = left[k]
        with c.if_(left[k] != right[k]):
            children[k] = child = join(m, left[k], right[k], levels - 1)
            unlike_left.value |= child != left[k]
            unlike_right.value |= child != right[k]
    c.return_if(unlike_left.value == 0, first)
    c.return_if(unlike_right.value == 0, second)
    return _new_node(m, children)


@c.function
def with_own_epoch(m: MonitorPointer, clock: Handle, levels: Handle) -> Handle:
    c.return_if(levels == 0, m.actor.epoch)
    node = at(m, copy := _new_node(m, at(m, clock, c_uint32)), c_uint32)
    branch = _branch(m.actor.program, levels - 1)
    node[branch] = with_own_epoch(m, node[branch], levels - 1)
    return copy


def _most_clock_bytes(m: Value) -> Value:
    return m.settings.programs * 2 * sizeof(c_uint32) + m.settings.clock_levels * _NODE_BYTES


@c.function
def end_epoch(m: MonitorPointer) -> Handle:
    """The clock that a release hands on, or 0 if memory has run out."""
    reserve(m, m.arena, _most_clock_bytes(m), 0)
    clock = with_own_epoch(m, m.actor.clock, m.settings.clock_levels)
    m.actor.epoch += 1
    return clock


@c.function
def synchronize(m: MonitorPointer, address: U64, acquires: Bool, released: Handle) -> Bool:
    """One lane of an atomic. A location keeps every clock released to it, as in C++'s release sequences."""
    slot = find_slot(m, address | c_uint64(_LOCATION), _most_clock_bytes(m) * 2)
    c.return_if(slot == 0, False)
    levels = m.settings.clock_levels
    with c.if_(acquires):
        m.actor.clock = join(m, m.actor.clock, slot.content, levels)
    slot.content = join(m, slot.content, released, levels)
    return c.as_value(True)
