import re

import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo.errors import CompilationError, CompileTimeAssertionFailure
from terrazzo.ir import types
from terrazzo.plugin import Capabilities


def plain_python(x):
    return x


@terrazzo.jit
def endless(x):
    return endless(x) + 1


@terrazzo.jit
def two_shapes(n):
    if n > 0:
        return tl.arange(0, 2)
    return tl.arange(0, 4)


@terrazzo.jit
def inner(x):
    return 1 + x.reshape(3)


@terrazzo.jit(noinline=True)
def outlined(x):
    return x


NAMES = {
    "outlined": outlined,
    "LIMIT": 4,
    "plain_python": plain_python,
    "endless": endless,
    "two_shapes": two_shapes,
    "inner": inner,
}

MISTAKES = [
    ("missing + 1", "missing is not defined"),
    ("if n > 0:\n  y = 1\ny + 1", "y is not defined here"),
    ("x + LIMIT", "LIMIT = tl.constexpr(...)"),
    ("plain_python(x)", "Decorate it with @jit"),
    ("tl.lod(p)", "no attribute 'lod'"),
    ("inner(x, x)", "cannot call inner"),
    ("endless(x)", "recursion must end"),
    ("two_shapes(n)", "Return type mismatch"),
    ("tl.arange(0, n)", "Annotate the parameter or variable with tl.constexpr"),
    ("tl.arange(4, 4)", "start < end"),
    ("tl.zeros((2048, 1024), tl.int8)", "exceeds the maximum of 1048576"),
    ("tl.zeros((2, 0), tl.int8)", "must be positive"),
    ("tl.zeros((2,), float)", "expected an element type"),
    ("tl.program_id(3)", "must be 0, 1, or 2"),
    ("x + tl.arange(0, 8)", "incompatible shapes [4] and [8]"),
    ("x.to(tl.int8) + 300", "out of range for int8"),
    ("x // x.to(tl.uint32)", "different signedness"),
    ("x * 0.5 & 1", "invalid operands of type fp32"),
    ("p * 2", "invalid operands"),
    ("p + 0.5", "pointer arithmetic"),
    ("x + None", "unsupported operand"),
    ("tl.exp(x)", "needs floats"),
    ("x.to(tl.int8, bitcast=True)", "cannot bitcast"),
    ("x.to(tl.float16, fp_downcast_rounding='rtz')", "narrowing a float"),
    ("x[n]", "use tl.gather"),
    ("x[4]", "out of range for axis 0"),
    ("x[2:2]", "is empty"),
    ("x[0] = 1", "immutable"),
    ("a, b = x", "only a tuple can be unpacked"),
    ("a, b = 1, 2, 3", "3 values into 2 names"),
    ("tl.sum(x, 1)", "invalid axis 1"),
    ("tl.reduce(x, 0, tl.join)", "must return scalars"),
    ("tl.topk(x, 5)", "k must be between"),
    ("tl.dot(x[:, None], x[:, None])", "dot needs shapes"),
    ("tl.dot(x[:, None] * 1.0, x[None, :].to(tl.float16))", "same dtype"),
    ("tl.load(x)", "expected a pointer"),
    ("tl.load(p + x, mask=x)", "must be boolean"),
    ("tl.load(p, cache_modifier='.xx')", "cache_modifier must be one of"),
    ("tl.store(p, x)", "a scalar pointer"),
    ("tl.store(k, 1)", "constant pointer"),
    ("tl.atomic_xor(p, 1)", "does not support fp32"),
    ("tl.make_block_ptr(p, (n,), (1,), (0,), (4,), (0,)).advance((4,))", "is not being used"),
    ("tl.make_tensor_descriptor(p, [n], [2], [4])", "last stride"),
    ("tl.device_print(f'{x}')", "cannot format a tensor"),
    ("tl.static_assert(n > 0)", "use tl.device_assert"),
    ("if x > 0:\n  pass", "a condition must be a scalar"),
    ("if n > 0:\n  x = 1.0", "Mismatched type for x"),
    ("x if n > 0 else 1.5", "inconsistent types"),
    ("x.to(tl.uint8) if n > 0 else -1", "inconsistent types"),
    ("outlined(x)", "x must be a scalar"),
    ("total = 0\nfor i in range(n):\n  total += x", "Loop-carried variable total has initial type int32"),
    ("last = None\nfor i in range(n):\n  last = x\nlast + 1", "last is None before a loop"),
    ("t = (n, n)\nfor i in range(n):\n  t = n", "changes the structure of t"),
    ("for i in range(0, n, 0):\n  pass", "must not be zero"),
    ("for i in range(0.5):\n  pass", "integer scalars"),
    ("for i in x:\n  pass", "cannot iterate"),
    ("while n > 0:\n  pass\nelse:\n  pass", "`else` clause"),
    ("def helper():\n  pass", "nested function"),
    ("try:\n  pass\nfinally:\n  pass", "Try syntax is not supported"),
    ("raise ValueError('bad size')", "bad size"),
    ("breakpoint()", "TERRAZZO_INTERPRET=1"),
]


