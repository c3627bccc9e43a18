"""The core's ops, by name: `ops.add`, `ops.load`, `ops.for_`."""

from terrazzo.ir.ops.arithmetic import (
    abs_,
    add,
    and_,
    bitcast,
    cast,
    const,
    div,
    eq,
    le,
    lt,
    maximum,
    minimum,
    mul,
    mulhi,
    ne,
    neg,
    or_,
    rem,
    select,
    shl,
    shr,
    sub,
    xor,
)
from terrazzo.ir.ops.collective import dot, histogram, map_, reduce, scan
from terrazzo.ir.ops.control import CONTROL, LOOPS, clock, for_, if_, num_programs, program_id, while_
from terrazzo.ir.ops.debug import assert_, assume, extern, hint, host_call, inline_asm, print_
from terrazzo.ir.ops.math import (
    ceil,
    cos,
    erf,
    exp,
    exp2,
    expm1,
    floor,
    fma,
    log,
    log1p,
    log2,
    log10,
    patch,
    pow_,
    rint,
    rsqrt,
    sin,
    sqrt,
    tan,
    tanh,
    trunc,
)
from terrazzo.ir.ops.memory import (
    addptr,
    atomic_cas,
    atomic_rmw,
    barrier,
    fence,
    guarded,
    interval,
    load,
    store,
    strided,
)
from terrazzo.ir.ops.microscaling import dot_scaled
from terrazzo.ir.ops.shape import broadcast, concat, gather, iota, permute, reshape, slice_
