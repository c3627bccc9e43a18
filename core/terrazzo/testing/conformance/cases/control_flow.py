"""Branches, loops and early exits."""

import random
import textwrap

import numpy as np

import terrazzo
import terrazzo.language as tl
from terrazzo.testing.conformance.catalog import parametrize
from terrazzo.testing.conformance.snippets import define


def same_as_python(check, body, cases):
    """Run `body` as a device function of `a` and `b`, and as Python."""
    python = define(["a", "b"], body)
    static = body.replace("tl.static_range", "range").replace("tl.range", "range")
    reference = define(["a", "b"], static).fn
    code = "tl.map_elementwise(f, x[:, 0], x[:, 1])"
    check(code, np.int32([reference(a, b) for a, b in cases]), x=np.int32(cases), f=python)


PROGRAMS = {
    "branches": """
        if a > b:
            c = a
        elif a == b:
            c, a = 100, 7
        else:
            c = b if b > 2 else -b
        return c * 10 + a
    """,
    "early returns": """
        if a < 0:
            return -1
        if b > 2:
            if a > 2:
                return 1000
            a += 50
        return a + b
    """,
    "steps of either sign": """
        total = 0
        for i in range(a, b):
            total += i
        for i in tl.range(9, a, -2):
            total = total * 2 + i
        for i in range(a, b, (a > b) * -3 + 1):
            total += i * i
        return total
    """,
    "break and continue": """
        total = 0
        for i in range(a, 12):
            if i == b:
                continue
            if total > 20:
                break
            total += i
        return total
    """,
    "return from nested loops": """
        for i in range(5):
            for j in range(4, -1, -1):
                if i * j == a * b:
                    return 10 * i + j
        return -1
    """,
    "while": """
        steps = 0
        while True:
            steps += 1
            if a < 9:
                a += 2
                continue
            if b > 3:
                return -steps
            break
        while (a := a - 3) > b:
            steps += a
        return steps
    """,
    "jumps in an unrolled loop": """
        total = 0
        for i in tl.static_range(6):
            if i == 1:
                continue
            if i == a:
                continue
            total += i
            if i == b:
                break
            if total == 7:
                return 77
        return total
    """,
    "an index that outlives its loop": """
        i = -1
        for i in range(a):
            if i > b:
                break
        return i
    """,
    "bounds at the limit of int32": """
        count = 0
        for i in range(2147483640 + a, 2147483647, 5):
            count += 1
            if count == b:
                break
        return count
    """,
}
CASES = [(a, b) for a in (-2, 0, 3, 4) for b in (-1, 0, 3, 5)]


@parametrize("name", PROGRAMS)
def test_control_flow_means_what_it_does_in_python(check, name):
    same_as_python(check, PROGRAMS[name], CASES)


def random_block(generator, depth, in_loop):
    names, lines = ["a", "b", "c"], []
    for _ in range(generator.randint(1, 3)):
        x, y, z = generator.choices(names, k=3)
        test = generator.choice([f"{x} < {y}", f"{x} & 1", f"{z} & 2", f"{y} > 3", "True", "False"])
        kind = generator.choice(["assign", "jump"] + ["if", "if", "for", "static", "while"] * (depth > 0))
        inner = (
            textwrap.indent(random_block(generator, depth - 1, in_loop or kind != "if"), "  ")
            if depth
            else ""
        )
        if kind == "assign":
            lines.append(generator.choice([f"{x} = ({y} * 3 + {z} + 1) & 15", f"{x}, {y} = {y}, {x}"]))
        elif kind == "jump":
            jump = generator.choice([f"return {x} + 100"] + ["break", "continue"] * 2 * in_loop)
            lines.append(f"if {test}:\n  {z} = ({z} + 5) & 15\n  {jump}")
        elif kind == "if":
            other = textwrap.indent(random_block(generator, depth - 1, in_loop), "  ")
            lines.append(f"if {test}:\n{inner}\nelse:\n{other}")
        elif kind == "while":
            lines.append(f"w{depth} = 0\nwhile w{depth} < ({x} & 3):\n  w{depth} += 1\n{inner}")
        else:
            bounds = f"range({x} & 3)" if kind == "for" else "tl.static_range(2)"
            lines.append(f"for i{depth} in {bounds}:\n  {y} = ({y} + i{depth}) & 15\n{inner}")
    return "\n".join(lines)


@parametrize("seed", range(25))
def test_random_control_flow(check, seed):
    body = f"c = 1\n{random_block(random.Random(seed), 3, False)}\nreturn a + 16 * b + 256 * c"
    same_as_python(check, body, CASES)


def test_a_kernel_returns_early(launch):
    @terrazzo.jit
    def kernel(Out, n):
        row = tl.program_id(0)
        if row >= n:
            return
        for column in range(4):
            if column > row:
                return
            tl.store(Out + 4 * row + column, 1)

    out = np.zeros((4, 4), np.int32)
    launch(kernel, (4,), out, 3)
    np.testing.assert_array_equal(out, np.tri(4) * (np.arange(4) < 3)[:, None])


@terrazzo.jit
def first_large_multiple(x, limit):
    for k in range(1, 9):
        if tl.sum(x * k) > limit:
            return x * k, k
    return x * 0, 0


def test_tiles_return_from_a_loop(check):
    x = np.float32([1, 2, 3])
    check("*f(x, 20), *f(x, 99)", (4 * x, np.int32(4), 0 * x, np.int32(0)), x=x, f=first_large_multiple)


def test_a_while_condition_is_not_evaluated_after_break(check):
    code = """
        while tl.condition(tl.atomic_add(X, 1) < 9, disable_licm=True):
            if tl.load(X) == 3:
                break
        tl.load(X)
    """
    check(code, np.int32(3), x=np.int32([0]))


def test_an_unsigned_index_counts_down(check):
    code = """
        total = n * 0
        for i in range(n, 0, -1):
            total += i
        total
    """
    check(code, np.uint32(10), n=np.uint32(4))


@parametrize("n", [1, 2])
def test_an_argument_specialised_to_one_can_still_change(launch, n):
    @terrazzo.jit
    def kernel(Out, n):
        wide = n.to(tl.int64)
        for _ in range(2):
            for _ in range(3):
                n += n
        tl.store(Out, n + wide)

    out = np.zeros(1, np.int64)
    launch(kernel, (1,), out, n)
    assert out[0] == 65 * n


@terrazzo.jit
def gcd(a, b):
    while b != 0:
        a, b = b, a % b
    return a


@terrazzo.jit
def swap_and_sum(a0, a1, b0, b1):
    return a1, a0, a0 + b0, a1 + b1


def test_map_elementwise(check, rng):
    x, y = rng.integers(1, 99, (2, 3, 4))
    check("tl.map_elementwise(f, x, y)", np.gcd(x, y), x=x, y=y, f=gcd)
    swapped = x.reshape(-1, 2)[:, ::-1].reshape(x.shape)
    check("tl.map_elementwise(f, x, y, pack=2)", (swapped, x + y), x=x, y=y, f=swap_and_sum)


def test_carried_tiles_change_all_at_once(check):
    code = """
        for _ in range(n):
            x, y, z = y, x, tl.flip(z) + x
        x, y, z
    """
    x, y, z = np.arange(12, dtype=np.int32).reshape(3, 4) ** 2
    check(code, (y, x, z[::-1] + 2 * x + y[::-1]), x=x, y=y, z=z, n=np.int32(3))
