"""The functions through which a kernel reaches the monitor, which is loaded once for the whole process."""

import functools

from terrazzo.codegen.llvm import clike as c
from terrazzo.codegen.llvm.clike import I32, I64, Pointer
from terrazzo.runtime.checks.layout import Reply
from terrazzo.runtime.checks.native.arena import MonitorPointer


@c.function
def begin(m: MonitorPointer, number: I64) -> I32:
    return m.begin(m, number)


@c.function
def touch_box(
    m: MonitorPointer, site: I64, base: I64, n0: I64, s0: I64, n1: I64, s1: I64, n2: I64, s2: I64
) -> I32:
    return m.touch_box(m, site, base, n0, s0, n1, s1, n2, s2)


@c.function
def touch_lanes(m: MonitorPointer, site: I64, lanes: Pointer, count: I64) -> I32:
    """Gives way as often as the monitor asks."""
    with c.loop():
        reply = m.touch_lanes(m, site, lanes, count)
        c.break_if(reply != Reply.GIVE_WAY)
        m.resumed = False
        m.give_way(returns=None)
        c.return_if(~m.resumed, Reply.STOP)
    return reply


EXPORTS = c.prefixed("terrazzo.", begin, touch_box, touch_lanes)
module_text = functools.cache(lambda: c.write_module(EXPORTS))
