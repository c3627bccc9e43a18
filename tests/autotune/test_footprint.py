"""What the compiler says that a kernel may read and write."""

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo.compiler import ASTSource
from terrazzo.plugin import Options
from terrazzo.runtime.compile.footprint import AddressTracer, Footprint

INT32 = tl.constexpr(tl.pointer_type(tl.int32))


@terrazzo.jit
def either(a, b, n):
    for i in range(n):
        if i == 3:
            return a
    return b


@terrazzo.jit
def access(a, b, table, n, HOW: tl.constexpr):
    if HOW == "copy":
        tl.store(b + tl.arange(0, 4), tl.load(a + tl.arange(0, 4)))
    elif HOW == "scatter":
        tl.store(a + tl.load(table), 1)
    elif HOW == "atomic":
        tl.atomic_add(a, 1)
    elif HOW == "swapped in a loop":
        p, q = a, b
        for _ in range(n):
            p, q = q + 1, p
        tl.store(p, 1)
    elif HOW == "returned early":
        tl.store(either(a, b, n), 1)
    elif HOW == "descriptor":
        tl.make_tensor_descriptor(b, [n], [1], [4]).store([0], tl.arange(0, 4))
    elif HOW == "round trip":
        tl.store(((a.to(tl.int64) + 4 * n + 15) & -16).to(INT32), 1)
    elif HOW == "alignment as offset":
        tl.store(a + b.to(tl.int64) % 16, 1)
    elif HOW == "load from table":
        tl.store(a, tl.load(tl.load(table).to(INT32)))
    elif HOW == "store to table":
        tl.store(tl.load(table).to(INT32), 1)
    elif HOW == "fill table":
        tl.store(table, (a + n).to(tl.int64))
    elif HOW == "integer":
        tl.store(n.to(INT32), 1)
    elif HOW == "integer or pointer":
        tl.store(tl.where(n > 0, n, a.to(tl.int64)).to(INT32), 1)
    elif HOW == "difference":
        tl.store(a + (b.to(tl.int64) - a.to(tl.int64)) // 4, 1)
    elif HOW == "difference from integer":
        tl.store((a.to(tl.int64) + (n - a.to(tl.int64))).to(INT32), 1)
    elif HOW == "assembly":
        tl.inline_asm_elementwise("foreign", "=r,l", [a], tl.int32, False, 1)
    elif HOW == "pure assembly":
        tl.store(b, tl.inline_asm_elementwise("foreign", "=r,l", [a], tl.int32, True, 1))
    elif HOW == "assembly with no address":
        tl.store(b, tl.inline_asm_elementwise("foreign", "=r", [], tl.int32, False, 1))
        tl.debug_barrier()
        tl.device_print("a", a)


#: For each way, what is read and what is written: parameters by initial, and "?" for what is untraced.
EXPECTED = {
    "copy": ("a", "b"),
    "scatter": ("t", "a"),
    "atomic": ("a", "a"),
    "swapped in a loop": ("", "ab"),
    "returned early": ("", "ab"),
    "descriptor": ("", "b"),
    "round trip": ("", "a"),
    "alignment as offset": ("", "a"),
    "load from table": ("t?", "a"),
    "store to table": ("t", "?"),
    "fill table": ("", "t"),
    "integer": ("", "?"),
    "integer or pointer": ("", "a?"),
    "difference": ("", "ab?"),
    "difference from integer": ("", "a?"),
    "assembly": ("a?", "a?"),
    "pure assembly": ("a?", "b"),
    "assembly with no address": ("", "b"),
}


def spelled(footprint: Footprint) -> tuple[str, str]:
    return (
        "".join("abt"[i] for i in footprint.read) + "?" * footprint.reads_untraced,
        "".join("abt"[i] for i in footprint.written) + "?" * footprint.writes_untraced,
    )


@pytest.mark.parametrize("how", EXPECTED)
def test_footprint(how):
    signature = {"a": "*i32", "b": "*i32", "table": "*i64", "n": "i64", "HOW": "constexpr"}
    function = ASTSource(access, signature, {"HOW": how}).build(Options(), None)
    assert spelled(Footprint.of(function)) == EXPECTED[how]
    assert AddressTracer(function).stores_an_address() == (how in ("fill table", "pure assembly"))


def test_a_compiled_kernel_records_its_footprint():
    kernel = access.warmup(np.int32, np.int32, np.int64, 5, "load from table", grid=(1,))
    assert spelled(Footprint.recorded(kernel.metadata)) == ("t?", "a")