@pytest.mark.parametrize(("code", "message"), MISTAKES)
def test_a_mistake_is_explained_at_its_line(build, code, message):
    with pytest.raises(CompilationError) as caught:
        build(f"x = tl.arange(0, 4)\n{code}", NAMES, p="*fp32", k="*kfp32", n="i32")
    assert message in caught.value.message
    outermost = caught.value.span
    while outermost.caller:
        outermost = outermost.caller
    assert outermost.line >= 3


def test_an_error_shows_the_chain_of_calls_with_carets(build):
    with pytest.raises(CompilationError) as caught:
        build("é = 1; y = inner(tl.arange(0, 4))", NAMES)
    lines = str(caught.value).splitlines()
    assert re.fullmatch(r'  File "<kernel \d+>", line 2, in kernel, at 2:15:', lines[1])
    assert lines[2:] == [
        "    é = 1; y = inner(tl.arange(0, 4))",
        "               ^^^^^^^^^^^^^^^^^^^^^^",
        f'  File "{__file__}", line {inner.starting_line_number + 1}, in inner, at 2:15:',
        "    return 1 + x.reshape(3)",
        "               ^^^^^^^^^^^^",
        "cannot reshape int32[4] to [3]: the number of elements differs",
    ]


def test_every_op_has_a_span(build):
    code = "x = 0.0\nfor i in range(n):\n  if i > 2:\n    break\n  x += tl.sum(inner(tl.arange(0, 3)))"
    spans = [op.span for op in build(code, NAMES, n="i32").body.walk()]
    assert {(span.function, span.caller and span.caller.line) for span in spans} == {
        ("kernel", None),
        ("inner", 6),
    }


def test_static_assert(build):
    with pytest.raises(CompileTimeAssertionFailure, match="N is 3"):
        build("tl.static_assert(N % 2 == 0, f'N is {N}')", N=3)


@pytest.mark.parametrize(
    ("code", "signature"), [("n.to(tl.float64)", "i32"), ("pass", "fp64"), ("tl.load(n)", "*fp64")]
)
def test_a_type_that_the_target_lacks(build, code, signature):
    with pytest.raises(CompilationError, match="fp64 is not supported in this architecture"):
        build(code, n=signature, capabilities=Capabilities(missing_dtypes=frozenset([types.f64])))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("a, s, 'e2m1', a, None, 'e4m3'", "not [32, 64] and [32, 32]"),
        ("a, s[:8], 'e4m3', a, None, 'e4m3'", "K = 32 needs scales of shape [32] + [K // 32]"),
        ("a, s, 'e4m3', a, a[:, :2], 'e4m3'", "same scale factor; (lhs: 32 vs rhs: 16)"),
        ("a, s.to(tl.int32), 'e4m3', a, None, 'e4m3'", "cannot bitcast int32"),
        ("a, s, 'bf16', a, None, 'e4m3'", "must be bf16 or its bits"),
        ("a, s, 'e4m3', a, s, 'e4m3', a", "accumulator of this dot must be fp32[32, 32]"),
    ],
)
def test_dot_scaled_checks_its_operands(build, arguments, words):
    with pytest.raises(CompilationError, match=re.escape(words)):
        build(f"a = tl.full([32, 32], n, tl.uint8)\ns = a[:, :1]\ntl.dot_scaled({arguments})", n="i32")


@pytest.mark.parametrize("lacking", [types.bf16, types.f16])
def test_dot_scaled_needs_the_types_of_its_decomposition(build, lacking):
    code = "a = tl.full([32, 32], n, tl.uint8)\ntl.dot_scaled(a, None, 'e2m1', a, None, 'e2m1')"
    with pytest.raises(CompilationError, match="16 is not supported in this architecture"):
        build(code, n="i32", capabilities=Capabilities(missing_dtypes=frozenset([lacking])))
