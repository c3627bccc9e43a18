"""What the front end builds and says."""

import numpy as np
import pytest
import terrazzo.language as tl
from terrazzo.ir import ops


def test_attributes_of_tensors_and_types(build):
    code = """
        x = tl.zeros((2, 3), tl.bfloat16)
        tl.static_assert(x.shape == [2, 3] and x.shape[-1] == 3 and x.numel == 6 and len(x.shape) == 2)
        tl.static_assert(x.type == tl.block_type(tl.bfloat16, [2, 3]) and x.type.scalar is x.dtype)
        tl.static_assert(x.dtype.is_floating() and x.dtype.primitive_bitwidth == 16 and not x.dtype.is_int())
        tl.static_assert(p.dtype.element_ty == tl.uint8 and p.type.is_ptr() and p.dtype.is_const())
        tl.static_assert(isinstance(x, tl.tensor) and isinstance(x.dtype, tl.dtype) and x.dtype != tl.void)
    """
    assert len(build(code, p="*ku8").parameters) == 1


@pytest.mark.parametrize(
    "name", ["u1", "i8", "u64", "bf16", "fp8e4b15", "*fp32", "*ku8", "**i32", "tensordesc<fp16[4,8]>"]
)
def test_signatures_round_trip(name):
    assert tl.str_to_ty(name).mangle() == name


def test_where_warns_of_a_condition_that_is_not_boolean(build):
    with pytest.warns(UserWarning, match="compare it with zero"):
        build("tl.where(n, 1, 2)", n="i32")


def test_foreign_code_reaches_the_ir(build):
    symbols = tl.constexpr({(tl.float32, tl.float32): ("hypotf", tl.float32)})
    code = """
        x = tl.zeros((4,), tl.float32)
        y = tl.core.extern_elementwise("", "", [x, 2], symbols, is_pure=True)
        a, b = tl.inline_asm_elementwise("op $0, $1, $2", "=r,=r,r", [y], (tl.int32, tl.int8), True, 1)
    """
    extern, asm = (op for op in build(code, {"symbols": symbols}).body.ops if op.kind.writes)
    assert extern.attrs["symbol"] == "hypotf"
    assert [str(value.type) for value in asm.results] == ["i32[4]", "i8[4]"]


def test_a_loop_carries_only_what_changes(build):
    code = """
        a, b, block = 1, 2, tl.make_block_ptr(p, (n,), (1,), (0,), (4,), (0,))
        for i in tl.range(n, num_stages=2, flatten=True):
            for j in range(n):
                if FLAG:
                    b += 1
                    SIZE = 3
                a += b + tl.sum(tl.arange(0, SIZE))
            block = block.advance((4,))
    """
    outer, inner = (
        op for op in build(code, p="*fp32", n="i32", FLAG=False, SIZE=8).body.walk() if op.kind is ops.for_
    )
    assert (len(outer.results), len(inner.results)) == (2, 1)
    assert dict(outer.attrs["hints"]) == {"num_stages": 2, "flatten": 1}


def test_each_loop_of_a_nest_is_compiled_once(build, capsys):
    nest = "".join(f"{' ' * depth}for i{depth} in range(n):\n" for depth in range(12))
    build(f"a = 0\n{nest}{' ' * 12}a += 1; tl.static_print('body')", n="i32")
    assert capsys.readouterr().out == "body\n"


def test_an_early_return_is_one_branch(build):
    function = build("if n > 3:\n  return\nx = tl.load(p)\ntl.store(p, x + 1)", p="*i32", n="i32")
    (branch,) = (op for op in function.body.walk() if op.regions)
    assert (branch.kind, branch.results, branch.regions[0].ops) == (ops.if_, (), [])


def test_a_loop_may_give_its_index_another_type(subject):
    code = """
        k, total = 0, n.to(tl.int64)
        for k in range(n):
            k = k.to(tl.int64) << 32
            total += k
        total
    """
    subject.check(code, np.int64(3 + (3 << 32)), n=np.int32(3))


def test_a_hint_of_zero_promises_nothing(build):
    (hint,) = build("tl.multiple_of(n, 16 // 32)", n="i32").body.ops
    assert hint.attrs["per_axis"] == (1,)
