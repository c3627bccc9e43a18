"""What has been done to a byte, and whether the access that is being made races with that.

A history is its latest access, with a list of the earlier ones of each kind that may still matter. It never
changes, so all the bytes that were accessed together share one. The handle 0 is the empty history.
"""

from ctypes import Structure, c_uint32, c_uint64, sizeof

from terrazzo.codegen.llvm import clike as c
from terrazzo.codegen.llvm.clike import Bool, Value
from terrazzo.runtime.checks.layout import Access, Stop
from terrazzo.runtime.checks.native.arena import Handle, MonitorPointer, allocate, at
from terrazzo.runtime.checks.native.clocks import happens_before


class History(Structure):
    _fields_ = (
        ("program", c_uint32),
        ("epoch", c_uint32),
        ("site", c_uint32),
        ("earlier", c_uint32),  # the next in the list of this kind
        ("lists", c_uint32 * len(Access)),
        # What `advance` found for the access with the number `serial`, so that it runs once for all bytes.
        ("serial", c_uint64),
        ("successor", c_uint32),
        ("rival", c_uint32),  # a store that races with that access, unless both store the same value
    )


def report(m: Value, rival: Value) -> None:
    """All of the race but its address."""
    race, earlier = m.race, at(m, rival, History)
    race.program, race.site = m.actor.program, m.site
    race.rival_program, race.rival_site = earlier.program, earlier.site
    m.stop = Stop.RACE


@c.function
def first_unordered(m: MonitorPointer, head: Handle) -> Handle:
    """The first access of a list that does not happen before this one, or 0."""
    handle = c.local(c_uint32, head)
    with c.loop():
        c.return_if(handle.value == 0, 0)
        earlier = at(m, handle.value, History)
        c.break_if(~happens_before(m, earlier.program, earlier.epoch))
        handle.value = earlier.earlier
    return handle.value


def _extend(m: Value, old: Value, earlier: Value | int) -> Value:
    """Give `old` a successor that has this access at the head of its kind's list."""
    old.successor = handle = allocate(m, sizeof(History))
    new = at(m, handle, History)
    new.program, new.epoch, new.site, new.earlier = m.actor.program, m.actor.epoch, m.site, earlier
    for kind in Access:
        new.lists[kind] = old.lists[kind]
    new.lists[m.duties.access] = handle
    new.serial, new.successor, new.rival = m.serial, handle, 0
    return new


def _add_store(m: Value, old: Value) -> None:
    """Whatever races with the earlier accesses now races with this store, so they can be forgotten.

    The exception is a store of the same value. For its sake, a list that has only one access stays.
    """
    stores = old.lists[Access.WRITE]
    old.rival = first_unordered(m, stores)
    new = _extend(m, old, c.select(old.rival != 0, stores, 0))
    new.rival = new.successor  # for another lane of this store
    for kind in Access:
        if kind is not Access.WRITE:
            with c.if_(at(m, new.lists[kind], History).earlier):
                new.lists[kind] = 0


def _add_other(m: Value, handle: Value, old: Value) -> None:
    old.successor, old.rival = handle, 0
    latest = at(m, head := old.lists[m.duties.access], History)
    c.return_if((latest.program == m.actor.program) & (latest.epoch == m.actor.epoch), True)
    is_superseded = happens_before(m, latest.program, latest.epoch)
    # If nothing orders programs, any later access is unordered with one of two programs already.
    c.return_if((m.settings.clock_levels == 0) & ~is_superseded & (latest.earlier != 0), True)
    _extend(m, old, c.select(is_superseded, latest.earlier, head))


@c.function
def advance(m: MonitorPointer, handle: Handle) -> Bool:
    """Work out what becomes of a history by this access. False if that is a race, whatever the values."""
    old, access = at(m, handle, History), m.duties.access
    for kind in Access:
        rivals = [each for each in Access if each.conflicts_with(kind) and not each is kind is Access.WRITE]
        conflicts = (c.as_value(1) << access) & sum(1 << each for each in rivals)
        with (
            c.if_((conflicts != 0) & (old.lists[kind] != 0)),
            c.if_(rival := first_unordered(m, old.lists[kind])),
        ):
            report(m, rival)
            c.return_(False)
    old.serial = m.serial
    with c.if_(access == Access.WRITE) as else_:
        _add_store(m, old)
        else_()
        _add_other(m, handle, old)
    return c.as_value(True)
