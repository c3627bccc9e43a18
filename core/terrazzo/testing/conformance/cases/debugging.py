"""Printing, assertions and hints."""

import ml_dtypes
import numpy as np

from terrazzo.testing.conformance.catalog import fails_an_assertion, parametrize
from terrazzo.testing.conformance.snippets import define

DEBUG = {"debug": True}
X = np.int32([1, 2, 0])


def same_lines(actual, expected):
    """Threads print in any order."""
    assert sorted(actual) == sorted(expected), f"it printed {actual}\nand should have printed {expected}"


def test_device_print(check, printed):
    with printed() as output:
        check("tl.device_print('x', x[:2])\ntl.device_print('bits:', x[0], hex=True)\nx", X, x=X)
    lines = ["idx (0) x: 1", "idx (1) x: 2", "idx () bits: 0x00000001"]
    same_lines(output, [f"pid (0, 0, 0) {line}" for line in lines])


@fails_an_assertion
@parametrize(
    ("statement", "message"),
    [
        ("tl.device_assert(x > 0, 'needs positives')", "needs positives"),
        ("assert x > 0, 'needs positives'", "needs positives"),
        ("tl.expect_zero(x, x < 2)", "not zero"),
    ],
)
def test_assertions_fail_in_debug_mode(check, assertion_fails, statement, message):
    with assertion_fails(message, statement):
        check(f"{statement}\nx", X, options=DEBUG, x=X)


def test_assertions_skip_masked_lanes_and_normal_mode(check):
    check("tl.device_assert(x > 0, mask=x != 0)\ntl.expect_zero(x, x < 1)", X, options=DEBUG, x=X)
    check("tl.device_assert(x > 0)\nx", X, x=X)


def test_hints_keep_values(check):
    code = """
        tl.assume(n > 0)
        i = tl.max_contiguous(tl.multiple_of(n + tl.arange(0, 4), 4), 4)
        tl.max_constancy(i // 2, 2), tl.multiple_of(16, 16)
    """
    check(code, (np.int32([4, 4, 5, 5]), np.int32(16)), n=np.int32(8))


@fails_an_assertion
@parametrize(("name", "symbol"), [("add", "+"), ("sub", "-"), ("mul", "*")])
def test_debug_mode_reports_overflow_unless_it_is_meant(check, assertion_fails, name, symbol):
    x, y = np.int32([2**31 - 1]), np.int32([-2 if name == "sub" else 2])
    wrapped = {"add": np.add, "sub": np.subtract, "mul": np.multiply}[name](x, y)
    check(f"x {symbol} y", wrapped, x=x, y=y)
    check(f"tl.{name}(x, y, sanitize_overflow=False)", wrapped, options={"debug": True}, x=x, y=y)
    check(f"x {symbol} y", wrapped, options={"debug": True, "sanitize_overflow": False}, x=x, y=y)
    with assertion_fails(f"int32 overflow detected for operation {name}"):
        check(f"x {symbol} y", wrapped, options={"debug": True}, x=x, y=y)


#: It must come out as it went in, whatever language the back end writes.
AWKWARD = '%s %d %n "quoted" \\n \\ ??/ */ {0} $(x) größe'


def test_printed_text_stays_text(check, printed):
    with printed() as output:
        check(f"tl.device_print({AWKWARD!r})\ntl.device_print({AWKWARD!r}, x[1])\nx", X, x=X)
    same_lines(output, [f"pid (0, 0, 0) {AWKWARD}", f"pid (0, 0, 0) idx () {AWKWARD}: 2"])


@parametrize(
    ("type", "number", "text"),
    [
        (bool, True, "1"),
        (np.int8, -128, "-128"),
        (np.uint64, 2**64 - 1, "18446744073709551615"),
        (np.float16, -1.5, "-1.500000"),
        (ml_dtypes.bfloat16, 3, "3.000000"),
        (np.float32, 0.25, "0.250000"),
    ],
)
def test_print_of_several_operands(check, printed, type, number, text):
    with printed() as output:
        check("tl.device_print('v', y, x[0])\nx", X, x=X, y=np.full((1, 2), number, type))
    lines = [f"(0, 0) v: (operand 0) {text}", f"(0, 1) v: (operand 0) {text}", "() v: (operand 1) 1"]
    same_lines(output, [f"pid (0, 0, 0) idx {line}" for line in lines])


@fails_an_assertion
def test_a_failed_assertion_names_its_program(launch, assertion_fails):
    code = f"""
        tl.device_assert(tl.program_id(0) < 9, "the first")
        tl.device_assert(tl.program_id(0) + 3 * tl.program_id(1) != 5, {AWKWARD!r})
    """
    with assertion_fails("(2, 1, 0)", AWKWARD):
        launch(define(["Unused"], code), (3, 2), X, debug=True)
